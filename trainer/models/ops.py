"""The cheap operations of a block, plain and fused."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class PlainOps:
    """Runs anywhere, and rounds as transformers does."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return weight * F.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Rotary embedding of ``[tokens, heads, dim]`` queries and keys."""

        def turn(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return x * cos[:, None] + torch.cat((-second, first), dim=-1) * sin[:, None]

        return turn(q), turn(k)


class LigerOps(PlainOps):
    """Liger's kernels. Its fused add-and-norm is left out: it compiles anew for each token count."""

    def __init__(self) -> None:
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction
        from liger_kernel.ops.rope import LigerRopeFunction
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        self._norm = LigerRMSNormFunction.apply
        self._rope = LigerRopeFunction.apply
        self._swiglu = LigerSiLUMulFunction.apply

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._swiglu(gate, up)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        q, k = self._rope(q[None].transpose(1, 2), k[None].transpose(1, 2), cos[None], sin[None])
        return q.transpose(1, 2).squeeze(0), k.transpose(1, 2).squeeze(0)


@cache
def has_fast_kernels(device: torch.device, package: str = "torch") -> bool:
    """Whether this is an Ampere GPU or newer, with ``package`` installed."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return importlib.util.find_spec(package) is not None


def project(
    op: Callable[..., Tensor], inputs: Sequence[Tensor], linears: Sequence[nn.Linear], *, recompute: bool
) -> Sequence[Tensor]:
    """Each linear layer applied to ``op(*inputs)``, which with ``recompute`` is not kept for backward."""
    if recompute:
        weights = [tensor for linear in linears for tensor in (linear.weight, linear.bias)]
        return _RecomputedProjection.apply(op, len(inputs), *inputs, *weights)
    shared = op(*inputs)
    return [linear(shared) for linear in linears]


class _RecomputedProjection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Callable[..., Tensor], count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.op, ctx.count = op, count
        ctx.save_for_backward(*tensors)
        shared, weights = op(*tensors[:count]), tensors[count:]
        return tuple(F.linear(shared, w, b) for w, b in zip(weights[::2], weights[1::2], strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs = [tensor.detach().requires_grad_() for tensor in saved[: ctx.count]]
        weights, biases = saved[ctx.count :: 2], saved[ctx.count + 1 :: 2]
        with torch.enable_grad():
            shared = ctx.op(*inputs)
        weight_grads: list[Tensor | None] = []
        for grad, bias in zip(grads, biases, strict=True):
            weight_grads += [grad.T @ shared, None if bias is None else grad.sum(0)]
        # Nothing reads the recomputed values again, so their memory takes their gradient.
        shared_grad = torch.mm(grads[0], weights[0], out=shared.data)
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            shared_grad.addmm_(grad, weight)
        return None, None, *torch.autograd.grad(shared, inputs, shared_grad), *weight_grads
