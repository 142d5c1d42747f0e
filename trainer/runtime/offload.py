"""Keeping tensors on the host between the phases that use them."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainer.parallel.transfer import PinnedBytes, Transfer


class HostOffload:
    """Moves a set of tensors to the host and back.

    It empties and refills their storage in place, so FSDP2's views of it stay valid. The first ``frozen`` of
    the tensors never change, so they are copied to the host only once.
    """

    def __init__(self, tensors: Callable[[], list[Tensor]], device: torch.device, frozen: int = 0) -> None:
        self._tensors, self._device, self._frozen = tensors, device, frozen
        self._host: PinnedBytes | None = None
        self._sizes: list[int] = []
        self._arriving: Transfer | None = None
        self._leaving: Transfer | None = None
        self._predecessor: HostOffload | None = None
        self._host_is_current = False
        self.offloaded = False

    @property
    def nbytes(self) -> int:
        """The memory that the tensors take while they are on the device."""
        return sum(self._sizes if self.offloaded else (storage.nbytes() for storage in self._storages()))

    def changed(self) -> None:
        """The tensors were written to, so the host's copy is out of date."""
        self._host_is_current = False

    def write_back(self) -> None:
        """Start copying the tensors to the host, if they have changed. They may be read meanwhile."""
        if self.offloaded or self._host_is_current:
            return
        first = 0 if self._host is None else self._frozen
        if self._host is None:
            self._sizes = [storage.nbytes() for storage in self._storages()]
            self._host = PinnedBytes(sum(self._sizes), self._device)
        pairs = zip(self._host.bytes.split(self._sizes)[first:], self._bytes()[first:], strict=True)
        self._leaving, self._host_is_current = Transfer(pairs, self._device), True

    def offload(self) -> None:
        """Free the tensors' memory on the device, once the host has their current values."""
        if self.offloaded:
            return
        self.wait()
        self.write_back()
        if self._leaving is not None:
            self._leaving.wait()
        for storage in self._storages():
            storage.resize_(0)
        self._leaving, self.offloaded = None, True

    def follow(self, predecessor: "HostOffload") -> None:
        """Let other tensors start for the host. The next ``fetch`` frees their memory, and then takes it."""
        predecessor.write_back()
        self._predecessor = predecessor

    def fetch(self) -> None:
        """Start the way to the device. ``wait`` must come before any use."""
        if self._predecessor is not None:
            self._predecessor.offload()
            self._predecessor = None
        if not self.offloaded or self._host is None:
            return
        for storage, size in zip(self._storages(), self._sizes, strict=True):
            storage.resize_(size)
        pairs = zip(self._bytes(), self._host.bytes.split(self._sizes), strict=True)
        self._arriving, self.offloaded = Transfer(pairs, self._device), False

    def wait(self) -> None:
        self.fetch()
        if self._arriving is not None:
            self._arriving.wait()
            self._arriving = None

    def release(self) -> None:
        """Stay on the device from now on, and give the host's copy up."""
        self.wait()
        self._host, self._leaving, self._host_is_current = None, None, False

    def _storages(self) -> list[torch.UntypedStorage]:
        return [tensor.untyped_storage() for tensor in self._tensors()]

    def _bytes(self) -> list[Tensor]:
        return [torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for each in self._storages()]
