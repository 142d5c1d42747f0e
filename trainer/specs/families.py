"""The families that the fast decoder runs, and the sizes and tensors of one model."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

#: What a model puts out for each token: a log-prob and an entropy, a value, or a reward.
HeadKind = Literal["language", "value", "reward"]
Dimensions = tuple[int, ...]
#: The fields of a model's ``config.json``.
Fields = Mapping[str, Any]

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class Shape:
    """The sizes and options of a model, from which its tensors, its memory and its work follow.

    This class describes the fast decoder. ``SurveyedShape`` answers the same questions for any other model.
    """

    family: str
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def fast(self) -> bool:
        """Whether the fast decoder runs the model."""
        return True

    @property
    def causal_class(self) -> str:
        """transformers' class, which a saved model names."""
        return FAMILIES[self.family].causal_class

    def lacks(self, setting: str) -> str | None:
        """Why the model cannot use the fast path that this last part of a config key selects, if so."""
        return None

    def units(self, head: HeadKind) -> list[str]:
        """The modules that FSDP2 gathers one at a time, in the order in which they run."""
        return self._units(EMBEDDING, "model.layers", HEAD, head)

    def _units(self, embedding: str, stack: str, table: str, head: HeadKind) -> list[str]:
        """A tied table is used twice in a pass, so it stays with the root and is gathered once."""
        layers = [f"{stack}.{index}" for index in range(self.layers)]
        if head != "language":
            return [embedding, *layers]
        return layers if self.tied else [embedding, *layers, table]

    @cached_property
    def layer_sizes(self) -> tuple[int, ...]:
        """The number of parameters in each layer."""
        return (sum(map(math.prod, _dense_layer(self).values())),) * self.layers

    @cached_property
    def layer_parameters(self) -> int:
        """The number of parameters in the largest layer."""
        return max(self.layer_sizes)

    @cached_property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    @cached_property
    def other_parameters(self) -> int:
        """The parameters outside the layers and the tables, such as the final norm."""
        return self.hidden

    def parameters(self, language_head: bool = True) -> int:
        tables = 2 if language_head and not self.tied else 1
        return sum(self.layer_sizes) + tables * self.embedding_parameters + self.other_parameters

    def active_parameters(self, language_head: bool = True, tokens: float = 1) -> int:
        """The weights that a step over this many tokens multiplies by. Only experts depend on ``tokens``."""
        return sum(self.layer_sizes) + language_head * self.embedding_parameters

    def flops_per_token(self, language_head: bool = True) -> int:
        """The work of a forward pass on one token, without attention: two operations for each weight."""
        return 2 * self.active_parameters(language_head)

    def attention_flops(self, length: float) -> float:
        """The work of causal attention in a forward pass over one whole sequence."""
        return 2 * self.layers * self.heads * self.head_dim * length**2

    def kv_bytes_per_token(self, width: int, ranks: int = 1) -> int:
        """What one token takes in the cache of each of an engine's ranks, at ``width`` bytes a number."""
        return 2 * width * self.layers * math.ceil(self.kv_heads / ranks) * self.head_dim

    def linears(self) -> dict[str, tuple[int, int]]:
        """The output and input size of each linear module in the layers, by its full name."""
        return {
            name.removesuffix(".weight"): (size[0], size[1])
            for name, size in self.tensors()
            if len(size) == 2 and name.startswith("model.layers.")
        }

    def tensors(self) -> Iterator[tuple[str, Dimensions]]:
        """The language model's parameters under transformers' names, in the order of their modules."""
        yield f"{EMBEDDING}.weight", (self.vocab, self.hidden)
        layer = _dense_layer(self)
        for index in range(self.layers):
            yield from ((f"model.layers.{index}.{name}", size) for name, size in layer.items())
        yield "model.norm.weight", (self.hidden,)
        if not self.tied:
            yield f"{HEAD}.weight", (self.vocab, self.hidden)


def _dense_layer(shape: Shape) -> dict[str, Dimensions]:
    def linear(name: str, rows: int, columns: int, bias: bool) -> dict[str, Dimensions]:
        return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})

    hidden, queries, keys = shape.hidden, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    head_norms = ("self_attn.q_norm.weight", "self_attn.k_norm.weight") if shape.qk_norm else ()
    return {
        "input_layernorm.weight": (hidden,),
        **linear("self_attn.q_proj", queries, hidden, shape.qkv_bias),
        **linear("self_attn.k_proj", keys, hidden, shape.qkv_bias),
        **linear("self_attn.v_proj", keys, hidden, shape.qkv_bias),
        **linear("self_attn.o_proj", hidden, queries, shape.out_bias),
        **dict.fromkeys(head_norms, (shape.head_dim,)),
        "post_attention_layernorm.weight": (hidden,),
        **linear("mlp.gate_proj", shape.intermediate, hidden, shape.mlp_bias),
        **linear("mlp.up_proj", shape.intermediate, hidden, shape.mlp_bias),
        **linear("mlp.down_proj", hidden, shape.intermediate, shape.mlp_bias),
    }


@dataclass(frozen=True)
class FamilySpec:
    """A family whose layers are Llama's block, which the fast decoder implements."""

    causal_class: str
    #: The fields of ``Shape`` that this family decides in its own way.
    options: Callable[[Fields], dict[str, Any]]
    #: Whether a config of this family has a sliding window.
    windowed: Callable[[Fields], object] = lambda fields: fields.get("use_sliding_window")


def _attention_bias(fields: Fields) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), bool(fields.get("attention_bias")))


#: By ``model_type`` in ``config.json``.
FAMILIES = {
    "llama": FamilySpec(
        "LlamaForCausalLM",
        lambda fields: _attention_bias(fields) | {"mlp_bias": bool(fields.get("mlp_bias"))},
    ),
    "qwen2": FamilySpec("Qwen2ForCausalLM", lambda fields: {"qkv_bias": True}),
    "qwen3": FamilySpec(
        "Qwen3ForCausalLM",
        lambda fields: _attention_bias(fields) | {"qk_norm": True, "head_dim": fields.get("head_dim") or 128},
    ),
    "mistral": FamilySpec(
        "MistralForCausalLM",
        lambda fields: {},
        # transformers assumes a window if the config names none, and another class if it has layer_types.
        windowed=lambda fields: fields.get("sliding_window", True) or "layer_types" in fields,
    ),
    "seed_oss": FamilySpec(
        "SeedOssForCausalLM",
        lambda fields: {
            "qkv_bias": bool(fields.get("attention_bias", True)),
            "out_bias": bool(fields.get("attention_out_bias")),
            "mlp_bias": bool(fields.get("mlp_bias")),
            "head_dim": fields.get("head_dim") or 128,
        },
    ),
}


def shape_of(fields: Fields) -> Shape:
    """The shape of the model that a ``config.json`` of one of the ``FAMILIES`` describes."""
    family, heads = fields["model_type"], fields["num_attention_heads"]
    common = {
        "hidden": fields["hidden_size"],
        "intermediate": fields["intermediate_size"],
        "layers": fields["num_hidden_layers"],
        "heads": heads,
        "kv_heads": fields.get("num_key_value_heads") or heads,
        "head_dim": fields.get("head_dim") or fields["hidden_size"] // heads,
        "vocab": fields["vocab_size"],
        "tied": bool(fields.get("tie_word_embeddings")),
    }
    return Shape(family, **common | FAMILIES[family].options(fields))
