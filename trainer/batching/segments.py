"""Where each sequence lies in a row of packed tokens."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionOptions:
    """How a layer's attention differs from Llama's."""

    scale: float | None = None  # of the scores; None is one over the root of a head's size
    window: int | None = None  # how many keys a query sees, its own included
    softcap: float | None = None  # the scores become softcap * tanh(score / softcap)


@dataclass(frozen=True)
class Segments:
    """Runs of consecutive queries, each with its own run of keys, aligned at their ends.

    A response whose prompt is shared has more keys than queries: the prompt's, then its own.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor
    key_offsets: Tensor
    key_index: Tensor | None  # the token behind each key; None when keys and queries are the same tokens
    options: AttentionOptions = AttentionOptions()

    @classmethod
    def of(cls, queries: list[int], keys: list[int], key_index: Tensor | None, device: torch.device) -> Self:
        offsets = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], dtype=torch.int32)
        query_offsets, key_offsets = upload(offsets, device)
        index = None if key_index is None else upload(key_index, device)
        return cls(queries, keys, query_offsets, key_offsets, index)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
