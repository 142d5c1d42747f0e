"""LoRA on any model's linear modules: attaching it, starting it, and merging it into whole weights.

Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models". peft's own layers are not used, because they
rename the base weights, and make three more passes over each output. Their saved form is the same.
"""

import math
import pickle
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.errors import InputError
from trainer.parallel.sharding import first_row, local
from trainer.pretrained.adapter import MERGED_AT_ONCE, Adapter

_PARTS = ("weight", "lora.A", "lora.B")


class LowRank(nn.Module):
    """The trained part of one linear module, which adds ``scale × B × A`` to its weight."""

    def __init__(self, outputs: int, inputs: int, adapter: Adapter, *, transposed: bool) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.empty(adapter.rank, inputs, dtype=torch.float32))
        self.B = nn.Parameter(torch.empty(outputs, adapter.rank, dtype=torch.float32))
        self.scale = adapter.scale
        self.transposed = transposed  # GPT-2's Conv1D stores its weight as inputs × outputs
        self.enabled = True


def attach(model: nn.Module, adapter: Adapter) -> dict[str, LowRank]:
    """Give each of the adapter's modules a submodule ``lora``. Returns these by their parent's name."""
    added = {}
    for name, (outputs, inputs) in adapter.modules.items():
        linear = model.get_submodule(name)
        added[name] = linear.lora = LowRank(
            outputs, inputs, adapter, transposed=not isinstance(linear, nn.Linear)
        )
        linear.forward = partial(_forward, linear)  # type: ignore[method-assign]
    return added


def parameter_names(added: dict[str, LowRank]) -> set[str]:
    """The names that the adapter's parameters have in the model."""
    return {f"{module}.lora.{matrix}" for module in added for matrix in "AB"}


def active(linear: nn.Module) -> LowRank | None:
    """The module's adapter, if it has one that is switched on."""
    lora: LowRank | None = getattr(linear, "lora", None)
    return lora if lora and lora.enabled else None


def _forward(linear: Any, x: Tensor) -> Tensor:
    own_forward = type(linear).forward
    if (lora := active(linear)) is None:
        return own_forward(linear, x)
    if own_forward is not nn.Linear.forward:
        return own_forward(linear, x) + F.linear(F.linear(x, lora.A) * lora.scale, lora.B)
    rows = x.flatten(0, -2)
    result = _AdaptedLinear.apply(rows, linear.weight, linear.bias, lora.A, lora.B, lora.scale)
    # The large product comes last and adds to the small one, so that the sum is rounded once. Added to an
    # output that is already rounded, a small term would be lost.
    result.detach().addmm_(rows.detach(), linear.weight.T)
    return result if x.dim() == 2 else result.unflatten(0, x.shape[:-1])


class _AdaptedLinear(torch.autograd.Function):
    """The gradients of an adapted linear module, and its output without the frozen weight's product.

    The caller adds that product, which saves nothing. So a checkpoint, whose recomputation stops at the last
    saved tensor, does not repeat it for a layer's last module.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        reduced, ctx.scale = F.linear(x, a).mul_(scale), scale
        ctx.save_for_backward(x, weight, a, b, reduced)
        return F.linear(reduced, b, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, reduced = ctx.saved_tensors
        reduced_grad = (grad @ b).mul_(ctx.scale)
        x_grad = (reduced_grad @ a).addmm_(grad, weight) if ctx.needs_input_grad[0] else None
        return x_grad, None, None, reduced_grad.T @ x, grad.T @ reduced, None


def peft_name(module: str, matrix: str) -> str:
    """The name under which peft saves a module's ``A`` or ``B``."""
    return f"base_model.model.{module}.lora_{matrix}.weight"


def _peft_shapes(adapter: Adapter) -> dict[str, list[int]]:
    return {
        peft_name(module, matrix): shape
        for module, (outputs, inputs) in adapter.modules.items()
        for matrix, shape in (("A", [adapter.rank, inputs]), ("B", [outputs, adapter.rank]))
    }


def read_saved(adapter: Adapter) -> dict[str, Tensor]:
    """The tensors that the adapter starts from, or none for a new one. They must fit its modules exactly."""
    if (file := adapter.weights) is None:
        return {}
    try:
        safe = file.suffix == ".safetensors"
        saved = load_file(file) if safe else torch.load(file, map_location="cpu", weights_only=True)
        shapes = {name: list(tensor.shape) for name, tensor in saved.items()}
    except (OSError, RuntimeError, EOFError, AttributeError, SafetensorError, pickle.PickleError) as error:
        raise InputError(f"Cannot read the adapter's weights in {file}: {error}") from error
    wanted = _peft_shapes(adapter)
    for name in wanted | shapes:
        if wanted.get(name) != shapes.get(name):
            raise InputError(
                f"The adapter {file} does not fit its config and the model: {name} is "
                f"{shapes.get(name, 'missing')}, and should be {wanted.get(name, 'absent')}."
            )
    return saved


@torch.no_grad()
def start(added: dict[str, LowRank], saved: dict[str, Tensor], seed: int) -> None:
    """Fill this rank's rows from ``saved``, or as peft starts an adapter: A at random, and B with zeros."""
    for module, lora in added.items():
        for matrix, parameter in lora.named_parameters():
            name, shard, first = peft_name(module, matrix), local(parameter), first_row(parameter)
            whole = saved[name] if saved else torch.zeros(parameter.shape)
            if not saved and matrix == "A":
                generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
                bound = 1 / math.sqrt(whole.shape[1])
                whole.uniform_(-bound, bound, generator=generator)
            shard.copy_(whole[first : first + len(shard)].reshape(shard.shape))


def merged(tensors: Iterable[tuple[str, Tensor]], added: dict[str, LowRank]) -> Iterator[tuple[str, Tensor]]:
    """A model's whole tensors, with each adapter added to a copy of its module's weight."""
    module_of = {f"{name}.{part}": name for name in added for part in _PARTS}
    waiting: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if (module := module_of.get(name)) is None:
            yield name, tensor
            continue
        waiting[name] = tensor
        if name.endswith(".lora.B"):  # the last of the module's parameters
            yield f"{module}.weight", _merged_weight(module, added[module], waiting)


def _merged_weight(module: str, lora: LowRank, waiting: dict[str, Tensor]) -> Tensor:
    weight, a, b = (waiting.pop(f"{module}.{part}") for part in _PARTS)
    left, right = (a.T, b.T) if lora.transposed else (b, a)
    return merge(weight, left, right, lora.scale, module)


@torch.no_grad()
def merge(weight: Tensor, left: Tensor, right: Tensor, scale: float, name: str) -> Tensor:
    """``weight + scale × left × right`` in the weight's precision, as a new tensor.

    bf16 is rounded stochastically. A frozen weight lies exactly on bf16's grid, so rounding to the nearest
    would drop every change below half a step of that grid, which for hundreds of updates is nearly all of
    them. The noise depends only on ``name``, so all ranks and all steps round alike.
    """
    if weight.dtype != torch.bfloat16:
        return torch.addmm(weight, left, right, alpha=scale)
    result, left, right = torch.empty_like(weight), left.float(), right.float()
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    count = max(1, MERGED_AT_ONCE // weight.shape[1])
    noise = torch.empty_like(weight[:count], dtype=torch.int32).random_(1 << 16, generator=generator)
    for target, rows, factor in zip(*(each.split(count) for each in (result, weight, left)), strict=True):
        exact = rows.float().addmm_(factor, right, alpha=scale)
        # bf16 is the upper half of fp32. The noise carries into it as often as the lower half is large.
        exact.view(torch.int32).add_(noise[: len(rows)]).bitwise_and_(-(1 << 16))
        target.copy_(exact)
        del exact
    return result
