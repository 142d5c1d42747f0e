"""A score for each of a rank's sequences, from the reward function or the reward model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.config.roles import batching
from trainer.data.batch import Batch, Ints, Row
from trainer.data.prompts import Prompt
from trainer.data.rewards import has_function
from trainer.data.tokenizer import encode, render
from trainer.passes import Pass
from trainer.rank import Rank
from trainer.sample import Sample


def can_call_function(rank: Rank, prompts: Sequence[Prompt]) -> bool:
    return rank.inputs.prompts.tokenizer is not None and has_function(rank.config, prompts)


def trains_on_function(rank: Rank, prompts: Sequence[Prompt]) -> bool:
    return "reward_model" not in rank.roles and can_call_function(rank, prompts)


def start_function(rank: Rank, prompts: Sequence[Prompt], batch: Batch) -> None:
    """The function runs in another process, while this one goes on."""
    rank.scorer.submit([prompts[row.id // batch.n] for row in batch.rows], _texts(rank, batch))


def function_scores(rank: Rank) -> Tensor:
    return torch.tensor(rank.scorer.collect(rank.meter.beat), dtype=torch.float32)


def model_scores(rank: Rank, prompts: Sequence[Prompt], batch: Batch, sample: Sample | None = None) -> Tensor:
    """The classifier's output at the end of each whole conversation, in its own tokens."""
    config = rank.config
    limit = config.reward.reward_model.max_length or config.max_sequence_length
    pad_token = rank.inputs.sources["reward_model"].config.pad_token_id
    # As a prompt with a one-token response, whose only output is the one at the prompt's end
    rows = [
        Row(row.id, _unpadded(tokens[-limit:], pad_token), np.zeros(1, dtype=np.int64))
        for row, tokens in zip(batch.rows, _conversations(rank, prompts, batch), strict=True)
    ]
    scored = Batch(rows, 1, np.ones_like(batch.response_lengths))
    (scores,) = Pass(rank.roles["reward_model"], scored, batching(config, "reward"), sample=sample).infer()
    return scores[:, 0]


def _unpadded(tokens: Ints, pad_token: int | None) -> Ints:
    """transformers' classifiers are trained on the last token that is not the pad token, often their EOS."""
    return tokens[: np.flatnonzero(tokens != pad_token).max(initial=0) + 1]


def _conversations(rank: Rank, prompts: Sequence[Prompt], batch: Batch) -> list[Ints]:
    tokenizer = rank.inputs.reward_tokenizer
    if tokenizer is None or rank.inputs.prompts.tokenizer is None:  # random weights
        vocab = rank.inputs.sources["reward_model"].shape.vocab
        return [np.concatenate((row.prompt, row.response)) % vocab for row in batch.rows]
    conversations = [
        [*prompts[row.id // batch.n].messages, {"role": "assistant", "content": text}]
        for row, text in zip(batch.rows, _texts(rank, batch), strict=True)
    ]
    texts = [render(messages, tokenizer, {"add_generation_prompt": False}) for messages in conversations]
    return [np.array(ids) for ids in encode(texts, tokenizer)]


def _texts(rank: Rank, batch: Batch) -> list[str]:
    tokenizer = rank.inputs.prompts.tokenizer
    assert tokenizer is not None
    responses = [row.response.tolist() for row in batch.rows]
    return tokenizer.batch_decode(responses, skip_special_tokens=True) if responses else []
