"""A model's tensors as its published files hold them, which is also how the engines take them.

transformers renames some tensors as it loads them, and stacks a layer's experts. Its own conversions do the
work here, a tensor at a time.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from trainer.errors import InputError
from trainer.models.stock.plain import Parts


@dataclass
class Assembly:
    """The stored tensors that make up one of the model's."""

    name: str
    converter: Any
    config: Any
    #: Their names, by the converter's pattern that they match.
    pieces: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def stacks(self, rows: int) -> bool:
        """Whether each of so many rows, such as an expert, is made of stored tensors of its own."""
        first, *others = self.converter.operations
        stacked = isinstance(first, MergeModulelist) and first.dim == 0
        joined = all(isinstance(each, Concatenate) and each.dim > 0 for each in others)
        return stacked and joined and all(len(names) == rows for names in self.pieces.values())

    def build(self, read: Callable[[str], Tensor], rows: slice = slice(None)) -> Tensor:
        """The tensor, or only these rows of one that ``stacks``."""
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.pieces.items():
            for name in names[rows]:
                converter.add_tensor(self.name, name, pattern, partial(read, name))
        (built,) = converter.convert(self.name, config=self.config).values()
        return built[0] if isinstance(built, list) else built


class StoredNames:
    """Converts between the tensors of ``model``, which is on the meta device, and the stored ones."""

    def __init__(self, model: Any) -> None:
        self._model, self._tensors = model, model.state_dict()
        self._unchanged: set[str] = set()
        parts = Parts.of(model)
        self.tables = f"{parts.embedding}.weight", f"{parts.head}.weight"
        #: The buffers that are stored with the weights, such as a router's fixed bias.
        self.buffers = [name for name, _ in model.named_buffers() if name in self._tensors]
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        for converter in self._converters:
            if len(converter.target_patterns) > 1:
                raise InputError(f"its files hold {' and '.join(converter.target_patterns)} as one tensor")

    def sources(self, stored: Iterable[str]) -> tuple[dict[str, str], dict[str, Assembly]]:
        """By their names in the model, the tensors that are stored whole, and those that are assembled."""
        whole: dict[str, str] = {}
        assembled: dict[str, Assembly] = {}
        by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}
        for key in sorted(stored, key=dot_natural_key):
            known = self._model.base_model_prefix, self._tensors
            name, pattern = rename_source_key(key, self._renamings, self._converters, *known)
            if name not in self._tensors:
                name, pattern = rename_source_key(key, [], [], *known)
            if pattern is None:
                whole[name] = key
            else:
                assembly = assembled.setdefault(name, Assembly(name, by_pattern[pattern], self._model.config))
                assembly.pieces[pattern].append(key)
        return whole, assembled

    def to_stored(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            stored = {name: tensor}
            if name not in self._unchanged:
                stored = revert_weight_conversion(self._model, stored)
                if stored.get(name) is tensor:
                    self._unchanged.add(name)
            yield from stored.items()

    def from_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors. Empties ``tensors`` as it goes, so that they are not held twice."""
        whole, assembled = self.sources(tensors)
        built = {name: assembly.build(tensors.pop) for name, assembly in assembled.items()}
        return built | {name: tensors.pop(key) for name, key in whole.items()}
