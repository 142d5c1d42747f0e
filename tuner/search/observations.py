"""What a study's trials and checks have shown: each phase's results, and what each failure rules out."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from trainer.config.roles import engine_spec
from trainer.specs.phases import Phase
from tuner.records import CheckRecord, Knobs, TrialRecord, Value
from tuner.search.priors import Priors
from tuner.space.space import Inputs
from tuner.trials.protocol import BROKEN, Outcome, PhaseResult, Status

#: A phase may flush the allocator's cache as it takes over from the last one. More often is thrash.
MAX_RETRIES = 2
#: A config, or a knob's value that has never run, is given up after so many crashes.
MAX_CRASHES = 2


class Observations:
    """Sorts trials by phase. A result holds for every config that has the same inputs in that phase."""

    def __init__(self, priors: Priors, trials: Sequence[TrialRecord], checks: Sequence[CheckRecord]) -> None:
        self.priors, self.space, self.trials = priors, priors.space, trials
        self.measured: dict[str, dict[Inputs, TrialRecord]] = {phase: {} for phase in self.space.phases}
        #: The configs that ran out of memory in each phase, in a trial and in verification.
        self.ooms: dict[str, list[Knobs]] = defaultdict(list)
        self.late_ooms: dict[str, list[Knobs]] = defaultdict(list)
        self.host_ooms: list[Knobs] = []
        self.too_small_cache = 0.0  # the most tokens with which the engine has refused to start
        self.failed = {check.trial for check in checks if check.status != "ok"}
        #: The user's settings, and any config that has passed its check, count until they fail themselves.
        self.protected = {0, *(check.trial for check in checks if check.status == "ok")} - self.failed
        self._attempts: Counter[frozenset[tuple[str, Value]]] = Counter()
        suspects: Counter[tuple[str, Value]] = Counter()
        for trial in trials:
            self._add(trial)
            if trial.status in BROKEN:
                phase = self._responsible_phase(trial)
                keys = trial.knobs if self.trial_of(phase, trial.knobs) else priors.keys[phase]
                suspects.update((key, trial.knobs[key]) for key in keys)
        for check in checks:
            self._attribute(trials[check.trial].knobs, check, self.late_ooms)
        sound = {
            *self.space.own.items(),
            *(pair for t in trials if t.step_seconds for pair in t.knobs.items()),
        }
        self.crashing = {pair for pair, count in suspects.items() if count >= MAX_CRASHES} - sound

    def trial_of(self, phase: str, knobs: Knobs) -> TrialRecord | None:
        """The trial that measured this setting of the phase, if one did."""
        return self.measured[phase].get(self.priors.estimate(phase, knobs).inputs)

    def known(self, knobs: Knobs) -> dict[str, PhaseResult]:
        """The phases of this config that have run to their end and fitted, and need not run again."""
        trials = {phase: self.trial_of(phase, knobs) for phase in self.space.phases}
        return {phase: t.phases[phase] for phase, t in trials.items() if t and self._fitted(phase, t)}

    def unknown(self, knobs: Knobs) -> tuple[str, ...]:
        """The phases that a trial of this config must run."""
        known = self.known(knobs)
        return tuple(phase for phase in self.space.phases if phase not in known)

    def is_new(self, knobs: Knobs) -> bool:
        """Whether no trial has had this config, apart from one that was interrupted or crashed once."""
        return self._attempts[frozenset(knobs.items())] < MAX_CRASHES

    def _fitted(self, phase: str, trial: TrialRecord) -> bool:
        result = trial.phases[phase]
        crowded = trial.number == 0 and (result.need_gib or 0) > self.priors.usable_gib  # it had no headroom
        crowded |= self.priors.estimate(phase, trial.knobs).verl_excess_gib > 0
        return not (crowded or result.gave_up or result.retries > MAX_RETRIES)

    def _add(self, trial: TrialRecord) -> None:
        if trial.status != "interrupted":  # the runner has already repeated a baseline that crashed
            once = trial.status in BROKEN and trial.number
            self._attempts[frozenset(trial.knobs.items())] += 1 if once else MAX_CRASHES
        for phase, result in trial.phases.items():
            if phase in self.measured and phase not in trial.reused:
                self.measured[phase][self.priors.estimate(phase, trial.knobs).inputs] = trial
                if result.retries > MAX_RETRIES and phase != trial.failed_phase:
                    self.ooms[phase].append(trial.knobs)
        self._attribute(trial.knobs, trial, self.ooms)

    def _attribute(
        self, knobs: Knobs, record: TrialRecord | CheckRecord, ooms: dict[str, list[Knobs]]
    ) -> None:
        """Note which memory a failed config ran out of, if any."""
        if record.status == "host_oom" and self.space.job.trainer.device != "cpu":
            self.host_ooms.append(knobs)
        elif any(sign in record.cause.lower() for sign in engine_spec(self.space.job).too_small_messages):
            self.too_small_cache = max(
                self.too_small_cache, self.priors.estimate(Phase.GEN, knobs).cache_tokens
            )
        elif record.status in ("oom", "host_oom"):
            ooms[self._responsible_phase(record)].append(knobs)

    def _responsible_phase(self, record: TrialRecord | CheckRecord) -> str:
        phase = record.failed_phase or ""
        if phase == Phase.SAVE_CHECKPOINT:
            return Phase.ADV  # like it, saving depends on the layout alone
        if phase == Phase.UPDATE_WEIGHTS or phase not in self.space.phases:
            return Phase.GEN  # starting, waking and validating all come down to the engine's knobs
        return phase


def judge(outcome: Outcome, *, thrash_fails: bool = True) -> tuple[Status, str, str | None]:
    """Return an outcome's status, cause and failed phase. Allocator thrash counts as out of memory."""
    if outcome.status != "ok":
        return outcome.status, outcome.cause, outcome.failed_phase
    results = [item for step in outcome.steps for item in step.items()]
    for phase, result in results:
        if thrash_fails and result.retries > MAX_RETRIES:
            return "oom", f"Allocator thrash: its cache was flushed {result.retries} times in {phase}.", phase
    if slow := [phase for phase, result in results if result.gave_up]:
        return "pruned", f"Stopped early: {', '.join(slow)} was far slower than in the best trial.", None
    return "ok", "", None
