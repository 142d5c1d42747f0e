"""Counts a rank's collectives, and times them without making the host wait for the GPU."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trainer.parallel.traffic import Collective, Communication, Traffic

#: A start and an end, in seconds.
Span = tuple[float, float]


class HostEvent:
    """A moment on the host's clock, with the methods of a CUDA event."""

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1000 * (later._seconds - self._seconds)


class CollectiveLog:
    """Records when collectives run and when compute is paused. A collective outside any pause is hidden.

    Emulated collectives take no real time, so a log that is not ``timed`` only counts them.
    """

    def __init__(self, device: torch.device, *, timed: bool) -> None:
        self.timed, self._on_gpu = timed, device.type == "cuda"
        self.restart()

    def restart(self) -> None:
        self._traffic: dict[Collective, Traffic] = {}
        self._running: list[Span] = []
        self._paused: list[Span] = []
        self._unread: deque[tuple[Any, Any, tuple[list[Span], ...]]] = deque()
        self._timed_elsewhere = 0.0
        self._origin = self.now()
        self._origin.synchronize()

    def now(self) -> Any:
        """An event for the moment at which the current stream has done its work so far."""
        if not (self._on_gpu and self.timed):
            return HostEvent()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def count(self, collective: Collective, size: int, calls: int = 1, seconds: float = 0.0) -> None:
        """Add calls of ``size`` bytes in all. ``seconds`` is their time, if it was not hidden or recorded."""
        traffic = self._traffic.setdefault(collective, Traffic(collective))
        traffic.calls += calls
        traffic.bytes += size
        self._timed_elsewhere += seconds

    def ran_since(self, start: Any, collective: Collective, size: int) -> None:
        """Add a collective that has just been queued on a stream of its own. A CPU has no such stream."""
        self.count(collective, size)
        self._close(start, *((self._running,) if self._on_gpu else (self._running, self._paused)))

    @contextmanager
    def blocking(self, collective: Collective, size: int) -> Iterator[None]:
        """The block runs a collective on the stream that computes."""
        start = self.now()
        yield
        self.count(collective, size)
        self._close(start, self._running, self._paused)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """In the block, the stream that computes may wait for other streams, and does no model's work."""
        start = self.now()
        yield
        self._close(start, self._paused)

    def read(self) -> Communication:
        """What happened since the restart. The device must have finished its work."""
        traffic = list(self._traffic.values())
        if not self.timed:
            return Communication(traffic)
        self._read_finished()
        hidden = covered([*self._running, *self._paused]) - covered(self._paused)
        return Communication(traffic, covered(self._running) + self._timed_elsewhere, max(0.0, hidden))

    def _close(self, start: Any, *lists: list[Span]) -> None:
        if self.timed:
            self._unread.append((start, self.now(), lists))
            self._read_finished()

    def _read_finished(self) -> None:
        """Turn events into numbers as the device passes them, so that few exist at a time."""
        while self._unread and self._unread[0][1].query():
            start, end, lists = self._unread.popleft()
            began = self._origin.elapsed_time(start) / 1000
            for spans in lists:
                spans.append((began, began + start.elapsed_time(end) / 1000))


def covered(spans: Iterable[Span]) -> float:
    """The time that lies in at least one of the spans."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
