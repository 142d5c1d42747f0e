"""The look that all plots share. Series differ in shape or pattern, never in colour alone.

Colours name the page's CSS variables, which its script fills in for the light or the dark theme.
"""

from html import escape
from typing import Any

from tuner.records import Hardware

Spec = dict[str, Any]

ACCENT, WASH, BEFORE = "var(--accent)", "var(--accent-wash)", "var(--before)"
DANGER, DANGER_WASH = "var(--danger)", "var(--danger-wash)"
INK, MUTED, GRID, SURFACE = "var(--ink)", "var(--muted)", "var(--line)", "var(--surface)"

TRIAL_MARK = {"symbol": "circle", "size": 7, "color": BEFORE, "opacity": 0.75}
BEFORE_MARK = {"symbol": "square-open", "size": 14, "color": INK, "line": {"width": 2}}
BEST_MARK = {"symbol": "star", "size": 17, "color": ACCENT, "line": {"width": 1, "color": SURFACE}}
FAILURE_MARK = {"symbol": "x-thin", "size": 9, "line": {"width": 2, "color": DANGER}}


def axis(title: str = "", /, **settings: Any) -> Spec:
    return {
        "title": {"text": title, "font": {"size": 12}, "standoff": 8},
        "gridcolor": GRID,
        "zeroline": False,
        "ticklabelstandoff": 4,
        "automargin": True,
        "fixedrange": True,  # so that a finger on a plot scrolls the page
        **settings,
    }


def figure(traces: list[Spec], height: int, **layout: Any) -> Spec:
    """A plotly figure of the traces that have any data."""
    shown = [t for t in traces if all(any(value is not None for value in t[side]) for side in "xy")]
    look = {
        "height": height,
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "paper_bgcolor": SURFACE,
        "plot_bgcolor": SURFACE,
        "font": {"family": "var(--sans)", "size": 12, "color": MUTED},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": SURFACE, "bordercolor": BEFORE, "font": {"color": INK}, "align": "left"},
    }
    return {"data": shown, "layout": look | layout}


def scatter(name: str, x: list[Any], y: list[Any], **settings: Any) -> Spec:
    hover = {"hovertemplate": "%{text}<extra></extra>"} if "text" in settings else {}
    return {"type": "scatter", "mode": "markers", "name": name, "x": x, "y": y, **hover, **settings}


def hover_text(*lines: str) -> str:
    """Plotly reads tags in its text, so users' words are escaped."""
    return "<br>".join(escape(line, quote=False) for line in lines if line)


def limit_shapes(hardware: Hardware, ref: str, labelled: bool = True) -> list[Spec]:
    """The GPU's limit and its headroom, across the memory axis ``ref``."""
    gpu, usable = hardware.card_gib, hardware.usable_gib
    if gpu is None or usable is None:
        return []
    band = {"type": "rect", "fillcolor": DANGER_WASH, "line": {"width": 0}, "name": "Headroom"}
    shapes = [limit_line("Limit", gpu, ref)]
    if usable < gpu:
        shapes.append(band | _across(ref, usable, gpu))
    return [shape | {"showlegend": labelled} for shape in shapes]


def limit_line(name: str, gib: float, ref: str) -> Spec:
    """A line at a size that must not be passed, across the memory axis ``ref``."""
    look = {"type": "line", "line": {"color": DANGER, "width": 1.5}, "showlegend": True}
    return look | {"name": f"{name}, {round(gib, 1):g} GiB"} | _across(ref, gib, gib)


def _across(ref: str, low: float, high: float) -> Spec:
    along, across = ("x", "y") if ref.startswith("x") else ("y", "x")
    span = {f"{across}ref": "paper", f"{across}0": 0, f"{across}1": 1, "layer": "below"}
    return span | {f"{along}ref": ref, f"{along}0": low, f"{along}1": high}
