"""Turning responses into the text that a reward function reads."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTENT_WORD = re.compile("think|thought|reason|answer|solution|response|tool|function", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"([<\[]\|?)/(.+)")  # </search>, <|/code|> or [/THINK]
_TURN_TAG = re.compile(
    r"\W+(s|inst|sys|system|user|human|assistant|bot|model|turn|message)\W+", re.IGNORECASE
)


def decode_responses(
    responses: Sequence[Sequence[int]], tokenizer: PreTrainedTokenizerBase, stop_tokens: Collection[int]
) -> list[str]:
    """Decode without special tokens, except for tags such as ``</think>``, which a reward may look for."""
    hidden = _hidden_tokens(tokenizer, stop_tokens)
    shown = [[token for token in response if token not in hidden] for response in responses]
    return tokenizer.batch_decode(shown, skip_special_tokens=False) if shown else []


def _hidden_tokens(tokenizer: PreTrainedTokenizerBase, stop_tokens: Collection[int]) -> set[int]:
    added = tokenizer.added_tokens_decoder
    texts = {id: token.content for id, token in added.items()}
    closings = filter(None, map(_CLOSING_TAG.fullmatch, texts.values()))
    pairs = {tag for closing in closings for tag in (closing[0], closing[1] + closing[2])}
    tags = {
        id
        for id, text in texts.items()
        if _CONTENT_WORD.search(text) or (text in pairs and not _TURN_TAG.fullmatch(text))
    }
    special = {id for id, token in added.items() if token.special} | set(tokenizer.all_special_ids)
    # A stop token that is ordinary text, such as a full stop, is a part of the answer.
    ends = {tokenizer.eos_token_id, tokenizer.pad_token_id, *stop_tokens} & (special | set(added))
    return (special - tags) | ends
