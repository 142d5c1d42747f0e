"""``metrics.jsonl``: one strict JSON object a step, whole after a kill or a full disk."""

import json
import math
from pathlib import Path
from typing import Any

from trainer.errors import RunError
from trainer.files import replace_file

STEP = "training/global_step"


class MetricsFile:
    """Opening it drops a torn last line, and the steps after ``resume_step``, which will run again."""

    def __init__(self, folder: Path, resume_step: int) -> None:
        self._path = folder / "metrics.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if resume_step == 0 and self._path.is_file() and self._path.stat().st_size:
                self._path.replace(folder / "metrics.previous.jsonl")
            self._file = self._path.open("a+b", buffering=0)
            self._keep_until(resume_step)
        except OSError as error:
            raise self._failure(error) from error

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        line = (json.dumps(_finite({STEP: step} | metrics), allow_nan=False) + "\n").encode()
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

    def _keep_until(self, step: int) -> None:
        content = self._path.read_bytes()
        kept = b"".join(line + b"\n" for line in content.splitlines() if _is_kept(line, step))
        if content.startswith(kept):
            self._file.truncate(len(kept))
            return
        replace_file(self._path, kept)
        self._file.close()
        self._file = self._path.open("a+b", buffering=0)

    def _failure(self, error: OSError) -> RunError:
        return RunError(f"Cannot write {self._path}: {error.strerror}.")


def _is_kept(line: bytes, last_step: int) -> bool:
    try:
        return json.loads(line)[STEP] <= last_step
    except (ValueError, LookupError, TypeError):
        return False


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
