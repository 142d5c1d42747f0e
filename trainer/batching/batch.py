"""The sequences that one rank holds of a step's batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Trajectory:
    """One prompt and one response to it, as tokens."""

    id: int  # its place in the whole batch: the prompt's place × n, plus the response's among its n
    prompt: Ints
    response: Ints


@dataclass(frozen=True)
class Batch:
    """The trajectories that this rank holds, and the per-token results that phases have added."""

    rows: list[Trajectory]
    n: int  # responses to each prompt
    response_lengths: Ints  # of the whole batch, by id: all that a rank knows of its peers' rows
    #: Per-token results on the host, each ``[rows, width]`` and zero past a response's end.
    columns: dict[str, Tensor] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return int(self.response_lengths.max())

    @property
    def ids(self) -> Ints:
        return np.array([row.id for row in self.rows], dtype=np.int64)

    @property
    def lengths(self) -> Tensor:
        return torch.from_numpy(self.response_lengths[self.ids])

    @property
    def mask(self) -> Tensor:
        return (torch.arange(self.width) < self.lengths[:, None]).float()

    def only(self, columns: Sequence[str]) -> Self:
        return replace(self, columns={name: self.columns[name] for name in columns})

    def joined(self, parts: Sequence[Self]) -> Self:
        """Concatenate ``parts``, which several ranks hold of the same whole batch."""
        columns = {name: torch.cat([part.columns[name] for part in parts]) for name in self.columns}
        return replace(self, rows=[row for part in parts for row in part.rows], columns=columns)
