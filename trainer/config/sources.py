"""What the user wrote, in a file and as ``key=value`` arguments, as one table of dotted keys."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from trainer.config.algorithm import FILTER
from trainer.config.correction import CORRECTION
from trainer.config.hydra_flags import DIR, NAME, PATH, as_arguments, take_hydra_flags
from trainer.config.keys import SECTIONS, kind, lineage, nest
from trainer.config.reward_managers import OVERLONG
from trainer.config.schema import FORMAT_VERSION
from trainer.config.verl.config_files import MAIN_CONFIG
from trainer.config.verl.spellings import current_name, in_full
from trainer.config.yamlfile import MAX_DEPTH, read_keys
from trainer.errors import InputError

UNSET = "???"  # Hydra's mark for a value that has yet to be given
#: Text that can mean nothing else, but that Hydra wants quoted, such as ``~/data`` or ``lr=1e-6``.
_BARE_TEXT = re.compile(r"""(\+{0,2}[\w.]+)=([^\s,()\[\]{}'"\\]+)""")
#: The features that verl switches off if their whole section is null.
_OPTIONAL_SECTIONS = (FILTER, CORRECTION, OVERLONG, "reward.custom_reward_function")


@dataclass
class Written:
    """Keys as they were spelt, in the order in which they were last set."""

    file: Path | None = None  # the job's own, which may extend others
    values: dict[str, Any] = field(default_factory=dict)
    in_file: set[str] = field(default_factory=set)  # those that no argument replaced
    file_keys: list[str] = field(default_factory=list)  # all that the files have
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def read_files(self, file: Path | None, arguments: Sequence[str]) -> list[str]:
        """Add the keys of the job file, or of the one that Hydra's flags name, and of those it extends.

        Returns the arguments that are left: those that set keys.
        """
        flags, overrides = take_hydra_flags(arguments)
        if file and flags.keys() & {NAME, PATH}:
            raise InputError(f"Give either the job file {file}, or {NAME} and {PATH}.")
        further = [Path(flags[DIR])] if DIR in flags else []
        if file:
            if (tree := read_keys(file)) is None:
                raise InputError(f"{file} is empty.")
            self.file = file
            if "defaults" not in tree:
                self._read_tree(file, "", tree)
                return overrides
            overrides = self._compose(file.name, [file.parent, *further], overrides)
            if self.file is None:
                raise InputError(
                    f"{file} holds verl's own defaults, which are never read. Give what you changed in it "
                    "as arguments, or copy its whole folder to another place and name the copy."
                )
            return overrides
        if not flags:
            return overrides
        name = Path(flags.get(NAME, MAIN_CONFIG))
        folder, name = (name.parent, Path(name.name)) if name.is_absolute() else (flags.get(PATH, "."), name)
        folders = [Path(os.path.expanduser(each)) for each in (folder, *further)]  # noqa: PTH111 (never raises)
        overrides = self._compose(str(name), folders, overrides)
        if PATH in flags and self.file is None and name.stem == MAIN_CONFIG:
            self.notes.append(f"{name} stands for this trainer's defaults, not for a file in {folder}.")
        return overrides

    def _compose(self, name: str, folders: Sequence[Path], overrides: list[str]) -> list[str]:
        from trainer.config.composition import compose  # Hydra is slow to import

        try:
            composition = compose(name, folders, overrides)
        except InputError as error:  # the overrides may have faults of their own
            self.problems.append(str(error))
            return overrides
        self.file = composition.primary
        self.notes += composition.notes
        for file, package, tree in composition.parts:
            own = {key: value for key, value in tree.items() if key != "defaults"}
            self._read_tree(file, f"{package}." if package else "", own)
        return composition.overrides

    def _read_tree(self, file: Path | None, prefix: str, tree: dict[str, Any]) -> None:
        version = tree.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{file} has format_version {version}, and this version of tuner reads up to "
                f"{FORMAT_VERSION}. It was written by a newer one: upgrade tuner."
            )
        seen: dict[str, Any] = {}
        found = [leaf for name, branch in tree.items() for leaf in leaves(f"{prefix}{name}", branch)]
        for key, value in self._after_null_sections(found):
            if seen.setdefault(key, value) != value and not isinstance(value, dict):
                self.problems.append(f"{key} is set twice in {file}: to {seen[key]} and to {value}.")
            if value != UNSET or key not in self.values:
                self._set(key, value)
            self.in_file.add(key)
            self.file_keys.append(key)

    def read_argument(self, argument: str) -> None:
        """Apply one override in Hydra's grammar."""
        try:
            key, value, delete = _parse(argument)
        except ValueError as error:
            self.problems.append(f"{argument[:200]}: {error}")
            return
        if delete:
            self._delete(key)
            return
        for leaf, its_value in self._after_null_sections(list(leaves(key, value))):
            self._set(leaf, its_value)
            self.in_file.discard(leaf)

    def read_flag(self, key: str, value: str | int | None) -> None:
        """Apply a flag such as ``--gpus``, which wins over the file and the overrides."""
        if value is None:
            return
        if key not in self.in_file and self.values.get(key, value) != value:
            self.notes.append(f"{key}={self.values[key]} gives way to the flag's value, {value}.")
        self._set(key, value)
        self.in_file.discard(key)

    def _after_null_sections(self, found: Sequence[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """Forget what was set earlier in each section that is null among these keys, and return the rest."""
        null = {key for key, value in found if _switches_off(key, value)}
        for section in null:
            self._delete(section)
        return [(key, value) for key, value in found if key not in null]

    def _set(self, key: str, value: Any) -> None:
        self.values[key] = _merged(self.values.pop(key, None), value)

    def _delete(self, key: str) -> None:
        name = current_name(key)
        self.values = {k: v for k, v in self.values.items() if name not in lineage(current_name(k))}
        root = _open_mapping(in_full(key))
        if root in self.values:
            *parents, leaf = in_full(key).removeprefix(f"{root}.").split(".")
            node = self.values[root]
            for parent in parents:
                node = node.get(parent) if isinstance(node, dict) else None
            if isinstance(node, dict):
                node.pop(leaf, None)


def split_arguments(arguments: Sequence[str]) -> tuple[Path | None, list[str]]:
    """A command's job file, if it names one, and its overrides. Hydra's flags stay among those."""

    def is_file(argument: str) -> bool:
        if argument.lower().endswith((".yaml", ".yml")) and "/" in argument.partition("=")[0]:
            return True
        return "=" not in argument and not argument.startswith("~")

    flags, arguments = take_hydra_flags(arguments)
    arguments = [argument for argument in arguments if argument.strip()]  # an empty "$EXTRA" in a script
    files = [argument for argument in arguments if is_file(argument)]
    if len(files) > 1:
        raise InputError(f"Give one job file at most, and write keys as key=value. Got: {', '.join(files)}.")
    overrides = [argument for argument in arguments if argument not in files]
    return Path(files[0]) if files else None, [*as_arguments(flags), *overrides]


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A nested value as dotted keys. A mapping that is passed through to a library stays whole."""
    if key.count(".") >= MAX_DEPTH:
        raise InputError(f"The key {key[:60]}... is nested deeper than the limit of {MAX_DEPTH} levels.")
    key = in_full(key)
    if root := _open_mapping(key):
        yield root, value if root == key else nest({key.removeprefix(f"{root}."): value})
    elif isinstance(value, dict) and value:
        for name, branch in value.items():
            yield from leaves(f"{key}.{name}", branch)
    elif _switches_off(key, value) or not (current_name(key) in SECTIONS and value in (None, {})):
        yield key, value


def hydra_literal(value: Any) -> str:
    """A value in Hydra's override grammar. A ``${`` in it stays live unless it is escaped already."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(hydra_literal, value))}]"
    if isinstance(value, dict):
        names = [re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", str(name)) for name in value]
        return "{" + ",".join(map("{}:{}".format, names, map(hydra_literal, value.values()))) + "}"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    keyword = value.lower() in ("true", "false", "null", "inf", "nan")
    if re.fullmatch(r"[A-Za-z_/][\w./+-]*", value, re.ASCII) and not keyword:
        return value
    return '"' + re.sub(r'(\\*)("|\Z)', lambda m: m[1] * 2 + m[2].replace('"', '\\"'), value) + '"'


def _switches_off(key: str, value: Any) -> bool:
    return value is None and current_name(key) in _OPTIONAL_SECTIONS


def _open_mapping(key: str) -> str | None:
    return next((above for above in lineage(key) if kind(current_name(above)) is dict), None)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merged(old.get(name), value) for name, value in new.items()}
    return new


def _parse(argument: str) -> tuple[str, Any, bool]:
    """An override's key, its value, and whether it deletes the key."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    depths = accumulate((character in "[{") - (character in "]}") for character in argument)
    if argument.partition("=")[0].count(".") + max(depths, default=0) >= MAX_DEPTH:
        raise ValueError(f"this is nested deeper than the limit of {MAX_DEPTH} levels.")
    quoting = "Quote a value that has commas, brackets or other signs: \"key='a,b'\"."
    try:
        override = OverridesParser.create().parse_override(argument)
    except (HydraException, RecursionError) as error:
        if (bare := _BARE_TEXT.fullmatch(argument)) and argument.isprintable():
            return bare[1].lstrip("+"), bare[2], False
        raise ValueError(f"this is not an override in Hydra's grammar. {quoting}") from error
    if override.is_sweep_override():
        raise ValueError(f"this is a sweep, and a key takes one value. Write a list as [a,b]. {quoting}")
    key, value = override.get_key_element().lstrip("+~"), override.value()
    key = re.sub("^hydra/", "hydra.", key)  # a choice of Hydra's own, such as its logging
    if kind(current_name(key)) is str and isinstance(value, int | float):
        value = argument.partition("=")[2].strip()  # a name such as 1.10 stays as it was typed
    return key, value, override.is_delete()
