"""The Llama, Qwen2 and Qwen3 decoder over packed tokens, under transformers' parameter names."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.batching.packing import Pack
from trainer.batching.segments import Segments
from trainer.models.head import log_probs_and_entropy, log_probs_entropy_and_squares
from trainer.models.ops import PlainOps, project
from trainer.models.source import ModelSource
from trainer.parallel.activations import ActivationOffload
from trainer.specs.families import HeadKind, Shape

Recompute = Literal["nothing", "cheap", "all"]


@dataclass(frozen=True)
class Execution:
    """How a model runs. None of it changes the result."""

    ops: PlainOps
    attend: Callable[[Tensor, Tensor, Tensor, Segments], Tensor]
    recompute: tuple[Recompute, ...]  # for each layer
    offload_activations: bool
    head_chunk: int
    fused_head: bool
    sum_pi_squared: bool = False  # whether a language head yields this third output


@dataclass(frozen=True)
class Context:
    """What every block of one forward pass shares."""

    execution: Execution
    segments: Segments
    cos: Tensor
    sin: Tensor


class Norm(nn.Module):
    """RMSNorm, which can run together with the projections that follow it."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor, ops: PlainOps) -> Tensor:
        return ops.norm(x, self.weight, self.eps)

    def project(self, x: Tensor, linears: list[nn.Linear], ops: PlainOps, recompute: bool) -> list[Tensor]:
        """Normalise, then apply each linear layer."""
        return list(
            project(lambda x, w: ops.norm(x, w, self.eps), (x, self.weight), linears, recompute=recompute)
        )


class Attention(nn.Module):
    """Grouped-query attention with rotary positions."""

    def __init__(self, shape: Shape, eps: float) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        self.q_proj = nn.Linear(shape.hidden, queries, shape.qkv_bias)
        self.k_proj = nn.Linear(shape.hidden, keys, shape.qkv_bias)
        self.v_proj = nn.Linear(shape.hidden, keys, shape.qkv_bias)
        self.o_proj = nn.Linear(queries, shape.hidden, shape.out_bias)
        self.q_norm = Norm(shape.head_dim, eps) if shape.qk_norm else None
        self.k_norm = Norm(shape.head_dim, eps) if shape.qk_norm else None

    def forward(self, x: Tensor, norm: Norm, context: Context, cheap: bool, keep: Tensor | None) -> Tensor:
        ops = context.execution.ops
        projected = norm.project(x, [self.q_proj, self.k_proj, self.v_proj], ops, cheap)
        q, k, v = (each.unflatten(1, (-1, self.head_dim)) for each in projected)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q, ops), self.k_norm(k, ops)
        q, k = ops.rotate(q, k, context.cos, context.sin)
        mixed = context.execution.attend(q, k, v, context.segments).flatten(1)
        return self.o_proj(mixed if keep is None else mixed.index_select(0, keep))


class Mlp(nn.Module):
    """The SwiGLU feed-forward layer."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.hidden, shape.intermediate, shape.mlp_bias)
        self.up_proj = nn.Linear(shape.hidden, shape.intermediate, shape.mlp_bias)
        self.down_proj = nn.Linear(shape.intermediate, shape.hidden, shape.mlp_bias)

    def forward(self, x: Tensor, norm: Norm, ops: PlainOps, cheap: bool) -> Tensor:
        gate_and_up = norm.project(x, [self.gate_proj, self.up_proj], ops, cheap)
        return project(ops.swiglu, gate_and_up, [self.down_proj], recompute=cheap)[0]


class Block(nn.Module):
    """One decoder layer: attention and the MLP, each after a norm and with a residual."""

    def __init__(self, shape: Shape, eps: float) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden, eps)
        self.self_attn = Attention(shape, eps)
        self.post_attention_layernorm = Norm(shape.hidden, eps)
        self.mlp = Mlp(shape)

    def forward(self, x: Tensor, context: Context, recompute: Recompute, keep: Tensor | None) -> Tensor:
        """With ``keep``, only those tokens go on once attention has read the others."""
        if recompute == "all":
            return checkpoint(
                self._run, x, context, False, keep, use_reentrant=False, preserve_rng_state=False
            )
        return self._run(x, context, recompute == "cheap", keep)

    def _run(self, x: Tensor, context: Context, cheap: bool, keep: Tensor | None) -> Tensor:
        residual = x if keep is None else x.index_select(0, keep)
        x = residual + self.self_attn(x, self.input_layernorm, context, cheap, keep)
        return x + self.mlp(x, self.post_attention_layernorm, context.execution.ops, cheap)


class Body(nn.Module):
    """The embedding, the layers and the final norm."""

    def __init__(self, shape: Shape, eps: float, pad_token: int | None) -> None:
        super().__init__()
        # As in transformers, the pad token's row learns nothing from being read, even where it is real text.
        self.embed_tokens = nn.Embedding(shape.vocab, shape.hidden, pad_token)
        self.layers = nn.ModuleList(Block(shape, eps) for _ in range(shape.layers))
        self.norm = Norm(shape.hidden, eps)

    def forward(self, pack: Pack, execution: Execution, rotary: nn.Module) -> Tensor:
        """The final hidden state of each token that predicts a response token."""
        # An actor can emit a padding id, which is no token, past the end of a critic's smaller table.
        x = self.embed_tokens(pack.tokens.clamp(max=self.embed_tokens.num_embeddings - 1))
        cos, sin = rotary(x, pack.positions[None])
        context = Context(execution, pack.segments, cos[0], sin[0])
        training = torch.is_grad_enabled()
        offload = ActivationOffload(x.device) if training and execution.offload_activations else None
        for index, layer in enumerate(self.layers):
            last = index == len(self.layers) - 1
            with offload.layer(keep=last) if offload else nullcontext():
                recompute = execution.recompute[index] if training else "nothing"
                x = layer(x, context, recompute, pack.predictors if last else None)
        return self.norm(x, execution.ops)


class LanguageHead(nn.Module):
    """An untied output table. It yields log-probs and entropies without keeping the logits."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape.vocab, shape.hidden))

    def forward(
        self, hidden: Tensor, labels: Tensor, temperature: float, how: Execution
    ) -> tuple[Tensor, ...]:
        return _language_outputs(hidden, self.weight, labels, temperature, how)


def _language_outputs(
    hidden: Tensor, table: Tensor, labels: Tensor, temperature: float, how: Execution
) -> tuple[Tensor, ...]:
    head = log_probs_entropy_and_squares if how.sum_pi_squared else log_probs_and_entropy
    return head(hidden, table, labels, temperature, how.head_chunk, how.fused_head)


class Decoder(nn.Module):
    """Yields, for each response token, its log-prob and entropy, or one value."""

    def __init__(self, shape: Shape, eps: float, head: HeadKind, pad_token: int | None = None) -> None:
        super().__init__()
        self.model = Body(shape, eps, pad_token)
        self.lm_head = LanguageHead(shape) if head == "language" and not shape.tied else None
        self.score = None if head == "language" else nn.Linear(shape.hidden, 1, bias=head == "value")

    def forward(
        self, pack: Pack, how: Execution, rotary: nn.Module, temperature: float
    ) -> tuple[Tensor, ...]:
        hidden = self.model(pack, how, rotary)
        if self.score is not None:
            values = hidden.float() @ self.score.weight[0].float()
            return (values if self.score.bias is None else values + self.score.bias.float(),)
        if self.lm_head is not None:
            return self.lm_head(hidden, pack.labels, temperature, how)
        return _language_outputs(hidden, self.model.embed_tokens.weight, pack.labels, temperature, how)


def build_decoder(source: ModelSource, head: HeadKind) -> Decoder:
    return Decoder(source.shape, source.config.rms_norm_eps, head, source.config.pad_token_id)
