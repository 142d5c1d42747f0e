"""A run's folder: which checkpoints it holds, and whose they are. Only rank 0 uses it."""

import errno
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trainer.checkpoint import contents
from trainer.checkpoint.contents import LATEST, MANIFEST
from trainer.checkpoint.resuming import check_identity
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.system.files import claim_folder, replace_file, unused_path
from trainer.units import GIB

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
#: What a manifest is renamed to while its checkpoint is being removed, so that half of one is never resumed.
_REMOVING = ".tuner-removing.json"
#: The whole content of a ``prometheus.json`` that a killed run left behind.
_OUR_TARGETS = re.compile(rb'\[\{"targets": \["[^"]+"\]\}\]')


class Counters(BaseModel):
    """One trained model's counters."""

    optimizer_steps: int
    rounds: int
    skipped: int


class Manifest(BaseModel):
    """All of a checkpoint but its tensors. The random state follows from ``step``."""

    format_version: int = FORMAT_VERSION
    step: int
    kl_coef: float
    progress: dict[str, Counters]
    identity: dict[str, Any]  # what a run must share with this one to go on from it
    untrained_prompts: int = 0  # that dynamic sampling drew; with ``step``, they give the data position
    recovery: bool = False  # kept only until there is a later checkpoint, or the run ends
    unreported: dict[str, Any] | None = None  # the step's metrics, if validating or logging it failed
    files: dict[str, int] | None = None  # the size of each file that was saved; the first release lacks it


def read_manifest(checkpoint: Path, name: str = MANIFEST) -> Manifest:
    """Read a checkpoint's ``checkpoint.json``. A damaged one, or one of a newer format, is an error."""
    file = checkpoint / name
    try:
        fields = json.loads(file.read_bytes())
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"The checkpoint {checkpoint} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade tuner."
            )
        return Manifest.model_validate(fields)
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint's {file}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged. Move its folder away to resume from the one before.") from error


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Turn a full or read-only disk into a message."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise RunError(
            f"Cannot write to {place}: {error.strerror or error}. Earlier checkpoints are intact."
            + (" Free some space, or choose another trainer.default_local_dir." if full else "")
        ) from error


class RunFolder:
    """The locked folder of one run, with its checkpoints.

    It deletes only files that a run saved. Anything else that is in the way moves to ``previous_N``.
    """

    def __init__(self, config: Config) -> None:
        self._settings = config.trainer
        self.path = Path(config.trainer.default_local_dir).expanduser()
        self._models: dict[int, dict[str, int]] = {}  # the files of this run's saves that have no manifest
        with writing(self.path):
            refusal = f"Another run uses {self.path}. Choose another trainer.default_local_dir."
            self._claim = claim_folder(self.path, refusal)
            self._clear_leftovers()

    def close(self) -> None:
        self._claim.close()

    def to_resume(self, identity: dict[str, Any]) -> Path | None:
        """The checkpoint that ``trainer.resume_mode`` asks for, if there is one."""
        mode = self._settings.resume_mode
        if mode == "resume_path":
            checkpoint: Path | None = self._named_checkpoint()
        else:
            checkpoint = self._latest() if mode == "auto" else None
        if checkpoint:
            check_identity(checkpoint, read_manifest(checkpoint).identity, identity, named=mode != "auto")
        return checkpoint

    def holds(self, checkpoint: Path) -> bool:
        """Whether this is one of the folder's own checkpoints."""
        return checkpoint.resolve() == self._at(read_manifest(checkpoint).step).resolve()

    def check_space(self, needed: int, what: str) -> None:
        if (free := shutil.disk_usage(self.path).free) < needed:
            raise RunError(
                f"{self.path} has {free / GIB:.3g} GiB free; {what} needs {needed / GIB:.3g} GiB. "
                "Free some space, or choose another trainer.default_local_dir."
            )

    def warn_if_it_will_fill(self, size: int, saves: int) -> None:
        """Warn if the coming checkpoints will not fit. The user may yet clear some away."""
        if keep := self._settings.max_actor_ckpt_to_keep:  # the oldest goes only once the newest is whole
            saves = min(saves, keep + 1 - len(self._scheduled()))
        if (free := shutil.disk_usage(self.path).free) < size * saves:
            log.warning(
                f"Warning: {self.path} has {free / GIB:.3g} GiB free, and this run's checkpoints will need "
                f"{size * saves / GIB:.3g}. It will stop when the disk is full. Free some space, or see "
                "trainer.save_freq and trainer.max_actor_ckpt_to_keep."
            )

    def check_space_for_recovery(self, size: int, next_save: int) -> None:
        """Raise unless a recovery checkpoint fits, and leaves room for the run's ``next_save``."""
        replaced = sum(sum((manifest.files or {}).values()) for manifest in self._recoveries())
        self.check_space(size + max(0, next_save - replaced), "keeping a recovery checkpoint")

    def newest_step(self) -> int:
        return max(self._saves(), default=0)

    def superseded(self, checkpoint: Path | None) -> list[Path]:
        """What earlier runs saved here that does not lead up to ``checkpoint``, the newest first."""
        start = read_manifest(checkpoint).step if checkpoint and self.holds(checkpoint) else 0
        return [self._at(step) for step in reversed(self._saves()) if step > start]

    def set_aside(self, saves: list[Path]) -> None:
        """Move ``saves``, with a copy of the metrics, to where no run overwrites, prunes or resumes them."""
        pointer = [self.path / LATEST] if saves and (self.path / LATEST).exists() else []
        place = self._move_aside([*pointer, *saves])
        with writing(place), suppress(FileNotFoundError):
            shutil.copy(self.path / "metrics.jsonl", place)
        kept = ", ".join(["metrics.jsonl", *(save.name for save in saves)])
        log.warning("This run does not continue all that its folder holds. Kept in %s: %s.", place, kept)

    def clear_names(self) -> None:
        """Move the user's files away from the names that a run writes to."""
        expected = {LATEST: re.compile(rb"\d+\s*")}
        if self._settings.prometheus.enable:
            expected["prometheus.json"] = _OUR_TARGETS
        for name, content in expected.items():
            file = self.path / name
            if file.exists() and not (file.is_file() and content.fullmatch(file.read_bytes())):
                self._make_way(file)

    def begin_save(self, step: int) -> Path:
        """A new, empty folder to write into."""
        name = self._at(step).name
        partial = unused_path(self.path, name + ".{}.partial", first=name + ".partial")
        with writing(self._at(step)):
            partial.mkdir()
        return partial

    def publish(self, partial: Path, manifest: Manifest | None) -> Path:
        """Give a finished folder its name. Without a manifest it holds only the trained actor."""
        final = self.path / partial.name.partition(".")[0]
        step = int(final.name.rpartition("_")[2])
        with writing(final):
            files = contents.sizes(partial)
            if manifest:
                listed = manifest.model_copy(update={"files": files})
                (partial / MANIFEST).write_text(listed.model_dump_json(indent=1))
                (partial / LATEST).write_text(str(step))  # now, so that only two renames remain
            for entry in [*partial.rglob("*"), partial]:
                _flush(entry)
            if step in self._models:  # the checkpoint holds the same model
                contents.remove(final, self._models.pop(step))
            if os.path.lexists(final):
                self._make_way(final)
            partial.rename(final)
            if manifest:
                self.clear_names()
                (final / LATEST).replace(self.path / LATEST)
            else:
                self._models[step] = files
            _flush(self.path)
            if manifest:
                self._rotate(manifest)
        return final

    def mark_reported(self, step: int) -> None:
        """Note that the step of this checkpoint has now been validated and logged."""
        manifest = read_manifest(self._at(step)).model_copy(update={"unreported": None})
        replace_file(self._at(step) / MANIFEST, manifest.model_dump_json(indent=1))

    def drop_recovery(self, last_step: int) -> None:
        """Remove the recovery checkpoint of a finished run, but for the trained model in it."""
        if not (recoveries := self._recoveries()):
            return
        with writing(self.path):
            if scheduled := self._scheduled():
                replace_file(self.path / LATEST, str(scheduled[-1].step))
            else:
                (self.path / LATEST).unlink(missing_ok=True)
            for manifest in recoveries:
                if manifest.step == last_step:
                    manifest.files = contents.without_model(manifest.files or {})
                    replace_file(self._at(last_step) / MANIFEST, manifest.model_dump_json())
                self._remove(self._at(manifest.step))

    def _rotate(self, newest: Manifest) -> None:
        """Remove the old recovery checkpoint, and the ``save_freq`` checkpoints beyond the limit."""
        old = [manifest for manifest in self._recoveries() if manifest.step < newest.step]
        if not newest.recovery and (keep := self._settings.max_actor_ckpt_to_keep):
            old += self._scheduled()[:-keep]
        for manifest in old:
            self._remove(self._at(manifest.step))

    def _remove(self, checkpoint: Path) -> None:
        (checkpoint / MANIFEST).rename(checkpoint / _REMOVING)
        _finish_removing(checkpoint)

    def _clear_leftovers(self) -> None:
        """Finish what a kill interrupted."""
        for entry in self.path.iterdir():
            if entry.is_symlink():
                continue
            if re.fullmatch(r"global_step_\d+(\.\d+)?\.partial", entry.name):
                contents.remove(entry, contents.recognised(entry))
            elif entry.name.startswith("global_step_") and (entry / _REMOVING).is_file():
                _finish_removing(entry)

    def _make_way(self, entry: Path) -> None:
        place = self._move_aside([entry])
        log.warning("This run needs the name %s. What had that name is kept in %s.", entry, place)

    def _move_aside(self, entries: list[Path]) -> Path:
        place = unused_path(self.path, "previous_{}")
        with writing(place):
            place.mkdir()
            for entry in entries:
                entry.rename(place / entry.name)
        return place

    def _at(self, step: int) -> Path:
        return self.path / f"global_step_{step}"

    def _saves(self) -> list[int]:
        """The steps that have a folder, in order."""
        names = (re.fullmatch(r"global_step_([1-9]\d*)", entry.name) for entry in self.path.iterdir())
        return sorted(int(name[1]) for name in names if name)

    def _checkpoints(self) -> list[int]:
        """The steps whose folder can be resumed, in order."""
        return [step for step in self._saves() if (self._at(step) / MANIFEST).exists()]

    def _removable(self) -> Iterator[Manifest]:
        """The checkpoints, but for damaged ones and for the user's own links and renamed copies."""
        for step in self._checkpoints():
            with suppress(InputError):
                if (manifest := read_manifest(self._at(step))).step == step and not self._at(
                    step
                ).is_symlink():
                    yield manifest

    def _recoveries(self) -> list[Manifest]:
        return [manifest for manifest in self._removable() if manifest.recovery]

    def _scheduled(self) -> list[Manifest]:
        return [manifest for manifest in self._removable() if not manifest.recovery]

    def _named_checkpoint(self) -> Path:
        checkpoint = Path(self._settings.resume_from_path or "").expanduser()
        if not (checkpoint / MANIFEST).exists() and (steps := self._checkpoints()):
            raise InputError(
                f"There is no checkpoint at {checkpoint} (trainer.resume_from_path). A later one may have "
                f"replaced it. To resume from {self._at(steps[-1])}, add: trainer.resume_mode=auto"
            )
        return checkpoint

    def _latest(self) -> Path | None:
        steps, pointer = self._checkpoints(), self.path / LATEST
        stated = pointer.read_bytes().strip() if pointer.is_file() else b""
        if stated.isdigit() and int(stated) in steps:
            return self._at(int(stated))
        if stated.isdigit() and not steps and self._at(int(stated)).is_dir():
            raise InputError(
                f"{self._at(int(stated))} is not a checkpoint of this trainer: it has no {MANIFEST}. "
                "Choose another trainer.default_local_dir."
            )
        return self._at(steps[-1]) if steps else None


def _finish_removing(checkpoint: Path) -> None:
    files = read_manifest(checkpoint, _REMOVING).files
    contents.remove(checkpoint, contents.recognised(checkpoint) if files is None else files, last=_REMOVING)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
