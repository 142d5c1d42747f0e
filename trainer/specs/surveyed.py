"""The shape of a model that transformers' own code runs, as ``trainer.models.stock.survey`` finds it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from trainer.specs.families import Dimensions, HeadKind, Shape

#: Our attention over packed sequences, or one of transformers' own over padded ones. The fastest is first.
AttentionKind = Literal["packed", "sdpa", "eager"]
#: How a layer ran when its memory was measured. ``fused`` is bf16 with Liger's norm and SwiGLU.
Precision = Literal["fp32", "bf16", "fused"]
#: Bytes for each token, and for each pair of tokens in one sequence.
Footprint = tuple[int, int]
#: Soft-capped attention has no fused kernel. It holds the scores of this many queries at a time.
CAPPED_QUERIES = 1024

_NEEDS_PACKING = ("use_remove_padding", "share_prompts", "ulysses_sequence_parallel_size")


@dataclass(frozen=True)
class LayerActivations:
    """The memory that one layer's activations take, its input included."""

    inference: Footprint  # the peak of a forward pass that saves nothing
    saved: Footprint  # what a forward pass keeps for the backward pass
    #: The peaks of the backward pass, each with the number of weights that have a gradient by then.
    backward: list[tuple[Footprint, int]]


@dataclass(frozen=True)
class LayerKind:
    """What the layers with the same tensors have in common. Names are relative to the layer."""

    tensors: dict[str, Dimensions]
    linears: dict[str, tuple[int, int]]
    expert_parameters: int
    activations: dict[Precision, LayerActivations]

    @cached_property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors.values()))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        activations = {key: LayerActivations(**each) for key, each in stored["activations"].items()}
        return cls(
            _sizes(stored["tensors"]), _sizes(stored["linears"]), stored["expert_parameters"], activations
        )


@dataclass(frozen=True, kw_only=True)
class SurveyedShape(Shape):
    """A shape that is read from the model's modules. ``intermediate`` is the MLP width that a token uses."""

    class_name: str
    #: The names of the embedding, the list of layers and the output table.
    embedding: str
    stack: str
    head: str
    attention: AttentionKind
    attention_capped: bool
    logit_scale: float
    logit_cap: float | None
    #: The classes of the norms and MLPs that Liger's kernels can stand in for.
    fusable: tuple[str, ...]
    experts: int
    experts_per_token: int
    #: For each layer that has attention, how many tokens it sees. 0 is all of them.
    windows: tuple[int, ...]
    #: The numbers that latent attention caches for a token in each layer. 0 for keys and values.
    latent: int
    #: The parameters before and after the layers, in the order of their modules.
    before: dict[str, Dimensions] = field(hash=False)
    after: dict[str, Dimensions] = field(hash=False)
    kinds: tuple[LayerKind, ...] = field(hash=False)
    order: tuple[int, ...] = field(hash=False)  # each layer's kind

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        fields |= {key: _sizes(stored[key]) for key in ("before", "after")}
        fields["kinds"] = tuple(map(LayerKind.from_json, stored["kinds"]))
        return cls(**fields)

    @property
    def fast(self) -> bool:
        return False

    @property
    def causal_class(self) -> str:
        return self.class_name

    def lacks(self, setting: str) -> str | None:
        if setting in _NEEDS_PACKING and self.attention != "packed":
            return f"the sequences of a {self.family} model cannot be packed"
        if setting == "decode_burst" and self.attention != "packed":
            return f"a {self.family} model may keep more state than keys and values"
        if setting == "use_liger" and not self.fusable:
            return f"Liger's kernels do not match the norms and MLPs of a {self.family} model"
        return None

    def units(self, head: HeadKind) -> list[str]:
        return self._units(self.embedding, self.stack, self.head, head)

    @cached_property
    def layer_sizes(self) -> tuple[int, ...]:
        return tuple(self.kinds[kind].parameters for kind in self.order)

    @cached_property
    def embedding_parameters(self) -> int:
        return math.prod((self.before | self.after)[f"{self.embedding}.weight"])

    @cached_property
    def other_parameters(self) -> int:
        tables = (f"{self.embedding}.weight", f"{self.head}.weight")
        return sum(math.prod(size) for name, size in (self.before | self.after).items() if name not in tables)

    def active_parameters(self, language_head: bool = True, tokens: float = 1) -> int:
        unused = (1 - self.experts_per_token / self.experts) ** tokens if self.experts else 0
        return super().active_parameters(language_head) - round(unused * self._expert_parameters)

    @cached_property
    def _expert_parameters(self) -> int:
        return sum(self.kinds[kind].expert_parameters for kind in self.order)

    def attention_flops(self, length: float) -> float:
        # A window leaves out the pairs of a causal sequence that is shorter by the window.
        hidden = sum(self.windows.count(size) * max(0, length - size) ** 2 for size in {*self.windows} - {0})
        return 2 * self.heads * self.head_dim * (len(self.windows) * length**2 - hidden)

    def kv_bytes_per_token(self, width: int, ranks: int = 1) -> int:
        """Windows count in full, which errs on the safe side. A model with no attention counts one layer."""
        numbers = self.latent or 2 * math.ceil(self.kv_heads / ranks) * self.head_dim
        return width * numbers * max(1, len(self.windows))

    def linears(self) -> dict[str, tuple[int, int]]:
        return {
            f"{self.stack}.{index}.{name}": size
            for index, kind in enumerate(self.order)
            for name, size in self.kinds[kind].linears.items()
        }

    def tensors(self) -> Iterator[tuple[str, Dimensions]]:
        yield from self.before.items()
        for index, kind in enumerate(self.order):
            yield from (
                (f"{self.stack}.{index}.{name}", size) for name, size in self.kinds[kind].tensors.items()
            )
        yield from self.after.items()


def _sizes(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(size) for name, size in stored.items()}
