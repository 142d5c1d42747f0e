"""Responses for people to read: the JSON Lines files that hold all of them, and the few that loggers show."""

import json
import logging
import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.schema import Trainer
from trainer.errors import InputError, RunError
from trainer.system.files import replace_file, unused_path
from trainer.telemetry.metrics_file import finite_or_null

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Generation:
    """A prompt and a response to it as text, with all that is known of its score."""

    place: int  # the prompt's, in its batch or in the validation set
    number: int  # the response's, among those to its prompt
    data_source: str
    input: str
    output: str
    ground_truth: Any
    score: float
    extras: Mapping[str, float | str]

    def as_record(self, step: int) -> dict[str, Any]:
        """Under verl's field names. An extra value never replaces one of them."""
        fields = {
            "input": self.input,
            "output": self.output,
            "gts": self.ground_truth,
            "score": self.score,
            "step": step,
            "uid": f"{self.place}_{self.number}",
            "data_source": self.data_source,
        }
        return fields | {name: value for name, value in self.extras.items() if name not in fields}


def rollout_folder(settings: Trainer) -> Path | None:
    return _folder(settings.rollout_data_dir)


def validation_folder(settings: Trainer) -> Path | None:
    """Both kinds of file are named after their step, so they cannot share a folder."""
    folder = _folder(settings.validation_data_dir)
    return folder / "validation" if folder and folder == rollout_folder(settings) else folder


def check_folders(settings: Trainer) -> None:
    """Refuse a folder for responses that could not be made or written. This makes none."""
    for key in ("rollout_data_dir", "validation_data_dir"):
        if (folder := _folder(getattr(settings, key))) is None:
            continue
        nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(
                f"trainer.{key}={getattr(settings, key)}: {nearest} is not a folder that you can write to."
            )


def write_generations(folder: Path, step: int, generations: Sequence[Generation]) -> None:
    """Write ``<step>.jsonl`` whole. A different file of that name is first moved to ``previous/``.

    These files are only for reading, so a failure is a warning, and the run goes on.
    """
    records = (finite_or_null(each.as_record(step)) for each in generations)
    lines = (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records)
    content, file = "".join(lines).encode(errors="replace"), folder / f"{step}.jsonl"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if file.exists() and file.read_bytes() != content:
            (folder / "previous").mkdir(exist_ok=True)
            file.rename(unused_path(folder / "previous", f"{step}.{{}}.jsonl", first=file.name))
        replace_file(file, content)
    except (OSError, RunError) as error:
        logger.warning("The responses of step %d are not saved. %s", step, error)


def choose_shown(generations: Sequence[Generation], count: int) -> list[Generation]:
    """``count`` of them, or all for -1. Every validation shows the same prompts, and as many as it can."""
    shuffled = random.Random(0).sample(generations, len(generations))
    return sorted(shuffled, key=lambda each: each.number)[: count if count >= 0 else None]


def _folder(name: str | None) -> Path | None:
    return Path(os.path.realpath(os.path.expanduser(name))) if name else None  # noqa: PTH111 (never raises)
