"""Running a model's norms and MLPs through our operations, which are Liger's kernels on a GPU."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.ops import PlainOps

Fused = Callable[[Any, PlainOps, Tensor], Tensor]


def _norm(module: Any, ops: PlainOps, x: Tensor) -> Tensor:
    normalised = ops.norm(x, module.weight, getattr(module, "variance_epsilon", None) or module.eps)
    if normalised.requires_grad:
        # Liger overwrites this gradient, which a residual shares where the norm comes after its block.
        normalised.register_hook(torch.clone)
    return normalised


def _mlp(module: Any, ops: PlainOps, x: Tensor) -> Tensor:
    return module.down_proj(ops.swiglu(module.gate_proj(x), module.up_proj(x)))


def fused_form(module: nn.Module) -> tuple[Fused, int] | None:
    """What might do this module's work, by the look of it, and the width of its input."""
    tensors = {name.partition(".")[0]: each for name, each in module.named_parameters() if "bias" not in name}
    if type(module).__name__.endswith("RMSNorm") and tensors.keys() == {"weight"}:
        stated = hasattr(module, "variance_epsilon") or hasattr(module, "eps")
        return (_norm, len(tensors["weight"])) if stated and tensors["weight"].dim() == 1 else None
    if tensors.keys() == {"gate_proj", "up_proj", "down_proj"} and isinstance(module.up_proj, nn.Linear):
        return _mlp, module.up_proj.in_features
    return None


@torch.no_grad()
def fusable_classes(model: nn.Module) -> tuple[str, ...]:
    """The classes whose every module gives what its fused form gives, on tiny, usual and huge inputs."""
    agrees: dict[str, bool] = {}
    generator, scales = torch.Generator().manual_seed(0), torch.tensor([1e-3, 1.0, 1e3])[None, :, None]
    for module in model.modules():
        name, form = type(module).__name__, fused_form(module)
        same = form is not None and len(inspect.signature(module.forward).parameters) == 1
        if form and same and agrees.get(name, True):
            x = scales * torch.randn(1, 3, form[1], generator=generator)
            expected = module(x)
            same = isinstance(expected, Tensor) and _close(form[0](module, PlainOps(), x), expected)
        agrees[name] = same and agrees.get(name, True)
    return tuple(sorted(name for name, same in agrees.items() if same))


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool(((found - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())
