"""The user's settings beside the best ones, and what each changed knob saved."""

import itertools
import statistics
from collections.abc import Collection
from dataclasses import dataclass

from trainer.config.roles import BATCHING_KEYS, PHASE_ROLE
from tuner.records import Knobs, Measured, StudyRecord, TrialRecord, Value
from tuner.space.knobs import KNOBS

#: These knobs change the moves to and from the host, which are timed apart, and no computation.
_MOVES = ("param_offload", "optimizer_offload", "offload_prefetch")


@dataclass(frozen=True)
class Comparison:
    """``after`` is the emitted config, or the best so far in a study that has not finished."""

    before: Measured | None
    after: Measured | None
    changed: Knobs


@dataclass
class Change:
    """One decision. The keys that say how a pass is batched count as one."""

    settings: dict[str, tuple[Value, Value]]  # before and after
    phases: list[str]
    keys: list[str]  # all of the decision's keys, changed or not
    alone: float | None = None  # seconds saved between trials that differ in it and no other of its group


@dataclass
class Group:
    """Changes that act on the same phases, so that only their joint saving was measured."""

    changes: list[Change]
    moves: bool = False  # they act on the moves to and from the host
    saved: float | None = None  # seconds a step

    @property
    def phases(self) -> list[str]:
        return list(dict.fromkeys(phase for change in self.changes for phase in change.phases))


def compare(study: StudyRecord) -> Comparison:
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


def acts_on(study: StudyRecord, key: str) -> list[str]:
    """The phases whose time a knob changes. A model's layout changes only the memory of other phases."""
    knob, names = KNOBS.get(key), study.space.phases.get(key, [])
    if knob and knob.phases is None:
        return [name for name in names if PHASE_ROLE.get(name) == knob.role]
    return names


def rivals(study: StudyRecord, phases: Collection[str], own: Collection[str]) -> list[str]:
    """The searched keys, other than ``own``, that also change the time of these phases."""
    return [key for key in study.space.values if key not in own and set(acts_on(study, key)) & set(phases)]


def least_change(study: StudyRecord) -> Knobs:
    """Where the user's settings failed, the fewest changes with which a trial ran."""
    if not study.trials or study.trials[0].status == "ok":
        return {}
    fitting = (_changed(study, trial.knobs) for trial in study.trials if trial.status == "ok")
    return min(fitting, key=len, default={})


def groups(study: StudyRecord, comparison: Comparison) -> list[Group]:
    """The changed knobs: first those that saved most or, with no baseline, that let the job run."""
    found = _grouped(_changes(study, comparison))
    if comparison.before and comparison.after:
        _credit(study, found, comparison.before, comparison.after)
        return sorted(found, key=lambda group: -(group.saved or 0.0))
    needed = least_change(study).keys()
    return sorted(found, key=lambda group: not any(needed & change.keys for change in group.changes))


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
    """Join changes that share a phase. All moves are one group, since one role leaves as another comes."""
    movers = [change for change in changes if change.keys[0].endswith(_MOVES)]
    found: list[Group] = []
    for change in [change for change in changes if change not in movers]:
        touching = [group for group in found if set(group.phases) & set(change.phases)]
        joined = Group([*(other for group in touching for other in group.changes), change])
        found = [*(group for group in found if group not in touching), joined]
    return [*found, Group(movers, moves=True)] if movers else found


def _credit(study: StudyRecord, found: list[Group], before: Measured, after: Measured) -> None:
    """Give each phase's measured saving to the group that acts on it."""
    both = {name: (old, after.phases[name]) for name, old in before.phases.items() if name in after.phases}
    apart = any(group.moves for group in found)
    moved = {name: (old.offload_seconds - new.offload_seconds) * apart for name, (old, new) in both.items()}
    computed = {name: old.seconds - new.seconds - moved[name] for name, (old, new) in both.items()}
    for group in found:
        if group.moves:
            group.saved = sum(moved.values())
            continue
        group.saved = sum(computed.get(name, 0.0) for name in group.phases)
        if len(group.changes) > 1:
            for change in group.changes:
                change.alone = _saved_alone(study, change)


def _saved_alone(study: StudyRecord, change: Change) -> float | None:
    """The median saving between trials that differ, for its phases, in this change only."""
    others = rivals(study, change.phases, change.keys)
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
