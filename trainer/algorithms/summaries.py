"""Means, deviations and extremes of series of which each rank holds a part."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

#: Combines a tensor with the same one of every other rank.
Reduce = Callable[[Tensor], Tensor]


class SeriesSummary(NamedTuple):
    """One series over all ranks."""

    size: float
    mean: float
    mean_square: float
    max: float
    min: float

    @property
    def std(self) -> float:
        return math.sqrt(max(0.0, self.mean_square - self.mean**2))

    @property
    def sample_std(self) -> float:
        """The deviation with Bessel's correction. It is 0 for a single value."""
        return self.std * math.sqrt(self.size / (self.size - 1)) if self.size > 1 else 0.0


def summarise(
    series: Mapping[str, Tensor], sum_over_ranks: Reduce, max_over_ranks: Reduce
) -> dict[str, SeriesSummary]:
    """Summarise flat series in two exchanges. A series that is empty on every rank is left out."""
    sums, tops = [], []
    for values in series.values():
        exact = values.double()
        sums.append([len(exact), exact.sum().item(), exact.dot(exact).item()])
        tops.append([exact.max().item(), -exact.min().item()] if len(exact) else [-math.inf] * 2)
    sums = sum_over_ranks(torch.tensor(sums, dtype=torch.float64)).tolist()
    tops = max_over_ranks(torch.tensor(tops, dtype=torch.float64)).tolist()
    return {
        name: SeriesSummary(size, total / size, squares / size, top, -negated)
        for name, (size, total, squares), (top, negated) in zip(series, sums, tops, strict=True)
        if size
    }
