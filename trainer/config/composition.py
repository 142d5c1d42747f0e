"""Which files make up a job that has a Hydra defaults list, in which order, and under which keys.

Hydra works that out. The files themselves are read as any job file is, with the same checks and limits.
"""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.verl.config_files import CONFIG_FOLDER, MAIN_CONFIG, stand_in
from trainer.config.yamlfile import read_keys, read_text
from trainer.errors import InputError

MAX_INCLUDES = 200
_SUFFIXES = (".yaml", ".yml")
_PACKAGE_HEADER = re.compile(r"^#[ \t]*@package[ \t]+(\S+)", re.MULTILINE)


class Part(NamedTuple):
    """One file's keys, and the section that they go under."""

    file: Path | None  # none for a stand-in for one of verl's files
    package: str | None
    tree: dict[str, Any]


@dataclass
class Composition:
    """A job's files. A key in a later part replaces the same key in an earlier one."""

    primary: Path | None = None
    parts: list[Part] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)  # those that set keys, rather than choose files
    notes: list[str] = field(default_factory=list)


def compose(name: str, folders: Sequence[Path], overrides: Sequence[str]) -> Composition:
    """Follow the defaults list of the config with this name, which is looked for in these folders."""
    files = _ConfigFiles(folders)
    if (primary := files.part(name)) is None:
        raise InputError(
            f"--config-name={name}: there is no such YAML file in {files.places()}. "
            "A relative --config-path starts from the working directory."
        )
    if primary.file and not primary.tree:
        raise InputError(f"{primary.file} is empty.")
    files.primary = primary.file
    parsed = {argument: override for argument in overrides if (override := _parsed(argument))}
    try:
        files.folders += _search_path(primary.tree, list(parsed.values()))
        with warnings.catch_warnings(action="ignore"):  # of changes between Hydra's versions
            found = create_defaults_list(files, name, list(parsed.values()), False, skip_missing=False)
    except MissingConfigException as error:
        missing = f"needs {error.missing_cfg_file}, and there is no such YAML file in {files.places()}"
        raise InputError(f"The defaults list of {primary.file or name} {missing}.") from error
    except (HydraException, OmegaConfBaseException, ValueError, AssertionError) as error:
        reason = " ".join(str(error).split()).rstrip(".") or "an entry is malformed"
        raise InputError(f"Cannot follow the defaults list of {primary.file or name}: {reason}.") from error
    parts = [
        part._replace(package=entry.package if part.file else None)
        for entry in found.defaults
        if (part := files.part(str(entry.config_path)))
    ]
    choices = {argument for argument, each in parsed.items() if each not in found.config_overrides}
    kept = [argument for argument in overrides if argument not in choices]
    return Composition(primary.file, parts, kept, list(files.notes()))


class _ConfigFiles(ConfigRepository):
    """Shows Hydra the defaults lists of the files in some folders, and of stand-ins for verl's."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.sources, self.folders = [], list(folders)
        self.primary: Path | None = None
        self._parts: dict[str, Part | None] = {}
        self._loads = 0

    def part(self, name: str) -> Part | None:
        if name not in self._parts:
            self._parts[name] = self._find(name)
        return self._parts[name]

    def places(self) -> str:
        return " or ".join(dict.fromkeys(str(folder.absolute()) for folder in self.folders))

    def notes(self) -> Iterator[str]:
        for folder in filter(_is_verls_own, self.folders):
            if os.path.isfile(file := folder / f"{MAIN_CONFIG}.yaml"):  # noqa: PTH113 (never raises)
                yield f"verl's own files, such as {file}, are not read: the defaults are this trainer's."

    def load_config(self, config_path: str) -> ConfigResult | None:
        self._loads += 1
        if self._loads > 2 * MAX_INCLUDES:  # Hydra asks twice for each
            raise ValueError(f"it includes itself, or more than the limit of {MAX_INCLUDES} files")
        if (part := self.part(config_path)) is None:
            return None
        entries = part.tree.get("defaults") or []
        if not isinstance(entries, list):
            raise ValueError(f"in {part.file}, defaults must be a list")
        # Hydra's own groups choose its logging and its launcher, which have no effect here.
        entries = [entry for entry in entries if not re.search(r"(?<![\w/])/?hydra/", str(entry))]
        defaults = self._create_defaults_list(config_path, OmegaConf.create(entries))
        return ConfigResult("job", str(part.file), OmegaConf.create(), {"package": part.package}, defaults)

    def config_exists(self, config_path: str) -> bool:
        return self.part(config_path) is not None

    def group_exists(self, config_path: str) -> bool:
        own = (folder for folder in self.folders if not _is_verls_own(folder))
        return any(os.path.isdir(folder / config_path) for folder in own)  # noqa: PTH112 (never raises)

    def _find(self, name: str) -> Part | None:
        """A file of the user's, or else a stand-in. verl's own files are never read."""
        names = [name] if name.endswith(_SUFFIXES) else [name + suffix for suffix in _SUFFIXES]
        substitute = stand_in(re.sub(r"\.ya?ml$", "", name))
        folders = [folder for folder in self.folders if substitute is None or not _is_verls_own(folder)]
        for file in (folder / each for folder in folders for each in (*names, name)):
            # A job that is itself called ppo_trainer.yaml can still extend verl's.
            is_the_job = substitute is not None and file == self.primary
            if os.path.isfile(file) and not is_the_job:  # noqa: PTH113 (never raises)
                tree, header = read_keys(file) or {}, _PACKAGE_HEADER.search(read_text(file))
                return Part(file, header[1] if header else None, tree)
        return None if substitute is None else Part(None, None, substitute)


def _is_verls_own(folder: Path) -> bool:
    return folder.absolute().parts[-len(CONFIG_FOLDER) :] == CONFIG_FOLDER


def _parsed(argument: str) -> Override | None:
    """The override, if it could choose a file or a folder. A fault in it is reported later."""
    if re.match(r"[+~]*([\w/-]+(@[\w.]*)?(=[^{]*)?|hydra\.searchpath=[^{]*)$", argument):
        with suppress(HydraException, RecursionError):
            override = OverridesParser.create().parse_override(argument)
            return None if override.is_sweep_override() else override
    return None


def _search_path(tree: dict[str, Any], overrides: Sequence[Override]) -> Iterator[Path]:
    """The folders of ``hydra.searchpath``. A package is looked for in the working directory, not imported."""
    settings = tree.get("hydra")
    entries = settings.get("searchpath") if isinstance(settings, dict) else tree.get("hydra.searchpath")
    for override in overrides:
        if override.key_or_group == "hydra.searchpath":
            entries = override.value()
    for entry in map(str, OmegaConf.create(entries if isinstance(entries, list) else [])):
        scheme, _, path = entry.rpartition("://")
        yield Path(path.replace(".", "/") if scheme == "pkg" else path)
