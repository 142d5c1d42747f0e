"""Write a study's records as ``summary.json``, ``trials.json`` and ``trials.csv``, with secrets masked."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

from trainer.system.files import replace_file
from tuner.records import (
    FORMAT_VERSION,
    SUMMARY_FILE,
    TABLE_FILE,
    TRIALS_FILE,
    StudyRecord,
    TrialRecord,
    without_secrets,
)

_COLUMNS = (
    *("number", "status", "seconds", "throughput", "step_seconds", "peak_gib", "need_gib", "host_gib"),
    *("origin", "failed_phase", "cause"),
)


def save_study(folder: Path, study: StudyRecord) -> None:
    """Write the study's files, each atomically. The summary refers to trials, so it is written last."""
    study = without_secrets(study)
    rows = ",\n".join(trial.model_dump_json() for trial in study.trials)
    replace_file(folder / TRIALS_FILE, f'{{"format_version": {FORMAT_VERSION}, "trials": [\n{rows}\n]}}\n')
    replace_file(folder / TABLE_FILE, trials_table(study))
    save_summary(folder, study)


def save_summary(folder: Path, study: StudyRecord) -> None:
    summary = without_secrets(study).model_dump_json(indent=1, exclude={"trials"})
    replace_file(folder / SUMMARY_FILE, summary + "\n")


def trials_table(study: StudyRecord) -> str:
    """The text of ``trials.csv``, with one row per trial."""
    rows = [_row(trial, study.hardware.memory_kind) for trial in study.trials]
    columns = dict.fromkeys([*_COLUMNS, "memory_kind", *study.space.values, *(c for r in rows for c in r)])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _row(trial: TrialRecord, memory_kind: str) -> Mapping[str, object]:
    row = {column: getattr(trial, column) for column in _COLUMNS} | {"memory_kind": memory_kind}
    row |= trial.knobs
    for name, phase in trial.phases.items():
        row |= {f"seconds/{name}": phase.seconds, f"peak_gib/{name}": phase.peak_gib}
    return {column: _cell(value) for column, value in row.items()}


def _cell(value: object) -> object:
    """Round numbers, and keep text to one line that a spreadsheet will not run as a formula."""
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, str):
        text = " ".join(value.split())
        return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
    return value
