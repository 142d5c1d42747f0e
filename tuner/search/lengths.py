"""Choose the prompt and response lengths that every trial of a study is forced to."""

import logging
import statistics
from functools import partial

from trainer.config.rehearsal import Lengths
from trainer.data.prompts import StepPrompts, load_prompts
from tuner.records import Method
from tuner.search.models import Models
from tuner.search.optimizer import Optimizer
from tuner.search.priors import Priors
from tuner.search.runner import TrialRunner
from tuner.space.space import Space
from tuner.trials.protocol import Outcome

log = logging.getLogger(__name__)

#: The longest that the rollout which measures the response lengths may generate for.
ROLLOUT_SECONDS = 120.0


def assumed_lengths(space: Space, runner: TrialRunner) -> Lengths:
    """Draw log-normal response lengths, after the user's first batch of prompts if there is data."""
    job, prompts = space.job, None
    if job.data.train_files:
        train = load_prompts(job, runner.rehearsal).train
        prompts = tuple(len(prompt.tokens) for prompt in StepPrompts(train, job, 0).first_batch())
    return Lengths.typical(job, prompts, space.definition.settings.response_length)


def fix_lengths(method: Method, assumed: Priors, runner: TrialRunner, *, starter: bool) -> Lengths:
    """Measure the lengths in one real rollout if the job allows it, and note in ``method`` what was done."""
    space, outcome = assumed.space, Outcome(status="ok")
    stated = space.definition.settings.response_length is not None
    typical = starter and space.job.trainer.device == "cuda"
    if not (stated or typical or runner.rehearsal.random_weights or runner.rehearsal.emulate):
        runner.progress.begin("Generating one batch to measure the job's response lengths")
        run = partial(runner.run, "lengths", log_name="logs/lengths.log", rollout_seconds=ROLLOUT_SECONDS)
        if (outcome := run(space.job)).status in ("oom", "host_oom"):
            lean = Optimizer(Models(assumed, [], []), caution=3).best(space.start)
            outcome = outcome if lean == space.own else run(space.config(lean))
        if outcome.lengths is None:
            log.warning("The rollout failed (%s: %s), so lengths are assumed.", outcome.status, outcome.cause)
    lengths = outcome.lengths or assumed.lengths
    method.lengths = "rollout" if outcome.lengths else "assumed"
    source = "come from one real rollout" if outcome.lengths else "are assumed, and log-normal"
    note = (
        f"Response lengths {source}: median {statistics.median(lengths.responses):g} tokens, after prompts "
        f"of median {statistics.median(lengths.prompts):g}. Every trial uses these lengths."
    )
    if lengths.rounds > 1:
        note += f" Under dynamic sampling, each of its steps generates {lengths.rounds} rounds."
    method.notes.append(f"{note} {outcome.lengths_note}".strip())
    log.info("%s", method.notes[-1])
    return lengths
