"""Activation offload: what a layer saves for backward leaves during the next, and returns a layer early."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.parallel.transfer import Transfer


class _Saved:
    """One saved tensor, wherever it is just now."""

    def __init__(self, tensor: Tensor, layer: "_Layer | None") -> None:
        self.tensor, self.layer = tensor, layer


class _Layer:
    def __init__(self, device: torch.device, previous: "_Layer | None") -> None:
        self.device, self.previous = device, previous
        self.saved: dict[tuple[object, ...], _Saved] = {}
        self.transfer: Transfer | None = None
        self.away = False

    def pack(self, tensor: Tensor) -> _Saved:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or tensor.device != self.device or not tensor.is_floating_point():
            return _Saved(tensor, None)
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        return self.saved.setdefault(key, _Saved(tensor.detach(), self))

    def move(self, *, away: bool) -> None:
        if away == self.away:
            return
        device, pairs = torch.device("cpu") if away else self.device, []
        for saved in self.saved.values():
            moved = torch.empty_like(
                saved.tensor, device=device, pin_memory=away and self.device.type == "cuda"
            )
            pairs.append((moved, saved.tensor))
            saved.tensor = moved
        self.transfer, self.away = Transfer(pairs, self.device), away

    def settle(self) -> None:
        if self.transfer is not None:
            self.transfer.wait()
            self.transfer = None


def _unpack(saved: _Saved) -> Tensor:
    layer = saved.layer
    if layer is not None and layer.saved:  # the first of its tensors that backward asks for
        layer.move(away=False)
        layer.settle()
        layer.saved = {}  # from here on autograd alone holds them, and frees each after use
        if layer.previous is not None:
            layer.previous.move(away=False)
    return saved.tensor


class ActivationOffload:
    """Offloads the saved activations of one forward pass, and fetches them for its backward pass."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: _Layer | None = None

    @contextmanager
    def layer(self, *, keep: bool) -> Iterator[None]:
        """Run a layer inside. ``keep`` is for the last, whose backward comes at once."""
        layer = self._latest = _Layer(self._device, self._latest)
        with torch.autograd.graph.saved_tensors_hooks(layer.pack, _unpack):
            yield
        if layer.previous is not None:
            layer.previous.settle()
        layer.move(away=not keep)
