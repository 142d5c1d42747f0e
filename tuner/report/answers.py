"""The first screen: what to change, how much faster it is, how sure that is, and how close to OOM."""

from dataclasses import dataclass

from tuner.records import BEST_FILE, StudyRecord
from tuner.report.comparison import Comparison
from tuner.report.words import MISSING, STATUS, count, memory_name, number, percent, throughput_unit


@dataclass(frozen=True)
class Answer:
    question: str
    figure: str
    detail: str
    fill: float | None = None  # of a meter, from 0 to 1


def headline(study: StudyRecord, comparison: Comparison) -> str:
    result, settings = study.result, count(len(comparison.changed), "setting")
    if result is None:
        return {
            "nothing_fits": "No config fits",
            "failed": "The search failed",
            "interrupted": "The search was interrupted",
        }.get(study.state, "The search has not finished")
    if result.verdict == "keep":
        return "Keep your settings"
    if result.verdict == "faster" and result.gain is not None:
        return f"Change {settings} for {percent(result.gain - 1)} more throughput"
    if result.verdict == "baseline_unsafe":
        return f"Change {settings} to fit in the worst case"
    return f"Change {settings} to make the job run"


def answers(study: StudyRecord, comparison: Comparison) -> list[Answer]:
    return [
        Answer("What should I change?", *_change(study, comparison)),
        Answer("How much faster is it?", *_speed(study, comparison)),
        Answer("How sure is that?", *_certainty(study, comparison)),
        Answer("How close am I to OOM?", *_margin(study, comparison)),
    ]


def caveats(study: StudyRecord) -> list[str]:
    """What stood in for the real thing, in a few words each."""
    method = study.method
    labels = {
        f"Emulated: rank 0 of {study.job.world_size}, network not measured": method.emulated,
        f"Memory capped at {method.gpu_memory_gib or 0:g} GiB": method.gpu_memory_gib is not None,
        "Random weights": method.random_weights,
        "Assumed response lengths": method.lengths == "assumed",
        "The card was shared during some trials": any(trial.disturbed for trial in study.trials),
    }
    return [label for label, applies in labels.items() if applies]


def _change(study: StudyRecord, comparison: Comparison) -> tuple[str, str]:
    settings = count(len(comparison.changed), "setting")
    if study.result and comparison.changed:
        return settings, f"{BEST_FILE} has them, with the rest of your job."
    if study.result and len(study.trials) == 1:
        return "Nothing", "Nothing else was tried: raise --trials or --budget."
    if study.result and study.result.gain is None and study.failed_late:
        return "Nothing", "The best alternatives failed the worst-case check or the finals."
    if study.result:
        return "Nothing", f"No trial beat your settings beyond the noise. {BEST_FILE} holds them."
    if study.state == "nothing_fits":
        return "The job", f"No config that the search could find fits, so there is no {BEST_FILE}."
    if study.state == "failed":
        return "Nothing yet", "Fix the error above, and run the same command again."
    so_far = f"The best so far changes {settings}. " if comparison.changed else ""
    return "Nothing yet", f"{so_far}The same command resumes the search."


def _speed(study: StudyRecord, comparison: Comparison) -> tuple[str, str]:
    before, after, unit = comparison.before, comparison.after, throughput_unit(study)
    if after is None:
        return MISSING, "No config has qualified."
    step = f"{number(after.step_seconds, 's')} a step"
    if study.result and study.result.verdict == "keep":
        return "No clear gain", f"Your settings take {step}, at {number(after.throughput, unit)}."
    if before is None:
        outcome = STATUS[study.trials[0].status].lower()
        why = "could not be timed" if study.trials[0].status == "ok" else f"did not run ({outcome})"
        return step, f"{number(after.throughput, unit)}. Your settings {why}."
    gain = study.result.gain if study.result and study.result.gain else after.throughput / before.throughput
    detail = f"{number(before.step_seconds, 's')} → {step}, at {number(after.throughput, unit)}."
    return percent(gain - 1, "+") + ("" if study.result else " so far"), detail


def _certainty(study: StudyRecord, comparison: Comparison) -> tuple[str, str]:
    result = study.result
    if result is None:
        if comparison.after is None:
            return MISSING, "There is no gain to judge."
        return (
            "Not confirmed",
            "These are short trials, scaled to your batch. No whole step has confirmed them.",
        )
    if not result.best.repeats:
        return "Not confirmed", "The time is a short trial's, scaled to your batch. No whole step was timed."
    steps = count(result.best.repeats, "whole step")
    if result.gain is None or result.spread is None:
        took = [
            r.seconds for final in study.finals if final.trial == result.best.trial for r in final.repeats
        ]
        span = f" They took {number(min(took))} to {number(max(took), 's')}." if len(took) > 1 else ""
        return steps, f"The time is their median.{span}"
    where = "outside" if abs(result.gain - 1) > result.spread else "inside"
    subject = (
        f"The best rival's {percent(result.gain - 1, '+')}" if result.verdict == "keep" else "The difference"
    )
    detail = f"{subject} is {where} the noise, over {steps} each, run in turn."
    if result.pooled_generation:
        detail += " Generation does the same work in both, and counts at one median."
    return f"± {percent(result.spread)}", detail


def _margin(study: StudyRecord, comparison: Comparison) -> tuple[str, str, float | None]:
    after, card = comparison.after, study.hardware.card_gib
    if after is None:
        failed = sum(trial.status in ("oom", "host_oom") for trial in study.trials)
        figure = "Does not fit" if study.state == "nothing_fits" else MISSING
        return figure, f"{failed} of {count(len(study.trials), 'trial')} ran out of memory.", None
    worst = study.result.worst_case_need_gib if study.result else None
    need = max((gib for gib in (worst, after.need_gib) if gib is not None), default=None)
    when = "with every response at its maximum length" if worst is not None else "with no worst-case check"
    if need is None:
        return "Not measured", "Memory could not be read on this machine.", None
    if card is None:
        host = number(study.hardware.host_gib, "GiB")
        return f"{number(need, 'GiB')} used", f"{memory_name(study)}, {when}. The host has {host}.", None
    detail = f"Needs {number(need)} of {number(card, 'GiB')}, {when}."
    return f"{number(card - need, 'GiB')} spare", detail, min(1.0, need / card)
