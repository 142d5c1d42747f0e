"""Scoring the policy on held-out prompts."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from trainer.batching.batch import Batch
from trainer.config.roles import batching
from trainer.data.preparation import Prompt
from trainer.data.rows import UNNAMED_SOURCE
from trainer.rewards.scoring import FunctionScorer, Scorer, Scores
from trainer.rollout.generation import BatchRequest, Rollouts
from trainer.runtime.passes import Pass
from trainer.runtime.rank import Rank
from trainer.runtime.sources import function_scorer, model_scorer, validation_rollouts
from trainer.runtime.transcripts import transcribe
from trainer.specs.phases import Phase
from trainer.telemetry.generations import choose_shown, validation_folder, write_generations
from trainer.telemetry.loggers import Loggers
from trainer.telemetry.validation_metrics import Values, validation_metrics


class Validation(NamedTuple):
    """This rank's part of a validation's responses, and their scores."""

    prompts: Sequence[Prompt]
    batch: Batch
    scorer: Scorer
    scores: Scores


def validate(
    rank: Rank, step: int, prompts: Sequence[Prompt], rollouts: Rollouts | None = None
) -> Validation | None:
    """Generate and score responses, and write nothing, so that a trial can too. None if nothing can score."""

    def run_model(conversations: Batch) -> Tensor:
        role = rank.roles["reward_model"]
        role.weights.wait()
        (outputs,) = Pass(role, conversations, batching(rank.config, Phase.REWARD)).infer()
        role.offload()
        return outputs

    batch = generate_for_validation(rank, step, prompts, rollouts or validation_rollouts(rank))
    if (scorer := function_scorer(rank, prompts) or model_scorer(rank)) is None:
        return None
    scorer.start(prompts, batch)
    return Validation(prompts, batch, scorer, scorer.finish(prompts, batch, run_model))


def generate_for_validation(rank: Rank, step: int, prompts: Sequence[Prompt], rollouts: Rollouts) -> Batch:
    """Wake the engine with the actor's weights, sample as ``val_kwargs`` says, and put it to sleep."""
    sampling = rank.config.actor_rollout_ref.rollout.val_kwargs
    rank.engine.load(rank.actor_weights())
    _offload(rank)
    batch = rollouts.generate(BatchRequest(prompts, sampling, f"validation {step}", len(prompts)))
    rank.meter.read()
    rank.engine.sleep()
    return batch


def report_validation(
    rank: Rank, step: int, validation: Validation, prefix: str, loggers: Loggers | None
) -> dict[str, float]:
    """Save and show the responses as the job asks, and return their metrics. Every rank must call it."""
    prompts, batch, scorer, (scores, extras) = validation
    settings = rank.config.trainer
    texts = scorer.texts() if isinstance(scorer, FunctionScorer) else {}  # only rank 0 gets them
    rewards = rank.world.assemble(batch.ids, scores, len(batch.response_lengths)).tolist()
    responses: list[Values] = [
        {**texts.get(id, {}), **extras.get(id, {}), "reward": reward} for id, reward in enumerate(rewards)
    ]
    if settings.validation_data_dir or settings.log_val_generations:
        generations = transcribe(rank, prompts, batch, scores, dict(enumerate(responses)))
        if rank.world.rank == 0 and (folder := validation_folder(settings)):
            write_generations(folder, step, generations)
        if loggers and settings.log_val_generations:
            loggers.log_generations(step, choose_shown(generations, settings.log_val_generations))
    sources = [prompt.data_source or UNNAMED_SOURCE for prompt in prompts]
    return rank.world.from_first(lambda: validation_metrics(sources, responses, prefix))


def _offload(rank: Rank) -> None:
    for role in rank.roles.values():
        role.offload()
