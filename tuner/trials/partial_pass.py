"""Running only some micro-batches of a pass, and projecting the time of the whole pass from them."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trainer.batching.micro_batches import MicroBatch, MicroBatchPlanner, WholePass
from trainer.parallel.traffic import Traffic
from trainer.parallel.world import World

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class PartialPass(WholePass):
    """Runs ``fraction`` of the micro-batches, and at least two. Every rank stops after the same one.

    It stops sooner if the whole pass is projected to take more than ``give_up_after`` seconds.
    """

    def __init__(self, world: World, fraction: float, give_up_after: float | None = None) -> None:
        self._world, self._fraction, self._limit = world, fraction, give_up_after
        self.gave_up = False
        self._wanted = self._micro_batches = self._tokens = self._steps = 0
        self._done = self._done_tokens = self._done_steps = self._previewed_tokens = 0
        self._step_seconds = self._preview_seconds = self._start = 0.0

    def begin(self, micro_batches: int, tokens: int, optimizer_steps: int) -> None:
        """A phase's passes add up, as when a reward model scores ReMax's greedy responses too."""
        self._wanted += min(micro_batches, max(2, math.ceil(micro_batches * self._fraction)))
        self._micro_batches += micro_batches
        self._tokens += tokens
        self._steps += optimizer_steps
        self._start = self._start or time.perf_counter()

    @property
    def finished(self) -> bool:
        return self._done == self._wanted

    def iterate(
        self, plan: Sequence[MicroBatch], planner: MicroBatchPlanner
    ) -> Iterator[tuple[MicroBatch, bool]]:
        for micro_batch, last in super().iterate(_evenly_mixed(plan), planner):
            if self.finished:
                return
            yield micro_batch, last or self._done == self._wanted - 1
            self._count(planner.tokens(micro_batch))

    @contextmanager
    def preview(
        self, plan: Sequence[MicroBatch], planner: MicroBatchPlanner
    ) -> Iterator[Sequence[MicroBatch]]:
        part, start = _evenly_mixed(plan)[: self._wanted - self._done], time.perf_counter()
        yield part
        self._previewed_tokens += sum(map(planner.tokens, part))
        self._preview_seconds += time.perf_counter() - start

    @contextmanager
    def optimizer_step(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._done_steps += 1
        self._step_seconds += time.perf_counter() - start

    @property
    def fraction_run(self) -> float:
        """The fraction of the pass's tokens that has run."""
        return self._done_tokens / self._tokens if self._done_tokens else 1.0

    def projected_seconds(self, seconds: float) -> float:
        """Scale a time to the whole pass: compute by its tokens, and the optimizer by its steps."""
        stepping = self._step_seconds / self._done_steps * self._steps if self._done_steps else 0.0
        previewing = self._preview_seconds * (
            self._tokens / self._previewed_tokens if self._previewed_tokens else 1
        )
        return (
            (seconds - self._step_seconds - self._preview_seconds) / self.fraction_run + stepping + previewing
        )

    def whole_traffic(self, traffic: Sequence[Traffic]) -> list[Traffic]:
        """Scale the collectives that ran to the whole pass, each by what it is repeated for."""
        repeats = {
            "micro_batch": self._micro_batches / self._done if self._done else 1.0,
            "mini_batch": self._steps / self._done_steps if self._done_steps else 1.0,
            "phase": 1.0,
        }
        whole = []
        for each in traffic:
            calls = repeats[each.collective.per]
            size = 1 / self.fraction_run if each.collective.source == "ulysses" else calls
            whole.append(Traffic(each.collective, round(each.calls * calls), round(each.bytes * size)))
        return whole

    def _count(self, tokens: int) -> None:
        self._done += 1
        self._done_tokens += tokens
        a_quarter_done = self._done == math.ceil(self._wanted / 4)
        if self._limit is not None and a_quarter_done and self._wanted - self._done > 1:
            self._world.synchronize()
            if self._world.any(self.projected_seconds(time.perf_counter() - self._start) > self._limit):
                self.gave_up, self._wanted = True, self._done + 1  # one more, which reduces the gradients


def _evenly_mixed(plan: Sequence[MicroBatch]) -> list[MicroBatch]:
    """A plan begins with its longest sequences. In this order, any first part of it spans the whole."""
    return [plan[at] for at in sorted(range(len(plan)), key=lambda at: (at + 1) * _GOLDEN_RATIO % 1)]
