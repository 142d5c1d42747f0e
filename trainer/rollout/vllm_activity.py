"""What vLLM's scheduler planned, and the collectives that those plans took under tensor parallelism."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_tp_group

from trainer.parallel.traffic import Collective, CollectiveKind
from trainer.parallel.world import World
from trainer.specs.families import Shape
from trainer.telemetry.activity import ActivityRecorder

TIMED_CALLS = 4
#: About a millisecond, in which the host queues the timed calls. They then run back to back, as in a graph.
HEAD_START_CYCLES = 2_000_000


def cache_tokens(scheduler: Any) -> int:
    """The tokens that the cache holds for all layers. One block is kept back, and groups of layers share."""
    cache = scheduler.kv_cache_config
    blocks_per_token = sum(1 / group.kv_cache_spec.block_size for group in cache.kv_cache_groups)
    return round((cache.num_blocks - 1) / blocks_per_token)


@contextmanager
def watching(scheduler: Any, recorder: ActivityRecorder) -> Iterator[Counter[tuple[int, int]]]:
    """Record each plan that is made in the block. Yields the model's steps, by their tokens and sequences."""
    schedule, size = scheduler.schedule, cache_tokens(scheduler)
    steps: Counter[tuple[int, int]] = Counter()

    def recorded(*args: Any, **kwargs: Any) -> Any:
        plan = schedule(*args, **kwargs)
        running, waiting = scheduler.get_request_counts()
        cached = round(scheduler.kv_cache_manager.usage * size)
        recorder.note(running, waiting, cached, len(plan.preempted_req_ids or ()))
        for step in (plan, *getattr(plan, "following", ())):
            if tokens := step.total_num_scheduled_tokens:
                steps[tokens, len(step.num_scheduled_tokens)] += 1
        return plan

    with patch.object(scheduler, "schedule", recorded):
        yield steps


class EngineCollectives:
    """Logs the collectives of a tensor-parallel engine.

    They run inside CUDA graphs, where nothing can be counted or timed. So they are counted from the model's
    steps, and the engine's ranks time the same calls at a few sizes afterwards.
    """

    def __init__(self, world: World, shape: Shape, dtype: torch.dtype) -> None:
        self._world, self._shape, self._dtype, self._group = world, shape, dtype, get_tp_group()
        self._timings: dict[tuple[CollectiveKind, int], float] = {}

    def log(self, steps: Counter[tuple[int, int]]) -> None:
        """All of the engine's ranks must call this."""
        if self._group.world_size == 1 or not steps:
            return
        (tokens, sequences), counts = np.array(list(steps)).T, np.array(list(steps.values()))
        # The embedding, each attention and each MLP end in a sum, and the logits are gathered.
        self._log("all_reduce", tokens, self._shape.hidden, counts * (2 * self._shape.layers + 1))
        self._log("all_gather", sequences, self._shape.vocab, counts)

    def _log(self, kind: CollectiveKind, rows: Any, width: int, calls: Any) -> None:
        log, seconds, most = self._world.collectives, 0.0, int(rows.max())
        if log.timed:
            sizes = [*(size for power in range(10) if (size := 4**power) < most), most]
            seconds = float(calls @ np.interp(rows, sizes, [self._seconds(kind, n, width) for n in sizes]))
        size = int(calls @ rows) * width * self._dtype.itemsize
        log.count(Collective("engine", kind, self._group.world_size), size, int(calls.sum()), seconds)

    @torch.inference_mode()
    def _seconds(self, kind: CollectiveKind, rows: int, width: int) -> float:
        if (kind, rows) not in self._timings:
            columns = width if kind == "all_reduce" else width // self._group.world_size
            values = torch.zeros(rows, columns, dtype=self._dtype, device=self._world.device)
            self._timings[kind, rows] = self._time(partial(getattr(self._group, kind), values))
        return self._timings[kind, rows]

    def _time(self, call: Callable[[], Tensor]) -> float:
        if self._world.device.type == "cuda":
            torch.cuda._sleep(HEAD_START_CYCLES)
        call()  # the ranks meet here
        start = self._world.collectives.now()
        for _ in range(TIMED_CALLS):
            call()
        end = self._world.collectives.now()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / TIMED_CALLS
