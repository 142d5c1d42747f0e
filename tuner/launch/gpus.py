"""Monitor the ranks' GPUs from outside: their peak memory, and any foreign process that uses them."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tuner import hardware

_BUSY_GIB = 1.0  # more than a display or a monitor holds
_SLACK_GIB = 0.25
_RELEASE_SECONDS = 20.0
_QUIET_SECONDS = 2.5  # NVML's utilisation can trail by two samples of a second each
_QUIET_UTILIZATION = 0.05


@dataclass
class _WatchedGpu:
    uuid: str
    idle_gib: float  # used while none of our ranks is on it
    known_pids: set[int] = field(default_factory=set)
    withheld_gib: float = 0.0
    peak_gib: float | None = None


class GpuMonitor:
    """Samples the ranks' GPUs through NVML. Without GPUs or NVML, it reads nothing and never waits.

    NVML's process ids need not be ours in a container, so a process counts as foreign only if it comes to a
    GPU after our ranks have all arrived there.
    """

    def __init__(self, ranks: int) -> None:
        visible = hardware.list_gpus() if ranks else []
        self._all = [_WatchedGpu(gpu.uuid, gpu.used_gib) for gpu in visible]
        self._by_rank = dict(enumerate(self._all[:ranks]))
        self._settled = False
        self._shared = False  # a foreign process, or a suspect, has been seen
        self._disturbed = False
        for gpu in self._by_rank.values():
            _report_if_busy(gpu)

    @property
    def peak_gib(self) -> float | None:
        """The peak memory of the fullest GPU, less what its rank withholds."""
        gpus = self._by_rank.values()
        return max(
            (max(0, gpu.peak_gib - gpu.withheld_gib) for gpu in gpus if gpu.peak_gib is not None),
            default=None,
        )

    def place(self, local_rank: int, uuid: str | None, withheld_gib: float) -> None:
        """Record the GPU that a rank reports, since CUDA's order can differ from NVML's."""
        named = [gpu for gpu in self._all if uuid and gpu.uuid.endswith(uuid)]
        if named and named[0] not in self._by_rank.values():
            _report_if_busy(named[0])
        if gpu := named[0] if named else self._by_rank.get(local_rank):
            gpu.withheld_gib, gpu.peak_gib = withheld_gib, None
            self._by_rank[local_rank] = gpu

    def begin(self) -> None:
        """Reset the peaks and the disturbance flag for a new request."""
        self._disturbed = False
        for gpu in self._by_rank.values():
            gpu.peak_gib = None

    def settle(self) -> None:
        """Note the processes on each GPU once our ranks are there. Later arrivals are foreign."""
        if not self._settled:
            self._settled = True
            for gpu in self._by_rank.values():
                gpu.known_pids = hardware.process_ids(gpu.uuid)

    def sample(self) -> None:
        """Read each GPU's used memory, and update its peak."""
        for gpu in self._by_rank.values():
            if (used := hardware.used_gib(gpu.uuid)) is not None:
                gpu.peak_gib = max(used, gpu.peak_gib or 0.0)

    def look_for_foreign_processes(self, our_pids: set[int], spares_importing: bool) -> None:
        """Note new processes on the GPUs. While spare workers import, a new one may be ours."""
        for gpu in self._by_rank.values() if self._settled else ():
            if newcomers := hardware.process_ids(gpu.uuid) - gpu.known_pids - our_pids:
                gpu.known_pids |= newcomers
                self._shared = True
                self._disturbed |= not spares_importing

    def disturbed(self) -> bool:
        """Whether a foreign process used a GPU. Call it while the ranks are idle or gone."""
        gpus = self._by_rank.values()
        doubtful = [gpu for gpu in gpus if self._shared or gpu.idle_gib > _BUSY_GIB or not gpu.known_pids]

        def quiet() -> bool:
            return all((hardware.utilization(gpu.uuid) or 0.0) <= _QUIET_UTILIZATION for gpu in doubtful)

        return self._disturbed or not _wait_for(quiet, _QUIET_SECONDS)

    def wait_for_release(self) -> None:
        """After the ranks are gone, wait until their memory is back. What stays is somebody else's."""
        gpus = self._by_rank.values()

        def gained(gpu: _WatchedGpu) -> float:
            return (hardware.used_gib(gpu.uuid) or 0.0) - gpu.idle_gib

        # A remainder too small to be a worker's may never go, and gets little of the search's time.
        _wait_for(lambda: all(gained(gpu) <= _BUSY_GIB for gpu in gpus), _RELEASE_SECONDS)
        _wait_for(lambda: not any(_SLACK_GIB < gained(gpu) <= _BUSY_GIB for gpu in gpus), _QUIET_SECONDS)
        self._settled = False
        for gpu in gpus:
            change = gained(gpu)
            gpu.idle_gib += change
            if change > _BUSY_GIB:
                self._disturbed = True
                _report_if_busy(gpu)


def _report_if_busy(gpu: _WatchedGpu) -> None:
    if gpu.idle_gib > _BUSY_GIB:
        print(
            f"Warning: the GPU {gpu.uuid} is busy: another process holds {gpu.idle_gib:.1f} GiB of it. "
            "That memory is not available, and timings may suffer.",
            file=sys.stderr,
        )


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
