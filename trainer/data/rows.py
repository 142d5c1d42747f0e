"""A data set's rows in verl's schema, checked and put into one form."""

import math
import mimetypes
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.config.schema import Config
from trainer.data.files import Record, read_records
from trainer.data.nested import decode_nested
from trainer.errors import InputError

Message = dict[str, Any]
UNNAMED_SOURCE = "unknown"
MAX_PROMPT_CHARACTERS = 10_000_000
#: The kind of media that a column, or a field of a message, holds if it has this name.
MEDIA_FIELDS = {
    f"{kind}{form}{plural}": kind
    for kind in ("image", "video", "audio")
    for form in ("", "_url", "_path", "_file")
    for plural in ("", "s")
} | dict.fromkeys(("img", "pixel_values", "multi_modal_data"), "image")
MEDIA_NAMES = {"image": "images are", "video": "videos are", "audio": "audio is"}
#: How a list of messages starts when it is stored as text, in any quoting.
CHAT_START = re.compile(
    r"""\s*(?:array\(|b?["']|\{\W*messages\W*?)?[\[(]\s*\{\W*(?:role|content|from)\W*?[:=]"""
    r"""|\s*\{\W*role\W+(?:system|user)\b"""  # a single message, with no list around it
)
MAPPING_START = re.compile(r"""\s*\{\s*["']""")


@dataclass(frozen=True)
class Example:
    """One row of a data set: a conversation, and what is needed to score a response to it."""

    messages: list[Message]
    data_source: str
    ground_truth: Any
    extra_info: Any
    origin: str  # the file and the row, counted from 1


@dataclass(frozen=True)
class SourceExample(Example):
    """A row on its way from its source to the tokenizer."""

    stored_extra_info: Any  # before any decoding, which is how a checkpoint's fingerprint covers it


def read_rows(files: Sequence[str], config: Config) -> Iterator[SourceExample]:
    """Yield the examples in these files. An error names the file and the row."""
    columns = {config.data.prompt_key, config.data.reward_fn_key, "reward_model", "extra_info", *MEDIA_FIELDS}
    for name in files:
        number = 0
        for number, record in enumerate(read_records(name, columns), 1):
            origin = f"{name}, row {number}"
            try:
                yield _row(record, config, origin)
            except ValueError as error:
                raise InputError(f"{origin}: {error}.") from error
        if not number:
            raise InputError(f"The data file {name} has no rows.")


def check_prompt_size(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise ValueError(
            f"the prompt has {characters:,} characters, which is over the limit of {MAX_PROMPT_CHARACTERS:,}"
        )


def _row(record: Record, config: Config, origin: str) -> SourceExample:
    data = config.data
    messages = _messages(_column(record, data.prompt_key, "data.prompt_key"))
    _refuse_media(record, "the column", messages)
    source, truth = record.get(data.reward_fn_key), record.get("reward_model")
    if config.reward.reward_model.enable:  # a model reads the text alone
        truth = decode_nested(truth)
    else:
        source = _column(record, data.reward_fn_key, "data.reward_fn_key")
        truth = _mapping(truth, "reward_model")
        if not isinstance(truth, dict) or "ground_truth" not in truth:
            raise ValueError("there is no reward_model.ground_truth (it may be null, if it is not needed)")
    stored = record.get("extra_info")
    return SourceExample(
        messages=messages,
        data_source=UNNAMED_SOURCE if source is None else str(source),
        ground_truth=truth.get("ground_truth") if isinstance(truth, dict) else None,
        extra_info={} if _is_null(stored) else _mapping(stored, "extra_info"),
        origin=origin,
        stored_extra_info={} if stored is None else stored,
    )


def _column(record: Record, name: str, key: str) -> Any:
    if name not in record:
        raise ValueError(f"there is no column {name!r} ({key}); the columns are {list(record)[:20]}")
    if record[name] is None:
        raise ValueError(f"the column {name!r} is null")
    return record[name]


def _is_null(value: Any) -> bool:
    """Whether this is null, or what a table that was stored as text has in its place."""
    if isinstance(value, str):
        return value in ("", "null", "None", "nan")
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_empty(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_empty, value.values() if isinstance(value, dict) else value))
    return _is_null(value)


def _mapping(value: Any, column: str) -> Any:
    decoded = decode_nested(value)
    if isinstance(decoded, str) and MAPPING_START.match(decoded):
        raise ValueError(
            f"the column {column!r} is a mapping stored as text, but it is cut short or is neither JSON nor "
            "plain Python values. Store it as a nested value or as JSON"
        )
    return decoded


def _refuse_media(fields: Record, place: str, messages: Sequence[Message] = ()) -> None:
    for name, value in fields.items():
        if (kind := MEDIA_FIELDS.get(name)) is None or _is_empty(value := decode_nested(value)):
            continue
        if name == kind and isinstance(value, str):  # this may be other text, such as a container's image
            is_file = (mimetypes.guess_type(value)[0] or "").startswith(kind) or "://" in value
            if not is_file and not any(f"<{kind}>" in message["content"] for message in messages):
                continue
        raise ValueError(f"{MEDIA_NAMES[kind]} not supported, and {place} {name!r} is not empty")


def _messages(prompt: Any) -> list[Message]:
    """The prompt as a list of messages, each with a lower-case role and text for its content."""
    if isinstance(prompt, str):
        prompt = _chat_in(prompt)
    if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
        raise ValueError("the prompt is neither a string nor a list of messages with a role and a content")
    # Parquet gives every message the fields of all the others, as nulls.
    messages = [
        {key: value for key, value in message.items() if value is not None}
        | {"role": message["role"].strip().lower(), "content": _text(message["content"])}
        for message in prompt
    ]
    check_prompt_size(sum(len(message["content"]) for message in messages))
    for message in messages:
        _refuse_media(message, "a message's field", messages)
    if not any(message["content"].strip() for message in messages):
        raise ValueError("the prompt is empty")
    return messages


def _chat_in(text: str) -> list[Any]:
    """The messages that a text spells, or else the text as one user message."""
    check_prompt_size(len(text))
    decoded = decode_nested(text)
    chat = decoded if isinstance(decoded, list) else [decoded]
    if all(map(_is_message, chat)):
        return chat
    if CHAT_START.match(text):
        raise ValueError(
            "the prompt looks like messages stored as text, but it is cut short, or is not a JSON or Python "
            "list of messages with a role and a content. If this text is the prompt, put it in a user message"
        )
    return [{"role": "user", "content": text}]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role"), str) and "content" in value


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [_text_of_part(part) for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise ValueError("a message's content is not text")
    content.encode()  # half of a surrogate pair, which JSON can hold and tokenizers cannot, raises here
    return content


def _text_of_part(part: Record) -> Any:
    for kind, name in MEDIA_NAMES.items():
        if kind in str(part.get("type")):
            raise ValueError(f"{name} not supported, and a part of a message is not text")
    _refuse_media(part, "a message's field")
    return part.get("text")
