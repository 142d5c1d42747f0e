"""Ulysses sequence parallelism: a rank holds a slice of the tokens, and in attention a slice of the heads."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.parallel.traffic import Collective
from trainer.parallel.world import World

#: Attention over ``[tokens, heads, dim]`` queries, keys and values, with the bounds of the packed sequences.
Attention = Callable[[Tensor, Tensor, Tensor, Any], Tensor]


class Ulysses:
    """Wraps an attention function so that ``size`` ranks split each sequence (Jacobs et al., 2023)."""

    def __init__(self, world: World, size: int, attend: Attention) -> None:
        self.world, self.size, self.group, self._attend = world, size, world.group(size), attend

    def attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Any) -> Tensor:
        copies = self.size // math.gcd(k.shape[1], self.size)
        if copies > 1:  # too few key heads to give each rank whole ones
            k, v = (x[:, :, None].expand(-1, -1, copies, -1).flatten(1, 2) for x in (k, v))
        mixed = self._attend(self._by_head(q), self._by_head(k), self._by_head(v), segments)
        return _Swap.apply(mixed.unflatten(0, (self.size, -1)), self).transpose(0, 1).flatten(1, 2)

    def swap(self, pieces: Tensor) -> Tensor:
        """Send row ``i`` to rank ``i`` of the group, and return the rows that were sent here."""
        pieces = pieces.contiguous()
        collective = Collective("ulysses", "all_to_all", self.size, per="micro_batch")
        with self.world.collectives.blocking(collective, pieces.nbytes):
            return self.world.all_to_all(pieces, self.group)

    def _by_head(self, x: Tensor) -> Tensor:
        return _Swap.apply(x.unflatten(1, (self.size, -1)).transpose(0, 1), self).flatten(0, 1)


class _Swap(torch.autograd.Function):
    """An all-to-all along the first dimension, which is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, pieces: Tensor, ulysses: Ulysses) -> Tensor:
        ctx.ulysses = ulysses
        return ulysses.swap(pieces)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ulysses.swap(grad), None


class _SumOverGroup(torch.autograd.Function):
    """A sum over ranks that each use the result, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, total = group, values.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverGroup.apply(grad, ctx.group), None


def sequence_sum(values: Tensor, rows: Tensor, sequences: int, group: dist.ProcessGroup | None) -> Tensor:
    """For each token, the sum of ``values`` over its whole sequence. Gradients flow through it.

    ``rows`` says which of the ``sequences`` each token is in. The ranks of ``group`` each hold a slice of the
    tokens, and all of them must call this.
    """
    sums = values.new_zeros(sequences).index_add(0, rows, values)
    if group is not None:
        sums = _SumOverGroup.apply(sums, group)
    return sums[rows]
