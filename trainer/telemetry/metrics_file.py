"""``metrics.jsonl``: one strict JSON object per step, whole after a kill or a full disk."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from trainer.errors import RunError
from trainer.system.files import replace_file, unused_path

STEP = "training/global_step"


class MetricsFile:
    """Appends to ``metrics.jsonl``, after dropping the steps past ``resume_step``, which will run again.

    Nothing is lost by that: what the file held stays beside it, under a name that no other file has.
    """

    def __init__(self, folder: Path, resume_step: int) -> None:
        self._path = folder / "metrics.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            content = self._path.read_bytes() if self._path.exists() else b""
            kept = _rows_until(content, resume_step) if resume_step else b""
            if content.rstrip() != kept.rstrip():
                previous = unused_path(folder, "metrics.previous.{}.jsonl", first="metrics.previous.jsonl")
                if kept:
                    replace_file(previous, content)
                else:
                    self._path.rename(previous)
            if kept and kept != content:
                replace_file(self._path, kept)
            self._file = self._path.open("a+b", buffering=0)
        except OSError as error:
            raise self._failure(error) from error

    def withdraw(self, step: int) -> None:
        """Remove the last step's row, which is about to be logged again."""
        try:
            rows = self._path.read_bytes().splitlines(keepends=True)
            earlier = itertools.takewhile(lambda row: _is_kept(row, step - 1), rows)
            self._file.truncate(sum(map(len, earlier)))
        except OSError as error:
            raise self._failure(error) from error

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        line = (json.dumps(finite_or_null({STEP: step} | metrics), allow_nan=False) + "\n").encode()
        end = self._file.seek(0, 2)
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            if self._file.tell() > end:
                self._file.truncate(end)
            raise self._failure(error) from error

    def close(self) -> None:
        self._file.close()

    def _failure(self, error: OSError) -> RunError:
        return RunError(f"Cannot write {self._path}: {error.strerror}.")


def _rows_until(content: bytes, last_step: int) -> bytes:
    return b"".join(line + b"\n" for line in content.splitlines() if _is_kept(line, last_step))


def _is_kept(line: bytes, last_step: int) -> bool:
    try:
        return json.loads(line)[STEP] <= last_step
    except (ValueError, LookupError, TypeError):
        return False


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
