"""From a term for each token to a mini-batch's loss.

A loss is the sum of each token's term times a weight. The weights depend only on the whole mini-batch and on
the token's own sequence, so no way of cutting it into ranks and micro-batches changes the gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, assert_never

from torch import Tensor

from trainer.config.schema import LossAggMode

#: For each token, the sum over its whole sequence, also where ranks split the sequence. Gradients flow.
SequenceSum = Callable[[Tensor], Tensor]


def row_sum(values: Tensor) -> Tensor:
    """The ``SequenceSum`` of padded ``[rows, width]`` tensors. Its result broadcasts over the tokens."""
    return values.sum(dim=-1, keepdim=True)


class MiniBatchSize(NamedTuple):
    """The denominators of a loss. They count all ranks' responses, including rejected and skipped ones."""

    tokens: int
    sequences: int
    scale: int  # ``loss_scale_factor``


@dataclass(frozen=True)
class CountedTokens:
    """Which tokens of a micro-batch count in the loss, and how they make up its sequences."""

    mask: Tensor  # 0 for filler tokens and rejected ones
    size: MiniBatchSize
    sequence_sum: SequenceSum = row_sum

    def sequence_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean over the tokens that count in its whole sequence."""
        return self.sequence_sum(values * self.mask) / self._lengths

    def total(self, values: Tensor, mode: LossAggMode) -> Tensor:
        """This micro-batch's part of the mini-batch's aggregate of the values."""
        return (values * self.mask / self._divisor(mode)).sum()

    def _divisor(self, mode: LossAggMode) -> Tensor | int:
        match mode:
            case "token-mean":
                return self.size.tokens
            case "token-sum":
                return 1
            case "seq-mean-token-sum":
                return self.size.sequences
            case "seq-mean-token-sum-norm":
                return self.size.sequences * self.size.scale
            case "seq-mean-token-mean":
                return self.size.sequences * self._lengths
            case _:
                assert_never(mode)

    @cached_property
    def _lengths(self) -> Tensor:
        return self.sequence_sum(self.mask).clamp(min=1)
