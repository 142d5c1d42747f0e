"""Predict each phase's time and memory under any setting: the priors, corrected by the study's trials."""

import math
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from trainer.specs.phases import Phase
from tuner.estimate.memory.correction import CorrectedMemory
from tuner.estimate.regression import Regression, Residual, Terms
from tuner.records import CheckRecord, Knobs, TrialRecord
from tuner.search.observations import MAX_RETRIES, Observations
from tuner.search.priors import Priors, computed_in
from tuner.space.knobs import KNOBS

#: How far off counted work may be, as standard deviations: in each of its parts, and through an effect that
#: it misses of a knob over its whole range, or of a single value. All are fractions of the counted time.
PART_ERROR, KNOB_ERROR, VALUE_ERROR = 0.4, 0.02, 0.004
#: Counted work can hide the whole cost of these switches behind compute. Until a trial has measured one, it
#: is taken to add this fraction to a phase.
HIDDEN_KINDS, HIDDEN_COST = ("activation_offload", "offload_policy", "enforce_eager"), 0.2
#: The noise of a timing: a fraction of it, and some seconds.
NOISE, JITTER_SECONDS = {"cuda": 0.007, "cpu": 0.04}, 0.001
#: How far below a failure a phase's memory must stay, after its first, second, third and later failures.
RETREATS = (0.02, 0.06, 0.18, 0.5)


class Prediction(NamedTuple):
    """One phase under one setting."""

    seconds: float  # infinite if it cannot run
    terms: Terms  # of the regression of its time
    need_gib: float
    deviation_gib: float  # 0 once a trial has shown that it fits
    spare_gib: float  # below the limit, or below the retreat from an OOM in a trial
    excess_gib: float  # above the retreat from an OOM in verification, or above what fits in verl
    ruled_out: bool  # it requires as much memory as a setting that has failed, or too much in verl


class Models:
    """A Bayesian regression of each phase's time, and one of memory, fitted to the trials so far."""

    def __init__(self, priors: Priors, trials: Sequence[TrialRecord], checks: Sequence[CheckRecord]) -> None:
        self.priors, self.space = priors, priors.space
        self.seen = seen = Observations(priors, trials, checks)
        runs = [(phase, trial) for phase, found in seen.measured.items() for trial in found.values()]
        self._memory = CorrectedMemory(
            (phase, priors.estimate(phase, trial.knobs).memory, gib)
            for phase, trial in runs
            if (gib := trial.phases[phase].need_gib)
        )
        self.engine = priors.time.unobserved()
        for trial in seen.measured[Phase.GEN].values():
            if generation := trial.phases[Phase.GEN].generation:
                self.engine.observe(priors.config(trial.knobs), generation)
        self._engine_keys = self.space.owned(Phase.GEN)
        self._generation = priors.per_phase(lambda gen, knobs: self.engine.phase(priors.config(knobs), gen))
        self._hidden = [key for key in self.space.values if KNOBS[key].kind in HIDDEN_KINDS]
        self._scales = self._calibrate()
        self.regressions = {phase: Regression(self._residuals(phase)) for phase in self.space.phases}
        self._limits = {phase: self._retreat(phase, seen.ooms[phase]) for phase in self.space.phases}
        self._late_limits = {p: self._retreat(p, seen.late_ooms[p], late=True) for p in self.space.phases}
        self.predict = priors.per_phase(self._predict)
        self._host_offset = self._host_error()
        failed = [self.host_need_gib(knobs) * (1 - RETREATS[0]) for knobs in seen.host_ooms]
        self.host_limit_gib = min([priors.host_gib, *failed])

    def seconds(self, knobs: Knobs) -> float:
        return sum(self.predict(phase, knobs).seconds for phase in self.space.phases)

    def needs(self, knobs: Knobs) -> dict[str, float]:
        return {phase: self.predict(phase, knobs).need_gib for phase in self.space.phases}

    def host_need_gib(self, knobs: Knobs) -> float:
        """The host memory that a whole node is expected to require."""
        return self.priors.host_need_gib(knobs) + self._host_offset

    def chance_to_fit(self, knobs: Knobs) -> float:
        """The probability that a trial of this config runs to its end."""
        phases = [self.predict(phase, knobs) for phase in self.space.phases]
        if not self.may_run(knobs) or any(p.ruled_out or p.seconds == math.inf for p in phases):
            return 0.0
        unproven = (phase for phase in phases if phase.deviation_gib)
        return math.prod(statistics.NormalDist(0, p.deviation_gib).cdf(p.spare_gib) for p in unproven)

    def may_run(self, knobs: Knobs) -> bool:
        """Whether the config breaks no rule of the trainer, and is expected to fit the host."""
        return not self.priors.problems(knobs) and self.host_need_gib(knobs) <= self.host_limit_gib

    def _predict(self, phase: str, knobs: Knobs) -> Prediction:
        trial, seconds, terms = self.seen.trial_of(phase, knobs), math.inf, {}
        estimate = self.priors.estimate(phase, knobs)
        if estimate.cache_tokens > self.seen.too_small_cache and self._is_counted(phase, knobs):
            (work, of_work), (moves, of_moves) = self._prior(phase, knobs)
            terms = of_work | of_moves
            seconds = max(work / 10, work + moves + self.regressions[phase].mean(terms))
        elif trial:  # it has run, whatever the priors say
            seconds = trial.phases[phase].seconds
        need, deviation = self._memory.predict(phase, estimate.memory)
        (failed, limit), (late, late_limit) = self._limits[phase], self._late_limits[phase]
        if trial and trial.phases[phase].retries <= MAX_RETRIES:
            failed = math.inf
            deviation *= trial.number == 0  # which ran with no headroom withheld
        spare = min(self.priors.usable_gib, limit) - need if deviation else 0.0
        excess = max(estimate.verl_excess_gib, need - late_limit)
        ruled_out = need >= min(failed, late) or estimate.verl_excess_gib > 0
        return Prediction(seconds, terms, need, deviation, spare, excess, ruled_out)

    def _retreat(self, phase: str, ooms: list[Knobs], *, late: bool = False) -> tuple[float, float]:
        """The least required memory that has failed in a phase, and how much is still worth a try."""
        needs = [self._memory.predict(phase, self.priors.estimate(phase, k).memory)[0] for k in ooms]
        unexplained = sum(late or need <= self.priors.usable_gib for need in needs)
        least = min(needs, default=math.inf) - 1e-6
        return least, least * (1 - RETREATS[min(max(unexplained, 1), len(RETREATS)) - 1])

    def _host_error(self) -> float:
        """Measured minus estimated host memory. The least, as warm workers keep earlier trials' memory."""
        whole = [trial for trial in self.seen.trials if trial.step_seconds and not trial.reused]
        sizes = [(t.knobs, max(phase.node_host_gib or 0.0 for phase in t.phases.values())) for t in whole]
        return min((gib - self.priors.host_need_gib(knobs) for knobs, gib in sizes if gib), default=0.0)

    def _parts(self, phase: str, knobs: Knobs) -> dict[str, float]:
        """A phase's counted seconds by part. Generation's follow the timed engines, and not the layout."""
        if phase == Phase.GEN:
            parts = self._generation(phase, self.space.start | {k: knobs[k] for k in self._engine_keys}).parts
        else:
            parts = self.priors.parts(phase, knobs)
        hidden = [key for key in self._hidden if knobs[key] and phase in computed_in(key)]
        return parts | {f"hidden by {key}": HIDDEN_COST * sum(parts.values()) for key in hidden}

    def _is_counted(self, phase: str, knobs: Knobs) -> bool:
        return sum(self._parts(phase, knobs).values()) < math.inf

    def _timed(self, phase: str) -> list[TrialRecord]:
        return [trial for trial in self.seen.measured[phase].values() if self._is_counted(phase, trial.knobs)]

    def _calibrate(self) -> dict[str, tuple[float, float]]:
        """For each phase, the factor and the constant that turn counted seconds into its first timing."""
        pairs = {}
        for phase in self.space.phases:
            for trial in self._timed(phase)[:1]:
                parts, result = self._parts(phase, trial.knobs), trial.phases[phase]
                pairs[phase] = sum(parts.values()) - parts["offload"], result.seconds - result.offload_seconds
        usual = statistics.median([real / counted for counted, real in pairs.values() if counted] or [1.0])
        scales = dict.fromkeys(self.space.phases, (usual, 0.0))
        # Time that is far beyond the usual factor is not counted work, but for example the reward function's.
        for phase, (counted, real) in pairs.items():
            factor = min(real / counted, 3 * usual) if counted else usual
            scales[phase] = factor, real - factor * counted
        return scales

    def _prior(self, phase: str, knobs: Knobs) -> list[tuple[float, dict[Hashable, float]]]:
        """The expected seconds and their terms: of the phase's work, and of its waits for offload."""
        parts, (factor, constant) = self._parts(phase, knobs), self._scales[phase]
        moves = parts.pop("offload")
        work = factor * sum(parts.values()) + constant
        of_work: dict[Hashable, float] = {name: PART_ERROR * factor * part for name, part in parts.items()}
        of_work["all"] = PART_ERROR * work
        of_moves: dict[Hashable, float] = {"offload": 2 * PART_ERROR * moves}
        for key, value in self.priors.estimate(phase, knobs).inputs:
            if phase in computed_in(key):
                of_work[key] = KNOB_ERROR * work * self.priors.parameters.position(key, value)
                of_work[key, value] = VALUE_ERROR * work
            elif not computed_in(key):
                of_moves[key] = VALUE_ERROR * work * bool(value)
        return [(work, of_work), (moves, of_moves)]

    def _residuals(self, phase: str) -> list[Residual]:
        rows = []
        for trial in self._timed(phase):
            result = trial.phases[phase]
            noise = NOISE[self.priors.hardware.device] * result.seconds + JITTER_SECONDS
            timings = result.seconds - result.offload_seconds, result.offload_seconds
            for (expected, terms), real in zip(self._prior(phase, trial.knobs), timings, strict=True):
                rows.append(Residual(terms, real - expected, noise))
        return rows
