"""Measuring the memory that a model's layers take for each token."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from trainer.batching.batch import Batch, Trajectory
from trainer.batching.packing import pack
from trainer.models.attention import attend
from trainer.models.decoder import Execution
from trainer.models.ops import PlainOps
from trainer.models.stock.comparison import CPU, Recipe
from trainer.models.stock.stand_ins import CheapProducts, LiveTensors
from trainer.specs.surveyed import LayerActivations, Precision

#: A prime, so that no other dimension of a tensor is taken for the tokens.
TOKENS = 37


class _InPlaceBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.save_for_backward(first, second)
        return first.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        first, second = ctx.saved_tensors
        return (first.detach(), second.detach()) if first.shape == second.shape else (grad, second.clone())


class LigerAllocations(PlainOps):
    """Allocates as Liger's norm and SwiGLU do: one output, and gradients written over what is there."""

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _InPlaceBackward.apply(x, weight)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return _InPlaceBackward.apply(gate, up)


class _AllMeasuredError(Exception):
    """Ends the forward pass after the last layer of interest."""


def measure_layers(
    config: PreTrainedConfig, recipe: Recipe, stack: str, indices: list[int]
) -> list[dict[Precision, LayerActivations]]:
    """The activations of the layers at these rising indices."""
    wide, narrow = (recipe.stand_in(config, dtype, "language") for dtype in (torch.float32, torch.bfloat16))
    runs: dict[Precision, tuple[nn.Module, PlainOps]] = {
        "fp32": (wide, PlainOps()),
        "bf16": (narrow, PlainOps()),
        "fused": (narrow, LigerAllocations()),
    }
    measured: list[dict[Precision, LayerActivations]] = [{} for _ in indices]
    for precision, (model, ops) in runs.items():
        layers = list(model.get_submodule(stack).children())
        how = Execution(ops, attend, tuple("nothing" for _ in layers), False, TOKENS, False)
        chosen = [layers[index] for index in indices]
        for each, call in zip(measured, _calls(model, chosen, how), strict=True):
            each[precision] = _measure(call)
    return measured


def _calls(model: nn.Module, layers: list[nn.Module], how: Execution) -> list[partial[Any]]:
    """Each of these layers with the arguments that it gets in a pass over one sequence."""
    calls: list[partial[Any]] = []

    def record(layer: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        calls.append(partial(layer, *arguments, **named))
        if layer is layers[-1]:
            raise _AllMeasuredError

    tokens = np.arange(TOKENS) % 16
    packed = pack(Batch([Trajectory(0, tokens[:1], tokens)], 1, np.array([TOKENS])), [[0]], CPU)
    with ExitStack() as hooks, suppress(_AllMeasuredError), torch.no_grad(), CheapProducts():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        model(packed, how, None, 1.0)
    return calls


def _measure(call: partial[Any]) -> LayerActivations:
    def run(hidden: Tensor) -> Tensor:
        output = call.func(hidden, *call.args[1:], **call.keywords)
        return output if isinstance(output, Tensor) else output[0]

    with torch.no_grad(), LiveTensors(TOKENS) as live:
        run(call.args[0].clone())
    inference = (
        max(single for single, _ in live.peaks.values()),
        max(pairs for _, pairs in live.peaks.values()),
    )
    start = call.args[0].detach().requires_grad_()
    with torch.enable_grad(), LiveTensors(TOKENS) as live:
        # The weights' gradients are not made, because the estimate counts them by itself.
        loss = run(start.clone()).mul(2).sum()
        saved = live.now()
        live.restart_peaks()
        torch.autograd.grad(loss, start)
    return LayerActivations(inference, saved, [(peak, weights) for weights, peak in live.peaks.items()])
