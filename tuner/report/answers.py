"""The first screen: what to change, how much faster it is, how sure that is, and whether it fits."""

from dataclasses import dataclass

from tuner.control import describe_drift
from tuner.records import BEST_FILE, StudyRecord
from tuner.report.comparison import Comparison
from tuner.report.failures import OUT_OF_MEMORY, with_final_outcomes
from tuner.report.margins import Margin, margins
from tuner.report.series import worst_case
from tuner.report.words import (
    MISSING,
    STATUS,
    count,
    number,
    partial_steps,
    percent,
    throughput_unit,
    timed_steps,
)


@dataclass(frozen=True)
class Answer:
    """One question on the report's first screen, with its answer as a figure and a sentence."""

    question: str
    figure: str
    detail: str
    margins: tuple[Margin, ...] = ()  # each is drawn as a meter


def headline(study: StudyRecord, comparison: Comparison) -> str:
    """The report's title: the study's outcome in a few words."""
    result, settings = study.result, count(len(comparison.changed), "setting")
    if result is None:
        return {
            "nothing_fits": "No config fits",
            "failed": "The search failed",
            "interrupted": "The search was interrupted",
        }.get(study.state, "The search has not finished")
    if result.machine_drift and result.verdict != "baseline_unsafe":
        return "The gain is not confirmed"
    if result.verdict == "keep":
        return "Keep your settings"
    if result.verdict == "faster" and comparison.gain is not None:
        return f"Change {settings} for {percent(comparison.gain - 1)} more throughput"
    if result.verdict == "baseline_unsafe":
        return f"Change {settings} to fit in the worst case"
    return f"Change {settings} to make the job run"


def answers(study: StudyRecord, comparison: Comparison) -> list[Answer]:
    """The four questions of the first screen, with their answers."""
    return [
        Answer("What should I change?", *_change(study, comparison)),
        Answer("How much faster is it?", *_speed(study, comparison)),
        Answer("How sure is that?", *_certainty(study, comparison)),
        Answer("Will it fit?", *_fit(study, comparison)),
    ]


def caveats(study: StudyRecord) -> list[str]:
    """Short labels for the ways in which the measurements differ from a real run."""
    method = study.method
    labels = {
        f"Emulated: rank 0 of {study.job.world_size}, network not measured": method.emulated,
        f"Memory capped at {method.gpu_memory_gib or 0:g} GiB": method.gpu_memory_gib is not None,
        "Random weights": method.random_weights,
        "Assumed response lengths": method.lengths == "assumed",
        "The GPU was shared during some trials": any(trial.disturbed for trial in study.trials),
    }
    return [label for label, applies in labels.items() if applies]


def _change(study: StudyRecord, comparison: Comparison) -> tuple[str, str]:
    """The figure and the sentence that say what to change."""
    settings = count(len(comparison.changed), "setting")
    if study.result and comparison.changed:
        return settings, f"{BEST_FILE} has them, with the rest of your job."
    if study.result and study.result.machine_drift:
        return "Nothing yet", f"{BEST_FILE} holds your settings until a gain is confirmed."
    if study.result and len(study.trials) == 1:
        return "Nothing", "Nothing else was tried: raise --trials or --budget."
    if study.result and study.result.gain is None and study.failed_late:
        return "Nothing", "The best alternatives failed the worst-case check or the confirmation runs."
    if study.result:
        return "Nothing", f"No trial beat your settings beyond the noise. {BEST_FILE} holds them."
    if study.state == "nothing_fits":
        return "The job", f"No config that the search could find fits, so there is no {BEST_FILE}."
    if study.state == "failed":
        return "Nothing yet", "Fix the error above, and run the same command again."
    so_far = f"The best so far changes {settings}. " if comparison.changed else ""
    return "Nothing yet", f"{so_far}The same command resumes the search."


def _speed(study: StudyRecord, comparison: Comparison) -> tuple[str, str]:
    """The figure and the sentence that say how much faster the best config is."""
    before, after, unit = comparison.before, comparison.after, throughput_unit(study)
    if after is None:
        return MISSING, "No config has been found to fit."
    step = f"{number(after.step_seconds, 's')} per step"
    if study.result and study.result.machine_drift:
        return "Not known", f"{BEST_FILE} took {step} on a machine that was not steady."
    if study.result and study.result.verdict == "keep":
        return "No clear gain", f"Your settings take {step}, at {number(after.throughput, unit)}."
    if before is None or comparison.gain is None:
        status = with_final_outcomes(study).trials[0].status
        why = "could not be timed" if status == "ok" else f"did not run ({STATUS[status].lower()})"
        return step, f"{number(after.throughput, unit)}. Your settings {why}."
    detail = f"{number(before.step_seconds, 's')} → {step}, at {number(after.throughput, unit)}."
    return percent(comparison.gain - 1, "+") + ("" if study.result else " so far"), detail


def _certainty(study: StudyRecord, comparison: Comparison) -> tuple[str, str]:
    """The figure and the sentence that say how well the gain is confirmed."""
    result = study.result
    if result is None:
        if comparison.after is None:
            return MISSING, "There is no gain to judge."
        return (
            "Not confirmed",
            "These are short trials, scaled to your batch. No whole step has confirmed them.",
        )
    if result.machine_drift:
        return "Not confirmed", describe_drift(result.machine_drift)
    if not result.best.repeats:
        return "Not confirmed", "The time is a short trial's, scaled to your batch. No whole step was timed."
    steps = timed_steps(study, result.best.repeats)
    if result.gain is None or result.spread is None:
        took = [
            r.seconds for record in study.finals if record.trial == result.best.trial for r in record.repeats
        ]
        span = f" They took {number(min(took))} to {number(max(took), 's')}." if len(took) > 1 else ""
        return steps, f"The time is their median.{span}{partial_steps(study)}"
    where = "outside" if abs(result.gain - 1) > result.spread else "inside"
    subject = (
        f"The best candidate's {percent(result.gain - 1, '+')}"
        if result.verdict == "keep"
        else "The difference"
    )
    detail = f"{subject} is {where} the noise, over {steps} each, run in turn.{partial_steps(study)}"
    if result.pooled_generation:
        detail += " Generation does the same work under both, so both use its median time."
    return f"± {percent(result.spread)}", detail


def _fit(study: StudyRecord, comparison: Comparison) -> tuple[str, str, tuple[Margin, ...]]:
    """The figure and the sentence that say where memory is tightest, and the margins behind them."""
    if comparison.after is None:
        figure = "Does not fit" if study.state == "nothing_fits" else MISSING
        return figure, _ran_out(study), ()
    if not (found := tuple(margins(study, comparison))):
        return "Not measured", "Memory could not be read on this machine.", ()
    tightest = max(found, key=lambda margin: margin.used)
    checked = worst_case(study, comparison.after.trial)
    when = "with every response at its maximum length" if checked else "with no worst-case check"
    if tightest.size_gib is None:
        return (
            f"{number(tightest.need_gib, 'GiB')} per node",
            f"Measured {when}. Give --host-memory to have it judged.",
            found,
        )
    spare, judged = tightest.size_gib - tightest.need_gib, [margin for margin in found if margin.size_gib]
    if spare < 0:
        return "Does not fit", f"The {tightest.place} is {number(-spare, 'GiB')} short, {when}.", found
    where = f"The {tightest.place} is tighter" if len(judged) > 1 else f"On the {tightest.place}"
    return f"{number(spare, 'GiB')} spare", f"{where}, {when}.", found


def _ran_out(study: StudyRecord) -> str:
    """A sentence on how many trials ran out of memory, and how many of those on the host."""
    failed = [trial.status for trial in with_final_outcomes(study).trials if trial.status in OUT_OF_MEMORY]
    ran, on_host = f"{len(failed)} of {count(len(study.trials), 'trial')} ran", failed.count("host_oom")
    if not on_host:
        return f"{ran} out of memory."
    if on_host == len(failed):
        return f"{ran} out of host memory."
    return f"{ran} out of memory, {on_host} of them on the host."
