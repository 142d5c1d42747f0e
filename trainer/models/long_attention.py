"""Attention with cuDNN's kernel for the long sequences of a pack, and FlashAttention for the rest.

cuDNN is faster from Hopper on, but it takes one sequence at a time and builds a plan for every shape. So a
long sequence is padded to one of a few lengths. Under a causal mask, no real token sees that padding.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainer.batching.segments import Segments

aten = torch.ops.aten

#: Query-key pairs × the width of all heads. A sequence with less work does not repay its own kernel calls.
LEAST_WORK = 2**35
#: Padding may add this much work. A long shared prompt adds the most, since its queries are padding too.
MOST_WASTE = 1.35
#: The padded lengths between one power of two and the next.
LENGTHS_PER_DOUBLING = 8


@cache
def has_cudnn_attention(device: torch.device, heads: int, dim: int, kv_heads: int) -> bool:
    """Whether cuDNN's kernel runs for these heads, on a GPU where it is the faster one."""
    q, k = (
        torch.empty(1, count, 128, dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for count in (heads, kv_heads)
    )
    with torch.enable_grad():  # the backward kernel supports fewer shapes
        problem = torch.backends.cuda.SDPAParams(q, k, k, None, 0.0, True, True)
        runs = torch.backends.cuda.can_use_cudnn_attention(problem)
    return runs and torch.cuda.get_device_capability(device) >= (9, 0)


def padded_length(queries: int, keys: int, width: int) -> int | None:
    """The length at which cuDNN takes this sequence, or None if FlashAttention is faster for it."""
    step = max(1, 2 ** (keys.bit_length() - 1) // LENGTHS_PER_DOUBLING)
    padded, pairs = -(-keys // step) * step, queries * (2 * keys - queries)
    return padded if pairs * width >= LEAST_WORK and padded**2 <= MOST_WASTE * pairs else None


@dataclass(frozen=True)
class KernelRun:
    """The sequences of one kernel call: a long one alone, or any number of short neighbours."""

    segments: Segments
    sequences: slice
    queries: slice  # of the pack's tokens
    keys: slice
    padded_to: int | None  # None for FlashAttention

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and the softmax statistics and random state that ``backward`` needs."""
        if self.padded_to is None:
            out, *saved, _ = aten._flash_attention_forward(q, k, v, *self._bounds(), 0.0, True, False)
            return out, saved
        result = aten._scaled_dot_product_cudnn_attention(*self._pad(q, k, v), None, True, 0.0, True)
        return self._unpad(result[0], len(q)), [result[1], result[6], result[7]]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, saved: list[Tensor]
    ) -> list[Tensor]:
        """The gradients of the queries, the keys and the values."""
        if (length := self.padded_to) is None:
            statistics, *state = saved
            bounds = self._bounds()
            return aten._flash_attention_backward(grad, q, k, v, out, statistics, *bounds, 0.0, True, *state)
        grads = aten._scaled_dot_product_cudnn_attention_backward(
            *self._pad(grad, q, k, v, out), *saved, None, None, None, length, length, 0.0, True
        )
        return [self._unpad(each, len(like)) for each, like in zip(grads, (q, k, v), strict=True)]

    def _bounds(self) -> tuple[Tensor, Tensor, int, int]:
        segments, edges = self.segments, slice(self.sequences.start, self.sequences.stop + 1)
        return (
            segments.query_offsets[edges] - self.queries.start,
            segments.key_offsets[edges] - self.keys.start,
            max(segments.query_lengths[self.sequences]),
            max(segments.key_lengths[self.sequences]),
        )

    def _pad(self, *tensors: Tensor) -> list[Tensor]:
        """Each as ``[1, heads, padded_to, dim]``, with its last token at the place of the last key."""
        assert self.padded_to is not None
        end, padded = self.keys.stop - self.keys.start, []
        for tensor in tensors:
            before, after = (
                tensor.new_zeros(n, *tensor.shape[1:]) for n in (end - len(tensor), self.padded_to - end)
            )
            padded.append(torch.cat((before, tensor, after))[None].transpose(1, 2))
        return padded

    def _unpad(self, tensor: Tensor, tokens: int) -> Tensor:
        end = self.keys.stop - self.keys.start
        return tensor[0, :, end - tokens : end].transpose(0, 1)


def split_by_kernel(segments: Segments, width: int) -> list[KernelRun]:
    """Cut a pack into kernel calls, for heads of this total width."""
    runs: list[KernelRun] = []
    query_end = key_end = 0
    for index, (queries, keys) in enumerate(zip(segments.query_lengths, segments.key_lengths, strict=True)):
        padded_to, starts = padded_length(queries, keys, width), (index, query_end, key_end)
        if runs and padded_to is None and runs[-1].padded_to is None:
            last = runs.pop()
            starts = last.sequences.start, last.queries.start, last.keys.start
        query_end, key_end = query_end + queries, key_end + keys
        spans = map(slice, starts, (index + 1, query_end, key_end))
        runs.append(KernelRun(segments, next(spans), next(spans), next(spans), padded_to))
    return runs


class MixedAttention(torch.autograd.Function):
    """Runs each part of a pack on its kernel. It saves no padded copy, and so takes no more memory."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: list[KernelRun]) -> Tensor:
        out, kept = q.new_empty(q.shape), []
        for run in runs:
            out[run.queries], saved = run.forward(q[run.queries], k[run.keys], v[run.keys])
            kept += saved
        ctx.save_for_backward(q, k, v, out, *kept)
        ctx.runs = runs
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, *kept = ctx.saved_tensors
        dq, dk, dv = (each.new_empty(each.shape) for each in (q, k, v))
        grad, each_saved = grad.contiguous(), len(kept) // len(ctx.runs)
        for index, run in enumerate(ctx.runs):
            queries, keys, saved = run.queries, run.keys, kept[index * each_saved :][:each_saved]
            dq[queries], dk[keys], dv[keys] = run.backward(
                grad[queries], q[queries], k[keys], v[keys], out[queries], saved
            )
        return dq, dk, dv, None
