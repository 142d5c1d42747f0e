"""Cutting a rank's rows into micro-batches."""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, zip_longest

from trainer.batching.batch import Batch
from trainer.batching.packing import Unit, unit_tokens
from trainer.batching.partition import split_under_cap
from trainer.config.roles import Batching

MicroBatch = list[Unit]


@dataclass(frozen=True)
class MicroBatchPlanner:
    """Cuts rows of a batch into micro-batches of a fixed size, or under a token limit."""

    batch: Batch
    batching: Batching
    ranks: int  # that work on each micro-batch together, under Ulysses
    padded: bool
    share_prompts: bool

    def plan(
        self, indices: Sequence[int], at_least: int = 1, left_out: Set[int] = frozenset()
    ) -> list[MicroBatch]:
        """As few micro-batches as will hold these rows, or exactly ``at_least`` if that is more.

        Micro-batches of a fixed size are not filled up in place of rows that are ``left_out``. Other rows
        would bring their own prompts, and so more tokens than the memory check has seen.
        """
        everything, indices = indices, [index for index in indices if index not in left_out]
        if self.batching.size is not None:
            size = self.batching.size * self.ranks
            runs = (everything[at : at + size] for at in range(0, len(everything), size))
            plan = [self.units(rows) for run in runs if (rows := [row for row in run if row not in left_out])]
        elif self.padded:
            plan = self._by_length(indices)
        else:
            units = self.units(indices)
            parts = split_under_cap([self.tokens([unit]) for unit in units], self.cap, at_least)
            plan = [[units[index] for index in sorted(part)] for part in parts]
        return plan + [[] for _ in range(at_least - len(plan))]

    @property
    def cap(self) -> int:
        return (self.batching.max_tokens or 0) * self.ranks

    def tokens(self, units: Sequence[Unit]) -> int:
        """The tokens that these units cost together, padding included."""
        counts = [unit_tokens([self.batch.rows[index] for index in unit]) for unit in units]
        return len(counts) * max(counts, default=0) if self.padded else sum(counts)

    def units(self, indices: Sequence[int]) -> list[Unit]:
        """Join neighbouring rows of one prompt, as far as the token limit allows."""
        if self.padded or not self.share_prompts:
            return [[index] for index in indices]
        rows, units = self.batch.rows, []
        for group in self._by_prompt(indices):
            unit: list[int] = []
            tokens = 0
            for index in group:
                more = len(rows[index].response) - 1
                if not unit or 0 < self.cap < tokens + more:
                    unit, tokens = [], len(rows[index].prompt)
                    units.append(unit)
                unit.append(index)
                tokens += more
        return list(units)

    def _by_prompt(self, indices: Sequence[int]) -> Iterator[list[int]]:
        """Runs of rows of one prompt. An emulated peer's copies of rows stand for another prompt's."""
        rows = self.batch.rows
        for _, run in groupby(indices, key=lambda index: rows[index].id // self.batch.n):
            copies: dict[int, list[int]] = {}
            for index in run:
                copies.setdefault(rows[index].id, []).append(index)
            for group in zip_longest(*copies.values()):
                yield [index for index in group if index is not None]

    def _by_length(self, indices: Sequence[int]) -> list[MicroBatch]:
        """Put rows of similar lengths together, since padding counts against the limit."""
        waiting: list[Unit] = sorted(self.units(indices), key=lambda unit: -self.tokens([unit]))
        plan, start = [], 0
        while start < len(waiting):
            count = max(1, self.cap // self.tokens([waiting[start]]))
            plan.append(waiting[start : start + count])
            start += count
        return plan


class WholePass:
    """Hands a pass its micro-batches. This one hands over all of them, and a trial's stops early."""

    def begin(self, micro_batches: int, tokens: int, optimizer_steps: int) -> None:
        """Called before each pass of a phase, with its whole size."""

    @property
    def finished(self) -> bool:
        """Whether the pass is to end before its next mini-batch."""
        return False

    def iterate(
        self, plan: Sequence[MicroBatch], planner: MicroBatchPlanner
    ) -> Iterator[tuple[MicroBatch, bool]]:
        """Yield the micro-batches of one mini-batch, each with whether it is the last to run."""
        for index, micro_batch in enumerate(plan):
            yield micro_batch, index == len(plan) - 1

    @contextmanager
    def preview(
        self, plan: Sequence[MicroBatch], planner: MicroBatchPlanner
    ) -> Iterator[Sequence[MicroBatch]]:
        """Surrounds a forward pass that comes before a mini-batch's update, and gives its micro-batches."""
        yield plan

    @contextmanager
    def optimizer_step(self) -> Iterator[None]:
        """Surrounds each optimizer step."""
        yield
