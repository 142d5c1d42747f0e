"""Stream weights to another process on the same device, through a buffer that both have mapped.

The receiver owns the buffer, because the trainer's expandable segments cannot be shared without the right to
trace the other process. Only names and sizes travel on the connection.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import reduce_tensor

from trainer.errors import RunError

BUFFER_BYTES = 128 << 20


class WeightPiece(NamedTuple):
    """The bytes of a tensor from ``start`` on. Pieces lie in the buffer one after another."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int
    size: int


BufferHandle = tuple[Callable[..., Tensor], tuple[Any, ...]]


def share_buffer(buffer: Tensor) -> BufferHandle:
    """What another process needs to map the buffer. Send it on a connection."""
    return reduce_tensor(buffer)


def open_buffer(handle: BufferHandle, device: torch.device) -> Tensor:
    """Map the buffer. Its GPU has another index here, because the other process sees fewer GPUs."""
    rebuild, values = handle
    arguments = inspect.signature(rebuild).bind(*values).arguments
    if device.type == "cuda":
        arguments["storage_device"] = device.index
    return rebuild(**arguments)


def send_weights(
    weights: Iterable[tuple[str, Tensor]], buffer: Tensor, hand_over: Callable[[list[WeightPiece]], None]
) -> None:
    """Fill the buffer repeatedly. ``hand_over`` returns once it has been read. No pieces mean the end."""
    pieces: list[WeightPiece] = []
    used = 0
    for name, tensor in weights:
        data, start = _as_bytes(tensor.detach().contiguous()), 0
        while start < len(data):
            size = min(len(data) - start, len(buffer) - used)
            buffer[used : used + size].copy_(data[start : start + size])
            pieces.append(WeightPiece(name, tuple(tensor.shape), tensor.dtype, start, size))
            start, used = start + size, used + size
            if used == len(buffer):
                _finish_copies(buffer)
                hand_over(pieces)
                pieces, used = [], 0
    if pieces:
        _finish_copies(buffer)
        hand_over(pieces)
    hand_over([])


def receive_weights(connection: Connection, buffer: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The tensors that ``send_weights`` sends. Each has memory of its own, so the caller may keep it."""
    while pieces := connection.recv():
        sizes = [piece.size for piece in pieces]
        for piece, data in zip(pieces, buffer[: sum(sizes)].split(sizes), strict=True):
            if piece.start == 0:
                tensor = torch.empty(piece.shape, dtype=piece.dtype, device=buffer.device)
            _as_bytes(tensor)[piece.start : piece.start + piece.size].copy_(data)
            if piece.start + piece.size == tensor.nbytes:
                yield piece.name, tensor
        _finish_copies(buffer)
        connection.send(None)
    connection.send(None)


@torch.no_grad()
def load_all(model: nn.Module, weights: Iterator[tuple[str, Tensor]]) -> None:
    """Load the weights, and raise if a parameter is skipped: sleep has discarded its old value.

    SGLang does not say which it has loaded, so each one's first number is set to NaN beforehand.
    """
    marked = {
        name: each for name, each in model.named_parameters() if each.is_floating_point() and each.numel()
    }
    for parameter in marked.values():
        parameter[(0,) * parameter.dim()] = math.nan
    model.load_weights(weights)  # type: ignore[operator]
    if left := next(weights, None):
        raise RunError(f"its model stopped taking weights before {left[0]}.")
    firsts = torch.stack([each[(0,) * each.dim()].float() for each in marked.values()])
    if missed := [name for name, unset in zip(marked, firsts.isnan().tolist(), strict=True) if unset]:
        raise RunError(f"it took no value for {', '.join(missed[:5])}, or the actor's is NaN.")


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _finish_copies(buffer: Tensor) -> None:
    """The other process does not wait for this one's stream."""
    if buffer.is_cuda:
        torch.cuda.current_stream(buffer.device).synchronize()
