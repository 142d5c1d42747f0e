"""A run's folder: which checkpoints it holds, and whose they are. Only rank 0 uses it."""

import itertools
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

from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.files import claim_folder
from trainer.units import GIB

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
LATEST = "latest_checkpointed_iteration.txt"


class Progress(BaseModel):
    """One trained model's counters."""

    optimizer_steps: int
    rounds: int
    skipped: int


class Manifest(BaseModel):
    """All of a checkpoint but its tensors. The data position and the random state follow from ``step``."""

    format_version: int = FORMAT_VERSION
    step: int
    kl_coef: float
    progress: dict[str, Progress]
    identity: dict[str, Any]  # what a run must share with this one to go on from it


def read_manifest(checkpoint: Path) -> Manifest:
    file = checkpoint / MANIFEST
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
        raise RunError(
            f"Cannot write to {place}: {error.strerror or error}. Earlier checkpoints are intact."
        ) from error


class RunFolder:
    def __init__(self, config: Config) -> None:
        self._settings = config.trainer
        self.path = Path(config.trainer.default_local_dir).expanduser()
        with writing(self.path):
            refusal = f"Another run uses {self.path}. Choose another trainer.default_local_dir."
            self._lock = claim_folder(self.path, refusal)
        for leftover in self.path.glob("global_step_*.partial"):
            shutil.rmtree(leftover)

    def to_resume(self, identity: dict[str, Any]) -> Path | None:
        """The checkpoint that ``trainer.resume_mode`` asks for, if there is one."""
        mode = self._settings.resume_mode
        if mode == "resume_path":
            checkpoint: Path | None = Path(self._settings.resume_from_path or "").expanduser()
        else:
            checkpoint = self._latest() if mode == "auto" else None
        if checkpoint is None:
            return None
        saved = read_manifest(checkpoint).identity
        changes = [
            f"{key}: {saved[key]} then, {now} now"
            for key, now in identity.items()
            if saved.get(key, now) != now
        ]
        if changes:
            raise InputError(
                f"The checkpoint {checkpoint} belongs to another job:\n  " + "\n  ".join(changes) + "\n"
                "Choose another trainer.default_local_dir, or undo the change."
            )
        return checkpoint

    def check_space(self, needed: int, what: str) -> None:
        if (free := shutil.disk_usage(self.path).free) < needed:
            raise RunError(
                f"{self.path} has {free / GIB:.3g} GiB free; {what} needs {needed / GIB:.3g} GiB. "
                "Free some space, or choose another trainer.default_local_dir."
            )

    def warn_if_it_will_fill(self, size: int, saves: int) -> None:
        """Only a warning, because the user may clear checkpoints away as the run goes on."""
        if keep := self._settings.max_actor_ckpt_to_keep:  # the oldest goes only once the newest is whole
            saves = min(saves, keep + 1 - len(self._checkpoints()))
        if (free := shutil.disk_usage(self.path).free) < size * saves:
            log.warning(
                f"Warning: {self.path} has {free / GIB:.3g} GiB free, and this run's checkpoints will need "
                f"{size * saves / GIB:.3g}. It will stop when the disk is full. Free some space, or see "
                "trainer.save_freq and trainer.max_actor_ckpt_to_keep."
            )

    def newest_step(self) -> int:
        return max(self._saves(), default=0)

    def superseded(self, checkpoint: Path | None) -> list[Path]:
        """What earlier runs saved here that does not lead up to ``checkpoint``, the newest first."""
        own = checkpoint and checkpoint.resolve().parent == self.path.resolve()
        start = read_manifest(checkpoint).step if checkpoint and own else 0
        return [self._at(step) for step in reversed(self._saves()) if step > start]

    def set_aside(self, saves: list[Path]) -> None:
        """Move ``saves``, with a copy of the metrics, to where no run overwrites, prunes or resumes them."""
        names = (self.path / f"previous_{number}" for number in itertools.count(1))
        place = next(name for name in names if not name.exists())
        with writing(place):
            place.mkdir()
            with suppress(FileNotFoundError):
                shutil.copy(self.path / "metrics.jsonl", place)
            if saves:
                (self.path / LATEST).unlink(missing_ok=True)
            for save in saves:
                save.rename(place / save.name)
        kept = ", ".join(["metrics.jsonl", *(save.name for save in saves)])
        log.warning("This run does not continue all that its folder holds. Kept in %s: %s.", place, kept)

    def publish(self, partial: Path, manifest: Manifest | None) -> Path:
        """Give a finished folder its name. Without a manifest it holds only the trained actor."""
        final = partial.with_suffix("")
        with writing(final):
            if manifest:
                (partial / MANIFEST).write_text(manifest.model_dump_json(indent=1))
                (partial / LATEST).write_text(str(manifest.step))  # now, so that only two renames remain
            for entry in [*partial.rglob("*"), partial]:
                _flush(entry)
            partial.rename(final)
            if manifest:
                (final / LATEST).replace(self.path / LATEST)
            _flush(self.path)
            if manifest and (keep := self._settings.max_actor_ckpt_to_keep):
                for step in self._checkpoints()[:-keep]:
                    # Renamed first, so that half a checkpoint never has a good name.
                    shutil.rmtree(self._at(step).rename(self._at(step).with_suffix(".partial")))
        return final

    def _at(self, step: int) -> Path:
        return self.path / f"global_step_{step}"

    def _saves(self) -> list[int]:
        """The steps that have a folder, in order."""
        names = (re.fullmatch(r"global_step_([1-9]\d*)", entry.name) for entry in self.path.iterdir())
        return sorted(int(name[1]) for name in names if name)

    def _checkpoints(self) -> list[int]:
        """Those of them that can be resumed."""
        return [step for step in self._saves() if (self._at(step) / MANIFEST).exists()]

    def _latest(self) -> Path | None:
        steps, pointer = self._checkpoints(), self.path / LATEST
        stated = pointer.read_text().strip() if pointer.exists() else ""
        if stated.isdigit() and int(stated) in steps:
            return self._at(int(stated))
        if stated.isdigit() and not steps and self._at(int(stated)).is_dir():
            raise InputError(
                f"{self._at(int(stated))} is not a checkpoint of this trainer: it has no {MANIFEST}. "
                "Choose another trainer.default_local_dir."
            )
        return self._at(steps[-1]) if steps else None


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
