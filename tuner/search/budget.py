"""Estimate how long the rest of a search will take, from what it has timed so far."""

import math
import re
import statistics
from collections.abc import Iterable

from trainer.config.rehearsal import Lengths
from trainer.errors import InputError
from trainer.rollout.settings import engine_settings
from trainer.specs.phases import Phase
from tuner.records import Knobs, StudyRecord, TrialRecord
from tuner.search.proposer import Proposal
from tuner.search.runner import TrialRunner

MIN_ROUNDS = 2
#: Seconds for stopping the workers and writing the report.
CLOSING_SECONDS = 5.0
_UNITS = {"h": 3600, "m": 60, "s": 1}


def parse_duration(text: str) -> float:
    """Return the seconds in ``90s``, ``20m`` or ``1h30m``. A bare number is seconds."""
    part, written = r"(\d+(?:\.\d+)?) ?(h|m|s)(?:in)? ?", text.strip().lower()
    written += "s" if re.fullmatch(r"[\d.]+", written) else ""
    seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(part, written))
    if not re.fullmatch(f"(?:{part})+", written) or seconds <= 0:
        raise InputError(f"--budget takes a time such as 90s, 20m or 1h30m, not {text!r}.")
    return seconds


def show_duration(seconds: float) -> str:
    return f"{max(0.0, seconds):.0f} s" if seconds < 100 else f"{seconds / 60:.1f} min"


class Budget:
    """The time left until the deadline, and estimates in seconds of the work that must fit into it."""

    def __init__(self, study: StudyRecord, runner: TrialRunner, deadline: float = math.inf) -> None:
        self._study, self._runner, self._deadline = study, runner, deadline

    @property
    def left(self) -> float:
        return self._deadline - self._runner.clock() - CLOSING_SECONDS

    def allowance(self, proposal: Proposal) -> float:
        """The seconds that a trial may take and still leave time for the shortest verification."""
        best = self._study.best_trial
        engines = {self._engine(knobs) for knobs in ({}, best.knobs if best else {})}
        # If it wins with an engine of its own, the confirmation runs restart twice.
        if best and len(engines) == 1 and self._engine(proposal.knobs) not in engines:
            restarts = 2
        else:  # if it fails they restart once, but there are none until a tuned config has run
            restarts = 1 if best and best.number else 0
        return self.left - self.verification(MIN_ROUNDS) - restarts * self._start

    def trial(self, proposal: Proposal | None = None) -> float:
        """Estimate the seconds of the proposed trial, or of a typical one."""
        ran = [t.seconds - t.start_seconds for t in self._study.trials if len(t.phases) > len(t.reused)]
        seconds = statistics.median(ran) if ran else 0.0
        if proposal is None:
            return seconds
        if len(ran) == 1 and (best := self._study.best_trial):  # that one ran every phase, on cold workers
            seconds = _timed(best, proposal.to_measure)
        return seconds + self._start * self._runner.needs_start(self._study.job.with_values(proposal.knobs))

    def verification(self, rounds: int) -> float:
        """Estimate the seconds of the worst-case check and the confirmation runs of the best trial."""
        best = self._study.best_trial
        if best is None:
            return self._start
        baseline = self._study.trials[0]
        return self.check(best) + self.confirmation(
            [best, baseline] if baseline.status == "ok" else [best], rounds
        )

    def check(self, trial: TrialRecord) -> float:
        """Estimate the seconds of a worst-case check: a trial at maximum lengths, plus validation."""
        worst = Lengths.maximum(self._study.job).tokens / self._study.method.tokens
        whole = [t for t in self._study.trials if not t.reused and t.throughput]
        # Warm-ups are at the maximum lengths already.
        warm_ups = min((t.seconds - t.start_seconds - _timed(t, t.phases) for t in whole), default=0.0)
        return (
            self._start
            + max(0.0, warm_ups)
            + _timed(trial, trial.phases) * worst
            + _timed(trial, [Phase.GEN])
        )

    def confirmation(self, contenders: list[TrialRecord], rounds: int) -> float:
        """Estimate the seconds of so many rounds of confirmation runs, restarts included."""
        restarts = 2 * (len({self._engine(trial.knobs) for trial in contenders}) - 1)
        steps = sum(trial.step_seconds or 0.0 for trial in contenders)
        return steps * (rounds + 0.5 * bool(restarts)) + restarts * self._start  # new workers warm up

    def _engine(self, knobs: Knobs) -> object:
        return engine_settings(self._study.job.with_values(knobs))

    @property
    def _start(self) -> float:
        return self._runner.start_seconds or max((t.start_seconds for t in self._study.trials), default=0.0)


def _timed(trial: TrialRecord, phases: Iterable[str]) -> float:
    """The seconds that the partial passes of these phases took, before they were scaled to the batch."""
    return sum(trial.phases[phase].seconds * trial.phases[phase].share for phase in phases)
