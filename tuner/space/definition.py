"""A search space as its YAML file states it, before it meets a job."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import Field, ValidationError, field_validator

from trainer.config.keys import FIELDS, nearest_key
from trainer.config.rehearsal import LogNormal
from trainer.config.schema import Config
from trainer.config.section import Section
from trainer.config.verl.spellings import current_name
from trainer.config.yamlfile import read_yaml
from trainer.errors import InputError
from tuner.space.declaration import Value
from tuner.space.knobs import KNOBS

#: The fraction of a GPU that is kept free by default, for fragmentation and for other processes.
HEADROOM = 0.05
MAX_VALUES = 64  # of one knob
_RANGE_FIELDS = {"min", "max"}
_CONSTANTS = {**yaml.SafeLoader.bool_values, "null": None, "~": None}


@dataclass(frozen=True)
class Range:
    """A knob's automatic grid, cut or extended to these ends."""

    low: float | None
    high: float | None


Choice = Literal["auto", "keep"] | Range | tuple[Value, ...]


class Settings(Section):
    """What a space file says beside its knobs."""

    headroom: float | str = f"{HEADROOM:.0%}"  # a percentage of the GPU, or GiB
    response_length: LogNormal | None = None
    #: With ``verl``, trials run without the fast paths that verl lacks, and a config must also fit there.
    tune_for: Literal["tuner", "verl"] = "tuner"
    finalists: int = Field(1, ge=1, le=8)
    rounds: int | None = Field(None, ge=2, le=100)  # None: until the gain is clear
    patience: int = Field(1, ge=0)  # trials in a row with no gain after which the search is strict

    @field_validator("headroom")
    @classmethod
    def _percentage_or_size(cls, value: float | str) -> float | str:
        if isinstance(value, str) and not re.fullmatch(r"\d{1,2}(\.\d+)? ?%", value):
            raise ValueError("give a percentage of the GPU, such as 5%, or a number of GiB")
        if not isinstance(value, str) and value < 0:
            raise ValueError("it cannot be negative")
        return value

    @field_validator("response_length")
    @classmethod
    def _sane_spread(cls, value: LogNormal | None) -> LogNormal | None:
        if value and not 0 <= value.sigma <= 10:
            raise ValueError("sigma must be from 0 to 10")
        return value

    def headroom_gib(self, gpu_gib: float) -> float:
        if isinstance(self.headroom, str):
            return gpu_gib * float(self.headroom.rstrip("%")) / 100
        return self.headroom


@dataclass(frozen=True)
class Definition:
    """A space file, merged with the shipped space that it extends."""

    name: str
    settings: Settings = field(default_factory=Settings)
    choices: dict[str, Choice] = field(default_factory=dict)
    implied: frozenset[str] = frozenset()  # of ``choices``: switches that no file named
    #: What the user chose: the shipped space under ``extends``, and each key or setting in their file.
    stated: dict[str, Any] = field(default_factory=dict)


def shipped_spaces() -> dict[str, Path]:
    """The files of the spaces that come with tuner, by name."""
    folder = Path(__file__).with_name("shipped")
    if not folder.is_dir():  # a checkout
        folder = Path(__file__).parents[2] / "search_spaces"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def load_definition(name: str) -> Definition:
    """Read a shipped space by its name, or else the user's file at this path."""
    shipped = shipped_spaces()
    file = shipped.get(name, Path(name).expanduser())
    if not file.exists():
        raise InputError(f"The space {name} is neither a file nor one of {', '.join(shipped)}.")
    fields = _unquoted(read_yaml(file))
    if not isinstance(fields, dict):
        raise InputError(f"The space {file} must be a mapping, with `knobs`, `extends` or both.")
    parent, knobs = fields.pop("extends", None), fields.pop("knobs", None) or {}
    if parent is not None and parent not in list(shipped):
        raise InputError(f"{file}: extends must be one of {', '.join(shipped)}, not {parent!r}.")
    if not isinstance(knobs, dict):
        raise InputError(f"{file}: knobs must map config keys to their values.")
    base = load_definition(parent) if parent else Definition("")
    problems: list[str] = []
    settings = _settings(base.settings, fields, problems)
    choices = _choices(knobs, problems)
    if not (parent or knobs):
        problems.append("It has no knobs. List some under `knobs`, or add `extends: default`.")
    if problems:
        raise InputError("\n  ".join([f"The space {file} cannot be used:", *problems]))
    switches = _implied_switches(choices)
    implied = frozenset((base.implied | set(switches)) - set(choices))
    given = {setting: getattr(settings, setting) for setting in fields}
    stated = {"extends": name} if name in shipped else {"extends": parent, **given, **choices}
    return Definition(file.stem, settings, base.choices | switches | choices, implied, stated)


def _unquoted(value: Any) -> Any:
    """Read quoted numbers, booleans and nulls as themselves. No field of a space takes one as text."""
    if isinstance(value, dict):
        return {name: _unquoted(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return _CONSTANTS.get(value.strip().lower(), value.strip())


def _settings(base: Settings, fields: dict[Any, Any], problems: list[str]) -> Settings:
    known = ["extends", "knobs", *Settings.model_fields]
    for name in [name for name in fields if name not in known]:
        del fields[name]
        problems.append(f"{name} is not one of {', '.join(known)}. Config keys go under `knobs`.")
    try:
        return Settings.model_validate(base.model_dump() | fields)
    except ValidationError as error:
        problems += [f"{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.errors()]
        return base


def _choices(knobs: dict[Any, Any], problems: list[str]) -> dict[str, Choice]:
    choices: dict[str, Choice] = {}
    for written, stated in _flat(knobs):
        key = current_name(written)
        if key in choices:
            problems.append(f"{key} is given twice.")
        elif key in KNOBS:
            try:
                choices[key] = _choice(key, stated)
            except ValueError as error:
                problems.append(f"{key}: {error}.")
        elif key in FIELDS:
            problems.append(f"{key} is not a speed knob: a search never changes what is trained.")
        else:
            problems.append(f"{written} is not a knob. The nearest is {nearest_key(key, KNOBS)}.")
    return choices


def _flat(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and current_name(key) not in FIELDS and set(value) - _RANGE_FIELDS:
            yield from _flat(value, f"{key}.")
        else:
            yield key, value


def _choice(key: str, stated: Any) -> Choice:
    if stated in ("auto", "keep"):
        return "auto" if stated == "auto" else "keep"
    if isinstance(stated, dict):
        return _range(key, stated)
    listed = stated if isinstance(stated, list) else [stated]
    if not 1 <= len(listed) <= MAX_VALUES:
        raise ValueError(f"list from 1 to {MAX_VALUES} values")
    return tuple(sorted({_checked(key, value) for value in listed}))


def _range(key: str, stated: dict[Any, Any]) -> Range:
    if not stated or set(stated) - _RANGE_FIELDS:
        raise ValueError("a range has min, max or both")
    if isinstance(FIELDS[key].default, bool):
        raise ValueError("a switch has no range; give true, false or auto")
    low, high = (_checked(key, stated[end]) if end in stated else None for end in ("min", "max"))
    if low is not None and high is not None and low > high:
        raise ValueError(f"min {low} is above max {high}")
    return Range(low, high)


def _checked(key: str, value: Any) -> float:
    """The value as the config would hold it."""
    switch = isinstance(FIELDS[key].default, bool)
    if not isinstance(value, int | float) or isinstance(value, bool) != switch:
        wanted = "true, false" if switch else "a number, a list, {min, max}"
        raise ValueError(f"{value!r} is not {wanted}, auto or keep")
    try:
        return Config().with_values({key: value}).value(key)
    except ValidationError as error:
        raise ValueError(f"{value!r} is not allowed: {error.errors()[0]['msg']}") from error


def _implied_switches(choices: dict[str, Choice]) -> dict[str, Choice]:
    """The switches that the named knobs need. Otherwise the search could switch a pinned knob off."""
    wanted: dict[str, set[bool]] = {}
    for key, choice in choices.items():
        if choice != "keep" and (condition := KNOBS[key].only_if):
            wanted.setdefault(condition[0], set()).add(condition[1])
    return {switch: tuple(sorted(states)) for switch, states in wanted.items()}
