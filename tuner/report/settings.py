"""The settings to copy into the user's job so that it resolves to exactly ``best.yaml``.

The changed knobs are not enough. A key that follows a changed one, by default or through a ``${...}``
reference, would move with it. So such keys are copied too, at the values that were measured.
"""

import shlex
from collections.abc import Mapping
from typing import Any

from trainer.config.defaults import FOLLOWS
from trainer.config.interpolation import escaped
from trainer.config.keys import FIELDS, nest
from trainer.config.sources import hydra_literal
from trainer.config.yamlfile import dump_yaml
from trainer.specs.phases import BATCHING_KEYS, Phase
from tuner.records import StudyRecord, Value

_SWITCH_OF_SIZE = {size: switch for switch, _, size in BATCHING_KEYS.values()}


def held_settings(study: StudyRecord, changed: Mapping[str, Any]) -> dict[str, Any]:
    """The unchanged keys that could move with the changed ones, and the values that they must keep."""
    job = study.job
    before = [job.value(key) for key in changed]
    held = {
        follower: job.value(follower)
        for follower, leader in FOLLOWS.items()
        if leader in changed and job.value(follower) == job.value(leader)
    }
    # A study that does not say which keys were references holds each key that looks like one.
    for key in study.source.references if study.source else FIELDS:
        value = job.value(key)
        if isinstance(value, dict):
            held |= {key: part} if (part := _part_made_from(value, before)) else {}
        elif key != "format_version" and _made_from(value, before):
            held[key] = value
        elif key in _SWITCH_OF_SIZE and value is not None and changed.keys() & _SWITCH_OF_SIZE:
            held[key] = value  # it may have been written as a size over all GPUs, and divided
    # Unless it is set, a pass's switch follows whether the pass has a micro-batch size.
    switches = [switch for size, switch in _SWITCH_OF_SIZE.items() if size in changed or size in held]
    critic_switch = BATCHING_KEYS[Phase.UPDATE_CRITIC][0]
    if critic_switch in (*changed, *held, *switches):
        switches.append(BATCHING_KEYS[Phase.VALUES][0])
    held |= {switch: job.value(switch) for switch in switches}
    return {key: value for key, value in held.items() if key not in changed}


def as_yaml(study: StudyRecord, settings: Mapping[str, Any]) -> str:
    """YAML to merge into the job's file. A key is set under each name that the file has for it."""
    spellings = study.source.spellings if study.source else {}
    spelt = {name: value for key, value in settings.items() for name in spellings.get(key, [key])}
    return dump_yaml(nest(escaped(spelt)))


def as_overrides(settings: Mapping[str, Any]) -> str:
    """Arguments to append to the job's command, quoted for a shell."""
    return shlex.join(f"{key}={hydra_literal(escaped(value))}" for key, value in settings.items())


def _made_from(value: Any, sources: list[Value]) -> bool:
    """Whether a reference to one of these values could have given this value, or a part of its text."""
    if isinstance(value, list | tuple):
        return any(_made_from(item, sources) for item in value)
    if isinstance(value, str):
        return any(str(source).removesuffix(".0").lower() in value.lower() for source in sources)
    return any(value == source and isinstance(value, bool) == isinstance(source, bool) for source in sources)


def _part_made_from(mapping: dict[str, Any], sources: list[Value]) -> dict[str, Any]:
    """The entries that could refer to these values. Text is left out, since it may be a credential."""
    part: dict[str, Any] = {}
    for name, item in mapping.items():
        if isinstance(item, dict):
            part |= {name: inner} if (inner := _part_made_from(item, sources)) else {}
        elif _is_plain(item) and _made_from(item, sources):
            part[name] = item
    return part


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else not isinstance(value, str | dict)
