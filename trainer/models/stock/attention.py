"""Our attention over packed sequences, registered with transformers as one of its implementations.

A model asks its implementation for a mask, and hands that to each layer. Ours is no tensor, but says where
the sequences lie. The window therefore comes from where the model's plain attention takes it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface

from trainer.batching.segments import AttentionOptions, Segments

PACKED = "packed"
Attend = Callable[[Tensor, Tensor, Tensor, Segments], Tensor]
#: Tensors that models pass along to every attention function, although no implementation needs them.
_IGNORED = {"position_ids", "cache_position"}


@dataclass(frozen=True)
class PackedMask:
    """What stands in for the attention mask."""

    attend: Attend
    segments: Segments
    window: int | None = None


_current: ContextVar[PackedMask] = ContextVar("packed_mask")


@contextmanager
def packed_sequences(attend: Attend, segments: Segments) -> Iterator[None]:
    """Run a model's forward pass inside, on one row of these sequences."""
    token = _current.set(PackedMask(attend, segments))
    try:
        yield
    finally:
        _current.reset(token)


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> PackedMask:
    if use_vmap:  # transformers sets it where a model adds a rule of its own
        raise NotImplementedError("Packed attention takes only causal masks and sliding windows.")
    return replace(_current.get(), window=local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """``[1, heads, tokens, dim]`` in, and ``[1, tokens, heads, dim]`` out."""
    unknown = [name for name, each in others.items() if isinstance(each, Tensor) and name not in _IGNORED]
    if unknown or not isinstance(attention_mask, PackedMask):
        raise NotImplementedError(f"Packed attention does not take {', '.join(unknown) or 'this mask'}.")
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    dim, value_dim = q.shape[-1], v.shape[-1]
    if value_dim < dim:  # as in latent attention; the kernels need one size
        v = F.pad(v, (0, dim - value_dim))
    scale = None if scaling is None or math.isclose(scaling, dim**-0.5) else scaling
    segments = replace(
        attention_mask.segments, options=AttentionOptions(scale, attention_mask.window, softcap)
    )
    mixed = attention_mask.attend(q, k, v, segments)
    return (mixed[..., :value_dim] if value_dim < dim else mixed)[None], None


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _mask)
