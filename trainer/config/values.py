"""Check each value against its key's type and bounds."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from trainer.config.keys import DEFAULTS, FIELDS, kind, lineage, nest, nullable
from trainer.config.schema import Config

#: Keys for which verl takes null to mean the default.
_NULL_IS_DEFAULT = (
    *("global_profiler.tool", ".lr_warmup_steps", ".min_lr_ratio", ".log_val_generations"),
    *(".lora_rank", ".lora_alpha"),
)
#: Keys that verl takes to be off when they are empty or false.
_EMPTY_IS_OFF = ("trainer.rollout_data_dir", "trainer.validation_data_dir", "trainer.resume_from_path")


def shown(value: Any, width: int = 80) -> str:
    """A value as the user would write it, cut to a length that suits a message."""
    text = (
        value
        if isinstance(value, str) and value.strip()
        else json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
    )
    return text if len(text) <= width else text[: width - 3] + "..."


def check_values(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The good values in the schema's own types, and for each of the others ``=value: what is wrong``."""
    tidy = {key: _tidy(key, value) for key, value in values.items()}
    faults = {key: "give a number" for key, value in tidy.items() if _flag_for_number(key, value)}
    try:
        Config.model_validate(nest(tidy))
    except ValidationError as error:
        for found in error.errors():
            key = next(above for above in lineage(".".join(map(str, found["loc"]))) if above in FIELDS)
            faults.setdefault(key, _reason(found))
    config = Config.model_validate(nest({key: value for key, value in tidy.items() if key not in faults}))
    good = {key: config.value(key) for key in tidy if key not in faults}
    return good, {key: f"={shown(values[key])}: {reason}." for key, reason in faults.items()}


def _tidy(key: str, value: Any) -> Any:
    """Accept the forms that verl accepts: one item for a list, a number for a name, null for nothing."""
    wanted = kind(key)
    if value is None and (wanted in (tuple, dict) or key.endswith(_NULL_IS_DEFAULT)):
        return DEFAULTS[key]
    if (value == "None" and nullable(key)) or (key in _EMPTY_IS_OFF and str(value).lower() in ("", "false")):
        return None
    if wanted is tuple and not isinstance(value, list | tuple):
        return [value]
    if wanted is str and type(value) is int:
        return str(value)
    return value


def _flag_for_number(key: str, value: Any) -> bool:
    return isinstance(value, bool) and kind(key) in (int, float)


def _reason(error: Mapping[str, Any]) -> str:
    if error["input"] is None:
        return "give it a value, or leave the key out"
    if error["type"] == "string_pattern_mismatch":
        return "it is empty (was a shell variable unset?)"
    if error["type"] == "string_type" and isinstance(error["input"], bool | float):
        return "give text; put it in quotes"
    if error["type"] == "missing":
        return "the list is too short"
    message = error["msg"].removeprefix("Value error, ").partition(", unable to")[0]
    return message.replace("Input should", "it should").replace("Tuple should", "the list should")
