"""transformers' own model, built on the meta device, and the names of its parts."""

import copy
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from trainer.errors import InputError
from trainer.pretrained.files import CONFIG
from trainer.specs.families import Dimensions


def read_config(fields: Mapping[str, Any]) -> PreTrainedConfig:
    """The config as transformers reads it from a file, whatever code the fields name."""
    with tempfile.TemporaryDirectory() as folder:
        kept = {key: value for key, value in fields.items() if key != "auto_map"}
        Path(folder, CONFIG).write_text(json.dumps(kept))
        config = AutoConfig.from_pretrained(folder)
    config.name_or_path = ""
    if getattr(config, "output_router_logits", False):  # only a balancing loss reads them
        config.output_router_logits = False
    return config


def plain_model(config: PreTrainedConfig, attention: str | None, dtype: torch.dtype) -> Any:
    """The causal language model with no weights. It is in eval mode, so it has no dropout and no jitter."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=attention, dtype=dtype
        )
    if model.config._experts_implementation != "eager":  # the other choices depend on the number of tokens
        model.config._experts_implementation = "grouped_mm"
    return model.eval()


def compute_buffers(model: PreTrainedModel) -> dict[str, Tensor]:
    """Give a model on the meta device the buffers that follow from its config, such as rotary frequencies."""
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        set_tensor(model, name, torch.zeros_like(buffer, device="cpu"))
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()
    return dict(model.named_buffers(remove_duplicate=False))


def tensor_sizes(module: nn.Module) -> dict[str, Dimensions]:
    return {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


@dataclass(frozen=True)
class Parts:
    """The names of a language model's modules."""

    embedding: str
    stack: str  # the list of layers
    head: str

    @classmethod
    def of(cls, model: Any) -> Self:
        names = {module: name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        lists = [module for module in names if isinstance(module, nn.ModuleList) and len(module)]
        if not (lists and isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)):
            raise InputError("it does not consist of an embedding, a list of layers and a linear head")
        stack = max(lists, key=lambda module: sum(each.numel() for each in module.parameters()))
        return cls(names[embedding], names[stack], names[head])


def body_of(model: nn.Module, stack: str) -> nn.Module:
    """The part of a language model that turns tokens into hidden states."""
    return model.get_submodule(stack.partition(".")[0])
