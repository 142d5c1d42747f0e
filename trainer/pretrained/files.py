"""Which files make up each part of a model: its config, its tokenizer and its weights."""

import json
from collections.abc import Callable, Set
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainer.errors import InputError

#: Picks a part's files, given a folder and the names of all the model's files. During a download the folder
#: lacks some of them, and a file that arrives, such as an index of shards, may name more.
Part = Callable[[Path, Set[str]], set[str]]

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
CHAT_TEMPLATE, JSON_CHAT_TEMPLATE = "chat_template.jinja", "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
VOCABULARY_FILES = (TOKENIZER, "tokenizer.model", "vocab.json")
#: The files that hold or list the weights. The first one that a model has is used.
WEIGHT_FILES = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)

_TOKENIZER_PATTERNS = (
    *VOCABULARY_FILES,
    TOKENIZER_CONFIG,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE,
    JSON_CHAT_TEMPLATE,
    f"{NAMED_TEMPLATES}/*.jinja",
)
_TOKENIZER_CODE_PATTERNS = ("*.py", "*.tiktoken", "*.model", "vocab.txt")


def config_files(folder: Path, names: Set[str]) -> set[str]:
    return {CONFIG}.intersection(names)


def generation_files(folder: Path, names: Set[str]) -> set[str]:
    return {GENERATION_CONFIG}.intersection(names)


def tokenizer_files(folder: Path, names: Set[str]) -> set[str]:
    """The vocabulary, settings and chat templates, and the tokenizer's own code if it has any."""
    code = _TOKENIZER_CODE_PATTERNS if "auto_map" in optional_fields(folder / TOKENIZER_CONFIG) else ()
    return {name for name in names if any(fnmatchcase(name, each) for each in (*_TOKENIZER_PATTERNS, *code))}


def weight_files(folder: Path, names: Set[str]) -> set[str]:
    """The weights in one format: a single file, or an index and its shards."""
    chosen = next((name for name in WEIGHT_FILES if name in names), None)
    if chosen is None:
        return set()
    if not (chosen.endswith(".json") and (folder / chosen).exists()):
        return {chosen}
    shards = read_fields(folder / chosen).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise InputError(f"The model's {folder / chosen} has no weight_map from tensors to files.")
    return {chosen, *shards.values()}


def names_in(folder: Path) -> set[str]:
    """The names of the files in a model's folder, as the hub would list them."""
    files = (*folder.glob("*"), *folder.glob(f"{NAMED_TEMPLATES}/*"))
    return {file.relative_to(folder).as_posix() for file in files if file.is_file()}


def read_fields(file: Path) -> dict[str, Any]:
    """Read one of a model's JSON files."""
    try:
        return dict(json.loads(file.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the model's {file}: {error}") from error


def optional_fields(file: Path) -> dict[str, Any]:
    """Read a JSON file that a model need not have. A missing one has no fields."""
    return read_fields(file) if file.exists() else {}
