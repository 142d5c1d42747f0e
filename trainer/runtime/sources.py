"""Choosing where a rank's responses and scores come from: the real sources, or a rehearsal's stand-ins."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.batching.batch import Batch
from trainer.config.rehearsal import Lengths
from trainer.config.roles import reward_keys
from trainer.config.schema import Config
from trainer.data.preparation import Prompt
from trainer.data.prompts import StepPrompts
from trainer.rewards.function import has_function
from trainer.rewards.scoring import FunctionScorer, ModelScorer, RandomScorer, RunRewardModel, Scorer, Scores
from trainer.rollout.generation import Rollouts
from trainer.rollout.synthetic import SyntheticRollouts
from trainer.runtime.rank import Rank


@dataclass(frozen=True)
class RandomValues:
    """Adds random numbers, under the names that the estimator reads, to a scorer's extra values."""

    scorer: Scorer
    names: tuple[str, ...]
    seed: int

    def start(self, prompts: Sequence[Prompt], batch: Batch) -> None:
        self.scorer.start(prompts, batch)

    def finish(self, prompts: Sequence[Prompt], batch: Batch, run_model: RunRewardModel) -> Scores:
        scores, source = self.scorer.finish(prompts, batch, run_model), random.Random(self.seed)
        extras = {
            id: scores.extras.get(id, {}) | {name: source.random() for name in self.names}
            for id in range(len(batch.response_lengths))
        }
        return scores._replace(extras=extras)


def step_sources(rank: Rank, number: int) -> tuple[StepPrompts, Rollouts, Scorer]:
    """The prompts, the rollout source and the scorer of the step with this number, counted from 1."""
    config = rank.config
    drawn = (number - 1) * config.data.train_batch_size + rank.untrained_prompts
    prompts = StepPrompts(rank.inputs.prompts.train, config, drawn)
    first = prompts.first_batch()
    scorer = model_scorer(rank) or function_scorer(rank, first)
    if lengths := forced_lengths(rank, first):
        return prompts, synthetic_rollouts(rank, lengths), random_scorer(config, scorer)
    assert scorer is not None, "a job whose rows cannot be scored is refused when its data is opened"
    return prompts, real_rollouts(rank), scorer


def validation_rollouts(rank: Rank) -> Rollouts:
    """The rollout source for validation, which never forces lengths."""
    return synthetic_rollouts(rank, None) if _has_meaningless_weights(rank) else real_rollouts(rank)


def real_rollouts(rank: Rank) -> Rollouts:
    return Rollouts(rank.config, rank.engine, rank.world, rank.inputs.stop_tokens, rank.meter.heartbeat)


def synthetic_rollouts(rank: Rank, lengths: Lengths | None) -> SyntheticRollouts:
    """A rollout source that makes up what a rehearsal lacks, and forces ``lengths`` if given."""
    return SyntheticRollouts(
        **vars(real_rollouts(rank)),
        vocab=rank.inputs.sources["actor"].shape.vocab,
        has_tokenizer=rank.inputs.prompts.tokenizer is not None,
        forced=lengths,
    )


def random_scorer(config: Config, real: Scorer | None = None) -> Scorer:
    """A scorer that makes up all that the estimator reads, after the ``real`` one has done its work."""
    scorer, names = RandomScorer(config.trainer.seed, real), reward_keys(config)
    return RandomValues(scorer, names, config.trainer.seed) if names else scorer


def function_scorer(rank: Rank, prompts: Sequence[Prompt]) -> FunctionScorer | None:
    """The reward function's scorer. None if no function fits these prompts, or a tokenizer is lacking."""
    tokenizer = rank.inputs.prompts.tokenizer
    if tokenizer is None or not has_function(rank.config, prompts):
        return None
    return FunctionScorer(
        rank.reward_process, tokenizer, rank.inputs.stop_tokens, rank.world, rank.meter.heartbeat
    )


def model_scorer(rank: Rank) -> ModelScorer | None:
    """The reward model's scorer, or None if the job has no reward model."""
    if (source := rank.inputs.sources.get("reward_model")) is None:
        return None
    limit = rank.config.reward.reward_model.max_length or rank.config.max_sequence_length
    tokenizers = rank.inputs.prompts.tokenizer, rank.inputs.reward_tokenizer
    return ModelScorer(*tokenizers, source.shape.vocab, getattr(source.config, "pad_token_id", None), limit)


def _has_meaningless_weights(rank: Rank) -> bool:
    return rank.rehearsal.random_weights or rank.world.emulated


def forced_lengths(rank: Rank, prompts: Sequence[Prompt]) -> Lengths | None:
    """A rehearsal's lengths. A model with random or mirrored weights would never stop by itself."""
    if rank.rehearsal.lengths or not _has_meaningless_weights(rank):
        return rank.rehearsal.lengths
    own = tuple(len(prompt.tokens) for prompt in prompts) if rank.config.data.train_files else None
    return Lengths.typical(rank.config, own)
