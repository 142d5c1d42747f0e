"""Where a model comes from, checked before anything is built."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from trainer.config.schema import Model
from trainer.errors import InputError
from trainer.models.description import Description
from trainer.models.weights import WeightFiles
from trainer.pretrained.model_config import model_fields
from trainer.specs.families import FAMILIES, Shape, shape_of


@dataclass(frozen=True)
class ModelSource:
    """A model's config and its weight files, from which a rank builds its shards."""

    config: PreTrainedConfig
    shape: Shape
    files: WeightFiles | None  # none: random weights
    description: Description

    @classmethod
    def open(cls, model: Model, *, random_weights: bool) -> Self:
        fields = model_fields(model, use_preset=random_weights)
        shape = shape_of(fields)
        config = _causal_config(model, fields, shape)
        files = None if random_weights else WeightFiles(model.path, tied=shape.tied)
        return cls(config, shape, files, Description.read(model, fields, random_weights=random_weights))

    @property
    def end_tokens(self) -> set[int]:
        """The tokens that end a response, by the model's config and its generation config."""
        stated = (self.description.generation.get("eos_token_id"), getattr(self.config, "eos_token_id", None))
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
    """What the engines are built from."""
    fields = copy.deepcopy(fields)  # transformers fills in the rotary settings that it is given
    fields |= {
        "architectures": [FAMILIES[fields["model_type"]].causal_class],
        "head_dim": shape.head_dim,
        "num_key_value_heads": shape.kv_heads,
    }
    dropped = ("auto_map", "layer_types")  # the layers are all alike, and their number may be overridden
    try:
        return AutoConfig.for_model(**{key: value for key, value in fields.items() if key not in dropped})
    except Exception as error:  # transformers' validators share no base class
        reason = " ".join(str(error).split())
        raise InputError(f"transformers refuses the config of the model {model.path}: {reason}") from error
