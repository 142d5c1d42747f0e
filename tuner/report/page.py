"""Writes ``report.html``: one file that needs no network."""

from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from trainer.config.keys import nest
from trainer.files import replace_file
from trainer.yamlfile import dump_yaml
from tuner.records import StudyRecord, load_study
from tuner.report import search_plots, series, step_plots, words
from tuner.report.answers import answers, caveats, headline
from tuner.report.comparison import compare, groups, least_change

REPORT_FILE = "report.html"
_ASSETS = Path(__file__).with_name("assets")


def write_report(folder: Path) -> Path:
    """Build the page from the study in ``folder``, finished or not, and return its path."""
    path = folder / REPORT_FILE
    replace_file(path, render(load_study(folder)))
    return path


def render(study: StudyRecord) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html.j2").render(
        **_content(study),
        words=words,
        css=(_ASSETS / "report.css").read_text(encoding="utf-8"),
        script=(_ASSETS / "report.js").read_text(encoding="utf-8"),
        plotly=get_plotlyjs(),
    )


def _content(study: StudyRecord) -> dict[str, Any]:
    comparison = compare(study)
    rows, curves = series.phase_rows(study, comparison), series.knob_curves(study)
    figures = {
        "time": step_plots.time_by_phase(study, rows),
        "memory": step_plots.memory_by_phase(study, rows),
        "host": step_plots.host_by_phase(study, rows),
        "trade-off": search_plots.trade_off(study, comparison, series.trade_off(study)),
        "progress": search_plots.progress(study, series.best_so_far(study)),
        **{curve.key: search_plots.knob_curve(study, comparison, curve) for curve in curves},
    }
    return {
        "study": study,
        "comparison": comparison,
        "headline": headline(study, comparison),
        "answers": answers(study, comparison),
        "caveats": caveats(study),
        "groups": groups(study, comparison),
        "needed": least_change(study),
        "yaml": dump_yaml(nest(comparison.changed)),
        "overrides": " ".join(f"{key}={words.setting(value)}" for key, value in comparison.changed.items()),
        "rows": rows,
        "curves": curves,
        "outcomes": Counter(trial.status for trial in study.trials),
        "figures": {name: figure for name, figure in figures.items() if figure["data"]},
    }
