"""Rank the next steps, and spell each one as arguments for the user's search command."""

import shlex
from pathlib import Path

from trainer.config.roles import roles
from trainer.config.verl.differences import why_left_out
from tuner.records import JobSource, StudyRecord, load_study
from tuner.report.advice import RULES, NextStep
from tuner.report.forecast import Forecast, load_lengths
from tuner.report.settings import as_overrides, held_settings
from tuner.report.words import whole_percent

#: A smaller estimated gain is not worth a reader's time.
LEAST_GAIN = 0.02
MOST_STEPS = 3


def next_steps(forecast: Forecast) -> list[NextStep]:
    """The best few steps by gain, with those that keep the training first. Only a finished study has any."""
    if forecast.study.result is None:
        return []
    found = [step for rule in RULES for step in rule(forecast) if step.gain >= LEAST_GAIN]
    valid = [step for step in found if forecast.runs(step.overrides)]
    if forecast.study.space.tune_for == "verl":
        valid = [s for s in valid if not any(why_left_out(forecast.config, key) for key in s.overrides)]
    return sorted(valid, key=lambda step: (bool(step.changes_training), -step.gain))[:MOST_STEPS]


def arguments(study: StudyRecord, step: NextStep) -> str:
    """What to append to the study's command, quoted for a shell. Another job needs a folder of its own."""
    # Unlike the tuned settings, these need not give a measured config, so only known references are held.
    held = held_settings(study.model_copy(update={"source": study.source or JobSource()}), step.overrides)
    if "critic" not in roles(study.job):
        held = {key: value for key, value in held.items() if not key.startswith("critic.")}
    folder = ("--out", f"reports/{study.name}-{step.name}") if step.name else ()
    return f"{as_overrides(step.overrides | held)} {shlex.join([*step.flags, *folder])}".strip()


def first_next_step(folder: Path) -> str | None:
    """The first next step of the study in ``folder``, as plain text for a terminal. None if there is none."""
    study = load_study(folder)
    steps = (
        next_steps(Forecast(study, study.result.best, load_lengths(folder, study))) if study.result else []
    )
    if not steps:
        return None
    step = steps[0]
    gain = f"for an estimated {whole_percent(step.gain)} more throughput"
    warning = f" This changes the training: {step.changes_training}." if step.changes_training else ""
    advice = f"Next: {step.title}, {gain}. {step.why}{warning}".replace("\N{NO-BREAK SPACE}", " ")
    return f"{advice}\nTo try it, append this to the same command:\n  {arguments(study, step)}"
