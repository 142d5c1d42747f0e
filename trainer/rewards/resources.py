"""What a reward function's processes hold and use, which decides how workers start and how many do."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

GPU_DEVICES = "/dev/nvidia"
#: The workers at most quadruple at a time, so that their use is measured again before it is large.
_MAX_GROWTH = 4


def open_descriptors(pid: int | str = "self") -> dict[str, str]:
    """What each of a process's file descriptors refers to."""
    targets = {}
    for link in list(Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):  # closed meanwhile, as the one that listed the folder is
            targets[link.name] = str(link.readlink())
    return targets


def can_fork(descriptors_before_import: dict[str, str]) -> bool:
    """Whether the import has left nothing that breaks in a fork: no thread, child, socket, file or GPU."""
    process = psutil.Process()
    if threading.active_count() > 1 or process.children() or open_descriptors() != descriptors_before_import:
        return False
    # Some libraries, such as NumPy's OpenBLAS, stop their threads at a fork and start them again on demand.
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    return process.num_threads() == 1


@dataclass
class Usage:
    """What the workers and all their descendants use at one moment."""

    workers: int
    computing: int = 0  # threads that are running or reading a disk, rather than waiting for an answer
    private_bytes: int = 0
    holds_gpu: bool = False

    @classmethod
    def measure(cls, workers: int) -> "Usage":
        usage = cls(workers)
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError):  # it may have ended
                usage.private_bytes += process.memory_full_info().uss
                targets = open_descriptors(process.pid).values()
                usage.holds_gpu |= any(target.startswith(GPU_DEVICES) for target in targets)
                usage.computing += _computing_threads(process.pid)
        return usage

    def room(self, cores: int, memory_bytes: int, *, warm: bool) -> int:
        """How many more workers like these fit. ``warm`` says that a call has finished before.

        Calls that outnumber the cores would only slow each other down, until their own alarms fail answers
        that are right. And a first call that computes may be loading a model whose size is not known yet.
        """
        if self.holds_gpu or (not warm and 2 * self.computing >= self.workers):
            return 0
        uses = ((cores, self.computing), (memory_bytes, self.private_bytes))
        growth = min([_MAX_GROWTH, *(allowed / used for allowed, used in uses if used)])
        return max(0, int(self.workers * growth) - self.workers)


def _computing_threads(pid: int) -> int:
    threads = (psutil.Process(thread.id) for thread in psutil.Process(pid).threads())
    return sum(thread.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for thread in threads)
