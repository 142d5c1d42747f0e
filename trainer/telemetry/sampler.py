"""A thread that polls memory, because neither NVML nor the kernel keeps a peak that can be reset."""

import statistics
import threading
import time
from collections.abc import Iterable

import psutil

from trainer.telemetry.gpu import Gpu

INTERVAL = 0.01
SLOW_INTERVAL = 0.1  # for the costlier figures


class Sampler:
    """Polls the GPU's and the host's memory from a thread, and keeps their peaks."""

    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu, self._processes = gpu, [psutil.Process()]
        self.gpu_peak: int | None = None
        self.host_peak = 0
        self._utilization: list[float] = []
        self._interval = INTERVAL
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def include(self, pids: Iterable[int]) -> None:
        """Count these processes' host memory with this one's."""
        self._processes += map(psutil.Process, pids)

    def reset(self, *, steady: bool = False) -> None:
        """Each poll interrupts the main thread, so memory that is ``steady`` gets fewer."""
        self._interval = SLOW_INTERVAL if steady else INTERVAL
        with self._lock:
            self.gpu_peak, self.host_peak = None, 0

    def poll(self, *, host: bool = True) -> None:
        with self._lock:
            if self._gpu and (used := self._gpu.used()) is not None:
                self.gpu_peak = max(used, self.gpu_peak or 0)
            if host:
                self.host_peak = max(sum(map(_resident_bytes, self._processes)), self.host_peak)

    def take_utilization(self) -> float | None:
        """The GPU's mean utilisation since this was last called."""
        readings, self._utilization = self._utilization, []
        return statistics.fmean(readings) if readings else None

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        due = 0.0
        while not self._stop.wait(self._interval):
            if slow := time.monotonic() >= due:
                due = time.monotonic() + SLOW_INTERVAL
            self.poll(host=slow or self._gpu is None)
            if slow and self._gpu and (reading := self._gpu.utilization()) is not None:
                self._utilization.append(reading)


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:  # its owner reports that
        return 0
