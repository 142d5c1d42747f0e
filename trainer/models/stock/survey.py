"""The shape of any of transformers' causal models, from its modules and a few short passes."""

import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.pytorch_utils import Conv1D

from trainer.errors import InputError
from trainer.models.stock.activations import measure_layers
from trainer.models.stock.comparison import find_recipe
from trainer.models.stock.plain import Parts, plain_model, read_config, tensor_sizes
from trainer.models.stock.stored import StoredNames
from trainer.specs.families import Fields
from trainer.specs.surveyed import LayerKind, SurveyedShape

log = logging.getLogger(__name__)

#: The fields under which families state how many experts a token goes to.
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")


def survey(fields: Fields) -> SurveyedShape:
    """Raises ``InputError`` with the family's name and the reason, if the model would be trained wrongly."""
    return _survey_once(json.dumps(fields))


@cache
def _survey_once(text: str) -> SurveyedShape:
    fields = json.loads(text)
    family = fields["model_type"]
    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"transformers {transformers.__version__} has no causal model of the type {family}.")
    try:
        with _quietly_on_one_thread(), torch.random.fork_rng(devices=()):
            return _shape(family, read_config(fields))
    except InputError as error:
        raise InputError(f"it is a {family} model, and {error}.") from error
    except Exception as error:  # a model's code may raise anything
        reason = " ".join(str(error).split())
        raise InputError(
            f"a trial of this {family} model ends in {type(error).__name__}: {reason}"
        ) from error


@contextmanager
def _quietly_on_one_thread() -> Iterator[None]:
    """Hide what transformers says about the ways of running a model that are only tried.

    The tensors are too small for more threads, and every rank of a node runs this at the same time.
    """
    level, threads = transformers.logging.get_verbosity(), torch.get_num_threads()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)
        torch.set_num_threads(threads)


def _shape(family: str, config: Any) -> SurveyedShape:
    if config.is_encoder_decoder or config.get_text_config() is not config:
        raise InputError("it is not a text-only decoder")
    model = plain_model(config, "eager", torch.float32)
    parts = Parts.of(model)
    _check_parameters(model, parts)
    StoredNames(model)  # refuses what could not be saved
    recipe = find_recipe(config)

    layers = list(model.get_submodule(parts.stack))
    tensors = [tensor_sizes(layer) for layer in layers]
    firsts = sorted({tensors.index(each) for each in tensors})
    measured = measure_layers(config, recipe, parts.stack, firsts)
    experts, per_token = _expert_counts(config, model)
    kinds = tuple(
        LayerKind(tensors[at], _linears(layers[at]), _expert_parameters(layers[at]) * bool(experts), each)
        for at, each in zip(firsts, measured, strict=True)
    )
    outside = [
        (name, size) for name, size in tensor_sizes(model).items() if not name.startswith(f"{parts.stack}.")
    ]
    before = next(at for at, name in enumerate(tensor_sizes(model)) if name.startswith(f"{parts.stack}."))
    table, head = (model.get_submodule(name) for name in (parts.embedding, parts.head))
    heads = _stated(config, "num_attention_heads") or 1
    return SurveyedShape(
        family,
        hidden=head.in_features,
        intermediate=_mlp_width(config, head.in_features, per_token),
        layers=len(layers),
        heads=heads,
        kv_heads=_kv_heads(config) or heads,
        head_dim=_stated(config, "head_dim") or head.in_features // heads,
        vocab=head.out_features,
        tied=head.weight is table.weight,
        class_name=type(model).__name__,
        **vars(parts),
        **vars(recipe),
        attention_capped=bool(getattr(config, "attn_logit_softcapping", None)),
        experts=experts,
        experts_per_token=per_token,
        windows=_windows(config, len(layers)),
        latent=config.kv_lora_rank + config.qk_rope_head_dim if getattr(config, "kv_lora_rank", 0) else 0,
        before=dict(outside[:before]),
        after=dict(outside[before:]),
        kinds=kinds,
        order=tuple(firsts.index(tensors.index(each)) for each in tensors),
    )


def _check_parameters(model: nn.Module, parts: Parts) -> None:
    """Refuse the parameters that FSDP2 cannot shard a layer at a time."""
    unique = dict(model.named_parameters())
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name not in unique and name != f"{parts.head}.weight":
            raise InputError(f"it shares {name} between modules")
        if re.search(
            r"experts\.(\w*_)?\d+\.", name
        ):  # ranks would hang where one gets no token, and no gradient
            raise InputError("its experts are separate modules, and not stacked")
        if parameter.dim() == 0:
            raise InputError(f"its parameter {name} is a scalar, which cannot be sharded")


def _stated(config: Any, *names: str) -> int:
    """The first of these fields that is a number, or 0. Of a field that varies by layer, the usual value."""
    values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
    return next((each for each in values if type(each) is int and each), 0)


def _linears(layer: nn.Module) -> dict[str, tuple[int, int]]:
    """The modules that only multiply by a matrix. A router may subclass ``nn.Linear``, and does more.

    Mamba's mixer hands two of its matrices straight to its kernel, which would bypass an adapter.
    """
    mixers = [each for each in layer.modules() if hasattr(each, "A_log") and hasattr(each, "D")]
    bypassed = {getattr(mixer, name, None) for mixer in mixers for name in ("dt_proj", "out_proj")}
    return {
        name: (module.nf, module.nx)
        if isinstance(module, Conv1D)
        else (module.out_features, module.in_features)
        for name, module in layer.named_modules()
        if _only_multiplies(module) and module not in bypassed
    }


def _only_multiplies(module: nn.Module) -> bool:
    kind = type(module)
    return kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__ == "FalconLinear"


def _expert_parameters(layer: nn.Module) -> int:
    return sum(each.numel() for name, each in layer.named_parameters() if "experts" in name.split("."))


def _expert_counts(config: Any, model: nn.Module) -> tuple[int, int]:
    """How many experts a layer has, and how many a token goes to. Both are 0 if either is not stated."""
    per_token = _stated(config, *_EXPERTS_PER_TOKEN)
    experts = next((each for name, each in model.named_modules() if name.endswith(".experts")), None)
    count = getattr(experts, "num_experts", 0)
    return (count, min(count, per_token)) if count and per_token else (0, 0)


def _mlp_width(config: Any, hidden: int, experts_per_token: int) -> int:
    names = (*["moe_intermediate_size"] * bool(experts_per_token), "intermediate_size", "ffn_dim", "n_inner")
    return (_stated(config, *names) or 4 * hidden) * max(1, experts_per_token)


def _kv_heads(config: Any) -> int:
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        return 1
    return _stated(config, "num_key_value_heads", "num_kv_heads")


def _windows(config: Any, layers: int) -> tuple[int, ...]:
    if not _stated(config, "num_attention_heads"):
        return ()
    window = _stated(config, "sliding_window")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    attending = [kind for kind in kinds if ("attention" in kind or "hybrid" in kind) and "linear" not in kind]
    return tuple(window * ("sliding" in kind) for kind in attending)
