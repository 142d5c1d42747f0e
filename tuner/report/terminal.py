"""A study's outcome as plain text, for the terminal."""

import shlex
from pathlib import Path

from trainer.config.secrets import MASK
from trainer.config.sources import hydra_literal
from tuner.control import describe_drift
from tuner.records import BEST_FILE, Result, StudyRecord
from tuner.report.settings import as_overrides, held_settings

_NOT_SAFE = "do not fit in the worst case (every response at its maximum length, and the headroom kept free)"


def describe_result(study: StudyRecord, result: Result) -> str:
    """Describe a finished study's outcome in a few sentences, for the terminal and the report."""
    speed = f"{result.best.throughput:,.0f} tokens/s per GPU, {result.best.step_seconds:.3g} s per step"
    gain = "" if result.gain is None else f"{result.gain:.2f}× ± {result.spread:.2f}"
    if result.machine_drift:
        unsafe = f"Your settings {_NOT_SAFE}. The tuned ones do"
        outcome = "Keep your settings for now" if result.verdict == "keep" else unsafe
        return f"The gain is not confirmed. {outcome}. {describe_drift(result.machine_drift)}"
    if result.verdict == "faster":
        return f"The tuned settings run at {gain} the speed of yours: {speed}."
    if result.verdict == "keep":
        others = "no trial came close to them"
        if study.failed_late:
            others = "the best alternatives failed the worst-case check or the confirmation runs"
        elif len(study.trials) == 1:
            others = "no others were tried (raise --trials or --budget)"
        why = f"the best alternative ran at {gain} their speed" if gain else others
        return f"Keep your settings: {why}. They give {speed}."
    if result.verdict == "baseline_unsafe":
        return (
            f"Your settings run, but {_NOT_SAFE}. "
            f"The tuned ones do{f', at {gain} the speed of yours' if gain else ''}: {speed}."
        )
    failure = next((record for record in study.finals if record.trial == 0), study.trials[0])
    return (
        f"Your settings do not run ({failure.status} in {failure.failed_phase}), so there is no baseline "
        f"to compare with. The tuned ones give {speed}."
    )


def result_lines(study: StudyRecord, result: Result) -> list[str]:
    """What the terminal shows under the verdict."""
    lines = [
        f"  {key}: {hydra_literal(study.job.value(key))} -> {hydra_literal(value)}"
        for key, value in result.changed.items()
    ]
    if result.changed and result.baseline and result.gain:
        before, after = result.baseline.step_seconds, result.best.step_seconds
        lines.append(f"  The whole step: {before:.4g} s -> {after:.4g} s, which is {result.gain:.2f}×")
    if held := held_settings(study, result.changed):
        lines.append("If you copy these into your job, also set the keys that could move with them:")
        lines.append(f"  {as_overrides(held)}")
    if result.pooled_generation:
        lines.append(
            "Phases with no changed setting, such as generation, are given the same time in both steps."
        )
    if result.confirmed_fraction < 1:
        lines.append(
            f"A step is long, so the confirmation runs timed {result.confirmed_fraction:.1%} of each pass, "
            "and modelled generation from short timings. The times are scaled to the whole step."
        )
    if times := [phase.communication for phase in result.best.phases.values() if phase.communication]:
        exposed, step = sum(time.exposed_seconds for time in times), result.best.step_seconds
        lines.append(
            f"Communication that compute does not hide is {exposed / step:.1%} of a step ({times[0].basis})."
        )
    if result.host_need_gib and study.target_host_gib is None:
        lines.append(
            f"A node must have {result.host_need_gib:.1f} GiB of host memory. --host-memory sets a limit."
        )
    return lines


def train_command(path: Path) -> str:
    """The command that trains with a study's ``best.yaml``, ready to paste."""
    file = str(path / BEST_FILE)
    if file.startswith("-") or "=" in file.partition("/")[0]:  # it would be read as a flag or an override
        file = f"./{file}"
    return shlex.join(["tuner", "train", file])


def how_to_resume(study: StudyRecord) -> str:
    secret = f", with your secret in place of {MASK}" if MASK in study.command else ""
    return f"To resume, run it again{secret}:\n  {study.command}"
