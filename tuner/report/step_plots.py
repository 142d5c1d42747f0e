"""Draws one step, phase by phase."""

from collections.abc import Sequence

from tuner.records import StudyRecord
from tuner.report import style
from tuner.report.margins import node_host_gib
from tuner.report.series import PhaseRow, required_gib, smallest_trial
from tuner.report.style import Spec, axis, figure, scatter
from tuner.report.words import best_name, memory_name, number

_YOURS = "Your settings"
_HATCHED = {
    "color": style.SURFACE,
    "line": {"color": style.BEFORE, "width": 1},
    "pattern": {"shape": "/", "size": 5, "solidity": 0.4, "fgcolor": style.BEFORE, "bgcolor": style.SURFACE},
}


def time_by_phase(study: StudyRecord, rows: list[PhaseRow]) -> Spec:
    """Plot each phase's seconds as bars, before and after tuning."""
    rows = [row for row in rows if row.before or row.after]
    before = [row.before.seconds if row.before else None for row in rows]
    after = [row.after.seconds if row.after else None for row in rows]
    longest = max((seconds or 0.0 for seconds in before + after), default=1.0)
    bars = [_bars(best_name(study), rows, after, {"color": style.ACCENT})]
    if before != after:
        bars.insert(0, _bars(_YOURS, rows, before, _HATCHED))
    return figure(
        bars,
        height=90 + 36 * len(rows),
        barmode="group",
        bargap=0.26,
        bargroupgap=0.08,
        xaxis=axis("Seconds per step", range=[0, longest * 1.22]),
        yaxis=axis(autorange="reversed", showgrid=False),
    )


def _bars(name: str, rows: list[PhaseRow], seconds: list[float | None], marker: Spec) -> Spec:
    return {
        "type": "bar",
        "orientation": "h",
        "name": name,
        "y": [row.name for row in rows],
        "x": seconds,
        "text": [number(value, "s") for value in seconds],
        "textposition": "outside",
        "cliponaxis": False,
        "constraintext": "none",
        "textfont": {"size": 11, "color": style.MUTED},
        "marker": marker,
        "hovertemplate": "%{y}: %{text}",
    }


def memory_by_phase(study: StudyRecord, rows: list[PhaseRow]) -> Spec:
    """Plot each phase's required memory, with the GPU's limit."""
    before = [required_gib(row.before) if row.before else None for row in rows]
    after = [required_gib(row.after) if row.after else None for row in rows]
    worst = [required_gib(row.worst) if row.worst else None for row in rows]
    estimated = [row.estimated_gib for row in rows]
    traces = _levels(study, rows, before, after, worst)
    if smallest := smallest_trial(study):
        traces.append(_level(f"Trial {smallest.number}, estimated", rows, estimated, style.INK, "dashdot"))
    peaks = [row.after.peak_gib if row.after else None for row in rows]
    if study.hardware.memory_kind == "nvml":
        mark = {"symbol": "diamond-open", "size": 8, "color": style.ACCENT}
        text = [f"NVML peak: {number(gib, 'GiB')}" for gib in peaks]
        traces.append(scatter("NVML peak", list(range(len(rows))), peaks, marker=mark, text=text))
    top = max(gib or 0.0 for gib in [*before, *after, *worst, *estimated, *peaks, study.hardware.card_gib])
    return figure(
        traces,
        height=360,
        shapes=style.limit_shapes(study.hardware, "y"),
        xaxis=_phase_axis(rows),
        yaxis=axis(f"{memory_name(study)}, GiB", range=[0, top * 1.06]),
    )


def host_by_phase(study: StudyRecord, rows: list[PhaseRow]) -> Spec:
    """Plot the host memory of a whole node in each phase, with the node's size if that is known."""
    before = [node_host_gib(study, [row.before]) for row in rows]
    after = [node_host_gib(study, [row.after]) for row in rows]
    worst = [node_host_gib(study, [row.worst]) for row in rows]
    size = study.target_host_gib
    top = max(gib or 0.0 for gib in [*before, *after, *worst, size])
    return figure(
        _levels(study, rows, before, after, worst),
        height=360,
        shapes=[style.limit_line("The node", size, "y")] if size else [],
        xaxis=_phase_axis(rows),
        yaxis=axis("Host memory per node, GiB", range=[0, top * 1.06]),
    )


def _levels(study: StudyRecord, rows: list[PhaseRow], *levels: Sequence[float | None]) -> list[Spec]:
    before, after, worst = levels
    filled = {"fill": "tozeroy", "fillcolor": style.WASH}
    return [
        _level(best_name(study), rows, after, style.ACCENT, "solid") | filled,
        _level("Worst case", rows, worst, style.ACCENT, "dot"),
        _level(_YOURS, rows, before if before != after else [], style.BEFORE, "dash"),
    ]


def _level(name: str, rows: list[PhaseRow], gib: Sequence[float | None], color: str, dash: str) -> Spec:
    """A line that is flat across each phase."""
    known = [(place, value) for place, value in enumerate(gib) if value is not None]
    return scatter(
        name,
        [place + edge for place, _ in known for edge in (-0.5, 0, 0.5)],
        [value for _, value in known for _ in range(3)],
        text=[
            f"{name}<br>{rows[place].name}: {number(value, 'GiB')}"
            for place, value in known
            for _ in range(3)
        ],
        mode="lines",
        line={"color": color, "dash": dash, "width": 2},
    )


def _phase_axis(rows: list[PhaseRow]) -> Spec:
    places = list(range(len(rows)))
    borders = {"tickvals": [place + 0.5 for place in places], "showgrid": True, "gridcolor": style.GRID}
    labels: Spec = {"ticktext": [row.name for row in rows], "tickangle": -40, "ticklabeloverflow": "allow"}
    return axis(tickvals=places, showgrid=False, minor=borders, range=[-0.5, len(rows) - 0.5], **labels)
