"""The user's settings beside the best ones, and what each changed knob saved."""

import itertools
import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass

from trainer.specs.phases import BATCHING_KEYS
from tuner.control import acts_on
from tuner.records import ConfirmationRecord, Knobs, Measured, StudyRecord, TrialRecord, Value
from tuner.report.failures import FAILED, late_failures
from tuner.space.knobs import KNOBS

#: These knobs change only the time spent on offload, which is measured apart from computation.
_OFFLOAD_KNOBS = ("param_offload", "optimizer_offload", "offload_prefetch")


@dataclass(frozen=True)
class Comparison:
    """The user's settings (``before``) and the emitted config or the best so far (``after``)."""

    before: Measured | None
    after: Measured | None
    changed: Knobs

    @property
    def gain(self) -> float | None:
        """How many times faster ``after`` is: the one figure that the headline and the tables show."""
        return self.before.step_seconds / self.after.step_seconds if self.before and self.after else None

    def counted_seconds(self, record: ConfirmationRecord) -> float | None:
        """A config's median step time as the gain counts it: unchanged phases take the same time in both."""
        confirmed = [side for side in (self.before, self.after) if side and side.repeats and self.changed]
        sides = {side.trial: side.step_seconds for side in confirmed}
        return sides.get(record.trial, record.seconds) if record.repeats else None


@dataclass
class Change:
    """One changed setting. The keys that say how a pass is batched count as one setting."""

    settings: dict[str, tuple[Value, Value]]  # before and after
    phases: list[str]
    keys: list[str]  # all of the decision's keys, changed or not
    alone: float | None = None  # seconds saved between trials that differ in it and no other of its group
    required: bool = False  # the user's settings do not fit, and it is one of the changes that cure that


@dataclass
class Group:
    """Changes that act on the same phases, so that only their joint saving was measured."""

    changes: list[Change]
    offload: bool = False  # they change the time spent on offload, and no computation
    saved: float | None = None  # seconds per step, against the user's settings or else the reference trial

    @property
    def phases(self) -> list[str]:
        return list(dict.fromkeys(phase for change in self.changes for phase in change.phases))


def compare(study: StudyRecord) -> Comparison:
    """Compare the user's settings with the study's result, or with its best trial so far."""
    if study.result:
        return Comparison(study.result.baseline, study.result.best, study.result.changed)
    best = study.best_trial if study.state != "nothing_fits" else None
    changed = _changed(study, best.knobs if best else {})
    return Comparison(_measured(study.trials[0] if study.trials else None), _measured(best), changed)


def _measured(trial: TrialRecord | None) -> Measured | None:
    if trial is None or trial.status != "ok" or trial.step_seconds is None or trial.throughput is None:
        return None
    return Measured(
        trial=trial.number,
        step_seconds=trial.step_seconds,
        throughput=trial.throughput,
        phases=trial.phases,
        repeats=0,
        peak_gib=trial.peak_gib,
        need_gib=trial.need_gib,
    )


def other_knobs(study: StudyRecord, phases: Collection[str], own: Collection[str]) -> list[str]:
    """The searched keys, other than ``own``, that also change the time of these phases."""
    return [key for key in study.space.values if key not in own and set(acts_on(study, key)) & set(phases)]


def memory_effect(study: StudyRecord, key: str, value: Value) -> int:
    """1 if this value takes more memory than the user's, -1 if it takes less, and 0 if that is not known."""
    return memory_order(key, value, study.job.value(key))


def memory_order(key: str, value: Value, other: Value) -> int:
    """1 if this value takes more memory than the other, -1 if it takes less, and 0 if that is not known."""
    memory = KNOBS[key].memory if key in KNOBS else None
    if memory is None or value is None or other is None or value == other:
        return 0
    new, old = (math.inf if n == -1 else n for n in (value, other))  # a group of -1 is all the ranks
    return memory.direction if new > old else -memory.direction


def reference_trial(study: StudyRecord, comparison: Comparison) -> TrialRecord | None:
    """Where the user's settings do not fit, the trial that fitted with the fewest of the best one's fixes."""
    if comparison.after is None or not _baseline_failed(study):
        return None
    failed, fixes = late_failures(study), _fixes(study, comparison.changed)
    fitting = [t for t in study.trials[1:] if t.status == "ok" and t.number not in failed]
    within = [trial for trial in fitting if _fixes(study, trial.knobs) <= fixes]
    return min(within, key=lambda trial: len(_fixes(study, trial.knobs)), default=None)


def _baseline_failed(study: StudyRecord) -> bool:
    if study.result:
        return study.result.verdict in ("no_baseline", "baseline_unsafe")
    return study.trials[0].status in FAILED or 0 in late_failures(study)


def _fixes(study: StudyRecord, knobs: Knobs) -> set[str]:
    """The changed keys that could cure the failure of the user's settings."""
    status = late_failures(study).get(0, study.trials[0]).status
    full_gpu = status in ("ok", "oom")  # settings that ran can still leave no headroom
    changed = _changed(study, knobs).items()
    return {key for key, value in changed if not (full_gpu and memory_effect(study, key, value) > 0)}


def groups(study: StudyRecord, comparison: Comparison) -> list[Group]:
    """Group the changed knobs. Those that let the job fit come first, and the rest by time saved."""
    changes, reference = _changes(study, comparison), reference_trial(study, comparison)
    required = _required(study, reference)
    for change in changes:
        change.required = bool(required & change.settings.keys())
    found, before, after = _grouped(changes), comparison.before, comparison.after
    if after and reference and not before and not (study.result and study.result.machine_drift):
        before, after = _measured(reference), _measured(study.trials[after.trial])
    if before and after:
        _credit(study, found, before, after)
    return sorted(found, key=lambda group: (not any(c.required for c in group.changes), -(group.saved or 0)))


def _required(study: StudyRecord, reference: TrialRecord | None) -> set[str]:
    """The changed keys that let the job fit: by the search's models, or else by the reference trial."""
    if reference is None:
        return set()
    reasons = study.result.reasons if study.result else {}
    return {key for key, reason in reasons.items() if reason.required} or _fixes(study, reference.knobs)


def _changed(study: StudyRecord, knobs: Knobs) -> Knobs:
    return {key: value for key, value in knobs.items() if value != study.job.value(key)}


def _changes(study: StudyRecord, comparison: Comparison) -> list[Change]:
    found: dict[tuple[str, ...], Change] = {}
    for key, value in comparison.changed.items():
        keys = next((group for group in BATCHING_KEYS.values() if key in group), (key,))
        change = found.setdefault(keys, Change({}, [], keys=list(keys)))
        change.settings[key] = (study.job.value(key), value)
        change.phases = list(dict.fromkeys(change.phases + acts_on(study, key)))
    return list(found.values())


def _grouped(changes: list[Change]) -> list[Group]:
    """Join changes that share a phase. All offload is one group, since the models' transfers overlap."""
    offloads = [change for change in changes if change.keys[0].endswith(_OFFLOAD_KNOBS)]
    found: list[Group] = []
    for change in [change for change in changes if change not in offloads]:
        touching = [group for group in found if set(group.phases) & set(change.phases)]
        joined = Group([*(other for group in touching for other in group.changes), change])
        found = [*(group for group in found if group not in touching), joined]
    return [*found, Group(offloads, offload=True)] if offloads else found


def _credit(study: StudyRecord, found: list[Group], before: Measured, after: Measured) -> None:
    """Attribute each phase's measured saving to the group that acts on it."""
    both = {name: (old, after.phases[name]) for name, old in before.phases.items() if name in after.phases}
    apart = any(group.offload for group in found)
    moved = {name: (old.offload_seconds - new.offload_seconds) * apart for name, (old, new) in both.items()}
    computed = {name: old.seconds - new.seconds - moved[name] for name, (old, new) in both.items()}
    for group in found:
        if group.offload:
            group.saved = sum(moved.values())
            continue
        group.saved = sum(computed.get(name, 0.0) for name in group.phases)
        if len(group.changes) > 1:
            for change in group.changes:
                change.alone = _saved_alone(study, change)


def _saved_alone(study: StudyRecord, change: Change) -> float | None:
    """The median saving between trials that differ, for its phases, in this change only."""
    others = other_knobs(study, change.phases, change.keys)
    timed = [t for t in study.trials if all(p in t.phases and not t.phases[p].gave_up for p in change.phases)]
    before = {key: study.job.value(key) for key in change.keys}
    after = before | {key: value for key, (_, value) in change.settings.items()}
    olds, news = (
        [t for t in timed if all(t.knobs.get(key, before[key]) == side[key] for key in change.keys)]
        for side in (before, after)
    )
    savings = [
        sum(old.phases[name].seconds - new.phases[name].seconds for name in change.phases)
        for old, new in itertools.product(olds, news)
        if all(old.knobs.get(key) == new.knobs.get(key) for key in others)
    ]
    return statistics.median(savings) if savings else None
