"""Choose the prompt and response lengths that every trial of a study is forced to."""

import logging
import statistics

from trainer.config.rehearsal import Lengths
from trainer.data.prompts import StepPrompts, load_prompts
from tuner.records import Knobs, Method
from tuner.search.runner import TrialRunner
from tuner.space.space import Space

log = logging.getLogger(__name__)


def assumed_lengths(space: Space, runner: TrialRunner) -> Lengths:
    """Draw log-normal response lengths, after the user's first batch of prompts if there is data."""
    job, prompts = space.job, None
    if job.data.train_files:
        train = load_prompts(job, runner.rehearsal).train
        prompts = tuple(len(prompt.tokens) for prompt in StepPrompts(train, job, 0).first_batch())
    return Lengths.typical(job, prompts, space.definition.settings.response_length)


def wants_rollout(space: Space, runner: TrialRunner, starter: bool) -> bool:
    """Whether the lengths should come from a real rollout instead of a distribution."""
    stated = space.definition.settings.response_length is not None
    typical = starter and space.job.trainer.device == "cuda"
    return not (stated or typical or runner.rehearsal.random_weights or runner.rehearsal.emulate)


def rolled_out_lengths(space: Space, runner: TrialRunner, lean: Knobs) -> Lengths | None:
    """Measure lengths in one real rollout, with the ``lean`` knobs if the user's run out of memory."""
    log.info("Generating one batch to measure the job's response lengths.")
    outcome = runner.run("lengths", space.job, "logs/lengths.log")
    if outcome.status in ("oom", "host_oom") and lean != space.own:
        outcome = runner.run("lengths", space.config(lean), "logs/lengths.log")
    if outcome.lengths is None:
        log.warning("The rollout failed (%s: %s), so lengths are assumed.", outcome.status, outcome.cause)
    return outcome.lengths


def note_lengths(method: Method, lengths: Lengths, *, rolled_out: bool) -> None:
    """Record and log where the lengths came from."""
    method.lengths = "rollout" if rolled_out else "assumed"
    source = "come from one real rollout" if rolled_out else "are assumed, and log-normal"
    method.notes.append(
        f"Response lengths {source}: median {statistics.median(lengths.responses):g} tokens, after prompts "
        f"of median {statistics.median(lengths.prompts):g}. Every trial uses these lengths."
    )
    if lengths.rounds > 1:
        method.notes[-1] += f" Under dynamic sampling, each of its steps generates {lengths.rounds} rounds."
    log.info("%s", method.notes[-1])
