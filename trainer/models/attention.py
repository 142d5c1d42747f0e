"""Causal attention over a row of packed sequences, none of which sees another."""

import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.batching.segments import Segments
from trainer.models.long_attention import MixedAttention, has_cudnn_attention, split_by_kernel
from trainer.models.ops import has_fast_kernels


def attend(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """``[tokens, heads, dim]`` in and out; keys and values may have fewer heads."""
    if segments.key_index is not None:
        k, v = k.index_select(0, segments.key_index), v.index_select(0, segments.key_index)
    if q.dtype == torch.bfloat16 and has_fast_kernels(q.device):
        if has_cudnn_attention(q.device, *q.shape[1:], k.shape[1]):
            runs = split_by_kernel(segments, q.shape[1:].numel())
            if any(run.padded_to for run in runs):
                return MixedAttention.apply(q, k, v, runs)
        # The kernel behind torch's varlen_attn, whose wrapper takes grouped heads only from torch 2.12 on.
        offsets = segments.query_offsets, segments.key_offsets
        longest = max(segments.query_lengths), max(segments.key_lengths)
        return torch.ops.aten._flash_attention_forward(q, k, v, *offsets, *longest, 0.0, True, False)[0]
    pieces = q.split(segments.query_lengths), k.split(segments.key_lengths), v.split(segments.key_lengths)
    return torch.cat([_attend_one(*piece) for piece in zip(*pieces, strict=True)])


def _attend_one(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    earlier = len(k) - len(q)
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(earlier) if earlier else None
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not earlier, enable_gqa=True)
    return out.squeeze(0).transpose(0, 1)
