"""Log-probs and entropy from hidden states, a chunk of tokens at a time, with no logits kept."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class LogitOptions:
    """How a family's logits differ from Llama's: they are ``cap * tanh(scale * (product + bias) / cap)``."""

    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None


PLAIN_LOGITS = LogitOptions()


class Softmax(Protocol):
    """The work on one chunk of logits."""

    def statistics(self, logits: Tensor, labels: Tensor, scale: float) -> Tensor:
        """Three rows: the labels' log-probs, the entropy, and the log of the normaliser."""

    def gradient(self, logits: Tensor, labels: Tensor, scale: float, stats: Tensor, grads: Tensor) -> Tensor:
        """The logits' gradient, given those of the log-probs and the entropy. May overwrite the logits."""


class PlainSoftmax:
    """The head's softmax and its gradient in plain torch, for any device."""

    def statistics(self, logits: Tensor, labels: Tensor, scale: float) -> Tensor:
        scaled = _widened(logits).mul_(scale)
        normaliser = scaled.logsumexp(dim=-1)
        log_probs = scaled.sub_(normaliser[:, None])
        chosen = log_probs.gather(1, labels[:, None]).squeeze(1)
        return torch.stack((chosen, -log_probs.exp().mul_(log_probs).sum(dim=-1), normaliser))

    def gradient(self, logits: Tensor, labels: Tensor, scale: float, stats: Tensor, grads: Tensor) -> Tensor:
        _, entropy, normaliser = stats[..., None]
        of_log_prob, of_entropy = grads[..., None]
        log_probs = _widened(logits).mul_(scale).sub_(normaliser)
        grad = log_probs.exp().mul_(log_probs.add_(entropy).mul_(-of_entropy).sub_(of_log_prob))
        return grad.scatter_add_(1, labels[:, None], of_log_prob).mul_(scale).to(logits.dtype)


@dataclass(frozen=True)
class CappedSoftmax:
    """Another softmax, on the tanh of the logits times ``squeeze``."""

    inner: Softmax
    squeeze: float

    def statistics(self, logits: Tensor, labels: Tensor, scale: float) -> Tensor:
        return self.inner.statistics(logits.mul_(self.squeeze).tanh_(), labels, scale)

    def gradient(self, logits: Tensor, labels: Tensor, scale: float, stats: Tensor, grads: Tensor) -> Tensor:
        capped = logits.mul_(self.squeeze).tanh_()
        grad = self.inner.gradient(capped.clone(), labels, scale, stats, grads).mul_(self.squeeze)
        return torch.ops.aten.tanh_backward(grad, capped, grad_input=grad)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        scale: float,
        chunk: int,
        softmax: Softmax,
    ) -> tuple[Tensor, Tensor]:
        pieces = zip(hidden.split(chunk), labels.split(chunk), strict=True)
        each = [softmax.statistics(F.linear(rows, weight, bias), ids, scale) for rows, ids in pieces]
        stats = torch.cat(each, dim=1)
        ctx.save_for_backward(hidden, weight, bias, labels, stats)
        ctx.scale, ctx.chunk, ctx.softmax = scale, chunk, softmax
        return stats[0].clone(), stats[1].clone()

    @staticmethod
    def backward(ctx: Any, of_log_probs: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, stats = ctx.saved_tensors
        grads = torch.stack((of_log_probs, of_entropy))
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None  # frozen under LoRA
        bias_grad = torch.zeros_like(bias, dtype=stats.dtype) if ctx.needs_input_grad[2] else None
        for start in range(0, len(hidden), ctx.chunk):
            rows = slice(start, start + ctx.chunk)
            logits = F.linear(hidden[rows], weight, bias)
            logits = ctx.softmax.gradient(logits, labels[rows], ctx.scale, stats[:, rows], grads[:, rows])
            torch.mm(logits, weight, out=hidden_grad[rows])
            if weight_grad is not None:
                weight_grad.addmm_(logits.T, hidden[rows], beta=1 if start else 0)
            if bias_grad is not None:
                bias_grad += logits.sum(dim=0)
            del logits
        return hidden_grad, weight_grad, bias_grad, None, None, None, None


def log_probs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    chunk: int = 2048,
    fused: bool = False,
    options: LogitOptions = PLAIN_LOGITS,
) -> tuple[Tensor, Tensor]:
    """Of ``softmax(hidden @ weight.T / temperature)``, in fp32 or wider. ``fused`` needs Triton."""
    softmax: Softmax = PlainSoftmax()
    if fused:
        from trainer.models.head_kernels import TritonSoftmax

        softmax = TritonSoftmax()
    if options.cap:
        softmax = CappedSoftmax(softmax, options.scale / options.cap)
    scale = (options.cap or options.scale) / temperature
    return _Head.apply(hidden, weight, options.bias, labels, scale, chunk, softmax)


def log_probs_entropy_and_squares(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float,
    chunk: int,
    fused: bool,
    options: LogitOptions = PLAIN_LOGITS,
) -> tuple[Tensor, Tensor, Tensor]:
    """As ``log_probs_and_entropy``, and the sum of the squared probabilities over the vocabulary.

    At half the temperature, a token's probability is its square over that sum. A second run of the head
    therefore gives the sum, with no more memory than the first.
    """
    log_probs, entropy = log_probs_and_entropy(hidden, weight, labels, temperature, chunk, fused, options)
    sharpened, _ = log_probs_and_entropy(hidden, weight, labels, temperature / 2, chunk, fused, options)
    return log_probs, entropy, (2 * log_probs - sharpened).exp()
