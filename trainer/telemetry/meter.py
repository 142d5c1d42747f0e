"""The time and memory of each phase."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch

from trainer.parallel.traffic import Communication
from trainer.parallel.world import World
from trainer.specs.phases import Phase
from trainer.telemetry.activity import EngineActivity
from trainer.telemetry.events import Events
from trainer.telemetry.gpu import Gpu
from trainer.telemetry.profiler import named_range
from trainer.telemetry.sampler import Sampler
from trainer.units import GIB

HEARTBEAT_INTERVAL = 1.0


@dataclass
class Cost:
    """One phase on this rank. Memory leaves out what is withheld; on CPU it is the resident size."""

    seconds: float = 0.0
    offload_seconds: float = 0.0  # of ``seconds``
    wait_seconds: float = 0.0  # of ``seconds``
    peak_gib: float | None = None
    need_gib: float | None = None
    allocated_gib: float | None = None
    reserved_gib: float | None = None
    retries: int = 0
    host_gib: float = 0.0
    communication: Communication = field(default_factory=Communication)
    engine: EngineActivity | None = None  # in generation


class Meter:
    """Measures the time and the memory of each phase on this rank."""

    def __init__(self, world: World, events: Events, target_gib: float | None) -> None:
        self._world, self._events = world, events
        self.gpu = Gpu(world.device, target_gib) if world.device.type == "cuda" else None
        self.sampler = Sampler(self.gpu)
        self._target_gib, self._headroom_gib = target_gib, 0.0
        self._engine_pool = (0, 0)
        self._cost = Cost()
        self._not_torch: int | None = None
        self._last_heartbeat = 0.0
        if self.gpu:
            events.send("gpu", uuid=self.gpu.uuid, withheld_gib=0.0)

    def withhold(self, headroom_gib: float) -> None:
        """From now on, run as if on the target GPU with this much of it missing."""
        self._headroom_gib = headroom_gib
        if self.gpu:
            self.gpu.withhold(headroom_gib)
            self._events.send("gpu", uuid=self.gpu.uuid, withheld_gib=self.gpu.withheld / GIB)

    @contextmanager
    def starting_engine(self) -> Iterator[None]:
        """The block builds an engine on an empty GPU, and leaves it asleep. torch still counts its pool."""
        if self.gpu:
            self.gpu.release()
            self._events.send("gpu", uuid=self.gpu.uuid, withheld_gib=0.0)
        yield
        if self.gpu:
            torch.cuda.empty_cache()
            self._engine_pool = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        self.withhold(0.0)

    def heartbeat(self) -> None:
        """Show the supervisor progress. Cheap enough to call for every token."""
        if (now := time.monotonic()) - self._last_heartbeat > HEARTBEAT_INTERVAL:
            self._last_heartbeat = now
            self._events.heartbeat()

    def read(self) -> None:
        """Inside a phase, and at its end: see what the GPU holds that is not torch's, as the engine is."""
        self.sampler.poll()
        if self.gpu and (used := self.gpu.used()) is not None:
            torchs = torch.cuda.memory_reserved() - self._engine_pool[1]
            self._not_torch = max(used - torchs, self._not_torch or 0)

    @contextmanager
    def phase(self, name: str) -> Iterator[Cost]:
        """Measure the block. The cost is filled in at its end."""
        self._events.heartbeat(name)
        cost = self._cost = Cost()
        start, waited = time.perf_counter(), self._world.waited
        self._reset(name)
        self._world.collectives.restart()
        retries = self._allocator().get("num_alloc_retries", 0)
        with named_range(name):
            yield cost
            self._world.synchronize()
            self._world.barrier()
        self.read()
        cost.communication = self._world.collectives.read()
        cost.host_gib = self.sampler.host_peak / GIB
        if self.gpu:
            self._read_gpu(self.gpu, cost, retries)
        else:
            self._read_host(cost)
        cost.seconds, cost.wait_seconds = time.perf_counter() - start, self._world.waited - waited

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Inside a phase: the block waits for a move to or from the host."""
        stream = torch.cuda.current_stream() if self.gpu else None
        if stream:
            stream.synchronize()
        start = time.perf_counter()
        with named_range("offload"):
            yield
            if stream:
                stream.synchronize()
        self._cost.offload_seconds += time.perf_counter() - start

    def _allocator(self) -> dict[str, int]:
        return torch.cuda.memory_stats() if self.gpu else {}

    def _reset(self, phase: str) -> None:
        if self.gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            with suppress(AttributeError, OSError):  # glibc only; it keeps freed memory resident otherwise
                ctypes.CDLL(None).malloc_trim(0)
        # An engine holds its memory until it sleeps, and its speed on a GPU is that of its Python.
        self.sampler.reset(steady=phase == Phase.GEN and self.gpu is not None)
        self._not_torch = None

    def _read_gpu(self, gpu: Gpu, cost: Cost, retries_before: int) -> None:
        stats, (pool_allocated, pool_reserved) = self._allocator(), self._engine_pool
        allocated = stats["allocated_bytes.all.peak"] - pool_allocated - gpu.withheld
        cost.allocated_gib = allocated / GIB
        cost.reserved_gib = (stats["reserved_bytes.all.peak"] - pool_reserved - gpu.withheld) / GIB
        cost.retries = stats["num_alloc_retries"] - retries_before
        if self._not_torch is not None and self.sampler.gpu_peak is not None:
            cost.need_gib = (allocated + self._not_torch) / GIB
            cost.peak_gib = (self.sampler.gpu_peak - gpu.withheld) / GIB

    def _read_host(self, cost: Cost) -> None:
        cost.peak_gib = cost.need_gib = cost.host_gib
        if self._target_gib is not None and cost.host_gib > (limit := self._target_gib - self._headroom_gib):
            raise torch.OutOfMemoryError(
                f"Out of memory: this rank's resident size reached {cost.host_gib:.2f} GiB, of {limit:.2f}."
            )
