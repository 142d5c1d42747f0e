"""Where a model comes from, checked before anything is built."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from trainer.config.schema import Model
from trainer.errors import InputError
from trainer.models.shape import Shape, model_fields, model_folder, read_fields, shape_of
from trainer.models.weights import WeightFiles

CAUSAL_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}


@dataclass(frozen=True)
class ModelSource:
    config: PreTrainedConfig
    shape: Shape
    files: WeightFiles | None  # none: random weights
    generation: dict[str, Any]  # its generation_config.json

    @classmethod
    def open(cls, model: Model, *, random_weights: bool) -> Self:
        fields = model_fields(model, use_preset=random_weights)
        shape = shape_of(fields)
        config = _causal_config(model, fields, shape)
        if random_weights:
            return cls(config, shape, None, {})
        files = WeightFiles(model.path, tied=shape.tied)
        generation = model_folder(model.path, ["*.json"]) / "generation_config.json"
        return cls(config, shape, files, read_fields(generation) if generation.exists() else {})

    @property
    def end_tokens(self) -> set[int]:
        stated = (self.generation.get("eos_token_id"), getattr(self.config, "eos_token_id", None))
        return {
            token
            for ids in stated
            for token in (ids if isinstance(ids, list) else [ids])
            if token is not None
        }

    def rotary(self, device: torch.device) -> nn.Module:
        """The table of angles, which the three architectures share. Never built on the meta device."""
        return LlamaRotaryEmbedding(self.config).to(device)  # type: ignore[arg-type]


def _causal_config(model: Model, fields: dict[str, Any], shape: Shape) -> PreTrainedConfig:
    """What the engines are built from, and the exported actor is described by."""
    fields = fields | {
        "architectures": [CAUSAL_CLASSES[fields["model_type"]]],
        "head_dim": shape.head_dim,
        "num_key_value_heads": shape.kv_heads,
    }
    dropped = ("auto_map", "layer_types")  # the layers are all alike, and their number may be overridden
    try:
        return AutoConfig.for_model(**{key: value for key, value in fields.items() if key not in dropped})
    except Exception as error:  # transformers' validators share no base class
        reason = " ".join(str(error).split())
        raise InputError(f"transformers refuses the config of the model {model.path}: {reason}") from error
