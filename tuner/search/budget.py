"""Estimate how long the rest of a search will take, from what it has timed so far."""

import re
import statistics
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

from trainer.config.roles import engine_spec
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.rollout.settings import engine_settings, process_settings
from tuner.records import Knobs, StudyRecord, TrialRecord
from tuner.space.knobs import KNOBS
from tuner.space.space import Space

#: Rounds of confirmation runs, unless the space gives their number.
MIN_ROUNDS, USUAL_ROUNDS, MAX_ROUNDS = 2, 3, 5
#: Seconds for stopping the workers and writing the report.
CLOSING_SECONDS = 5.0
#: A confirmation run times a step of up to twice these seconds whole, and these seconds of a longer one.
CONFIRMED_SECONDS = 20.0
#: Seconds to start the workers, to replace their engine and to try one phase, until a trial has timed them.
_GUESSES = {"cuda": (45.0, 12.0, 3.0), "cpu": (10.0, 10.0, 1.0)}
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


class Durations:
    """The seconds that trials, restarts and new engines take, going by the trials so far."""

    def __init__(self, space: Space, trials: Sequence[TrialRecord]) -> None:
        self._space = space
        self.warm: Config | None = None  # the config that the workers last ran
        self.start, self.rebuild, self.phase = _GUESSES[space.job.trainer.device]
        ran = [trial for trial in trials if len(trial.phases) > len(trial.reused) or trial.status != "ok"]
        for trial in ran:
            config = space.config(trial.knobs)
            # Trial 0 starts nothing if the rollout that set the lengths has left the workers warm.
            if trial.start_seconds > 1 and _differ(process_settings, self.warm, config):
                self.start = trial.start_seconds
            elif trial.start_seconds > 1 and _differ(engine_settings, self.warm, config):
                self.rebuild, self.start = trial.start_seconds, max(self.start, trial.start_seconds)
            self.warm = config if trial.step_seconds else None  # a failure ends the workers
        times = [
            (t.seconds - t.start_seconds) / (len(t.phases) - len(t.reused)) for t in ran if t.step_seconds
        ]
        self.phase = statistics.median(times or [self.phase])

    def switch(self, before: Config | None, after: Config) -> float:
        """The seconds until workers that ran one config are ready for another."""
        if _differ(process_settings, before, after):
            return self.start
        return self.rebuild * _differ(engine_settings, before, after)

    @property
    def any_switch(self) -> float:
        """The most seconds that the workers can need between two configs of the space."""
        job = self._space.job
        if not any(KNOBS[key].replaces_engine(job) for key in self._space.values):
            return 0.0
        return self.rebuild if engine_spec(job).rebuild_keys else self.start

    def trial(self, knobs: Knobs, phases: Collection[str]) -> float:
        return len(phases) * self.phase + self.switch(self.warm, self._space.config(knobs)) if phases else 0.0


def _differ(settings: Callable[[Config], object], before: Config | None, after: Config) -> bool:
    return before is None or settings(before) != settings(after)


class Budget:
    """The time left until the deadline, and estimates in seconds of the work that must fit into it."""

    def __init__(self, study: StudyRecord, space: Space, clock: Callable[[], float], deadline: float) -> None:
        self._study, self._space, self._clock, self._deadline = study, space, clock, deadline
        self.estimated_step = 0.0  # for as long as no trial has run to its end

    @property
    def left(self) -> float:
        return self._deadline - self._clock() - CLOSING_SECONDS

    @property
    def durations(self) -> Durations:
        return Durations(self._space, self._study.trials)

    @property
    def part(self) -> float:
        """The part of a step that the confirmation runs time. It follows the first trial that ran."""
        steps = (trial.step_seconds for trial in self._study.trials if trial.step_seconds)
        step = next(steps, self.estimated_step)
        return 1.0 if step <= 2 * CONFIRMED_SECONDS else CONFIRMED_SECONDS / step

    @property
    def rounds(self) -> int:
        """The rounds of confirmation runs to expect, if there is time for them."""
        return self._space.definition.settings.rounds or USUAL_ROUNDS

    def allowance(self, knobs: Knobs) -> float:
        """The seconds that a trial may take and still leave time for the shortest verification."""
        return self.left - self.verification(MIN_ROUNDS, knobs)

    def verification(self, rounds: int, knobs: Knobs | None = None) -> float:
        """The seconds to verify these knobs, or else the best trial."""
        best = self._study.best_trial
        knobs = knobs or (best.knobs if best else self._space.own)
        return self.check() + self.confirmation([knobs, self._space.own], rounds)

    def check(self) -> float:
        """The seconds of a worst-case check: new workers, every phase, validation and saving."""
        durations = self.durations
        return durations.start + (len(self._space.phases) + 2) * durations.phase

    def confirmation(self, contenders: Sequence[Knobs], rounds: int) -> float:
        """The seconds of so many rounds of confirmation runs, with any new engines and their warm-ups."""
        durations = self.durations
        switches = sum(durations.switch(*pair) for pair in pairwise(map(self._space.config, contenders)))
        best = self._study.best_trial
        steps = len(contenders) * ((best and best.step_seconds) or self.estimated_step) * self.part
        return rounds * (steps + switches) + 0.5 * steps * bool(switches)
