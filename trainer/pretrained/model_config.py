"""A model's architecture, from a preset or its ``config.json``. Imports neither torch nor transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.config.schema import Model
from trainer.errors import InputError
from trainer.pretrained.files import CONFIG, Part, config_files, read_fields
from trainer.pretrained.hub import cached_folder, download
from trainer.specs.families import FAMILIES, Shape, shape_of
from trainer.specs.presets import find_preset, presets

#: Rotary schemes whose frequencies do not depend on what else is in the micro-batch.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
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
    """Why the fast decoder cannot run this config, or None if it can."""
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        return f"its architecture is {kind}, and the supported ones are {', '.join(FAMILIES)}"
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


def load_shape(model: Model) -> Shape:
    """Read the model's shape from its config. A preset needs no download."""
    return shape_of(model_fields(model, use_preset=True))


def position_limit(model: Model) -> int | None:
    """The most tokens that one sequence may have, or None if the model's config does not say.

    This is vLLM's rule. Linear scaling multiplies ``max_position_embeddings``. Under the other rotary
    schemes that field is already the scaled length, so a job that adds YaRN must raise it too.
    """
    fields = model_fields(model, use_preset=True)
    limit = fields.get("model_max_length") or fields.get("max_position_embeddings")
    if limit is None:
        return None
    rope = _rope(fields)
    factor, original = rope.get("factor") or 1, rope.get("original_max_position_embeddings") or limit
    if not all(isinstance(number, int | float) and number > 0 for number in (limit, factor, original)):
        raise InputError(
            f"The config of the model {model.path} needs numbers above 0 for max_position_embeddings and "
            "for its rotary scaling."
        )
    if _rope_type(rope) == "linear":
        limit *= factor
    elif _rope_type(rope) == "yarn":
        limit = min(limit, original * factor)  # vLLM's table of angles ends here
    return int(limit)
