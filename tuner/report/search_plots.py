"""Draws the trials: their trade-off, each knob's curve, and the search's progress."""

import textwrap

from tuner.records import StudyRecord, TrialRecord
from tuner.report import series, style, words
from tuner.report.comparison import Comparison
from tuner.report.series import KnobCurve, KnobPoint, Point
from tuner.report.style import Spec, axis, figure, scatter
from tuner.trials.protocol import BROKEN

_CURVE = {"color": style.ACCENT, "width": 2}
_MIXED = {"color": style.BEFORE, "width": 1.5, "dash": "dot"}


def trade_off(study: StudyRecord, comparison: Comparison, points: list[Point]) -> Spec:
    """Plot each trial's throughput against its memory, with the Pareto front."""

    def marks(name: str, chosen: list[Point], **settings: object) -> Spec:
        text = [_describe(study, point.trial) for point in chosen]
        return scatter(name, [p.gib for p in chosen], [p.throughput for p in chosen], text=text, **settings)

    best = comparison.after.trial if comparison.after else None
    front = series.pareto_front(points)
    used = [point.gib for point in points] or [0.0]
    span = [min(used) * 0.95, max(*used, study.hardware.card_gib or 0.0) * 1.03]
    traces = [
        marks("Trial", points, marker=style.TRIAL_MARK),
        marks("Pareto front", front, mode="lines", line=_CURVE | {"shape": "hv"}),
        marks("Your settings", [p for p in points if p.trial.number == 0], marker=style.BEFORE_MARK),
        marks(
            words.best_name(study), [p for p in points if p.trial.number == best != 0], marker=style.BEST_MARK
        ),
    ]
    return figure(
        traces,
        height=320,
        shapes=style.limit_shapes(study.hardware, "x"),
        xaxis=axis(f"{words.memory_name(study)} at the peak, GiB", range=span),
        yaxis=axis(f"Throughput, {words.throughput_unit(study)}", tickformat=",~r"),
    )


def progress(study: StudyRecord, best: dict[int, float]) -> Spec:
    """Plot the throughput of each trial in order. Trials that have none get a lane below the plot."""

    def marks(name: str, trials: list[TrialRecord], marker: Spec, lane: bool = True) -> Spec:
        heights = [0 if lane else trial.throughput for trial in trials]
        text = [_describe(study, trial) for trial in trials]
        numbers = [trial.number for trial in trials]
        return scatter(name, numbers, heights, text=text, marker=marker, yaxis="y2" if lane else "y")

    def ended(*statuses: str) -> list[TrialRecord]:
        return [trial for trial in study.trials if trial.status in statuses]

    stopped = {"symbol": "triangle-down-open", "size": 9, "color": style.MUTED}
    broken = {"symbol": "diamond", "size": 9, "color": style.DANGER}
    line = {"mode": "lines", "line": _CURVE | {"shape": "hv"}, "hoverinfo": "skip"}
    traces = [
        scatter("Best so far", list(best), list(best.values()), **line),
        marks("Fits", ended("ok"), style.TRIAL_MARK, lane=False),
        marks("Stopped early", ended("pruned", "interrupted"), stopped),
        marks("Out of memory", ended("oom", "host_oom"), style.FAILURE_MARK),
        marks("Error or hang", ended(*BROKEN), broken),
    ]
    below: Spec = {"tickvals": [0], "ticktext": ["none"], "showgrid": False, "range": [-1, 1]}
    every = max(1, len(study.trials) // 8)
    return figure(
        traces,
        height=320 if best else 150,
        xaxis=axis(
            "Trial", dtick=every, tick0=0, anchor="y2", showgrid=False, range=[-0.7, len(study.trials) - 0.3]
        ),
        yaxis=axis(f"Throughput, {words.throughput_unit(study)}", domain=[0.12, 1], tickformat=",~r"),
        yaxis2=axis(domain=[0, 0.1 if best else 1], **below),
    )


def knob_curve(study: StudyRecord, comparison: Comparison, curve: KnobCurve) -> Spec:
    """Plot time above and memory below, against the knob's values in order."""
    best = comparison.after.trial if comparison.after else None
    layers: list[tuple[str, list[KnobPoint], Spec]] = [
        ("Trial", curve.points, {"marker": style.TRIAL_MARK | {"size": 6}}),
        ("Fastest", curve.fastest, {"mode": "lines", "line": _MIXED}),
        ("This knob alone", curve.controlled, {"mode": "lines", "line": _CURVE}),
        (
            "Yours",
            [p for p in curve.points if p.trial.number == 0],
            {"marker": style.BEFORE_MARK | {"size": 10}},
        ),
        (
            "Best",
            [p for p in curve.points if p.trial.number == best != 0],
            {"marker": style.BEST_MARK | {"size": 14}},
        ),
    ]
    traces = []
    for name, points, look in layers:
        places = [curve.values.index(point.value) for point in points]
        text = [_describe_point(point) for point in points]
        traces.append(scatter(name, places, [point.seconds for point in points], text=text, **look))
        traces.append(scatter(name, places, [point.gib for point in points], text=text, yaxis="y2", **look))
    top = max(study.hardware.card_gib or 0.0, *(point.gib or 0.0 for point in curve.points)) or 1.0
    failed = curve.out_of_memory
    places = [curve.values.index(trial.knobs[curve.key]) for trial in failed]
    text = [_describe(study, trial) for trial in failed]
    traces.append(
        scatter("OOM", places, [top] * len(failed), text=text, yaxis="y2", marker=style.FAILURE_MARK)
    )
    ticks: Spec = {
        "tickvals": list(range(len(curve.values))),
        "ticktext": list(map(words.setting, curve.values)),
    }
    return figure(
        traces,
        height=250,
        showlegend=False,
        shapes=style.limit_shapes(study.hardware, "y2", labelled=False),
        xaxis=axis(anchor="y2", showgrid=False, range=[-0.4, len(curve.values) - 0.6], **ticks),
        yaxis=axis("Seconds", domain=[0.52, 1], range=_span(curve), nticks=4),
        yaxis2=axis("GiB", domain=[0, 0.4], range=[0, top * 1.15], nticks=4),
    )


def _span(curve: KnobCurve) -> list[float]:
    """The range of the time axis, never so narrow that noise looks like an effect."""
    seconds = [point.seconds for point in curve.points]
    low, high = min(seconds), max(seconds)
    margin = max(0.15 * (high - low), 0.05 * high)
    return [low - margin, high + margin]


def _describe(study: StudyRecord, trial: TrialRecord) -> str:
    where = f" in {trial.failed_phase}" if trial.failed_phase else ""
    title = f"Trial {trial.number}: {words.STATUS[trial.status]}{where}"
    if trial.status != "ok":
        return style.hover_text(title, *textwrap.wrap(trial.cause, 40, max_lines=3))
    memory = f"required {words.number(trial.need_gib, 'GiB')}, peak {words.number(trial.peak_gib, 'GiB')}"
    return style.hover_text(title, words.number(trial.throughput, words.throughput_unit(study)), memory)


def _describe_point(point: KnobPoint) -> str:
    figures = f"{words.number(point.seconds, 's')}, {words.number(point.gib, 'GiB')}"
    return style.hover_text(f"Trial {point.trial.number}: {words.setting(point.value)}", figures)
