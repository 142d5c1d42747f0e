"""Measure the GPU-seconds that each sampler spends on the recorded table until it is near the best config."""

import math
import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import optuna

from benchmarks.replay.table import Table, cell, pool_generation, settings
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.specs.phases import Phase
from tuner.records import Knobs, TrialRecord
from tuner.search.models import Models
from tuner.search.observations import MAX_RETRIES
from tuner.search.priors import Priors
from tuner.search.selection import Selection
from tuner.search.study import OptunaStudy
from tuner.search.trials import completed
from tuner.space.space import Space
from tuner.storage.describe import new_study
from tuner.trials.protocol import Outcome, PhaseResult

WITHIN, NOISE, SEEDS, MAX_TRIALS = 0.02, 0.005, 20, 200


class Effort(NamedTuple):
    """The GPU-seconds that a sampler spent."""

    seconds: float
    gave_up: bool = False  # so it would need more

    def __str__(self) -> str:
        return "never" if self.seconds == math.inf else f"{'over ' * self.gave_up}{self.seconds:,.0f}"


class Replay:
    """Answers trials from the recorded table, and counts the GPU-seconds that they would have taken."""

    def __init__(self, table: Table, space: Space, seed: int) -> None:
        self.table, self.space, self.seed, self.spent = table, space, seed, 0.0
        self.usable = table.hardware.usable_gib or math.inf
        self._noise = random.Random(seed)
        self._engine: object = None
        timed = {name: result.seconds * result.share for name, result in table.results.items() if result}
        generating = sum(seconds for name, seconds in timed.items() if name.split()[0] == Phase.GEN)
        self._with_warm_up = max(1.0, (table.wall_seconds - generating) / (sum(timed.values()) - generating))
        fastest = (min(self._seconds(p, space.own | s) for s in settings(space, p)) for p in space.phases)
        self.best_seconds = sum(fastest)

    def good_enough(self, knobs: Knobs) -> bool:
        """Whether these knobs fit, and are within ``WITHIN`` of the table's fastest step."""
        return sum(self._seconds(phase, knobs) for phase in self.space.phases) <= self.best_seconds * (
            1 + WITHIN
        )

    def run(self, knobs: Knobs, phases: tuple[str, ...]) -> Outcome:
        """Look up a trial's outcome. The first trial has no headroom withheld, as in a search."""
        room = self.usable if self.spent else math.inf
        engine, start = self.space.inputs(Phase.GEN, knobs), 0.0
        if phases and engine != self._engine:
            first, *restarts = self.table.starts
            start = statistics.median(restarts) if self.spent and restarts else first
            self.spent += start
            self._engine = engine
        results: dict[str, PhaseResult] = {}
        for phase in phases:
            result = self.table.results[cell(self.space, phase, knobs)]
            if result is None or (result.need_gib or 0) > room:
                self._engine = None
                return Outcome(status="oom", failed_phase=phase, steps=[results], start_seconds=start)
            self.spent += result.seconds * result.share * (1 if phase == Phase.GEN else self._with_warm_up)
            results[phase] = result.model_copy(
                update={"seconds": result.seconds * self._noise.gauss(1, NOISE)}
            )
        return Outcome(status="ok", steps=[results], start_seconds=start)

    def _seconds(self, phase: str, knobs: Knobs) -> float:
        result = self.table.results[cell(self.space, phase, knobs)]
        fits = result and (result.need_gib or 0) <= self.usable and result.retries <= MAX_RETRIES
        return result.seconds if result and fits else math.inf


def tuner_effort(replay: Replay) -> Effort:
    """Replay the phase sampler, which measures only the phases that no earlier trial has."""
    space, hardware = replay.space, replay.table.hardware
    priors = Priors(space, Lengths.typical(space.job), hardware)
    record = new_study("replay", "", space, Rehearsal(), hardware)
    record.job = record.job.with_values({"trainer.seed": replay.seed})
    study = OptunaStudy(record, priors, "phase")
    for number in range(MAX_TRIALS):
        selection = Selection(Models(priors, record.trials, []))
        if selection.combination and replay.good_enough(selection.combination):
            return Effort(replay.spent)
        if not number:
            study.ask_for(space.own)
        if (knobs := study.ask(selection.seen.is_new) if number else space.own) is None:
            break
        known, began = selection.seen.known(knobs), replay.spent
        begun = TrialRecord(number=number, knobs=knobs, status="interrupted", phases=known, reused=[*known])
        outcome = replay.run(knobs, selection.seen.unknown(knobs))
        begun.seconds = replay.spent - began
        record.trials.append(completed(begun, outcome, priors))
        study.tell(record.trials[-1])
    return Effort(math.inf, gave_up=True)


def plain_effort(kind: str, replay: Replay) -> Effort:
    """Replay a plain sampler, which sees one number per trial and an OOM as a violated constraint."""
    space, fastest = replay.space, math.inf
    sampler = optuna.samplers.TPESampler if kind == "tpe" else optuna.samplers.RandomSampler
    study = optuna.create_study(sampler=sampler(seed=replay.seed), direction="maximize")
    for number in range(MAX_TRIALS):
        knobs, trial = dict(space.own), study.ask() if number else None
        for key, values in space.values.items():
            if trial and space.active(key, knobs):
                knobs[key] = values[trial.suggest_int(key, 0, len(values) - 1)]
        outcome = replay.run(knobs, space.phases)
        seconds = sum(r.seconds for r in outcome.steps[0].values()) if outcome.status == "ok" else math.inf
        if trial:
            trial.set_constraint("fits", float(outcome.status != "ok"))
            study.tell(trial, 1 / seconds)
        if seconds < fastest and replay.good_enough(knobs):
            return Effort(replay.spent)
        fastest = min(fastest, seconds) if number else fastest  # the first ran with no headroom
    return Effort(replay.spent, gave_up=True)


def compare(table: Table, seeds: int = SEEDS) -> dict[str, list[Effort]]:
    """Replay each sampler under each seed, and return the efforts by sampler."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    space = table.space()
    if not all(
        cell(space, p, space.own | s) in table.results for p in space.phases for s in settings(space, p)
    ):
        raise SystemExit("The table is not complete. Run `record` again to finish it.")
    table = pool_generation(table, space)
    if Replay(table, space, 0).best_seconds == math.inf:
        raise SystemExit("Nothing in the table fits. Record a job with more offload.")
    samplers: dict[str, Callable[[Replay], Effort]] = {
        "tuner": tuner_effort,
        "plain TPE": partial(plain_effort, "tpe"),
        "random": partial(plain_effort, "random"),
    }
    return {
        name: [run(Replay(table, space, seed)) for seed in range(seeds)] for name, run in samplers.items()
    }


def rows(efforts: dict[str, list[Effort]]) -> Iterator[str]:
    """The lines of the Markdown table that compares the samplers."""
    yield "| Sampler | Seeds that succeeded | GPU-seconds, median | Least | Most | tuner ÷ this sampler |"
    yield "|---|--:|--:|--:|--:|--:|"
    ours = statistics.median_high(efforts["tuner"])
    for name, seeds in efforts.items():
        median = statistics.median_high(seeds)
        ratio = f"{'under ' * median.gave_up}{ours.seconds / median.seconds:.2f}"
        arrived = f"{sum(not seed.gave_up for seed in seeds)} of {len(seeds)}"
        cells = name, arrived, median, min(seeds), max(seeds), "-" if ours.gave_up else ratio
        yield f"| {' | '.join(map(str, cells))} |"
