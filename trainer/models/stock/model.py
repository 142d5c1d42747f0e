"""transformers' own model behind the fast decoder's interface, under transformers' parameter names."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.batching.packing import Pack
from trainer.models.decoder import Execution
from trainer.models.head import LogitOptions, log_probs_and_entropy, log_probs_entropy_and_squares
from trainer.models.stock.attention import PACKED, packed_sequences
from trainer.models.stock.fusing import Fused, fused_form
from trainer.models.stock.plain import Parts, body_of
from trainer.parallel.activations import ActivationOffload
from trainer.specs.families import HeadKind


@dataclass
class _Running:
    """The settings of the latest forward pass, which its backward pass reads too."""

    how: Execution
    offload: ActivationOffload | None


class StockModel(nn.Module):
    """Yields, for each response token, its log-prob and entropy, or one value.

    It takes over the modules of ``plain``, and wraps the ``forward`` of the layers, the head, and the modules
    whose classes are ``fusable``.
    """

    _running: _Running

    def __init__(
        self,
        plain: Any,
        head: HeadKind,
        *,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
        fusable: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._parts = parts = Parts.of(plain)
        self._packs = plain.config._attn_implementation == PACKED
        self._logits = partial(LogitOptions, scale=logit_scale, cap=logit_cap)
        table = plain.get_submodule(parts.head)
        for name, child in plain.named_children():
            if head == "language" or child is not table:
                self.add_module(name, child)
        self.score = None if head == "language" else nn.Linear(table.in_features, 1, bias=head == "value")
        if head == "language":
            table.forward = partial(self._language_outputs, table)
        for index, layer in enumerate(plain.get_submodule(parts.stack)):
            layer.forward = partial(self._run_layer, index, layer.forward)
        for module in plain.modules():
            if type(module).__name__ in fusable and (form := fused_form(module)):
                module.forward = partial(self._run_fused, form[0], module)

    def forward(self, pack: Pack, how: Execution, rotary: None, temperature: float) -> tuple[Tensor, ...]:
        offloads = torch.is_grad_enabled() and how.offload_activations
        self._running = _Running(how, ActivationOffload(pack.tokens.device) if offloads else None)
        hidden = self._hidden_states(pack, how).flatten(0, 1).index_select(0, pack.predictors)
        if self.score is None:
            return self.get_submodule(self._parts.head)(hidden, pack.labels, temperature)
        values = hidden.float() @ self.score.weight[0].float()
        return (values if self.score.bias is None else values + self.score.bias.float(),)

    def _hidden_states(self, pack: Pack, how: Execution) -> Tensor:
        body, embedding = body_of(self, self._parts.stack), self.get_submodule(self._parts.embedding)
        # An actor can emit a padding id, which is no token, past the end of a critic's smaller table.
        tokens = pack.tokens.clamp(max=len(embedding.weight) - 1)  # type: ignore[arg-type]
        if not self._packs:  # the padding comes last, where no real token of a causal model reads it
            rows = torch.stack(tokens.split(pack.segments.query_lengths))
            return body(input_ids=rows, use_cache=False)[0]
        with packed_sequences(how.attend, pack.segments):
            # Without a mask, transformers would wait for the device, to look for packed sequences itself.
            inputs = {"input_ids": tokens, "position_ids": pack.positions}
            inputs["attention_mask"] = torch.ones_like(tokens, dtype=torch.bool)
            return body(**{name: each[None] for name, each in inputs.items()}, use_cache=False)[0]

    def _run_layer(self, index: int, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **named)
        how, offload = self._running.how, self._running.offload
        run = partial(forward, **named)
        with offload.layer(keep=index == len(how.recompute) - 1) if offload else nullcontext():
            if how.recompute[index] == "all":
                return checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
            return run(*arguments)

    def _run_fused(self, fused: Fused, module: nn.Module, x: Tensor) -> Tensor:
        return fused(module, self._running.how.ops, x)

    def _language_outputs(
        self, table: nn.Linear, hidden: Tensor, labels: Tensor, temperature: float
    ) -> tuple[Tensor, ...]:
        how = self._running.how
        head = log_probs_entropy_and_squares if how.sum_pi_squared else log_probs_and_entropy
        hidden, options = hidden.to(table.weight.dtype), self._logits(table.bias)
        return head(hidden, table.weight, labels, temperature, how.head_chunk, how.fused_head, options)
