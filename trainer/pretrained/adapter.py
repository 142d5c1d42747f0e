"""Which modules a LoRA adapter covers, from a job's keys or from a saved adapter's config.

Names are matched by peft's rules. peft itself imports torch, which planning a job must not.
"""

import json
import math
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from trainer.config.roles import RoleConfig
from trainer.config.schema import ALL_LINEAR, Model
from trainer.errors import InputError
from trainer.pretrained.files import read_fields
from trainer.specs.families import HEAD, Shape

ADAPTER_CONFIG = "adapter_config.json"
#: The files that may hold an adapter's weights. The first one that it has is used.
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
#: How many numbers of a weight are merged at once, which bounds the temporary memory.
MERGED_AT_ONCE = 1 << 22
#: The fields of peft's config that do not change what a saved adapter computes.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
    "ensure_weight_tying",
)

#: Names that a module's name equals or ends with, or a regular expression for the whole name.
Pattern = str | tuple[str, ...] | None


class _Settings(BaseModel, frozen=True, allow_inf_nan=False):
    """The fields of peft's ``LoraConfig`` that this trainer reads, with its defaults."""

    peft_type: Literal["LORA"] = "LORA"
    r: Annotated[PositiveInt, Field(strict=True)] = 8
    lora_alpha: PositiveInt | PositiveFloat = 8
    use_rslora: bool = False
    target_modules: str | tuple[str, ...]
    exclude_modules: Pattern = None
    lora_dropout: float = 0.0
    bias: Literal["none"] = "none"
    # peft's other ways to start an adapter also change the base model.
    init_lora_weights: bool | Literal["gaussian", "orthogonal", "eva"] = True


class AdapterSize(NamedTuple):
    """What the estimates of memory and time need of an adapter. Sums are over all its modules."""

    rank: int
    modules: int
    widths: int  # the sum of their input and output sizes
    weights: int  # the sum of the sizes of their frozen matrices
    largest: int  # of those matrices

    @property
    def parameters(self) -> int:
        return self.rank * self.widths


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter of one model: it adds ``scale × B × A`` to the weight of each of its modules."""

    rank: int
    alpha: float
    rank_stabilized: bool  # rsLoRA, which divides alpha by the square root of the rank
    modules: dict[str, tuple[int, int]]  # each one's output and input size, by its full name
    weights: Path | None  # the file that it starts from
    dropout: float  # what a saved adapter asks for; this trainer applies none

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)

    @cached_property
    def size(self) -> AdapterSize:
        sizes, widths = list(map(math.prod, self.modules.values())), sum(map(sum, self.modules.values()))
        return AdapterSize(self.rank, len(sizes), widths, sum(sizes), max(sizes))

    def peft_config(self, base_model: str) -> dict[str, Any]:
        """The content of ``adapter_config.json``. It has no field that an older peft would not know."""
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "use_rslora": self.rank_stabilized,
            "lora_dropout": 0.0,
            "bias": "none",
            "inference_mode": True,
            "target_modules": list(self.modules),
        }


class ParameterCounts(NamedTuple):
    """The weights that a role's passes run."""

    trained: int  # stored in fp32, with gradients and the optimizer's state
    frozen: int  # stored in the compute precision


def parameter_counts(role: RoleConfig, shape: Shape) -> ParameterCounts:
    """How many of the role's weights are trained, and how many are frozen. A scalar head is left out."""
    base, adapter = shape.parameters(language_head=role.head_chunk > 0), adapter_of(role.model, shape)
    if role.learner is None:
        return ParameterCounts(0, base)
    return ParameterCounts(adapter.size.parameters, base) if adapter else ParameterCounts(base, 0)


def adapter_of(model: Model, shape: Shape) -> Adapter | None:
    """The model's adapter, or None without LoRA. Raises ``InputError`` if it cannot be trained."""
    if model.lora_adapter_path:
        return _saved_adapter(model.lora_adapter_path, shape)
    if not model.lora_rank:
        return None
    return _new_adapter(model.lora_rank, model.lora_alpha, model.target_modules, model.exclude_modules, shape)


@lru_cache(maxsize=16)
def _new_adapter(rank: int, alpha: int, targets: Pattern, excluded: Pattern, shape: Shape) -> Adapter:
    linears = shape.linears()
    for target in targets if isinstance(targets, tuple) else ():
        if not any(_matches((target,), name) for name in _module_names(shape)):
            raise InputError(f"target_modules lists {target}, which the model lacks. {_choices(linears)}")
    assert targets is not None, "the rules refuse a job with none"
    settings = _Settings(r=rank, lora_alpha=alpha, target_modules=targets, exclude_modules=excluded)
    return _adapter(settings, shape, None)


@lru_cache(maxsize=16)
def _saved_adapter(path: str, shape: Shape) -> Adapter:
    folder = Path(path).expanduser()
    weights = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)
    if weights is None or not (folder / ADAPTER_CONFIG).is_file():
        raise InputError(
            f"lora_adapter_path={path} is not a folder with {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS[0]}."
        )
    fields = read_fields(folder / ADAPTER_CONFIG)
    known = (*_Settings.model_fields, *_HARMLESS)
    refused = {name for name, value in fields.items() if name not in known and _is_set(value)}
    try:
        settings = _Settings.model_validate(fields)
        if not refused:
            return _adapter(settings, shape, weights)
    except ValidationError as error:
        refused |= {str(found["loc"][0]) for found in error.errors()}
    except InputError as error:
        raise InputError(f"In {folder / ADAPTER_CONFIG}, {error}") from error
    listed = ", ".join(f"{name}={json.dumps(fields.get(name))}" for name in sorted(refused))
    raise InputError(f"Only plain LoRA can be trained here, and {folder / ADAPTER_CONFIG} has {listed}.")


def _is_set(value: Any) -> bool:
    return value is not None and value is not False and value not in ([], {})


def _adapter(settings: _Settings, shape: Shape, weights: Path | None) -> Adapter:
    linears, targets = shape.linears(), settings.target_modules
    every = isinstance(targets, str) and targets.lower() == ALL_LINEAR
    chosen = list(linears) if every else [name for name in _module_names(shape) if _matches(targets, name)]
    chosen = [name for name in chosen if not _matches(settings.exclude_modules, name)]
    if others := [name for name in chosen if name not in linears]:
        raise InputError(f"target_modules selects {others[0]}, which cannot have LoRA. {_choices(linears)}")
    if not chosen:
        raise InputError(f"target_modules and exclude_modules select no module. {_choices(linears)}")
    modules = {name: linears[name] for name in chosen}
    return Adapter(
        settings.r, settings.lora_alpha, settings.use_rslora, modules, weights, settings.lora_dropout
    )


def _module_names(shape: Shape) -> list[str]:
    """The modules that have weights. A tied head is a module too."""
    return list(dict.fromkeys([*(name.rpartition(".")[0] for name, _ in shape.tensors()), HEAD]))


def _matches(pattern: Pattern, name: str) -> bool:
    if not isinstance(pattern, str):
        return any(name == each or name.endswith(f".{each}") for each in pattern or ())
    try:
        return re.fullmatch(pattern, name) is not None
    except re.error as error:
        raise InputError(f"{pattern} is not a regular expression for a module's name: {error}.") from error


def _choices(linears: dict[str, tuple[int, int]]) -> str:
    names = ",".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
    return f"Give {ALL_LINEAR}, or a list in brackets from the layers' linear modules: [{names}]."
