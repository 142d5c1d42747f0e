"""Where a model comes from, checked before anything is built."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from trainer.config.schema import Model
from trainer.errors import InputError
from trainer.models.description import Description
from trainer.models.stock.plain import compute_buffers, plain_model, read_config, set_tensor
from trainer.models.stock.stored import StoredNames
from trainer.models.weights import WeightFiles
from trainer.pretrained.model_config import model_fields, shape_from
from trainer.specs.families import Shape


@dataclass(frozen=True)
class ModelSource:
    """A model's config and its weight files, from which a rank builds its shards."""

    config: PreTrainedConfig
    shape: Shape
    files: WeightFiles | None  # none: random weights
    description: Description
    stored_names: StoredNames | None = None  # none: the fast decoder, whose tensors are stored as they are

    @classmethod
    def open(cls, model: Model, *, random_weights: bool) -> Self:
        fields = model_fields(model, use_preset=random_weights)
        shape, names = shape_from(model, fields), None
        if shape.fast:
            config = _causal_config(model, fields, shape)
        else:
            config = read_config(fields | {"architectures": [shape.causal_class]})
            names = StoredNames(plain_model(config, "eager", torch.float32))
        files = None if random_weights else WeightFiles(model.path, tied=shape.tied, stored_names=names)
        description = Description.read(model, fields, shape, random_weights=random_weights)
        return cls(config, shape, files, description, names)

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

    def rotary(self, device: torch.device) -> nn.Module | None:
        """The fast decoder's table of angles. Never built on the meta device."""
        if not self.shape.fast:
            return None
        return LlamaRotaryEmbedding(self.config).to(device)  # type: ignore[arg-type]

    def fill_buffers(self, model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
        """Give a model its buffers, as transformers would when loading it in this precision."""
        names = [name for name, _ in model.named_buffers(remove_duplicate=False)]
        computed = compute_buffers(plain_model(self.config, "eager", dtype)) if names else {}
        for name in names:
            buffer = computed[name]
            if self.files and self.stored_names and name in self.stored_names.buffers and name in self.files:
                # A router's bias stays in fp32, because rounding it would change the choice of experts.
                kept = torch.float32 if name.endswith("correction_bias") else buffer.dtype
                buffer = self.files.whole(name, buffer.shape).to(kept)
            set_tensor(model, name, buffer.to(device, copy=True))

    def to_stored(
        self, model: nn.Module, weights: Iterable[tuple[str, Tensor]]
    ) -> Iterator[tuple[str, Tensor]]:
        """A model's whole weights, and its stored buffers, in the layout of its published files."""
        if self.stored_names is None:
            return iter(weights)
        buffers = ((name, model.get_buffer(name)) for name in self.stored_names.buffers)
        return self.stored_names.to_stored(chain(weights, buffers))


def _causal_config(model: Model, fields: dict[str, Any], shape: Shape) -> PreTrainedConfig:
    """What the engines are built from."""
    fields = copy.deepcopy(fields)  # transformers fills in the rotary settings that it is given
    fields |= {
        "architectures": [shape.causal_class],
        "head_dim": shape.head_dim,
        "num_key_value_heads": shape.kv_heads,
    }
    dropped = ("auto_map", "layer_types")  # the layers are all alike, and their number may be overridden
    try:
        return AutoConfig.for_model(**{key: value for key, value in fields.items() if key not in dropped})
    except Exception as error:  # transformers' validators share no base class
        reason = " ".join(str(error).split())
        raise InputError(f"transformers refuses the config of the model {model.path}: {reason}") from error
