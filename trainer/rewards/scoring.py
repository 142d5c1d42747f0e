"""A score for each of a rank's sequences: from the reward function, from the reward model, or at random."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from trainer.batching.batch import Batch, Ints, Trajectory
from trainer.config.reward_rules import length_penalty, manager_spec
from trainer.config.secrets import redact
from trainer.data.preparation import Prompt
from trainer.data.tokenizer import encode, render
from trainer.errors import InputError, RewardError
from trainer.parallel.world import World
from trainer.rewards.calls import ResponseScore
from trainer.rewards.function import RewardProcess
from trainer.rewards.response_text import decode_responses

log = logging.getLogger(__name__)

T = TypeVar("T")
#: The extra number that says whether a call failed, under a manager that goes on after a failure.
FAILED = "call_failed"
#: The named numbers in the reward function's results, by sequence id.
Extras = dict[int, dict[str, float]]
#: Runs the reward model over a batch, and returns its output for each token of each response.
RunRewardModel = Callable[[Batch], Tensor]


class Scores(NamedTuple):
    """The scores of this rank's rows, and the extra numbers of all ranks' rows."""

    values: Tensor
    extras: Extras


class Scorer(Protocol):
    """Scores a batch in two steps, so that it can work during other phases. Every rank calls both."""

    def start(self, prompts: Sequence[Prompt], batch: Batch) -> None:
        """Called as soon as the responses exist."""

    def finish(self, prompts: Sequence[Prompt], batch: Batch, run_model: RunRewardModel) -> Scores:
        """Called in the reward phase, while a reward model is on the GPU."""


@dataclass
class FunctionScorer:
    """Scores with the user's function or a built-in one, in the rank's reward process.

    A function that takes a whole batch runs on rank 0, so that what it sees never depends on the ranks.
    """

    process: RewardProcess
    tokenizer: PreTrainedTokenizerBase
    stop_tokens: frozenset[int]
    world: World
    heartbeat: Callable[[], None]
    _submitted: list[int] = field(default_factory=list, init=False)  # the ids that this rank's process got

    def start(self, prompts: Sequence[Prompt], batch: Batch) -> None:
        responses = [row.response.tolist() for row in batch.rows]
        decoded = decode_responses(responses, self.tokenizer, self.stop_tokens)
        texts = dict(zip(batch.ids.tolist(), decoded, strict=True))
        if manager_spec(self.process.config).whole_batch:
            texts = gather_on_first_rank(self.world, texts)
        self._submitted = list(texts)
        self.process.submit([prompts[id // batch.n] for id in texts], list(texts.values()))

    def finish(self, prompts: Sequence[Prompt], batch: Batch, run_model: RunRewardModel) -> Scores:
        config = self.process.config
        results = collect_scores(self.process, self._submitted, self.world, self.heartbeat)
        if penalty := length_penalty(config):
            for id, result in results.items():
                amount = penalty.of(int(batch.response_lengths[id]))
                report = {"overlong_reward": amount, "overlong": float(amount < 0)}
                extras = result.extras | (report if penalty.reported else {})
                results[id] = ResponseScore(result.score + amount, extras)
        values = torch.tensor([results[row.id].score for row in batch.rows], dtype=torch.float32)
        return Scores(values, {id: result.extras for id, result in results.items()})

    def texts(self) -> dict[int, dict[str, str]]:
        """On rank 0, the texts in the last batch's results, such as ``pred``. Every rank must call it."""
        own = {
            id: {name: redact(text, self.process.config) for name, text in result.texts.items()}
            for id, result in zip(self._submitted, self.process.results, strict=True)
        }
        return gather_on_first_rank(self.world, own)


@dataclass(frozen=True)
class ModelScorer:
    """Scores with a classifier's output at the end of each whole conversation, in its own tokens."""

    actor_tokenizer: PreTrainedTokenizerBase | None  # either may be lacking under random weights
    tokenizer: PreTrainedTokenizerBase | None
    vocab: int
    pad_token: int | None
    max_length: int

    def start(self, prompts: Sequence[Prompt], batch: Batch) -> None:
        pass

    def finish(self, prompts: Sequence[Prompt], batch: Batch, run_model: RunRewardModel) -> Scores:
        # As a prompt with a one-token response, a conversation has one output: that of its last token.
        rows = [
            Trajectory(row.id, self._unpadded(tokens[-self.max_length :]), np.zeros(1, dtype=np.int64))
            for row, tokens in zip(batch.rows, self._conversations(prompts, batch), strict=True)
        ]
        return Scores(run_model(Batch(rows, 1, np.ones_like(batch.response_lengths)))[:, 0], {})

    def _unpadded(self, tokens: Ints) -> Ints:
        """transformers trains classifiers on the last token that is not the pad token, often their EOS."""
        return tokens[: np.flatnonzero(tokens != self.pad_token).max(initial=0) + 1]

    def _conversations(self, prompts: Sequence[Prompt], batch: Batch) -> list[Ints]:
        if self.tokenizer is None or self.actor_tokenizer is None:
            return [np.concatenate((row.prompt, row.response)) % self.vocab for row in batch.rows]
        texts = []
        for row in batch.rows:
            answer = self.actor_tokenizer.decode(row.response.tolist(), skip_special_tokens=True)
            messages = [*prompts[row.id // batch.n].messages, {"role": "assistant", "content": answer}]
            texts.append(render(messages, self.tokenizer, {"add_generation_prompt": False}))
        return [np.array(ids) for ids in encode(texts, self.tokenizer)]


@dataclass
class RandomScorer:
    """Runs the real scorer for its time and memory, if there is one, and then replaces its scores.

    Responses of forced lengths would all score alike, and zero gradients run faster than real ones.
    """

    seed: int
    real: Scorer | None = None
    _started: bool = field(default=False, init=False)

    def start(self, prompts: Sequence[Prompt], batch: Batch) -> None:
        if self.real:
            self.real.start(prompts, batch)
            self._started = True

    def finish(self, prompts: Sequence[Prompt], batch: Batch, run_model: RunRewardModel) -> Scores:
        extras: Extras = {}
        # A trial may leave generation out, and then no function is running.
        if self.real and (self._started or isinstance(self.real, ModelScorer)):
            extras = self.real.finish(prompts, batch, run_model).extras
        self._started = False
        return Scores(self.draw(prompts, batch), extras)

    def draw(self, prompts: Sequence[Prompt], batch: Batch) -> Tensor:
        """A score for each row that depends only on the seed, the row's id and its prompt."""
        seeds = (f"{self.seed} {row.id} {prompts[row.id // batch.n].text}" for row in batch.rows)
        return torch.tensor([random.Random(seed).random() for seed in seeds])


def collect_scores(
    process: RewardProcess, ids: Sequence[int], world: World, heartbeat: Callable[[], None]
) -> dict[int, ResponseScore]:
    """Wait for the responses with these ids, and return all ranks' scores, without their texts.

    Every rank must call it. If the function failed on any rank, all of them raise the same ``RewardError``
    here, so that they can still save a checkpoint together.
    """
    while world.any(process.is_busy()):  # in short waits, so that no collective times out
        heartbeat()
    own: dict[int, ResponseScore] | str
    try:
        process.collect(heartbeat)
        own = {id: replace(result, texts={}) for id, result in zip(ids, process.results, strict=True)}
    except (RewardError, InputError) as error:  # a file that imported at the start may not do so now
        own = str(error)
    results: dict[int, ResponseScore] = {}
    for part in world.exchange(dict.fromkeys(range(world.size), own)).values():
        if isinstance(part, str):
            raise RewardError(part)
        results |= part
    results = dict(sorted(results.items()))
    return _with_failures_counted(results) if manager_spec(process.config).failure_scores_zero else results


def _with_failures_counted(results: dict[int, ResponseScore]) -> dict[int, ResponseScore]:
    """Give a failed call 0 for every value that the others have. A function that never works is an error."""
    failures = [result.failure for result in results.values() if result.failure]
    if failures and len(failures) == len(results):
        raise RewardError(f"Every call of the reward function failed. {failures[0]}")
    if failures:
        log.warning(
            "%d of %d responses score 0 for a failed call. %s", len(failures), len(results), failures[0]
        )
    zeros = {name: 0.0 for result in results.values() for name in result.extras}
    return {
        id: replace(
            result,
            extras=(zeros if result.failure else result.extras) | {FAILED: float(bool(result.failure))},
        )
        for id, result in results.items()
    }


def mean_by_name(records: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each name's values, over the records that have that name."""
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[name].append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}


def gather_on_first_rank(world: World, by_id: Mapping[int, T]) -> dict[int, T]:
    """All ranks' entries in the order of their ids on rank 0, and none on the others."""
    merged = {id: entry for part in world.exchange({0: by_id}).values() for id, entry in part.items()}
    return {id: merged[id] for id in sorted(merged)}
