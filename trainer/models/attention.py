"""Causal attention over a row of packed sequences, none of which sees another."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from trainer.batching.segments import AttentionOptions, Segments
from trainer.models.long_attention import MixedAttention, has_cudnn_attention, split_by_kernel
from trainer.models.ops import has_fast_kernels
from trainer.specs.surveyed import CAPPED_QUERIES

#: The largest head that FlashAttention takes. Its size must also be a multiple of 8.
FLASH_HEAD_DIM = 256


def attend(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    """``[tokens, heads, dim]`` in and out; keys and values may have fewer heads."""
    if segments.key_index is not None:
        k, v = k.index_select(0, segments.key_index), v.index_select(0, segments.key_index)
    options, dim = segments.options, q.shape[-1]
    fits_flash = q.dtype == torch.bfloat16 and dim <= FLASH_HEAD_DIM and dim % 8 == 0 and not options.softcap
    if fits_flash and has_fast_kernels(q.device):
        return _attend_fused(q, k, v, segments)
    one = _attend_capped if options.softcap else _attend_one
    pieces = q.split(segments.query_lengths), k.split(segments.key_lengths), v.split(segments.key_lengths)
    return torch.cat([one(*piece, options) for piece in zip(*pieces, strict=True)])


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    options = segments.options
    if options == AttentionOptions() and has_cudnn_attention(q.device, *q.shape[1:], k.shape[1]):
        runs = split_by_kernel(segments, q.shape[1:].numel())
        if any(run.padded_to for run in runs):
            return MixedAttention.apply(q, k, v, runs)
    # The kernel behind torch's varlen_attn, whose wrapper takes grouped heads only from torch 2.12 on.
    offsets = segments.query_offsets, segments.key_offsets
    longest = max(segments.query_lengths), max(segments.key_lengths)
    window = {"window_size_left": options.window - 1, "window_size_right": 0} if options.window else {}
    flash = torch.ops.aten._flash_attention_forward
    return flash(q, k, v, *offsets, *longest, 0.0, True, False, scale=options.scale, **window)[0]


def _visible(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    """Which keys each query sees, if the last query is at the last key."""
    earlier = len(k) - len(q)
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril_(earlier)
    return mask.triu_(earlier - window + 1) if window else mask


def _attend_one(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    plain = len(q) == len(k) and len(k) <= (options.window or len(k))
    mask = None if plain else _visible(q, k, options.window)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=plain, scale=options.scale, enable_gqa=True)
    return out.squeeze(0).transpose(0, 1)


def _attend_capped(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    """torch has no kernel that caps scores, so they are made a block at a time, and again in backward."""
    blocks, end = [], len(k) - len(q)
    for queries in q.split(CAPPED_QUERIES):
        keys = slice(max(0, end - options.window + 1) if options.window else 0, end + len(queries))
        arguments = queries, k[keys], v[keys], options
        blocks.append(checkpoint(_capped_block, *arguments, use_reentrant=False, preserve_rng_state=False))
        end = keys.stop
    return torch.cat(blocks)


def _capped_block(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    assert options.softcap
    scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k)
    scores = scores.mul_((options.scale or q.shape[-1] ** -0.5) / options.softcap).tanh_() * options.softcap
    scores = scores.masked_fill_(~_visible(q, k, options.window), -torch.inf)
    weights = scores.softmax(dim=-1, dtype=torch.float32).to(q.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2)
