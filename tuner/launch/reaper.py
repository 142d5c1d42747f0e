"""A small process that cleans up after the ranks, even if the launcher is killed.

It reads the ranks' process ids on stdin. The end of that input, which even a killed launcher sends, or an
empty line makes it kill the ranks and all they started, then delete their shared memory and scratch folder.
"""

import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

#: Holds the scratch folder in each rank's environment, and so marks children that left their parent.
MARK_VARIABLE = "TUNER_SCRATCH"
_SHARED_MEMORY = Path("/dev/shm")
_LOOK_SECONDS = 1.0
_EXIT_SECONDS = 60.0  # a killed process may take this long to give up pinned and GPU memory


class Reaper:
    """Tracks the ranks' processes and shared memory, so that it can remove them at the end."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._since = time.time() - 1
        self._sessions: set[int] = set()
        self._members: set[psutil.Process] = set()
        self._segments: dict[int, Path] = {}

    def adopt(self, pid: int) -> None:
        """Start tracking a rank, which leads a session of its own."""
        self._sessions.add(pid)
        with suppress(psutil.Error):
            self._members.add(psutil.Process(pid))

    def look(self) -> None:
        """Note the ranks' children and shared memory now: after a crash nothing tells whose they were."""
        self._members = {member for member in self._members if _runs(member)}
        pids = {member.pid for member in self._members}
        for member in list(self._members):
            with suppress(psutil.Error):
                if member.ppid() not in pids:
                    self._members.update(member.children(recursive=True))
        new = {inode: path for inode, path in self._new_segments().items() if inode not in self._segments}
        for member in self._members if new else ():
            self._segments.update({inode: new[inode] for inode in _mapped(member.pid) & new.keys()})

    def sweep(self) -> None:
        """Kill every tracked process, then delete their shared memory and the scratch folder."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline:
            self._members.update(filter(self._belongs, psutil.process_iter()))
            self.look()
            if not self._members:
                break
            for member in self._members:
                with suppress(psutil.Error):
                    member.kill()
            time.sleep(0.02)
        self._remove_segments()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _belongs(self, process: psutil.Process) -> bool:
        try:
            if os.getsid(process.pid) in self._sessions:
                return True
            return process.environ().get(MARK_VARIABLE) == self._scratch
        except (psutil.Error, OSError):
            return False

    def _new_segments(self) -> dict[int, Path]:
        found = {}
        for path in _SHARED_MEMORY.glob("*"):
            with suppress(OSError):
                status = path.lstat()
                if status.st_ctime >= self._since and path.is_file():
                    found[status.st_ino] = path
        return found

    def _remove_segments(self) -> None:
        left = dict(self._segments.items() & self._new_segments().items())
        for pid in psutil.pids() if left else ():
            for inode in _mapped(pid):
                left.pop(inode, None)  # shared with a foreign process, so not ours to remove
        for path in left.values():
            with suppress(OSError):
                path.unlink()


def _runs(process: psutil.Process) -> bool:
    """Whether the process is alive. A zombie whose threads are still ending holds memory, so it counts."""
    try:
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def _mapped(pid: int) -> set[int]:
    """The inodes of the process's shared memory. A data file that it only reads is not among them."""
    try:
        lines = Path(f"/proc/{pid}/maps").read_text(errors="replace").splitlines()
    except OSError:
        return set()
    rows = (line.split() for line in lines if f" {_SHARED_MEMORY}/" in line)
    return {int(row[4]) for row in rows if row[1] == "rw-s"}


def main(scratch: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)  # a scheduler sends these to every process of a job
    reaper = Reaper(scratch)
    with open(0, "rb", buffering=0) as launcher:
        while True:
            if not select.select([launcher], [], [], _LOOK_SECONDS)[0]:
                reaper.look()
            elif pid := launcher.readline().strip():
                reaper.adopt(int(pid))
            else:
                break
    reaper.sweep()


if __name__ == "__main__":
    main(sys.argv[1])
