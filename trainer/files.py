"""Files that a kill or a full disk leaves whole, and folders with one writer."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainer.errors import InputError, RunError


def replace_file(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise RunError(f"Cannot write {path}: {error.strerror}. What was saved before is intact.") from error


def claim_folder(path: Path, refusal: str) -> IO[str]:
    """Make the folder, and keep other writers out until the returned file is closed."""
    path.mkdir(parents=True, exist_ok=True)
    lock = (path / ".lock").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise InputError(refusal) from None
    except OSError:
        pass  # some cluster file systems have no locks
    return lock
