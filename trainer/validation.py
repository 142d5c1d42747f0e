"""Scoring the policy on held-out prompts."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from torch import Tensor

from trainer import scoring
from trainer.data.batch import Batch
from trainer.data.prompts import Prompt
from trainer.data.rows import UNNAMED_SOURCE
from trainer.generation import Generation
from trainer.rank import Rank


def validate(rank: Rank, step: int, prompts: Sequence[Prompt]) -> dict[str, float]:
    """The mean reward of each data source, keyed ``<source>/reward/mean@<n>``."""
    sampling = rank.config.actor_rollout_ref.rollout.val_kwargs
    rank.engine.load(rank.actor_weights())
    _park(rank)
    batch = Generation(rank, prompts, sampling, f"validation {step}").run(len(prompts))
    rank.meter.read()
    rank.engine.sleep()
    if (scores := _scores(rank, prompts, batch)) is None:
        return {}
    by_source = defaultdict(list)
    for id, score in enumerate(rank.world.assemble(batch.ids, scores, len(batch.response_lengths)).tolist()):
        by_source[prompts[id // sampling.n].data_source or UNNAMED_SOURCE].append(score)
    return {f"{source}/reward/mean@{sampling.n}": fmean(scores) for source, scores in by_source.items()}


def _scores(rank: Rank, prompts: Sequence[Prompt], batch: Batch) -> Tensor | None:
    """None in a rehearsal that has no tokenizer to read the responses with."""
    if scoring.can_call_function(rank, prompts):
        scoring.start_function(rank, prompts, batch)
        return scoring.function_scores(rank)
    if "reward_model" not in rank.roles:
        return None
    rank.roles["reward_model"].weights.wait()
    scores = scoring.model_scores(rank, prompts, batch)
    _park(rank)
    return scores


def _park(rank: Rank) -> None:
    for role in rank.roles.values():
        role.park()
