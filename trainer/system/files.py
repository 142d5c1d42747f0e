"""Files that a kill or a full disk leaves whole, and folders with one writer."""

import fcntl
import itertools
import logging
import os
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil
from filelock import LeaseCompromise, SoftFileLease, Timeout

from trainer.errors import InputError, RunError

log = logging.getLogger(__name__)

LEASE_FILE = ".tuner-lease"
#: A lease that has not been renewed for this long belongs to a process that has died.
LEASE_SECONDS = 30.0
_RENEWAL_SECONDS = 0.5


def replace_file(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """Replace the file atomically. Only its owner can read a ``private`` one."""
    draft = path.with_name(f".{path.name}.tuner-draft")
    try:
        draft.unlink(missing_ok=True)  # one that a kill left behind would keep its permissions
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise RunError(f"Cannot write {path}: {error.strerror}. What was saved before is intact.") from error


def unused_path(folder: Path, template: str, first: str | None = None) -> Path:
    """The first name that is free in the folder: ``first``, or else ``template`` with 1, 2 and so on."""
    names = itertools.chain([first] if first else [], map(template.format, itertools.count(1)))
    return next(folder / name for name in names if not os.path.lexists(folder / name))


def claim_folder(path: Path, refusal: str) -> ExitStack:
    """Make the folder, and keep other writers out until the result is closed.

    The kernel's lock answers at once, but cluster file systems may lack it or apply it to one host only.
    So the owner also holds a lease: a file that it touches for as long as it lives.
    """
    path.mkdir(parents=True, exist_ok=True)
    with ExitStack() as claim:
        lock = claim.enter_context((path / ".lock").open("a"))  # a file of this name keeps its content
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(refusal) from None
        except OSError:
            pass
        claim.callback(_take_lease(path / LEASE_FILE, refusal).release)
        return claim.pop_all()


def _take_lease(file: Path, refusal: str) -> SoftFileLease:
    """Refuse if the present owner shows a sign of life, and otherwise take the lease over."""
    lease = SoftFileLease(
        file,
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=_RENEWAL_SECONDS,
        on_compromise=_exit_if_replaced,
        thread_local=False,
    )
    renewals = set()
    for attempt in itertools.count():
        with suppress(FileNotFoundError), file.open("rb") as opened:  # opening bypasses NFS's cached times
            renewals.add(os.fstat(opened.fileno()).st_mtime_ns)
        if len(renewals) > 1 or _open_on_this_host(file, lease.pid):
            raise InputError(refusal)
        with suppress(Timeout):
            lease.acquire(timeout=2 * _RENEWAL_SECONDS)
            break
        if attempt == 2:
            log.info("Waiting up to %.0f s to see whether %s is still in use.", LEASE_SECONDS, file.parent)
    return lease


def _open_on_this_host(file: Path, pid: int | None) -> bool:
    """An owner on this host is seen to live even while it is suspended, and so renews nothing."""
    with suppress(psutil.Error):
        return pid is not None and str(file.resolve()) in (
            each.path for each in psutil.Process(pid).open_files()
        )
    return False


def _exit_if_replaced(loss: LeaseCompromise) -> None:
    """A process that was suspended for longer than its lease must not write over its successor's files."""
    if loss.reason == "owner-changed":
        log.error("Error: another command has taken over %s, so this one stops.", Path(loss.lock_file).parent)
        os._exit(1)
