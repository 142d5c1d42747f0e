"""Finding a model's tokenizer, and turning messages into its text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config.schema import Model
from trainer.data.rows import Message
from trainer.errors import InputError
from trainer.pretrained import files
from trainer.pretrained.model_config import local_folder, model_folder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_tokenizer(model: Model) -> PreTrainedTokenizerBase:
    """The model's tokenizer, downloaded if need be."""
    folder = tokenizer_folder(model, download=True)
    if folder is None:  # transformers would make up an empty one
        raise InputError(
            f"The model {model.tokenizer_path or model.path} has no tokenizer: none of "
            f"{', '.join(files.VOCABULARY_FILES)} is there. Name one with the model's tokenizer_path."
        )
    return _open(folder, model)


def local_tokenizer(model: Model) -> PreTrainedTokenizerBase | None:
    """The model's tokenizer if it is in a folder or in the hub's cache. Nothing is downloaded."""
    folder = tokenizer_folder(model, download=False)
    return _open(folder, model) if folder else None


def tokenizer_folder(model: Model, *, download: bool) -> Path | None:
    """The folder of the model's tokenizer, or None if it has none."""
    find = model_folder if download else local_folder
    # Without a tokenizer.json, transformers takes the tokenizer's class from config.json.
    folder = find(model.tokenizer_path or model.path, [files.config_files, files.tokenizer_files])
    return folder if folder and any((folder / name).is_file() for name in files.VOCABULARY_FILES) else None


def render(
    messages: Sequence[Message],
    tokenizer: PreTrainedTokenizerBase | None,
    template_kwargs: Mapping[str, Any],
) -> str:
    """The text that the model continues: its chat template's, or else the messages' own, a line each."""
    if tokenizer is None or not tokenizer.chat_template:
        return "\n".join(message["content"] for message in messages)
    options: dict[str, Any] = {"add_generation_prompt": True, **template_kwargs, "tokenize": False}
    return str(tokenizer.apply_chat_template(list(messages), **options))


def encode(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """The tokens of rendered texts. A chat template writes its own special tokens."""
    special = not tokenizer.chat_template
    return tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"] if texts else []


def _open(folder: Path, model: Model) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    own_code = model.trust_remote_code and "auto_map" in files.optional_fields(
        folder / files.TOKENIZER_CONFIG
    )
    try:
        if (folder / files.TOKENIZER).is_file() and not own_code:
            tokenizer = _as_stored(folder)
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the tokenizer in {folder}: {reason}") from error
    if model.custom_chat_template:
        tokenizer.chat_template = model.custom_chat_template
    return tokenizer


def _as_stored(folder: Path) -> PreTrainedTokenizerBase:
    """The tokenizer that ``tokenizer.json`` describes.

    A model's own tokenizer class would take only the vocabulary from that file, and put its own normalizer,
    pre-tokenizer and decoder around it. It is asked only for the special tokens that the files leave out.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, clean_up_tokenization_spaces=False)
    if unstated := [role for role in ("bos_token", "eos_token") if role not in tokenizer.init_kwargs]:
        with suppress(Exception):  # the class may be unable to read this kind of vocabulary
            labelled = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            for role in unstated:
                if (token := getattr(labelled, role)) in tokenizer.get_vocab():
                    setattr(tokenizer, role, token)
    return tokenizer
