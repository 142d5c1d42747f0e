"""The one set of prompt and response lengths that every trial of a study is forced to."""

import logging
import statistics

from trainer.config.rehearsal import Lengths
from trainer.data.prompts import batch_at, load_prompts
from tuner.records import Knobs, Method
from tuner.search.bench import Bench
from tuner.space.space import Space

log = logging.getLogger(__name__)


def assumed_lengths(space: Space, bench: Bench) -> Lengths:
    """The user's first batch of prompts where there are data files, and log-normal responses."""
    job, prompts = space.job, None
    if job.data.train_files:
        train = load_prompts(job, bench.rehearsal).train
        prompts = tuple(len(train[index].tokens) for index in batch_at(len(train), job, 0))
    return Lengths.typical(job, prompts, space.definition.settings.response_length)


def wants_rollout(space: Space, bench: Bench, starter: bool) -> bool:
    stated = space.definition.settings.response_length is not None
    typical = starter and space.job.trainer.device == "cuda"
    return not (stated or typical or bench.rehearsal.random_weights or bench.rehearsal.emulate)


def rolled_out_lengths(space: Space, bench: Bench, lean: Knobs) -> Lengths | None:
    """From one real rollout: under the user's settings or, if memory fails those, under ``lean`` ones."""
    log.info("Rolling out one batch to learn the job's lengths.")
    outcome = bench.run("lengths", space.job, "logs/lengths.log")
    if outcome.status in ("oom", "host_oom") and lean != space.own:
        outcome = bench.run("lengths", space.config(lean), "logs/lengths.log")
    if outcome.lengths is None:
        log.warning("The rollout failed (%s: %s), so lengths are assumed.", outcome.status, outcome.cause)
    return outcome.lengths


def note_lengths(method: Method, lengths: Lengths, *, rolled_out: bool) -> None:
    method.lengths = "rollout" if rolled_out else "assumed"
    source = "come from one real rollout" if rolled_out else "are assumed, and log-normal"
    method.notes.append(
        f"Response lengths {source}: median {statistics.median(lengths.responses):g} tokens, after prompts "
        f"of median {statistics.median(lengths.prompts):g}. Every trial is forced to them."
    )
    log.info("%s", method.notes[-1])
