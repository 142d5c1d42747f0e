"""All of a saved model but its weights, kept in the original's own files and spelling.

transformers would write these files in the form of its installed version, which older versions and other
programs misread or refuse.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainer.config.schema import Model
from trainer.data.tokenizer import tokenizer_folder
from trainer.errors import InputError
from trainer.pretrained import files
from trainer.pretrained.model_config import model_folder
from trainer.specs.families import Shape

DTYPE_KEYS = ("torch_dtype", "dtype")  # every version of transformers reads the first


@dataclass(frozen=True)
class Description:
    """The config, generation config and tokenizer files that a saved model gets.

    They are read when a run starts, because the original may be gone or changed when the run saves.
    """

    config: dict[str, Any]  # config.json, with the job's overrides
    generation: dict[str, Any]  # generation_config.json
    tokenizer: dict[str, bytes]  # the tokenizer's files by name, with the job's chat template

    @classmethod
    def read(cls, model: Model, fields: dict[str, Any], shape: Shape, *, random_weights: bool) -> Self:
        generation = {}
        if not random_weights:
            folder = model_folder(model.path, [files.generation_files])
            generation = files.optional_fields(folder / files.GENERATION_CONFIG)
        return cls(_causal(fields, shape), generation, _tokenizer(model, download=not random_weights))

    def write(self, folder: Path, *, dtype: str, with_tokenizer: bool) -> None:
        """Write the files into a saved model's folder, stating ``dtype`` as its precision."""
        dtype_keys = [key for key in DTYPE_KEYS if key in self.config] or DTYPE_KEYS[:1]
        contents = {files.CONFIG: _json(self.config | dict.fromkeys(dtype_keys, dtype))}
        if self.generation:
            contents[files.GENERATION_CONFIG] = _json(self.generation)
        if with_tokenizer:
            contents |= self.tokenizer
        for name, content in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def _causal(fields: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """The config of what is trained: transformers' own language model, whatever code the original names."""
    fields = {key: value for key, value in fields.items() if key != "auto_map"}
    fields["architectures"] = [shape.causal_class]
    if not shape.fast:
        return fields
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])  # Qwen's configs would assume 32
    if fields.get("layer_types"):  # the layers are all alike, and their number may be overridden
        fields["layer_types"] = fields["layer_types"][:1] * fields["num_hidden_layers"]
    return fields


def _tokenizer(model: Model, *, download: bool) -> dict[str, bytes]:
    """The contents of the tokenizer's files by name, with the job's chat template if it has one."""
    folder = tokenizer_folder(model, download=download)
    if folder is None:
        return {}
    names = files.tokenizer_files(folder, files.names_in(folder))
    try:
        contents = {name: (folder / name).read_bytes() for name in names}
    except OSError as error:
        raise InputError(f"Cannot read the tokenizer's {error.filename}: {error.strerror}.") from error
    template = model.custom_chat_template
    if not template:
        return contents
    # The job's template replaces all of the original's, in each place where the original keeps one.
    contents = {name: each for name, each in contents.items() if not name.startswith(files.NAMED_TEMPLATES)}
    settings = files.optional_fields(folder / files.TOKENIZER_CONFIG)
    if "chat_template" in settings or files.CHAT_TEMPLATE not in names:
        contents[files.TOKENIZER_CONFIG] = _json(settings | {"chat_template": template})
    if files.CHAT_TEMPLATE in names:
        contents[files.CHAT_TEMPLATE] = template.encode()
    if files.JSON_CHAT_TEMPLATE in names:
        contents[files.JSON_CHAT_TEMPLATE] = _json({"chat_template": template})
    return contents


def _json(fields: dict[str, Any]) -> bytes:
    return f"{json.dumps(fields, indent=2)}\n".encode()
