"""Running a model of any size on the host in a moment, with stand-ins for its weights.

Every matrix is a view of one small buffer of random numbers, and a product with it reads only its first few
input columns. The model's code and all its activations' sizes are the real ones.
"""

import weakref
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.errors import InputError
from trainer.models.stock.plain import compute_buffers, set_tensor
from trainer.specs.surveyed import Footprint

aten = torch.ops.aten

COLUMNS = 32
#: Holds the largest table, whose neighbouring rows are views that start a few numbers apart.
_POOL_SIZE, _ROW_STEP = 1 << 22, 3
#: The matrix products, each with the place of its left operand among its arguments.
_PRODUCTS = {aten.mm: 0, aten.addmm: 1, aten.bmm: 0, aten._grouped_mm: 0}


@cache
def _pool(dtype: torch.dtype) -> Tensor:
    numbers = torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0))
    return (numbers / COLUMNS**0.5).to(dtype)


def _is_matrix(tensor: Any) -> bool:
    """Whether this is a stand-in matrix, or a view of one."""
    floating = isinstance(tensor, Tensor) and tensor.dtype in (torch.float32, torch.bfloat16)
    return floating and tensor.untyped_storage().data_ptr() == _pool(tensor.dtype).data_ptr()


def with_stand_ins(model: Any) -> Any:
    """Fill a model on the meta device with stand-ins, which depend only on the parameters' names."""
    compute_buffers(model)
    made: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        pool, start = _pool(parameter.dtype), zlib.crc32(name.encode()) % (_POOL_SIZE // 4)
        values = pool.as_strided(parameter.shape, [*[_ROW_STEP] * parameter.dim(), 1][1:], start)
        stand_in = nn.Parameter(values if parameter.dim() > 1 else 1 + values)
        set_tensor(model, name, made.setdefault(parameter, stand_in))
    return model


class CheapProducts(TorchDispatchMode):
    """Inside, a product with a stand-in matrix sums over ``COLUMNS`` terms at most."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op._schema.is_mutable and args and _is_matrix(args[0]):
            raise InputError("its forward pass changes its weights")
        at = _PRODUCTS.get(op.overloadpacket)
        if at is not None and any(map(_is_matrix, args[at : at + 2])):
            left, right = args[at][..., :COLUMNS].contiguous(), args[at + 1][..., :COLUMNS, :].contiguous()
            args = (*args[:at], left, right, *args[at + 2 :])
        return op(*args, **kwargs or {})


class LiveTensors(CheapProducts):
    """Counts the bytes of the tensors that are made inside, for each of so many tokens and for each pair."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens, self._weights = tokens, 0
        self._pairs = (tokens, tokens), (tokens, tokens + 1)  # an attention sink adds a column
        self._live: dict[int, tuple[bool, int]] = {}  # by address: whether it is over pairs, and its bytes
        #: The peaks so far, by the number of weights that had been multiplied by.
        self.peaks: defaultdict[int, Footprint] = defaultdict(lambda: (0, 0))

    def restart_peaks(self) -> None:
        self.peaks.clear()
        self._weights = 0

    def now(self) -> Footprint:
        single, pairs = (sum(size for kind, size in self._live.values() if kind == each) for each in (0, 1))
        return round(single / self._tokens), round(pairs / self._tokens**2)

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        read = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if op.overloadpacket in _PRODUCTS:
            self._weights += sum(each.numel() for each in read if _is_matrix(each))
        elif read and all(map(_is_matrix, read)):  # a copy of weights does not grow with the tokens
            return result
        known = {each.untyped_storage().data_ptr() for each in read}
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()).data_ptr() not in known:
                self._live[storage.data_ptr()] = tensor.shape[-2:] in self._pairs, storage.nbytes()
                weakref.finalize(storage, self._live.pop, storage.data_ptr(), None)
        (single, pairs), (most_single, most_pairs) = self.now(), self.peaks[self._weights]
        self.peaks[self._weights] = max(single, most_single), max(pairs, most_pairs)
        return result
