"""Compute the data of each plot. Nothing here draws."""

from collections.abc import Iterable
from dataclasses import dataclass

from trainer.config.roles import phases
from trainer.specs.phases import Phase
from tuner.control import acts_on
from tuner.records import Knobs, StudyRecord, TrialRecord, Value
from tuner.report.comparison import Comparison, memory_order, other_knobs
from tuner.space.knobs import KNOBS
from tuner.trials.protocol import PhaseResult

_MOST_IMPORTANCES, _LEAST_IMPORTANCE = 6, 0.01


@dataclass(frozen=True)
class PhaseRow:
    """One phase's results under the user's settings, under the best config, and in the worst case."""

    name: str
    before: PhaseResult | None
    after: PhaseResult | None
    worst: PhaseResult | None  # the best config, at maximum lengths
    estimated_gib: float | None  # the smallest trial's predicted memory, where nothing has fitted


@dataclass(frozen=True)
class Point:
    """A trial in the plot of throughput against memory."""

    trial: TrialRecord
    gib: float
    throughput: float


@dataclass(frozen=True)
class KnobPoint:
    """A trial on a knob's curve, with the time and memory of the phases that the knob acts on."""

    trial: TrialRecord
    value: Value
    seconds: float
    gib: float | None
    others: tuple[Value, ...]  # the other knobs that act on the same phases


@dataclass(frozen=True)
class KnobCurve:
    """The time and memory of the phases that a knob acts on, at each value that was tried."""

    key: str
    phases: list[str]
    values: list[Value]  # those tried, in order
    points: list[KnobPoint]
    out_of_memory: list[TrialRecord]  # in one of these phases

    @property
    def fastest(self) -> list[KnobPoint]:
        """The best point at each value."""
        groups = ([point for point in self.points if point.value == value] for value in self.values)
        return [min(group, key=lambda point: point.seconds) for group in groups if group]

    @property
    def controlled(self) -> list[KnobPoint]:
        """The largest set of points whose trials differ in this knob alone. Empty if no two trials do."""
        runs: dict[tuple[Value, ...], dict[Value, KnobPoint]] = {}
        for point in sorted(self.points, key=lambda point: point.seconds):
            runs.setdefault(point.others, {}).setdefault(point.value, point)
        run = max(runs.values(), key=len, default={})
        return [run[value] for value in self.values if value in run] if len(run) > 1 else []

    @property
    def never_fitted(self) -> list[Value]:
        """The values at which every trial ran out of memory, and which take more than any that fitted."""
        fitted = {point.value for point in self.points}
        return [v for v in self.values if all(memory_order(self.key, v, other) > 0 for other in fitted)]

    @property
    def effect(self) -> float:
        """How many seconds the knob's fastest value saves over its slowest."""
        seconds = [point.seconds for point in self.fastest]
        return max(seconds, default=0.0) - min(seconds, default=0.0)


def required_gib(measured: PhaseResult | TrialRecord) -> float | None:
    """The required memory, or the raw peak where that could not be read."""
    return measured.need_gib if measured.need_gib is not None else measured.peak_gib


def worst_case(study: StudyRecord, trial: int | None) -> dict[str, PhaseResult]:
    """The phases of the worst-case check that a trial has passed, if it has passed one."""
    return next((c.phases for c in reversed(study.checks) if c.trial == trial and c.status == "ok"), {})


def smallest_trial(study: StudyRecord) -> TrialRecord | None:
    """The trial that was predicted to need the least memory."""
    predicted = [trial for trial in study.trials if trial.predicted_gib]
    return min(predicted, key=lambda trial: max(trial.predicted_gib.values()), default=None)


def phase_rows(study: StudyRecord, comparison: Comparison) -> list[PhaseRow]:
    """The phases in the step's order, then those that only the worst-case check runs."""
    before = comparison.before.phases if comparison.before else {}
    after = comparison.after.phases if comparison.after else {}
    best = comparison.after.trial if comparison.after else None
    worst = worst_case(study, best)
    estimated = smallest.predicted_gib if best is None and (smallest := smallest_trial(study)) else {}
    names = dict.fromkeys([*phases(study.job), *before, *after, *worst])
    return [
        PhaseRow(name, before.get(name), after.get(name), worst.get(name), estimated.get(name))
        for name in names
        if any(name in source for source in (before, after, worst, estimated))
    ]


def trade_off(study: StudyRecord) -> list[Point]:
    """The memory and throughput of each trial that fitted."""
    fitting = ((trial, required_gib(trial)) for trial in study.trials if trial.status == "ok")
    return [Point(t, gib, t.throughput) for t, gib in fitting if gib is not None and t.throughput is not None]


def pareto_front(points: Iterable[Point]) -> list[Point]:
    """The points that no other beats in both memory and throughput, by rising memory."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.gib, -point.throughput)):
        if not front or point.throughput > front[-1].throughput:
            front.append(point)
    return front


def best_so_far(study: StudyRecord) -> dict[int, float]:
    """The highest throughput after each trial, from the first that fitted."""
    progress, best = {}, 0.0
    for trial in study.trials:
        if trial.status == "ok":
            best = max(best, trial.throughput or 0.0)
        if best:
            progress[trial.number] = best
    return progress


def importances(study: StudyRecord) -> dict[str, float]:
    """Optuna's importances of the few knobs that mattered most."""
    stored = study.search.importances if study.search else {}
    ranked = sorted(stored.items(), key=lambda item: -item[1])[:_MOST_IMPORTANCES]
    return {key: fraction for key, fraction in ranked if fraction >= _LEAST_IMPORTANCE}


def knob_curves(study: StudyRecord) -> list[KnobCurve]:
    """A curve for each knob that was tried at several values. Those with a value that never fit lead."""
    curves = [_knob_curve(study, key) for key in study.space.values]
    tried = [curve for curve in curves if len(curve.values) > 1 and curve.points]
    return sorted(tried, key=lambda curve: (not curve.never_fitted, -curve.effect))


def _knob_curve(study: StudyRecord, key: str) -> KnobCurve:
    """Collect the trials in which this knob had an effect, and those that ran out of memory with it."""
    names = acts_on(study, key)
    started = [_layout(trial) for trial in study.trials if trial.phases]
    others = other_knobs(study, names, [key])
    points, failures = [], []
    for trial in study.trials:
        if not names or key not in trial.knobs or not _is_used(study, trial, key):
            continue
        # The engine claims its memory at the start, and is to blame if the models alone have fitted there.
        by_engine = trial.failed_phase == Phase.START and Phase.GEN in names and _layout(trial) in started
        if trial.status == "oom" and (trial.failed_phase in names or by_engine):
            failures.append(trial)
        elif all(name in trial.phases for name in names):
            own = [trial.phases[name] for name in names]
            needs = [gib for gib in map(required_gib, own) if gib is not None]
            seconds = sum(phase.seconds for phase in own)
            beside = tuple(trial.knobs.get(other) for other in others)
            points.append(KnobPoint(trial, trial.knobs[key], seconds, max(needs, default=None), beside))
    tried = {point.value for point in points} | {trial.knobs[key] for trial in failures}
    return KnobCurve(key, names, sorted(tried, key=lambda value: value or 0), points, failures)


def _layout(trial: TrialRecord) -> Knobs:
    """The trial's knobs that belong to no one phase, such as offload and sharding."""
    return {key: value for key, value in trial.knobs.items() if key in KNOBS and not KNOBS[key].phases}


def _is_used(study: StudyRecord, trial: TrialRecord, key: str) -> bool:
    """Whether the trial's other knobs leave this one any effect."""
    condition = KNOBS[key].only_if if key in KNOBS else None
    if condition is None:
        return True
    switch, state = condition
    return trial.knobs.get(switch, study.job.value(switch)) == state
