"""A model's architecture, from a preset or its ``config.json``. Imports neither torch nor transformers."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from trainer.config.schema import Model
from trainer.errors import InputError
from trainer.models.hub import download

ARCHITECTURES = ("llama", "qwen2", "qwen3")
#: Rotary schemes whose frequencies do not depend on what else is in the micro-batch.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers 4's spelling wins over 5's


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def layer_parameters(self) -> int:
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = self.hidden * (2 * q + 2 * kv + 3 * self.intermediate)
        biases = self.qkv_bias * (q + 2 * kv) + self.out_bias * self.hidden
        biases += self.mlp_bias * (2 * self.intermediate + self.hidden)
        return matrices + biases + 2 * self.hidden + self.qk_norm * 2 * self.head_dim

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    def parameters(self, language_head: bool = True) -> int:
        tables = 2 if language_head and not self.tied else 1
        return self.layers * self.layer_parameters + tables * self.embedding_parameters + self.hidden


@cache
def presets() -> dict[str, dict[str, Any]]:
    return json.loads(Path(__file__).with_name("presets.json").read_text())


def find_preset(path: str) -> dict[str, Any] | None:
    """The preset with this name or hub id. A folder of that name wins."""
    if Path(path).expanduser().is_dir():
        return None
    named = (p for name, p in presets().items() if path.lower() in (name, p["hub_id"].lower()))
    return next(named, None)


def source(path: str) -> str:
    """The folder or hub id that a model path stands for."""
    preset = find_preset(path)
    return preset["hub_id"] if preset else str(Path(path).expanduser())


def model_folder(path: str, patterns: list[str]) -> Path:
    """The folder that holds a model's files, after downloading those that match."""
    name = source(path)
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")) or name.count("/") > 1 or Path(name).exists():
        raise InputError(f"The model folder {path} does not exist.")
    try:
        return download(name, patterns)
    except Exception as error:  # the hub client's errors share no base class
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"The model {path} is not a folder, and could not be downloaded: {reason}\n"
            f"These presets need no download with --weights random: {', '.join(presets())}."
        ) from error


def read_fields(file: Path) -> dict[str, Any]:
    """One of a model's JSON files."""
    try:
        return dict(json.loads(file.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the model's {file}: {error}") from error


def model_fields(model: Model, *, use_preset: bool) -> dict[str, Any]:
    """The model's ``config.json`` with ``override_config`` applied, if this trainer can run it."""
    preset = find_preset(model.path) if use_preset else None
    if preset:
        fields = {key: value for key, value in preset.items() if key != "hub_id"}
    else:
        fields = read_fields(model_folder(model.path, ["config.json"]) / "config.json")
    fields = _overridden(fields, model.override_config)
    if problem := _unsupported(fields):
        raise InputError(f"The model {model.path} cannot be trained here: {problem}.")
    return fields


def _overridden(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Rotary settings have two spellings. Of a mix, transformers would drop one part without a word."""
    merged, rotary = fields | changes, {"rope_theta", *ROPE_KEYS}
    if not changes.keys() & rotary:
        return merged
    rope = dict(_rope(changes if changes.keys() & ROPE_KEYS else fields))
    rope["rope_type"] = _rope_type(rope)
    for stated in (fields, _rope(fields), changes, _rope(changes)):  # the last one wins
        if theta := stated.get("rope_theta"):
            rope["rope_theta"] = theta
    return {key: value for key, value in merged.items() if key not in rotary} | {"rope_parameters": rope}


def _rope(fields: dict[str, Any]) -> dict[str, Any]:
    stated = (fields.get(key) for key in ROPE_KEYS)
    return next((each for each in stated if each and isinstance(each, dict)), {})


def _rope_type(rope: dict[str, Any]) -> str:
    return rope.get("rope_type", rope.get("type", "default"))


def _unsupported(fields: dict[str, Any]) -> str | None:
    kind = fields.get("model_type")
    if kind not in ARCHITECTURES:
        return f"its architecture is {kind}, and the supported ones are {', '.join(ARCHITECTURES)}"
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    optional = [name for name in ("num_key_value_heads", "head_dim") if fields.get(name) is not None]
    if bad := [name for name in (*sizes, *optional) if type(fields.get(name)) is not int or fields[name] < 1]:
        return f"its config needs a whole number above 0 for {', '.join(bad)}"
    if fields["num_attention_heads"] % (fields.get("num_key_value_heads") or 1):
        return "its num_key_value_heads does not divide its num_attention_heads"
    rope = _rope(fields)
    if (rope_type := _rope_type(rope)) not in ROPE_TYPES:
        return f"its rope_type is {rope_type}, and the supported ones are {', '.join(ROPE_TYPES)}"
    if fields.get("hidden_act", "silu") != "silu":
        return f"its hidden_act is {fields['hidden_act']}, not silu"
    if rope.get("partial_rotary_factor", fields.get("partial_rotary_factor", 1)) != 1:
        return "it sets partial_rotary_factor"
    for name in ("use_sliding_window", "attention_dropout", "quantization_config"):
        if fields.get(name):
            return f"it sets {name}"
    if others := set(fields.get("layer_types") or ()) - {"full_attention"}:
        return f"its layer_types include {', '.join(sorted(others))}"
    return None


def shape_of(fields: dict[str, Any]) -> Shape:
    kind, heads = fields["model_type"], fields["num_attention_heads"]
    attention_bias = bool(fields.get("attention_bias"))
    return Shape(
        hidden=fields["hidden_size"],
        intermediate=fields["intermediate_size"],
        layers=fields["num_hidden_layers"],
        heads=heads,
        kv_heads=fields.get("num_key_value_heads") or heads,
        head_dim=fields.get("head_dim") or (128 if kind == "qwen3" else fields["hidden_size"] // heads),
        vocab=fields["vocab_size"],
        tied=bool(fields.get("tie_word_embeddings")),
        qkv_bias=kind == "qwen2" or attention_bias,
        out_bias=kind != "qwen2" and attention_bias,
        mlp_bias=kind == "llama" and bool(fields.get("mlp_bias")),
        qk_norm=kind == "qwen3",
    )


def load_shape(model: Model) -> Shape:
    """The shape alone, with no download for a preset."""
    return shape_of(model_fields(model, use_preset=True))
