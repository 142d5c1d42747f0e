"""Fused AdamW on a rank's own shards, with clipping by the norm over all ranks."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from trainer.config.schema import Optim
from trainer.parallel.sharding import local
from trainer.parallel.world import World


def total_norm(grads: list[Tensor]) -> Tensor:
    # The host's kernel drops the small terms of a long sum, by percents for an embedding, so it gets rows.
    parts = [torch.linalg.vector_norm(grad, dim=-1).double() if grad.is_cpu else grad for grad in grads]
    return torch.nn.utils.get_total_norm(parts)


class ShardedAdamW:
    """AdamW over this rank's shards.

    Its state exists from the start, so a job that has no room for it fails at once, not at its first step.
    """

    def __init__(self, model: nn.Module, world: World, replicas: int) -> None:
        self._parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        self._world, self._replicas = world, replicas
        self.moments = {
            f"{name}.{kind}": torch.zeros_like(parameter.detach())
            for kind in ("exp_avg", "exp_avg_sq")
            for name, parameter in self._parameters.items()
        }
        self.steps = 0

    def gradient_norm(self) -> float:
        grads = [local(p.grad) for p in self._parameters.values() if p.grad is not None and local(p).numel()]
        squares = total_norm(grads).double().square().cpu()
        return math.sqrt(self._world.sum(squares).item() / self._replicas)

    @torch.no_grad()
    def step(self, settings: Optim, lr: float, norm: float) -> None:
        """Clip the gradient, whose global norm is ``norm``, and update the weights."""
        held = {name: p for name, p in self._parameters.items() if p.grad is not None and local(p).numel()}
        device = local(next(iter(self._parameters.values()))).device
        shrink = max(1.0, (norm + 1e-6) / settings.clip_grad)
        adamw(
            [local(p) for p in held.values()],
            [local(p.grad) for p in held.values() if p.grad is not None],
            [local(self.moments[f"{name}.exp_avg"]) for name in held],
            [local(self.moments[f"{name}.exp_avg_sq"]) for name in held],
            [],
            list(torch.full((len(held),), float(self.steps), device=device).unbind()),
            fused=True,
            grad_scale=torch.tensor(shrink, device=device) if shrink > 1 else None,  # clips in the same pass
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=lr,
            weight_decay=settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        self.steps += 1

    def zero_grad(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None

    def local_state(self) -> list[Tensor]:
        return [local(moment) for moment in self.moments.values()]
