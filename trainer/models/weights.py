"""Filling a sharded model: each rank reads, or draws, only the rows that it holds."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.stock.stored import Assembly, StoredNames
from trainer.parallel.sharding import first_row, local
from trainer.pretrained.files import WEIGHT_FILES, names_in, weight_files
from trainer.pretrained.model_config import model_folder

#: Random weights come in blocks of rows, each with its own seed, so that no layout changes them.
BLOCK_ROWS = 1024
STD = 0.02
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class WeightFiles:
    """A model's weights, in safetensors files or in those of ``torch.save``.

    ``stored_names`` is for transformers' own models, whose files may name and stack tensors otherwise.
    """

    def __init__(self, path: str, *, tied: bool, stored_names: StoredNames | None = None) -> None:
        self.path = path
        self._embedding, self._head = stored_names.tables if stored_names else (EMBEDDING, HEAD)
        folder = model_folder(path, [weight_files])
        names = weight_files(folder, names_in(folder))
        if not names:
            raise InputError(f"The model {path} has no weights: none of {', '.join(WEIGHT_FILES)} is there.")
        self._files: dict[str, Path] = {}
        for file in (folder / name for name in sorted(names) if not name.endswith(".json")):
            try:
                with _mapped(file) as tensors:
                    self._files |= dict.fromkeys(tensors, file)
            except (OSError, ValueError, RuntimeError, SafetensorError) as error:
                raise InputError(f"Cannot read the weights of {path} in {file}: {error}") from error
        # Each parameter's stored name. A bare decoder's lack the prefix, and a tied table has either name.
        prefix = "model." if "embed_tokens.weight" in self._files else ""
        self._names = {name: name for name in self._files} | {prefix + name: name for name in self._files}
        self._assemblies: dict[str, Assembly] = {}
        if stored_names:
            self._names, self._assemblies = stored_names.sources(self._files)
        if tied and self._head in self._names:
            self._names.setdefault(self._embedding, self._names[self._head])

    def __contains__(self, name: str) -> bool:
        return name in self._names or name in self._assemblies

    def has_own_head(self) -> bool:
        """Whether a language head is stored that differs from the embedding, in some evenly spread rows."""
        if self._head not in self or self._embedding not in self:
            return self._head in self
        with self._open(self._head) as head, self._open(self._embedding) as table:
            if head.get_shape() != table.get_shape():
                return True
            count = head.get_shape()[0]
            rows = (slice(at, at + 1) for at in (*range(0, count, max(1, count // 64)), count - 1))
            return not all(torch.equal(head[row].float(), table[row].float()) for row in rows)

    def fingerprint(self) -> str:
        """A checksum of the first row of every tensor, which tells two models of one shape apart."""
        first_rows = {}
        for file in set(self._files.values()):
            with _mapped(file) as tensors:
                for name, stored in tensors.items():
                    if self._files[name] == file and stored.get_shape():
                        first_rows[name] = stored[:1].float().numpy().tobytes()
        checksum = zlib.crc32(b"".join(first_rows[name] for name in sorted(first_rows)))
        return f"{checksum:08x}"

    def rows(self, name: str, shape: torch.Size, start: int, count: int) -> Tensor:
        """Read ``count`` rows of a tensor, which must have this shape."""
        if name not in self:
            raise InputError(f"The weights of {self.path} lack {name}.")
        if name in self._assemblies:
            return self._assembled_rows(self._assemblies[name], shape, start, count)
        with self._open(name) as stored:
            self._check_shape(name, stored.get_shape(), list(shape))
            return stored[start : start + count] if count else torch.empty(0, *shape[1:])

    def whole(self, name: str, shape: torch.Size) -> Tensor:
        """Read a whole tensor, which may be a scalar."""
        return self.rows(name, shape, 0, shape[0]) if shape else self._read(self._names[name])

    def _assembled_rows(self, assembly: Assembly, shape: torch.Size, start: int, count: int) -> Tensor:
        if not count:
            return torch.empty(0, *shape[1:])
        rows, stacks = slice(start, start + count), assembly.stacks(shape[0])
        try:
            built = assembly.build(self._read, rows if stacks else slice(None))
        except (RuntimeError, ValueError) as error:
            raise InputError(f"The weights of {self.path} do not make up {assembly.name}: {error}") from error
        self._check_shape(assembly.name, [shape[0] if stacks else len(built), *built.shape[1:]], list(shape))
        return built if stacks else built[rows]

    def _check_shape(self, name: str, found: list[int], wanted: list[int]) -> None:
        if found != wanted:
            raise InputError(f"{name} of {self.path} has the shape {found}, not {wanted}.")

    def _read(self, stored: str) -> Tensor:
        with _mapped(self._files[stored]) as tensors:
            return tensors[stored][...]

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        stored = self._names[name]
        with _mapped(self._files[stored]) as tensors:
            yield tensors[stored]


@dataclass(frozen=True)
class _MappedTensor:
    """A tensor of ``torch.load`` with the interface of a safetensors slice."""

    tensor: Tensor

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def __getitem__(self, rows: Any) -> Tensor:
        return self.tensor[rows].detach()


@contextmanager
def _mapped(file: Path) -> Iterator[dict[str, Any]]:
    """A file's tensors by name. Only the rows that are used are read, and only while they are in use."""
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            yield {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        return
    with file.open("rb") as stream:
        if not zipfile.is_zipfile(stream):
            raise ValueError("it is cut short, or not in the format of torch.save since torch 1.6.")
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it holds other objects than tensors, and loading those could run code.") from error
    if not (isinstance(stored, dict) and all(isinstance(each, Tensor) for each in stored.values())):
        raise ValueError("it is not a mapping from names to tensors.")
    yield {name: _MappedTensor(tensor) for name, tensor in stored.items()}


@torch.no_grad()
def fill(
    model: nn.Module,
    files: WeightFiles | None,
    *,
    new_head: bool,
    seed: int,
    device: torch.device,
    heartbeat: Callable[[], None],
    skip: Collection[str] = (),
) -> None:
    """Load ``files``, or draw everything without them. With ``new_head``, a missing scalar head is drawn."""
    for name, parameter in model.named_parameters():
        if name in skip:
            continue
        shard, start = local(parameter), first_row(parameter)
        is_head = name.startswith("score.")
        if files is None or (new_head and is_head and name not in files):
            _draw(name, shard, start, seed, torch.device("cpu") if is_head else device)
        else:
            shard.copy_(files.rows(name, parameter.shape, start, len(shard)).reshape(shard.shape))
        heartbeat()


def _draw(name: str, shard: Tensor, start: int, seed: int, device: torch.device) -> None:
    if shard.dim() == 1 or not shard.numel():
        shard.fill_(0 if name.endswith("bias") else 1)
        return
    shard, start = shard.view(-1, shard.shape[-1]), start * shard.shape[1:-1].numel()  # such as experts
    generator = torch.Generator(device)
    for first in range(start - start % BLOCK_ROWS, start + len(shard), BLOCK_ROWS):
        generator.manual_seed(zlib.crc32(f"{seed} {name} {first}".encode()))
        block = torch.empty(BLOCK_ROWS, shard.shape[1], device=device).normal_(0, STD, generator=generator)
        low, high = max(first, start), min(first + BLOCK_ROWS, start + len(shard))
        shard[low - start : high - start] = block[low - first : high - first]
