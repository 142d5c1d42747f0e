"""What a study has learned: each phase's results by their inputs, and where memory runs out."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from trainer.config.roles import BATCHING_KEYS
from trainer.telemetry.events import SHARE_TOO_SMALL
from tuner.estimate.memory import MemoryModel
from tuner.records import CheckRecord, FinalRecord, Knobs, TrialRecord
from tuner.space.space import Inputs, Space
from tuner.trials.protocol import BROKEN, PhaseResult

#: Times that differ by less than this share are equal, and the lower peak wins.
TIE = 0.005
#: The share of the usable memory that is left to an uncorrected model's error. An OOM costs a restart.
MARGIN = 0.02
#: A phase may flush the allocator's cache as it takes over from the last one. More often is thrash.
MAX_RETRIES = 2
#: Configs that may fail after their trials before the search stops. Each costs a restart and a check.
MAX_LATE_FAILURES = 6


@dataclass(frozen=True)
class Limits:
    usable_gib: float  # of a rank
    host_gib: float = math.inf  # of a node


@dataclass(frozen=True)
class Measurement:
    trial: int
    knobs: Knobs
    result: PhaseResult
    fits: bool
    doubtful: bool  # it ran with no headroom withheld, and would barely fit with it


class Evidence:
    def __init__(self, space: Space, model: MemoryModel, limits: Limits) -> None:
        self.space, self.model, self.limits = space, model, limits
        self.results: dict[str, dict[Inputs, Measurement]] = defaultdict(dict)
        self.failures: dict[str, dict[Inputs, Knobs]] = defaultdict(dict)
        self._ooms: dict[str, list[Knobs]] = defaultdict(list)
        self._unsafe: list[tuple[str, int, Knobs]] = []  # OOMs in the worst case, in order, with their trial
        self._spared: list[Knobs] = [space.own]  # with those that passed the worst case
        self._failed: list[Knobs] = []  # whole configs, at any stage
        self._excused: list[Knobs] = []  # crashed in a phase that had run with the same inputs
        self._host_limit = limits.host_gib
        self._starved_share = 0.0
        self._needs: dict[tuple[str, Inputs], float] = {}
        self._ceilings: dict[str, float] = {}
        self._engines: dict[Inputs, bool] = {}

    def learn(self, trial: TrialRecord) -> None:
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
        if trial.status in BROKEN and self.measurement(self._culprit(trial), trial.knobs):
            self._excuse(trial.knobs)
        elif trial.status not in ("ok", "pruned", "interrupted"):
            self._blame(trial.knobs, trial)

    def learn_failure(self, knobs: Knobs, failure: CheckRecord | FinalRecord) -> None:
        """A config that passed its trial failed later. All that needs as much in that phase goes with it."""
        if phase := self._blame(knobs, failure):
            self._unsafe.append((phase, failure.trial, knobs))

    def learn_check(self, knobs: Knobs, check: CheckRecord) -> None:
        if check.status == "ok":
            self._spared.append(knobs)
        else:
            self.learn_failure(knobs, check)

    def measurement(self, phase: str, knobs: Knobs) -> Measurement | None:
        return self.results[phase].get(self.space.inputs(phase, knobs))

    def settings(self, phase: str) -> list[Knobs]:
        """Those that the phase has run with, or failed with."""
        return [*(found.knobs for found in self.results[phase].values()), *self.failures[phase].values()]

    def tested(self, phase: str, knobs: Knobs) -> bool:
        inputs = self.space.inputs(phase, knobs)
        return inputs in self.results[phase] or inputs in self.failures[phase]

    def known(self, phase: str, knobs: Knobs) -> PhaseResult | None:
        """The phase's result, if it was timed to its end and still counts as fitting."""
        found = self.measurement(phase, knobs)
        if not found or found.result.gave_up or not found.fits:
            return None
        if knobs in self._spared and knobs not in self._failed:  # only its own failure rules it out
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
        if phase != "gen":
            return True
        if inputs not in self._engines:
            self._engines[inputs] = not self.model.engine_problem(self.space.config(knobs))
        share = self.space.get(knobs, "gen", "gpu_memory_utilization")
        return self._engines[inputs] and share > self._starved_share

    def roomy(self, phase: str, knobs: Knobs) -> bool:
        if phase not in self._ceilings:
            self._ceilings[phase] = self._ceiling(phase)
        return self.need(phase, knobs) <= self._ceilings[phase]

    def host_allows(self, knobs: Knobs) -> bool:
        return self.model.host_gib(self.space.config(knobs)) <= self._host_limit

    def need(self, phase: str, knobs: Knobs) -> float:
        key = (phase, self.space.inputs(phase, knobs))
        if key not in self._needs:
            self._needs[key] = self.predict(knobs).get(phase, 0.0)
        return self._needs[key]

    def predict(self, knobs: Knobs) -> dict[str, float]:
        return {name: phase.need_gib for name, phase in self.model.phases(self.space.config(knobs)).items()}

    def _fitted(self, phase: str, last_trial: float = math.inf) -> list[float]:
        measured = (m for m in self.results[phase].values() if m.trial <= last_trial)
        return [self.need(phase, m.knobs) for m in measured if m.fits and not m.doubtful]

    def _dropped(self, phase: str, knobs: Knobs) -> bool:
        """Backing off is a guess, so a spared config's setting goes only with a need that has failed."""
        need, inputs = self.need(phase, knobs), self.space.inputs(phase, knobs)
        if all(inputs != self.space.inputs(phase, spared) for spared in self._spared):
            return need > self._trusted(phase)
        return any(culprit == phase and need >= self.need(phase, other) for culprit, _, other in self._unsafe)

    def _trusted(self, phase: str) -> float:
        """The largest need at which a trial still counts, once trials have failed in the worst case.

        Each such failure shows trials to be worth less, so the last try is left the least need that had run.
        Trials after the failed one do not count toward that, or each lean one would lower the limit again.
        """
        trusted = math.inf
        for earlier, (culprit, trial, knobs) in enumerate(self._unsafe):
            if culprit == phase:
                below = math.nextafter(self.need(phase, knobs), 0)
                least = min([below, *self._fitted(phase, trial)])
                kept = max(0.0, 1 - earlier / (MAX_LATE_FAILURES - 2))
                trusted = min(trusted, below, least + (below - least) * kept)
        return trusted

    def _ceiling(self, phase: str) -> float:
        """The largest predicted need worth a trial: after an OOM, halfway back to what has fitted."""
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

    def _excuse(self, knobs: Knobs) -> None:
        """A setting that has run is not the cause of a crash. The second time, what is new must be."""
        if knobs in self._excused:
            for phase in self.space.phases:
                if not self.measurement(phase, knobs):
                    self.failures[phase][self.space.inputs(phase, knobs)] = knobs
        self._excused.append(knobs)

    def _culprit(self, failure: TrialRecord | CheckRecord | FinalRecord) -> str:
        """The phase whose setting answers for the failure."""
        phase = failure.failed_phase or ""
        if phase == "save_checkpoint":
            return "adv"  # like it, saving depends on the layout alone
        if phase == "update_weights" or phase not in self.space.phases:
            return "gen"  # starting, waking and validating all come down to the engine's knobs
        return phase

    def _blame(self, knobs: Knobs, failure: TrialRecord | CheckRecord | FinalRecord) -> str | None:
        """Rule out the setting that failed. Returns its phase, if a rank's memory was the cause."""
        phase = self._culprit(failure)
        self.failures[phase][self.space.inputs(phase, knobs)] = knobs
        self._failed.append(knobs)
        self._ceilings.clear()
        on_cpu = self.space.job.trainer.device == "cpu"
        if failure.status == "host_oom" and not on_cpu:
            predicted = self.model.host_gib(self.space.config(knobs))
            self._host_limit = min(self._host_limit, predicted * (1 - MARGIN))
        elif any(sign in failure.cause.lower() for sign in SHARE_TOO_SMALL):
            share = self.space.get(knobs, "gen", "gpu_memory_utilization")
            self._starved_share = max(self._starved_share, share)
        elif failure.status in ("oom", "host_oom"):
            self._ooms[phase].append(knobs)
            return phase
        return None
