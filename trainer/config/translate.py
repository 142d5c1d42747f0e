"""From the keys as they were written to checked values under the schema's keys."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from trainer.config.keys import (
    ACTOR,
    DEFAULTS,
    FIELDS,
    MODEL,
    REWARD_ARGUMENTS,
    ROLLOUT,
    SECTIONS,
    lineage,
    nearest_key,
)
from trainer.config.reward_managers import MANAGER, MANAGER_SETTINGS
from trainer.config.roles import estimator_spec
from trainer.config.schema import Config
from trainer.config.sources import UNSET, leaves
from trainer.config.values import check_values, shown
from trainer.config.verl.older_forms import Named, restate
from trainer.config.verl.spellings import GLOBAL_SIZES, current_name
from trainer.config.verl.verdicts import JUDGED, OTHER_LOGGERS, judged_as, refusal

_MOST_SUGGESTIONS = 40  # finding the nearest key is slow


@dataclass
class Given:
    """The user's keys, sorted into those that are used, those that are ignored and those that are wrong."""

    values: dict[str, Any] = field(default_factory=dict)  # under the schema's keys and GLOBAL_SIZES
    ignored: dict[str, Any] = field(default_factory=dict)  # keys that have no effect here
    shortened: dict[str, Any] = field(default_factory=dict)  # lists as given, of which only a part is used
    faults: dict[str, str] = field(default_factory=dict)  # what is wrong with each bad key
    notes: list[str] = field(default_factory=list)


def translate(written: Mapping[str, Any], in_file: Set[str]) -> Given:
    """Give each written key its current name, and check its value."""
    given = Given()
    named = _by_current_name(written, in_file, given.faults)
    restate(named)
    for key, (spelt, value) in named.items():
        if key in FIELDS or key in GLOBAL_SIZES:
            given.values[key] = value
        elif not judged_as(key):
            given.faults[key] = _unknown(spelt, key, suggest=len(given.faults) < _MOST_SUGGESTIONS)
        elif reason := refusal(key, value):
            given.faults[key] = f"{spelt}={shown(value)}: {reason}"
        else:
            given.ignored[key] = value
    _replace_stand_ins(given)
    _check(given)
    return given


def disagreements(ignored: Mapping[str, Any], config: Config) -> list[str]:
    """Problems with the keys that can be ignored only while they agree with the job."""
    found = []
    estimator = config.algorithm.adv_estimator
    has_critic = estimator_spec(config).needs_critic
    if (enable := ignored.get("critic.enable")) not in (None, has_critic):
        found.append(
            f"critic.enable={shown(enable)} contradicts algorithm.adv_estimator={estimator}, "
            f"which {'needs a' if has_critic else 'has no'} critic."
        )
    length, longest = ignored.get(f"{ROLLOUT}.max_model_len"), config.max_sequence_length
    if length is not None and not (isinstance(length, int | float) and length >= longest):
        found.append(
            f"{ROLLOUT}.max_model_len={shown(length)} must be at least "
            f"data.max_prompt_length + data.max_response_length = {longest}."
        )
    for section in (MODEL, "critic.model"):
        if (names := ignored.get(f"{section}.target_parameters")) and config.value(section).uses_lora:
            found.append(
                f"{section}.target_parameters={shown(names)}: LoRA is supported only on linear modules."
            )
    return found


def _by_current_name(written: Mapping[str, Any], in_file: Set[str], faults: dict[str, str]) -> Named:
    """Each key's spelling and value. The last one wins, but a file's order decides nothing."""
    found: Named = {}
    for spelt, value in (leaf for item in written.items() for leaf in leaves(*item)):
        key = current_name(spelt)
        if value == UNSET or (value is None and (key != spelt or key in SECTIONS)):
            continue
        if key in found and spelt in in_file:
            other, its_value = found[key]
            if value in (its_value, DEFAULTS.get(key)):
                continue
            if its_value not in (None, DEFAULTS.get(key)):
                faults[key] = f"{other}={shown(its_value)} and {spelt}={shown(value)} are one key. Keep one."
        elif key in found:
            faults.pop(key, None)
        found[key] = (spelt, value)
    return found


def _unknown(spelt: str, key: str, *, suggest: bool) -> str:
    spelt = shown(spelt, 200)
    if key in SECTIONS:
        example = next(known for known in FIELDS if key in lineage(known))
        return f"{spelt} is a section, not a key. Set a key under it, such as {example}."
    if key.startswith(f"{MANAGER_SETTINGS}.") and "overlong" not in key:
        return f"{spelt} is not a setting of this reward manager. The function's go under {REWARD_ARGUMENTS}."
    if key.endswith("ppo_mini_batch_size_per_gpu"):
        role = "critic" if key.startswith("critic.") else ACTOR
        return (
            f"{spelt} is not a key. It mixes up {role}.ppo_mini_batch_size (prompts in an optimizer step, "
            f"over all GPUs) and {role}.ppo_micro_batch_size_per_gpu (sequences in a pass on one GPU)."
        )
    hint = f" The nearest is {nearest_key(key, (*FIELDS, *JUDGED))}." if suggest else ""
    return f"{spelt} is not a key.{hint}"


def _replace_stand_ins(given: Given) -> None:
    """Values of verl's that something here stands in for."""
    values = given.values
    if older := [key for key, value in values.items() if key.endswith(".strategy") and value == "fsdp"]:
        values |= dict.fromkeys(older, "fsdp2")
        given.notes.append("strategy=fsdp runs as fsdp2.")
    if values.get(MANAGER) == "remote":
        values[MANAGER] = "naive"
        given.notes.append("The remote reward manager runs as naive, which also scores in other processes.")
    loggers = values.get("trainer.logger")
    loggers = loggers if isinstance(loggers, list) else [loggers]
    if others := [name for name in loggers if name in OTHER_LOGGERS]:
        given.shortened["trainer.logger"] = loggers
        values["trainer.logger"] = [name for name in loggers if name not in others]
        given.notes.append(f"trainer.logger: {', '.join(others)} left out. metrics.jsonl is always written.")


def _check(given: Given) -> None:
    sizes = {f"{key}_per_gpu": given.values.pop(key) for key in GLOBAL_SIZES if key in given.values}
    given.values, reasons = check_values(given.values)
    given.faults |= {key: key + reason for key, reason in reasons.items()}
    sizes, reasons = check_values(sizes)
    given.values |= {key.removesuffix("_per_gpu"): size for key, size in sizes.items() if size}
    given.faults |= {key: key.removesuffix("_per_gpu") + reason for key, reason in reasons.items()}
