"""What a study has learned: each phase's results by their inputs, and where memory runs out."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from trainer.config.roles import engine_spec
from trainer.specs.phases import BATCHING_KEYS, Phase
from tuner.estimate.memory.model import MemoryModel
from tuner.records import CheckRecord, ConfirmationRecord, Knobs, TrialRecord
from tuner.space.space import Inputs, Space
from tuner.trials.protocol import BROKEN, PhaseResult

#: Times that differ by less than this fraction are equal, and the lower peak wins.
TIE = 0.005
#: The fraction of the usable memory that is left to an uncorrected model's error. An OOM costs a restart.
MARGIN = 0.02
#: A phase may flush the allocator's cache as it takes over from the last one. More often is thrash.
MAX_RETRIES = 2
#: Configs that may fail after their trials before the search stops. Each costs a restart and a check.
MAX_LATE_FAILURES = 6


@dataclass(frozen=True)
class Limits:
    """The memory that a config may use."""

    usable_gib: float  # of a rank
    host_gib: float = math.inf  # of a node


@dataclass(frozen=True)
class Measurement:
    """One phase's result under one setting, and the trial that measured it."""

    trial: int
    knobs: Knobs
    result: PhaseResult
    fits: bool
    doubtful: bool  # it ran with no headroom withheld, and would barely fit with it


class Observations:
    """Each phase's results and failures so far, and which untried settings they rule out.

    A result is stored under the knobs that its phase depends on, so it holds for every config that shares
    them.
    """

    def __init__(self, space: Space, model: MemoryModel, limits: Limits) -> None:
        self.space, self.model, self.limits = space, model, limits
        self.results: dict[str, dict[Inputs, Measurement]] = defaultdict(dict)
        self.failures: dict[str, dict[Inputs, Knobs]] = defaultdict(dict)
        self._ooms: dict[str, list[Knobs]] = defaultdict(list)
        self._unsafe: list[tuple[str, int, Knobs]] = []  # OOMs in the worst case, in order, with their trial
        self._protected: list[Knobs] = [space.own]  # the user's config, and any that passed its check
        self._failed: list[Knobs] = []  # whole configs, at any stage
        self._ruled_out_as_cause: list[Knobs] = []  # crashed in a phase that had run with the same inputs
        self._host_limit = limits.host_gib
        self._too_small_utilization = 0.0
        self._needs: dict[tuple[str, Inputs], float] = {}
        self._ceilings: dict[str, float] = {}
        self._engines: dict[Inputs, bool] = {}

    def learn(self, trial: TrialRecord) -> None:
        """Record a trial's phases, correct the memory model with them, and attribute any failure."""
        config = self.space.config(trial.knobs)
        for phase, result in trial.phases.items():
            if phase in trial.reused:
                continue
            # Trial 0 ran with no headroom withheld, so finishing proves nothing.
            unproven = 0.0 if trial.number else (result.need_gib or 0.0) / self.limits.usable_gib
            fits = unproven <= 1 and result.retries <= MAX_RETRIES
            self.results[phase][self.space.inputs(phase, trial.knobs)] = Measurement(
                trial.number, trial.knobs, result, fits, doubtful=unproven > 1 - MARGIN
            )
            if result.need_gib is not None:
                self.model.observe(config, phase, result.need_gib)
            if result.retries > MAX_RETRIES and phase != trial.failed_phase:
                self._ooms[phase].append(trial.knobs)
        self._needs.clear()
        self._ceilings.clear()
        if trial.status in BROKEN and self.measurement(self._responsible_phase(trial), trial.knobs):
            self._rule_out_as_cause(trial.knobs)
        elif trial.status not in ("ok", "pruned", "interrupted"):
            self._attribute_failure(trial.knobs, trial)

    def learn_failure(self, knobs: Knobs, failure: CheckRecord | ConfirmationRecord) -> None:
        """Record a failure in verification. It rules out settings that require as much memory there."""
        if phase := self._attribute_failure(knobs, failure):
            self._unsafe.append((phase, failure.trial, knobs))

    def learn_check(self, knobs: Knobs, check: CheckRecord) -> None:
        """Record the outcome of a worst-case check."""
        if check.status == "ok":
            self._protected.append(knobs)
        else:
            self.learn_failure(knobs, check)

    def measurement(self, phase: str, knobs: Knobs) -> Measurement | None:
        return self.results[phase].get(self.space.inputs(phase, knobs))

    def settings(self, phase: str) -> list[Knobs]:
        """The settings that the phase has run with or failed with."""
        return [*(found.knobs for found in self.results[phase].values()), *self.failures[phase].values()]

    def tested(self, phase: str, knobs: Knobs) -> bool:
        """Whether the phase has run or failed with this setting."""
        inputs = self.space.inputs(phase, knobs)
        return inputs in self.results[phase] or inputs in self.failures[phase]

    def known(self, phase: str, knobs: Knobs) -> PhaseResult | None:
        """The phase's result, if it was timed to its end and still counts as fitting."""
        found = self.measurement(phase, knobs)
        if not found or found.result.gave_up or not found.fits:
            return None
        if knobs in self._protected and knobs not in self._failed:  # only its own failure rules it out
            return found.result
        dropped = not self.possible(phase, knobs) or (self._unsafe and self._dropped(phase, knobs))
        return None if dropped else found.result

    def doubtful(self, phase: str, knobs: Knobs) -> bool:
        """Whether this setting may well fail the worst-case check, so that any other is better."""
        found = self.measurement(phase, knobs)
        return found is not None and found.doubtful

    def best(self, phase: str, knobs: Knobs) -> Knobs | None:
        """These knobs with the phase's best setting among those measured under the rest of them."""
        owned = self.space.owned(phase)
        settings = (knobs | {key: m.knobs[key] for key in owned} for m in self.results[phase].values())
        timed = [(s, r) for s in settings if (r := self.known(phase, s)) and self.space.holds(phase, s)]
        timed = [(s, r) for s, r in timed if not self.doubtful(phase, s)] or timed
        if not timed:
            return None
        fastest = min(result.seconds for _, result in timed)
        ties = [(setting, result) for setting, result in timed if result.seconds <= fastest * (1 + TIE)]
        return min(ties, key=lambda tie: tie[1].need_gib or 0.0)[0]

    def allows(self, phase: str, knobs: Knobs) -> bool:
        """Whether neither a trial nor the memory model rules this phase's setting out."""
        return bool(self.known(phase, knobs)) or (self.possible(phase, knobs) and self.roomy(phase, knobs))

    def possible(self, phase: str, knobs: Knobs) -> bool:
        """Whether this very setting has not failed, and is one that the engine can start with."""
        inputs = self.space.inputs(phase, knobs)
        if inputs in self.failures[phase]:
            return False
        if found := self.results[phase].get(inputs):
            return found.fits
        if phase != Phase.GEN:
            return True
        if inputs not in self._engines:
            self._engines[inputs] = not self.model.engine_problem(self.space.config(knobs))
        utilization = self.space.get(knobs, Phase.GEN, "gpu_memory_utilization")
        return self._engines[inputs] and utilization > self._too_small_utilization

    def roomy(self, phase: str, knobs: Knobs) -> bool:
        """Whether the phase's predicted memory is low enough to be worth a trial."""
        if phase not in self._ceilings:
            self._ceilings[phase] = self._ceiling(phase)
        return self.need(phase, knobs) <= self._ceilings[phase]

    def host_allows(self, knobs: Knobs) -> bool:
        """Whether the config is predicted to fit in host memory."""
        return self.model.host_gib(self.space.config(knobs)) <= self._host_limit

    def need(self, phase: str, knobs: Knobs) -> float:
        """The phase's predicted required memory, in GiB."""
        key = (phase, self.space.inputs(phase, knobs))
        if key not in self._needs:
            self._needs[key] = self.predict(knobs).get(phase, 0.0)
        return self._needs[key]

    def predict(self, knobs: Knobs) -> dict[str, float]:
        """Every phase's predicted required memory, in GiB."""
        return {name: phase.need_gib for name, phase in self.model.phases(self.space.config(knobs)).items()}

    def _fitted(self, phase: str, last_trial: float = math.inf) -> list[float]:
        """The predicted required memory of each setting that has clearly fitted, up to ``last_trial``."""
        measured = (m for m in self.results[phase].values() if m.trial <= last_trial)
        return [self.need(phase, m.knobs) for m in measured if m.fits and not m.doubtful]

    def _dropped(self, phase: str, knobs: Knobs) -> bool:
        """Whether failures in verification rule this setting out.

        The safety margin after such a failure is a guess, so it does not apply to the settings of a protected
        config. Those are dropped only if they require as much memory as a setting that failed.
        """
        need, inputs = self.need(phase, knobs), self.space.inputs(phase, knobs)
        if all(inputs != self.space.inputs(phase, other) for other in self._protected):
            return need > self._trusted(phase)
        return any(
            failed_phase == phase and need >= self.need(phase, other)
            for failed_phase, _, other in self._unsafe
        )

    def _trusted(self, phase: str) -> float:
        """The most required memory at which a passed trial still counts, after failures in verification.

        Each such failure lowers the limit, until the last attempt is left with the least memory that had run.
        Trials after the failed one do not count toward that least, or each lean one would lower the limit
        again.
        """
        trusted = math.inf
        for earlier, (failed_phase, trial, knobs) in enumerate(self._unsafe):
            if failed_phase == phase:
                below = math.nextafter(self.need(phase, knobs), 0)
                least = min([below, *self._fitted(phase, trial)])
                kept = max(0.0, 1 - earlier / (MAX_LATE_FAILURES - 2))
                trusted = min(trusted, below, least + (below - least) * kept)
        return trusted

    def _ceiling(self, phase: str) -> float:
        """The most predicted memory that is worth a trial: after an OOM, halfway back to what has fitted."""
        usable, trusted = self.limits.usable_gib, self._trusted(phase)
        failed = sorted(self.need(phase, knobs) for knobs in self._ooms[phase]) or [math.inf]
        proven = max(
            (need for need in self._fitted(phase) if need < failed[0] and need <= trusted), default=0
        )
        if not proven:  # twice as far back for each retreat that was not far enough
            retreats = sum(lower < higher * (1 - MARGIN) for lower, higher in pairwise(failed))
            return min(failed[0] * (1 - 2 * MARGIN * 2**retreats), usable * (1 - MARGIN))
        if failed[0] - proven < usable * MARGIN:
            return proven
        corrected = phase in BATCHING_KEYS and len(self.results[phase]) >= 2  # in its offset and its scale
        limit = usable if corrected else usable * (1 - MARGIN)
        return max(proven, min((proven + failed[0]) / 2, limit, trusted))

    def _rule_out_as_cause(self, knobs: Knobs) -> None:
        """Note a crash in a phase that had run with this setting. After two, rule out the untried phases."""
        if knobs in self._ruled_out_as_cause:
            for phase in self.space.phases:
                if not self.measurement(phase, knobs):
                    self.failures[phase][self.space.inputs(phase, knobs)] = knobs
        self._ruled_out_as_cause.append(knobs)

    def _responsible_phase(self, failure: TrialRecord | CheckRecord | ConfirmationRecord) -> str:
        """The phase whose setting the failure is attributed to."""
        phase = failure.failed_phase or ""
        if phase == Phase.SAVE_CHECKPOINT:
            return Phase.ADV  # like it, saving depends on the layout alone
        if phase == Phase.UPDATE_WEIGHTS or phase not in self.space.phases:
            return Phase.GEN  # starting, waking and validating all come down to the engine's knobs
        return phase

    def _attribute_failure(
        self, knobs: Knobs, failure: TrialRecord | CheckRecord | ConfirmationRecord
    ) -> str | None:
        """Rule out the setting that failed. Returns its phase, if a rank's memory was the cause."""
        phase = self._responsible_phase(failure)
        self.failures[phase][self.space.inputs(phase, knobs)] = knobs
        self._failed.append(knobs)
        self._ceilings.clear()
        on_cpu = self.space.job.trainer.device == "cpu"
        if failure.status == "host_oom" and not on_cpu:
            predicted = self.model.host_gib(self.space.config(knobs))
            self._host_limit = min(self._host_limit, predicted * (1 - MARGIN))
        elif any(sign in failure.cause.lower() for sign in engine_spec(self.space.job).too_small_messages):
            utilization = self.space.get(knobs, Phase.GEN, "gpu_memory_utilization")
            self._too_small_utilization = max(self._too_small_utilization, utilization)
        elif failure.status in ("oom", "host_oom"):
            self._ooms[phase].append(knobs)
            return phase
        return None
