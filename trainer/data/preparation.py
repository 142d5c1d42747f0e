"""Turning rows into prompts, a batch at a time: the chat template, the tokenizer and the length limit."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trainer.config.schema import Data
from trainer.data.mapped import batches
from trainer.data.rows import Example, SourceExample, check_prompt_size
from trainer.data.scorers import can_match, scorer_for
from trainer.data.tokenizer import encode, render
from trainer.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

USUAL_ROLES = ("system", "user", "assistant", "tool")
BYTES_PER_TOKEN = 4  # of stand-in tokens
ENCODE_ROWS = 256  # tokenized at once; the tokenizer's own records are many times the size of the ids


@dataclass(frozen=True)
class Prompt(Example):
    """An example with its rendered text and its tokens."""

    tokens: tuple[int, ...]
    text: str  # after the chat template, before any truncation


@dataclass
class PromptSummary:
    """What the checks need to know about a set of prompts, so that they need not read it again."""

    fingerprint: str = ""  # of the kept rows' content, whatever their files are called
    highest_token: int = 0
    dropped: int = 0  # for being too long
    shortest_dropped: Prompt | None = None
    without_scorer: Prompt | None = None  # the first with no built-in scorer, or no ground truth
    unmatchable: Prompt | None = None  # the first whose ground truth its built-in scorer can never match

    def count_kept(self, prompt: Prompt) -> None:
        self.highest_token = max(self.highest_token, max(prompt.tokens))
        if scorer_for(prompt.data_source) is None or prompt.ground_truth is None:
            self.without_scorer = self.without_scorer or prompt
        elif not can_match(prompt.data_source, prompt.ground_truth):
            self.unmatchable = self.unmatchable or prompt

    def count_dropped(self, prompt: Prompt) -> None:
        self.dropped += 1
        if self.shortest_dropped is None or len(prompt.tokens) < len(self.shortest_dropped.tokens):
            self.shortest_dropped = prompt


def prepare(
    rows: Iterable[SourceExample],
    tokenizer: PreTrainedTokenizerBase | None,
    data: Data,
    summary: PromptSummary,
) -> Iterator[Prompt]:
    """Yield the prompts, with overlong ones dropped, cut or refused, and fill in the summary."""
    digest = hashlib.sha256()
    for row, prompt in _tokenize(rows, tokenizer, data):
        if len(prompt.tokens) > data.max_prompt_length:
            if data.filter_overlong_prompts:
                summary.count_dropped(prompt)
                continue
            prompt = _truncated(prompt, data)
        # Checkpoints store this digest, so any change to it would keep them from resuming.
        content = [row.messages, row.data_source, row.ground_truth, row.stored_extra_info]
        digest.update(json.dumps(content, sort_keys=True, default=str).encode())
        summary.count_kept(prompt)
        yield prompt
    summary.fingerprint = digest.hexdigest()


def _tokenize(
    rows: Iterable[SourceExample], tokenizer: PreTrainedTokenizerBase | None, data: Data
) -> Iterator[tuple[SourceExample, Prompt]]:
    rendered = ((row, _text(row, tokenizer, data)) for row in rows)
    for batch in batches(rendered, lambda pair: len(pair[1]), ENCODE_ROWS):
        encoded = _encode([text for _, text in batch], tokenizer)
        for (row, text), ids in zip(batch, encoded, strict=True):
            if not ids:
                raise InputError(f"{row.origin}: the prompt has no tokens after the chat template.")
            fields = (row.messages, row.data_source, row.ground_truth, row.extra_info, row.origin)
            yield row, Prompt(*fields, tokens=tuple(ids), text=text)


def _text(row: Example, tokenizer: PreTrainedTokenizerBase | None, data: Data) -> str:
    """Render an example with the chat template, and refuse one from which a message would be dropped."""
    try:
        text = render(row.messages, tokenizer, data.apply_chat_template_kwargs)
    except Exception as error:  # a template is a program, and may raise anything
        raise InputError(f"{row.origin}: the chat template failed: {error}") from error
    try:
        check_prompt_size(len(text))  # a template may add a message's other fields
    except ValueError as error:
        raise InputError(f"{row.origin}: with its chat template, {error}.") from error
    for message in row.messages:
        if message["role"] not in USUAL_ROLES and message["content"].strip() not in text:
            raise InputError(
                f"{row.origin}: the chat template leaves out messages with the role {message['role']!r}. "
                f"The usual roles are {', '.join(USUAL_ROLES)}."
            )
    return text


def _encode(texts: list[str], tokenizer: PreTrainedTokenizerBase | None) -> list[list[int]]:
    if tokenizer is None:
        return [list(text.encode()[::BYTES_PER_TOKEN]) for text in texts]
    return encode(texts, tokenizer)


def _truncated(prompt: Prompt, data: Data) -> Prompt:
    limit, tokens = data.max_prompt_length, prompt.tokens
    if data.truncation == "error":
        raise InputError(
            f"{prompt.origin}: the prompt has {len(tokens)} tokens, and data.max_prompt_length is {limit}. "
            "Raise that, or set data.filter_overlong_prompts=true or data.truncation=left, right or middle."
        )
    head = {"left": 0, "middle": limit // 2, "right": limit}[data.truncation]
    return replace(prompt, tokens=tokens[:head] + tokens[len(tokens) - (limit - head) :])
