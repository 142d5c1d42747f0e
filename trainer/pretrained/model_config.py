"""A model's architecture, from a preset or its ``config.json``.

This imports torch and transformers only for a model that is no preset, and that the fast decoder cannot run.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from trainer.config.schema import Model
from trainer.errors import InputError
from trainer.pretrained.files import CONFIG, Part, config_files, read_fields
from trainer.pretrained.hub import cached_folder, download
from trainer.specs.families import FAMILIES, Shape, shape_of
from trainer.specs.presets import find_preset, preset_surveys, presets

#: The fast decoder's rotary schemes.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
#: The fields under which families state how many positions they have.
POSITION_KEYS = ("model_max_length", "max_position_embeddings", "n_positions", "max_seq_len")
ROPE_KEYS = ("rope_scaling", "rope_parameters")  # transformers 4's spelling wins over 5's


def source(path: str) -> str:
    """The folder or hub id that a model path stands for."""
    preset = find_preset(path)
    return preset["hub_id"] if preset else str(Path(path).expanduser())


def model_folder(path: str, parts: Sequence[Part]) -> Path:
    """The folder that holds a model's files, after downloading what these parts lack."""
    name = source(path)
    if Path(name).is_dir():
        return Path(name)
    if name.startswith(("/", ".")) or name.count("/") > 1 or Path(name).exists():
        raise InputError(f"The model folder {path} does not exist.")
    try:
        return download(name, parts)
    except Exception as error:  # the hub client's errors share no base class
        reason = " ".join(str(error).split()) or type(error).__name__
        message = f"The model {path} is not a folder, and could not be downloaded: {reason}\n"
        if not isinstance(error, InputError) and cached_folder(name, parts):
            message += "The cache holds a copy that may lack files. HF_HUB_OFFLINE=1 uses it as it is.\n"
        message += f"These presets need no download with --weights random: {', '.join(presets())}."
        raise InputError(message) from error


def local_folder(path: str, parts: Sequence[Part]) -> Path | None:
    """The folder that holds these parts of a model, if there is one without a download."""
    name = source(path)
    return Path(name) if Path(name).is_dir() else cached_folder(name, parts)


def model_fields(model: Model, *, use_preset: bool) -> dict[str, Any]:
    """The model's ``config.json`` with ``override_config`` applied, if this trainer can run it."""
    preset = find_preset(model.path) if use_preset else None
    if preset:
        fields = {key: value for key, value in preset.items() if key != "hub_id"}
    else:
        fields = read_fields(model_folder(model.path, [config_files]) / CONFIG)
    fields = _overridden(fields, model.override_config)
    if problem := _unsupported(fields):
        raise InputError(f"The model {model.path} cannot be trained here: {problem}.")
    return fields


def _overridden(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The fields with the changes applied, and the rotary settings spelled as the fields spell them.

    transformers 4 reads only ``rope_theta`` and ``rope_scaling``. Of a mix of those with its own
    ``rope_parameters``, transformers 5 would drop one part without a word.
    """
    merged, rotary = fields | changes, {"rope_theta", *ROPE_KEYS}
    if type(layers := changes.get("num_hidden_layers")) is int:  # a shallower model keeps its first layers
        each_layer = [key for key in fields.keys() - changes.keys() if key.endswith("layer_types")]
        merged |= {key: fields[key][:layers] for key in each_layer if isinstance(fields[key], list)}
    if not changes.keys() & rotary:
        return merged
    scaling = dict(_rope(changes if changes.keys() & ROPE_KEYS else fields))
    scaling["rope_type"] = _rope_type(scaling)
    scaling.pop("rope_theta", None)
    theta = {}
    for stated in (fields, _rope(fields), changes, _rope(changes)):  # the last one wins
        if stated.get("rope_theta"):
            theta = {"rope_theta": stated["rope_theta"]}
    merged = {key: value for key, value in merged.items() if key not in rotary}
    if "rope_parameters" in fields:
        merged["rope_parameters"] = scaling | theta
    if fields.keys() & rotary != {"rope_parameters"}:
        merged |= theta | {"rope_scaling": None if scaling["rope_type"] == "default" else scaling}
    return merged


def _rope(fields: dict[str, Any]) -> dict[str, Any]:
    stated = (fields.get(key) for key in ROPE_KEYS)
    return next((each for each in stated if each and isinstance(each, dict)), {})


def _rope_type(rope: dict[str, Any]) -> str:
    return rope.get("rope_type", rope.get("type", "default"))


def _unsupported(fields: dict[str, Any]) -> str | None:
    """Why this config cannot be trained, as far as its fields tell."""
    kind = fields.get("model_type")
    if not isinstance(kind, str):
        return "its config names no model_type"
    if fields.get("quantization_config"):
        return "it sets quantization_config"
    if others := [key for key in ("text_config", "vision_config", "audio_config") if fields.get(key)]:
        return f"{kind} is not a text-only model: its config has a {others[0]}"
    rope = _rope(fields)
    for each in (rope, *(nested for nested in rope.values() if isinstance(nested, dict))):
        if "dynamic" in str(_rope_type(each)) and not each.get("alpha"):  # with alpha, the angles are fixed
            return "its rope_type is dynamic, whose angles depend on what else is in the micro-batch"
    if kind not in FAMILIES:
        return None
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    optional = [name for name in ("num_key_value_heads", "head_dim") if fields.get(name) is not None]
    if bad := [name for name in (*sizes, *optional) if type(fields.get(name)) is not int or fields[name] < 1]:
        return f"its config needs a whole number above 0 for {', '.join(bad)}"
    if fields["num_attention_heads"] % (fields.get("num_key_value_heads") or 1):
        return "its num_key_value_heads does not divide its num_attention_heads"
    return None


def _fits_fast_decoder(fields: dict[str, Any]) -> bool:
    family, rope = FAMILIES.get(fields["model_type"]), _rope(fields)
    return (
        family is not None
        and not family.windowed(fields)
        and set(fields.get("layer_types") or ()) <= {"full_attention"}
        and _rope_type(rope) in ROPE_TYPES
        and rope.get("partial_rotary_factor", fields.get("partial_rotary_factor", 1)) == 1
        and fields.get("hidden_act", "silu") == "silu"
        and fields.get("is_causal", True)
    )


def load_shape(model: Model) -> Shape:
    """Read the model's shape from its config. A preset needs no download and no survey."""
    fields, preset = model_fields(model, use_preset=True), find_preset(model.path)
    stored = preset_surveys().get(preset["hub_id"]) if preset else None
    if stored and model.override_config.keys() <= {"num_hidden_layers", "max_position_embeddings"}:
        layers = fields["num_hidden_layers"]
        if type(layers) is int and 0 < layers <= stored.layers:  # each layer of these presets has attention
            return replace(
                stored, layers=layers, order=stored.order[:layers], windows=stored.windows[:layers]
            )
    return shape_from(model, fields)


def shape_from(model: Model, fields: dict[str, Any]) -> Shape:
    """The shape that these fields describe. Raises ``InputError`` if a survey finds that it cannot train."""
    if _fits_fast_decoder(fields):
        return shape_of(fields)
    try:
        return resolve_name("trainer.models.stock.survey:survey")(fields)
    except InputError as error:
        raise InputError(f"The model {model.path} cannot be trained here: {error}") from error


def position_limit(model: Model) -> int | None:
    """The most tokens that one sequence may have, or None if the model's config does not say.

    This is vLLM's rule. Linear scaling multiplies ``max_position_embeddings``. Under the other rotary
    schemes that field is already the scaled length, so a job that adds YaRN must raise it too.
    """
    fields = model_fields(model, use_preset=True)
    limit = next((fields[key] for key in POSITION_KEYS if fields.get(key)), None)
    if limit is None:
        return None
    rope = _rope(fields)
    factor, original = (
        rope.get("factor") or 1,
        (fields | rope).get("original_max_position_embeddings") or limit,
    )
    if not all(isinstance(number, int | float) and number > 0 for number in (limit, factor, original)):
        raise InputError(
            f"The config of the model {model.path} needs numbers above 0 for max_position_embeddings and "
            "for its rotary scaling."
        )
    if _rope_type(rope) == "linear":
        limit *= factor
    elif _rope_type(rope) == "yarn":
        limit = min(limit, original * factor)  # vLLM's table of angles ends here
    elif _rope_type(rope) in ("longrope", "su"):
        limit = original  # past it, one long sequence changes the angles of its whole micro-batch
    return int(limit)
