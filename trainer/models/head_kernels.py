# mypy: allow-untyped-decorators
"""Triton kernels for the head: one pass over a row of bf16 logits, with no fp32 copy of it.

The row count is only the size of the grid, so a new token count compiles nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _statistics(
    logits: tl.tensor,
    labels: tl.tensor,
    stats: tl.tensor,
    scale: tl.tensor,
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocab
    # The running maximum, the sum of exp(z - maximum), and the same sum weighted by z
    top, total, weighted = -1e30, 0.0, 0.0
    for start in range(0, vocab, block):
        columns = start + tl.arange(0, block)
        z = tl.load(logits + columns, mask=columns < vocab, other=0.0).to(tl.float32) * scale
        z = tl.where(columns < vocab, z, -1e30)
        new_top = tl.maximum(top, tl.max(z, axis=0))
        shrink, terms = tl.exp(top - new_top), tl.exp(z - new_top)
        total = total * shrink + tl.sum(terms, axis=0)
        weighted = weighted * shrink + tl.sum(terms * z, axis=0)
        top = new_top
    normaliser = top + tl.log(total)
    chosen = tl.load(logits + tl.load(labels + row)).to(tl.float32) * scale
    tl.store(stats + 3 * row, chosen - normaliser)
    tl.store(stats + 3 * row + 1, normaliser - weighted / total)
    tl.store(stats + 3 * row + 2, normaliser)


@triton.jit
def _gradient(
    logits: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    scale: tl.tensor,
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    places = logits + row * vocab + columns
    entropy, normaliser = tl.load(terms + 4 * row), tl.load(terms + 4 * row + 1)
    of_log_prob, of_entropy = tl.load(terms + 4 * row + 2), tl.load(terms + 4 * row + 3)
    log_probs = tl.load(places, mask=columns < vocab, other=0.0).to(tl.float32) * scale - normaliser
    grad = -tl.exp(log_probs) * (of_log_prob + of_entropy * (log_probs + entropy))
    grad += tl.where(columns == tl.load(labels + row), of_log_prob, 0.0)
    tl.store(places, (grad * scale).to(logits.dtype.element_ty), mask=columns < vocab)


class TritonSoftmax:
    """The head's softmax and its gradient in Triton, with no tensor beside the logits."""

    def statistics(self, logits: Tensor, labels: Tensor, scale: float) -> Tensor:
        rows, vocab = logits.shape
        stats = logits.new_empty((rows, 3), dtype=torch.float32)
        _statistics[(rows,)](logits, labels, stats, scale, vocab, BLOCK, num_warps=4)
        return stats.T

    def gradient(self, logits: Tensor, labels: Tensor, scale: float, stats: Tensor, grads: Tensor) -> Tensor:
        rows, vocab = logits.shape
        terms = torch.stack((*stats[1:], *grads), dim=1)
        _gradient[(rows, triton.cdiv(vocab, BLOCK))](logits, labels, terms, scale, vocab, BLOCK, num_warps=8)
        return logits
