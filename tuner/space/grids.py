"""The automatic grids: the values that a search tries for a knob whose space says ``auto``."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from trainer.specs.phases import UPDATES, Phase
from tuner.space.declaration import Knob, Value
from tuner.space.ranges import Ranges

LARGEST_LIMIT = 131_072  # tokens; beyond it a micro-batch has no fixed cost left to spread
VOCAB_PADDING = 64  # the engines round a vocabulary up to a multiple of this before they split it


class Grid:
    """Gives a knob's values for one job.

    ``parallel`` is the largest Ulysses or tensor-parallel size that the knob may meet in the search.
    """

    #: Whether all values past ``saturation`` also take the same memory, so that one stands for them all.
    same_when_saturated = False

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[Value]:
        raise NotImplementedError

    def saturation(self, ranges: Ranges, knob: Knob, parallel: int) -> float:
        """The value from which a larger one is no faster."""
        return math.inf

    def runnable(self, ranges: Ranges, knob: Knob, parallel: int, values: list[Any]) -> tuple[list[Any], str]:
        """Those of the values that the job can run with, and what the others cannot do."""
        return values, ""


class Listed(Grid):
    """The same values for every job."""

    def __init__(self, *values: Value) -> None:
        self._values = values

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[Value]:
        return self._values


SWITCH = Listed(False, True)


class TokenLimit(Grid):
    """From one sequence to a rank's whole batch. An update, which takes longer, gets finer steps."""

    same_when_saturated = True

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[Value]:
        least = math.ceil(ranges.longest(knob.role) / parallel)
        most = min(self.saturation(ranges, knob, parallel), max(LARGEST_LIMIT, 2 * least))
        return _round_sizes(least, most, (4, 5, 6, 7) if knob.owner in UPDATES else (4, 6))

    def saturation(self, ranges: Ranges, knob: Knob, parallel: int) -> float:
        return ranges.sequences(knob.owner, knob.role) * ranges.longest(knob.role)

    def runnable(self, ranges: Ranges, knob: Knob, parallel: int, values: list[Any]) -> tuple[list[Any], str]:
        longest = ranges.longest(knob.role)
        kept = [value for value in values if value * parallel >= longest]
        return kept, f"hold one sequence of {longest} tokens"


class MicroBatchSize(Grid):
    """From one sequence to a rank's whole batch."""

    same_when_saturated = True

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[Value]:
        most = max(1, LARGEST_LIMIT // ranges.longest(knob.role))
        return _round_sizes(1, min(self.saturation(ranges, knob, parallel), most))

    def saturation(self, ranges: Ranges, knob: Knob, parallel: int) -> float:
        return ranges.sequences(knob.owner, knob.role, parallel)


class HeadChunk(Grid):
    """The tokens whose logits exist at once, up to all of a rank's response tokens."""

    same_when_saturated = True

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[Value]:
        top = self.saturation(ranges, knob, parallel)
        return _round_sizes(min(512, top), min(8192, top))

    def saturation(self, ranges: Ranges, knob: Knob, parallel: int) -> float:
        return ranges.sequences(Phase.GEN, knob.role, parallel) * ranges.job.data.max_response_length


class EngineSequences(Grid):
    """The sequences that are generated at once, up to an engine's whole batch. More still take memory."""

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[Value]:
        top = self.saturation(ranges, knob, parallel)
        return _round_sizes(min(8, top), min(2048, top), (4, 6))

    def saturation(self, ranges: Ranges, knob: Knob, parallel: int) -> float:
        return ranges.sequences(knob.owner, knob.role, parallel)


class LayerFraction(Grid):
    """Quarters of the model's layers, or single layers if it has fewer than four."""

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[Value]:
        parts = min(4, ranges.shapes[knob.role].layers)
        return [part / parts for part in range(parts + 1)]


class GroupSize(Grid):
    """The sizes of a group of ranks within a node that can split the model's attention heads."""

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[int]:
        heads = ranges.shapes[knob.role].heads
        return [size for size in _divisors(ranges.job.trainer.n_gpus_per_node) if heads % size == 0]

    def runnable(self, ranges: Ranges, knob: Knob, parallel: int, values: list[Any]) -> tuple[list[Any], str]:
        possible = self._possible(ranges, knob)
        listed = ", ".join(map(str, sorted(possible)))
        return [size for size in values if size in possible], f"split these GPUs and this model; {listed} can"

    def _possible(self, ranges: Ranges, knob: Knob) -> set[int]:
        return {*self.values(ranges, knob, 1), ranges.job.value(knob.key)}


class TensorParallelSize(GroupSize):
    """The group sizes that also split the MLP and the vocabulary, and split or repeat key-value heads."""

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[int]:
        shape = ranges.shapes[knob.role]
        widths = math.gcd(shape.intermediate, math.ceil(shape.vocab / VOCAB_PADDING) * VOCAB_PADDING)
        sizes = [size for size in super().values(ranges, knob, parallel) if widths % size == 0]
        return [size for size in sizes if shape.kv_heads % size == 0 or size % shape.kv_heads == 0]


class ShardGroupSize(GroupSize):
    """Equal parts of a node, or a power of two of whole nodes. -1 stands for all of the job's ranks."""

    def values(self, ranges: Ranges, knob: Knob, parallel: int) -> Sequence[int]:
        node, ranks = ranges.job.trainer.n_gpus_per_node, ranges.job.world_size
        sizes = {*_divisors(node), *(node << power for power in range(ranks.bit_length()))}
        everyone = ranks if ranges.job.value(knob.key) == ranks else -1  # as the job spells it
        return [*sorted(size for size in sizes if size < ranks and ranks % size == 0), everyone]

    def _possible(self, ranges: Ranges, knob: Knob) -> set[int]:
        return {-1, *_divisors(ranges.job.world_size)}


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _round_sizes(low: float, high: float, quarters: Iterable[int] = (4,)) -> list[int]:
    """Both ends, and between them so many quarters of each power of two."""
    sizes = {step * 2**power // 4 for power in range(int(high).bit_length()) for step in quarters}
    return sorted({int(low), int(high), *(size for size in sizes if low < size < high)})
