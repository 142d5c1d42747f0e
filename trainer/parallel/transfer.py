"""Copies between the GPU and the host, on a stream of their own so that they overlap compute."""

import weakref
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor

from trainer.units import GIB


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Transfer:
    """Starts ``(target, source)`` copies once the work queued so far is done. On CPU they happen at once."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> None:
        self._pairs = list(pairs)  # keeps both ends from being reused meanwhile
        self._done: torch.cuda.Event | None = None
        stream = _side_stream(device) if device.type == "cuda" else None
        if stream is None:
            self._copy()
            return
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            self._copy()
        self._done = stream.record_event()

    @torch.no_grad()
    def _copy(self) -> None:
        for target, source in self._pairs:
            target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        """Make later work on the device wait for the copies. The host goes on."""
        if self._done is not None:
            self._done.wait()
        self._done, self._pairs = None, []


class PinnedBytes:
    """Page-locked host memory of an exact size; torch's own pool rounds up to a power of two."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.bytes = torch.zeros(size, dtype=torch.uint8)  # all cores fault the pages in
        if device.type == "cuda" and size:
            runtime = torch.cuda.cudart()
            if int(runtime.cudaHostRegister(self.bytes.data_ptr(), size, 0)):
                raise MemoryError(f"Could not pin {size / GIB:.1f} GiB of host memory for offload.")
            weakref.finalize(self, _unpin, self.bytes).atexit = False


def _unpin(memory: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
