"""The cheap operations of a block, plain and fused."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.models import lora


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
        tensors = [tensor for linear in linears for tensor in _Matrices.of(linear)]
        scales = [adapter.scale if adapter else 0.0 for adapter in map(lora.active, linears)]
        return _RecomputedProjection.apply(op, len(inputs), scales, *inputs, *tensors)
    shared = op(*inputs)
    return [linear(shared) for linear in linears]


class _Matrices(NamedTuple):
    """A linear layer's tensors. ``a`` and ``b`` are those of its adapter, if it has one."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None

    @classmethod
    def of(cls, linear: nn.Linear) -> Self:
        adapter = lora.active(linear)
        a, b = (adapter.A, adapter.B) if adapter else (None, None)
        return cls(linear.weight, linear.bias, a, b)

    @classmethod
    def split(cls, tensors: Sequence[Any]) -> list[Self]:
        count = len(cls._fields)
        return [cls(*tensors[first : first + count]) for first in range(0, len(tensors), count)]

    def apply(self, x: Tensor, scale: float) -> Tensor:
        if self.a is None or self.b is None:
            return F.linear(x, self.weight, self.bias)
        return F.linear(F.linear(x, self.a).mul_(scale), self.b, self.bias).addmm_(x, self.weight.T)


class _RecomputedProjection(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, op: Callable[..., Tensor], count: int, scales: list[float], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.op, ctx.count, ctx.scales = op, count, scales
        ctx.save_for_backward(*tensors)
        shared, layers = op(*tensors[:count]), _Matrices.split(tensors[count:])
        return tuple(layer.apply(shared, scale) for layer, scale in zip(layers, scales, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs = [tensor.detach().requires_grad_() for tensor in saved[: ctx.count]]
        layers = _Matrices.split(saved[ctx.count :])
        wanted = _Matrices.split(ctx.needs_input_grad[3 + ctx.count :])
        with torch.enable_grad():
            shared = ctx.op(*inputs)
        weight_grads: list[Tensor | None] = []
        products = []  # whose sum is the gradient of ``shared``
        for grad, layer, wants, scale in zip(grads, layers, wanted, ctx.scales, strict=True):
            weight_grads += [grad.T @ shared if wants.weight else None, grad.sum(0) if wants.bias else None]
            if layer.a is None or layer.b is None:
                weight_grads += [None, None]
            else:
                reduced, reduced_grad = F.linear(shared, layer.a).mul_(scale), (grad @ layer.b).mul_(scale)
                weight_grads += [reduced_grad.T @ shared, grad.T @ reduced]
                products.append((reduced_grad, layer.a))
            products.append((grad, layer.weight))
        # Nothing reads the recomputed values again, so their memory takes their gradient.
        shared_grad = torch.mm(*products[0], out=shared.data)
        for product in products[1:]:
            shared_grad.addmm_(*product)
        return None, None, None, *torch.autograd.grad(shared, inputs, shared_grad), *weight_grads
