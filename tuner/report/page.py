"""Writes ``report.html``: one file that needs no network."""

import hashlib
import os
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from trainer.config.rehearsal import Lengths
from trainer.config.roles import estimator_spec
from trainer.system.files import replace_file
from tuner.control import controlled_result
from tuner.records import StudyRecord, foreign_file_error, load_study, without_secrets
from tuner.report import failures, generation, search_plots, series, step_plots, words
from tuner.report.answers import answers, caveats, headline
from tuner.report.bottlenecks import bottlenecks, describe_largest
from tuner.report.communication import communication_rows
from tuner.report.comparison import compare, groups, reference_trial
from tuner.report.forecast import Forecast, load_lengths
from tuner.report.margins import host_scale, node_host_gib
from tuner.report.next_steps import arguments, next_steps
from tuner.report.reasons import reason
from tuner.report.settings import as_overrides, as_yaml, held_settings
from tuner.report.time_saved import time_saved
from tuner.report.untried import untried_rows

REPORT_FILE = "report.html"
_ASSETS = Path(__file__).with_name("assets")
#: A page ends its head with the checksum of all the rest, which shows whether anybody has edited it.
_CHECKSUM_TAG = re.compile(rb'<meta name="tuner-sha256" content="(\w*)">\n')
#: The first release's pages have no checksum, and are known by this.
_HEADER = b'<main>\n<header>\n  <p class="eyebrow"><b>tuner</b> <span>'


def write_report(folder: Path) -> Path:
    """Build the page from the study in ``folder``, finished or not, and return its path."""
    study = load_study(folder)
    page = render(study, load_lengths(folder, study)).encode(errors="replace")
    tag = f'<meta name="tuner-sha256" content="{hashlib.sha256(page).hexdigest()}">\n'
    check_report(folder)
    replace_file(folder / REPORT_FILE, page.replace(b"</head>", tag.encode() + b"</head>", 1))
    return folder / REPORT_FILE


def check_report(folder: Path) -> None:
    """Refuse a folder whose ``report.html`` is the user's own, or one that they have edited."""
    file = folder / REPORT_FILE
    if not os.path.lexists(file):
        return
    try:
        page = file.read_bytes()
    except OSError as error:
        raise foreign_file_error(file) from error
    if tag := _CHECKSUM_TAG.search(page):
        ours = tag[1].decode() == hashlib.sha256(page[: tag.start()] + page[tag.end() :]).hexdigest()
    else:
        ours = _HEADER in page and page.endswith(b"</html>")
    if not ours:
        raise foreign_file_error(file)


def render(study: StudyRecord, lengths: Lengths | None = None) -> str:
    """Return the report's HTML, with its styles, scripts and data inline. ``lengths`` are the study's."""
    # A study from an earlier release may hold a secret, or a gain that its confirmation runs do not bear out.
    study = without_secrets(study).model_copy(update={"result": controlled_result(study)})
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("report.html.j2").render(
        **_content(study, lengths),
        words=words,
        css=(_ASSETS / "report.css").read_text(encoding="utf-8"),
        script=(_ASSETS / "report.js").read_text(encoding="utf-8"),
        plotly=get_plotlyjs(),
    )


def _content(study: StudyRecord, lengths: Lengths | None) -> dict[str, Any]:
    """The variables that the page's templates read."""
    comparison, final = compare(study), failures.with_final_outcomes(study)
    rows, curves = series.phase_rows(study, comparison), series.knob_curves(final)
    held = held_settings(study, comparison.changed)
    forecast = Forecast(study, comparison.after, lengths) if comparison.after else None
    figures = {
        "time": step_plots.time_by_phase(study, rows),
        "memory": step_plots.memory_by_phase(study, rows),
        "host": step_plots.host_by_phase(study, rows),
        "running": generation.running_plot(study, comparison),
        "cache": generation.cache_plot(study, comparison),
        "lengths": generation.lengths_plot(study, lengths),
        "trade-off": search_plots.trade_off(final, comparison, series.trade_off(final)),
        "progress": search_plots.progress(final, series.best_so_far(final)),
        **{curve.key: search_plots.knob_curve(final, comparison, curve) for curve in curves},
    }
    return {
        "study": study,
        "algorithm": estimator_spec(study.job).algorithm,
        "comparison": comparison,
        "headline": headline(study, comparison),
        "answers": answers(study, comparison),
        "caveats": caveats(study),
        "groups": groups(study, comparison),
        "reference": reference_trial(study, comparison),
        "reason": partial(reason, study, comparison),
        "time_saved": time_saved(study, comparison),
        "host_scale": host_scale(study),
        "node_host_gib": partial(node_host_gib, study),
        "late_failures": failures.late_failures(study),
        "stage": failures.stage,
        "explain": partial(failures.explain, study),
        "held": held,
        "yaml": as_yaml(study, comparison.changed | held),
        "overrides": as_overrides(comparison.changed | held),
        "rows": rows,
        **_what_now(forecast),
        "engine_facts": generation.engine_facts(comparison),
        "lengths_sentence": generation.describe_lengths(study, lengths) if lengths else "",
        "communication": communication_rows(comparison.after),
        "importances": series.importances(study),
        "untried": untried_rows(study, forecast.ranges if forecast else None),
        "curves": curves,
        "outcomes": Counter(trial.status for trial in final.trials),
        "figures": {name: figure for name, figure in figures.items() if figure["data"]},
    }


def _what_now(forecast: Forecast | None) -> dict[str, Any]:
    """The variables of the section on limits and next steps, which needs a config that fits."""
    if forecast is None or not (found := bottlenecks(forecast)):
        return {"bottlenecks": [], "next_steps": []}
    return {
        "bottlenecks": found,
        "largest": describe_largest(found[0]),
        "rates": forecast.rates,
        "next_steps": next_steps(forecast),
        "arguments": partial(arguments, forecast.study),
    }
