"""Keeping prepared prompts on disk, so that one process makes them and later ranks and runs only map them."""

import fcntl
import logging
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

from trainer.data.mapped import MappedSequence
from trainer.errors import RunError

log = logging.getLogger(__name__)

T = TypeVar("T")
#: Writes a sequence to a file. Its own temporary files go in the folder, or with None in the system's.
Writer = Callable[[IO[bytes], Path | None], MappedSequence[T]]

KEEP_SECONDS = 7 * 24 * 3600
POLL_SECONDS = 0.05
PROGRESS_SECONDS = 30.0  # output during start-up shows the launcher that the ranks have not hung
OWN_FILES = "[0-9a-f]" * 64 + ".*"


def cached(key: str | None, write: Writer[T]) -> MappedSequence[T]:
    """The sequence stored under this SHA-256 digest, written first if need be. With no key, none is kept."""
    if key is not None:
        try:
            return _shared(_folder() / f"{key}.arrow", write)
        except OSError as error:
            log.warning(
                "Cannot keep prepared prompts (%s), so each process prepares its own. "
                "Set XDG_CACHE_HOME to a folder of yours that has room.",
                error,
            )
    try:
        with tempfile.TemporaryFile() as file:
            return write(file, None)
    except OSError as error:
        raise RunError(f"Cannot write the prepared prompts: {error}. Set TMPDIR to another place.") from error


def _folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tuner", "prompts")  # noqa: PTH111
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid():  # the files are pickles, which must not come from anyone else
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def _shared(path: Path, write: Writer[T]) -> MappedSequence[T]:
    """Locks between nodes are unreliable, so each node has its own, and the first to finish is kept."""
    prefix = f"{path.stem}.{socket.gethostname()}."
    with path.with_name(f"{prefix}lock").open("wb") as lock:
        _wait_for(lock)
        try:
            with path.open("rb") as file:
                _mark_in_use(file)
                return MappedSequence(file)
        except FileNotFoundError:
            pass
        except ValueError:  # it is damaged
            path.unlink(missing_ok=True)
        return _add(path, prefix, write)


def _add(path: Path, prefix: str, write: Writer[T]) -> MappedSequence[T]:
    for leftover in path.parent.glob(f"{prefix}*.draft"):  # of a process that was killed
        leftover.unlink(missing_ok=True)
    _remove_unused(path.parent)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=prefix, suffix=".draft") as draft:
        _mark_in_use(draft)
        values = write(draft, path.parent)
        os.fsync(draft.fileno())
        with suppress(OSError):  # unlike a rename, this never replaces a file that another node has mapped
            os.link(draft.name, path)
    return values


def _wait_for(lock: IO[bytes]) -> None:
    reported = time.monotonic()
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(POLL_SECONDS)
        if time.monotonic() - reported > PROGRESS_SECONDS:
            log.info("Waiting for another process to prepare the prompts.")
            reported = time.monotonic()


def _mark_in_use(file: IO[bytes]) -> None:
    """The lock lasts for as long as the file is mapped."""
    fcntl.flock(file, fcntl.LOCK_SH)
    os.utime(file.fileno())


def _remove_unused(folder: Path) -> None:
    for path in folder.glob(OWN_FILES):
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - KEEP_SECONDS:
                with path.open("r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
