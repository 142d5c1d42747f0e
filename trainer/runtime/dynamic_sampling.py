"""DAPO's dynamic sampling (Yu et al., 2025): generate until a batch is full of groups whose scores differ."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from trainer.batching.batch import Batch
from trainer.config.algorithm import FILTER
from trainer.data.preparation import Prompt
from trainer.data.prompts import StepPrompts
from trainer.errors import RewardError, RunError
from trainer.rewards.scoring import Extras, Scorer, Scores
from trainer.rollout.engine import Response
from trainer.rollout.generation import BatchRequest, Rollouts

#: Without ``max_num_gen_batches``, a run stops once its rounds have filtered out this many groups in a row.
MAX_FILTERED_IN_A_ROW = 512
#: The metrics that mean the score itself. The last two are the names in verl's DAPO recipe.
_SCORE_METRICS = ("reward", "seq_reward", "seq_final_reward")


class FilledBatch(NamedTuple):
    """A step's batch, made of the groups that its rounds kept."""

    prompts: list[Prompt]
    batch: Batch
    scores: Scores
    rounds: int
    metrics: dict[str, float]


def is_filtered_out(values: Sequence[float]) -> bool:
    """Whether a group's responses all have the same value of the metric, by verl's test. A lone one stays."""
    return len(values) > 1 and float(np.std(values)) == 0


def extra_values(extras: Extras, name: str, key: str, prompts: Sequence[Prompt], n: int) -> list[float]:
    """One of the reward function's values for every response, by id. The config key ``key`` asks for it."""
    for id in range(len(prompts) * n):
        if name not in (returned := extras.get(id, {})):
            raise RewardError(
                f"{key} names {name}, but on {prompts[id // n].origin} the reward function returned no "
                f"finite number under that name. It returned {', '.join(returned) or 'no named number'}."
            )
    return [extras[id][name] for id in range(len(prompts) * n)]


class DynamicSampler:
    """Fills one step's batch. The engine must be awake, and stays so. Every rank makes the same calls."""

    def __init__(self, request: BatchRequest, rollouts: Rollouts, scorer: Scorer) -> None:
        self._request, self._rollouts, self._scorer = request, rollouts, scorer
        self._settings, self._n = rollouts.config.algorithm.filter_groups, request.sampling.n
        # What has been kept, by its id in the step's batch. Only the responses are this rank's alone.
        self._prompts: list[Prompt] = []
        self._lengths: list[int] = []
        self._scores: list[float] = []
        self._extras: Extras = {}
        self._responses: dict[int, Response] = {}
        self._generated = self._filtered = self._filtered_in_a_row = 0  # groups

    def fill(self, source: StepPrompts) -> FilledBatch:
        """Generate and score round after round, then spread the kept groups evenly over the ranks."""
        rounds = 0
        while self._missing or rounds < (self._rollouts.fixed_rounds or 0):
            self._check_limits(rounds)
            self._run_round(source.of_round(rounds))
            rounds += 1
        request = replace(self._request, prompts=self._prompts)
        batch = self._rollouts.distribute(request, np.array(self._lengths), self._responses)
        metrics: dict[str, float] = {
            "train/num_gen_batches": rounds,
            "training/filter_groups/evicted_samples": self._filtered,
            "training/filter_groups/discarded_surplus_samples": (
                self._generated - self._filtered - len(self._prompts)
            ),
        }
        scores = Scores(torch.tensor(self._scores)[batch.ids], self._extras)
        return FilledBatch(self._prompts, batch, scores, rounds, metrics)

    @property
    def _missing(self) -> int:
        return len(self._request.prompts) - len(self._prompts)

    def _run_round(self, prompts: list[Prompt]) -> None:
        request = replace(self._request, prompts=prompts, balance_window=len(prompts), first=self._generated)
        batch = self._rollouts.generate(request)
        self._scorer.start(prompts, batch)
        scored = self._scorer.finish(prompts, batch, _no_reward_model)
        scores = self._rollouts.world.assemble(batch.ids, scored.values, request.count).tolist()
        places = self._passing(prompts, scores, scored.extras)
        self._generated += len(prompts)
        self._filtered += len(prompts) - len(places)
        self._filtered_in_a_row = 0 if places else self._filtered_in_a_row + len(prompts)
        own = _responses_of(batch)
        for place in places[: self._missing]:
            self._prompts.append(prompts[place])
            for id in range(place * self._n, (place + 1) * self._n):
                new_id = len(self._scores)
                self._scores.append(scores[id])
                self._lengths.append(int(batch.response_lengths[id]))
                if id in scored.extras:
                    self._extras[new_id] = scored.extras[id]
                if id in own:
                    self._responses[new_id] = own[id]

    def _passing(self, prompts: list[Prompt], scores: list[float], extras: Extras) -> list[int]:
        """The places of the groups that pass the filter. With a fixed number of rounds, all of them do."""
        places, n, metric = range(len(prompts)), self._n, str(self._settings.metric)
        if self._rollouts.fixed_rounds:
            return list(places)
        if metric == "score" and metric not in extras[0]:
            metric = "acc"  # the name under which a bare score is recorded
        values = scores
        if metric not in _SCORE_METRICS:
            values = extra_values(extras, metric, f"{FILTER}.metric", prompts, n)
        return [place for place in places if not is_filtered_out(values[place * n : (place + 1) * n])]

    def _check_limits(self, rounds: int) -> None:
        limit, kept, metric = self._settings.max_num_gen_batches, len(self._prompts), self._settings.metric
        over = rounds >= limit if limit > 0 else self._filtered_in_a_row >= MAX_FILTERED_IN_A_ROW
        if self._rollouts.fixed_rounds or not over:
            return
        which = (
            f"{self._filtered} of the {self._generated} groups" if kept else f"all {self._filtered} groups"
        )
        raise RunError(
            f"Dynamic sampling filtered out {which} of {self._request.key}, in {rounds} round"
            f"{'s' * (rounds > 1)} of generation, because all the responses in each had the same {metric}. "
            f"That leaves {kept} of the {kept + self._missing} that a batch needs. The prompts may be too "
            "hard or too easy for the model, or the reward function may score everything alike. To try for "
            f"longer, set {FILTER}.max_num_gen_batches above {rounds}."
        )


def _responses_of(batch: Batch) -> Mapping[int, Response]:
    """Copies, so that a kept response does not keep its whole round in memory."""
    rows = zip(batch.rows, batch.columns["rollout_log_probs"].numpy(), strict=True)
    return {row.id: Response(row.response, log_probs[: len(row.response)].copy()) for row, log_probs in rows}


def _no_reward_model(_: Batch) -> NoReturn:
    raise AssertionError("a job with dynamic sampling and a reward model is refused")
