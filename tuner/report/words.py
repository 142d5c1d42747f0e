"""How the report spells numbers, knobs and outcomes. A missing figure is shown as missing."""

import re

from trainer.specs.phases import Phase
from tuner.estimate.time.rates import GB, Rates
from tuner.records import StudyRecord, Value

MISSING = "–"
STATUS = {
    "ok": "Fits",
    "pruned": "Stopped early",
    "oom": "Out of memory",
    "host_oom": "Out of host memory",
    "timeout": "Hung",
    "error": "Error",
    "interrupted": "Interrupted",
}
PHASE_MEANINGS: dict[str, str] = {
    Phase.START: "starting the workers and loading the models",
    Phase.UPDATE_WEIGHTS: "copying the actor's weights to the rollout engine",
    Phase.GEN: "generating the responses",
    Phase.OLD_LOG_PROB: "the actor's log-probs before its update",
    Phase.REF: "the reference model's log-probs",
    Phase.VALUES: "the critic's value of each token",
    Phase.REWARD: "scoring the responses",
    Phase.ADV: "computing the advantages",
    Phase.UPDATE_CRITIC: "training the critic",
    Phase.UPDATE_ACTOR: "training the actor",
    Phase.TESTING: "validation",
    Phase.SAVE_CHECKPOINT: "saving a checkpoint",
}
STOPS = {
    "converged": "no further trial was worth its cost",
    "trials": "it reached --trials",
    "budget": "it reached --budget",
    "exhausted": "it had tried every config that may fit",
    "errors": "the trials kept failing",
}


def phases_in(message: str) -> list[str]:
    """The phases that a message names as the place of something, as in "oom in gen"."""
    return [word for word in re.findall(r"\bin (\w+)", message) if word in PHASE_MEANINGS]


def number(value: float | None, unit: str = "") -> str:
    """Format a number with about three significant digits, keeping all digits before the point."""
    if value is None:
        return MISSING
    digits = (
        0 if abs(value) >= 100 or value == 0 else 1 if abs(value) >= 10 else 2 if abs(value) >= 0.1 else 3
    )
    figure = f"{value:z,.{digits}f}".replace("-", "−")
    return f"{figure}\N{NO-BREAK SPACE}{unit}".strip()


def percent(fraction: float, sign: str = "") -> str:
    return f"{fraction:{sign}z.1%}".replace("-", "−")


def whole_percent(fraction: float) -> str:
    """A percentage with no decimals, for shares and estimates."""
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (f"{minutes} min {rest} s" if minutes else f"{rest} s").replace(" ", "\N{NO-BREAK SPACE}")


def time_span(seconds: float) -> str:
    """A length of time in the largest unit that it fills, up to hours."""
    if seconds >= 3600:
        return number(seconds / 3600, "hours")
    return number(seconds / 60, "minutes") if seconds >= 60 else number(seconds, "s")


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def setting(value: Value) -> str:
    """A knob's value as YAML and Hydra spell it."""
    return "null" if value is None else str(value).lower()


def short_key(key: str) -> str:
    return key.removeprefix("actor_rollout_ref.")


def memory_name(study: StudyRecord) -> str:
    return "Resident memory per rank" if study.hardware.memory_kind == "resident" else "Required GPU memory"


def throughput_unit(study: StudyRecord) -> str:
    return "tokens/s per GPU" if study.hardware.device == "cuda" else "tokens/s per rank"


def timed_steps(study: StudyRecord, repeats: int) -> str:
    """The steps of the confirmation runs, counted."""
    return count(repeats, "partial step" if partial_steps(study) else "whole step")


def partial_steps(study: StudyRecord) -> str:
    """A sentence to append if the confirmation runs timed only a part of each step."""
    fraction = study.result.confirmed_fraction if study.result else 1.0
    ran = f" Each ran {percent(fraction)} of a step, and was scaled to all of it."
    return f"{ran} Its generation was modelled from short timings." if fraction < 1 else ""


def link_speeds(study: StudyRecord, rates: Rates) -> str:
    """The speeds from which communication was projected."""
    within = f"{rates.node_link / GB:g} GB/s per GPU"
    between = f" within a node and {rates.network / GB:g} between nodes"
    return within + (between if study.job.trainer.nnodes > 1 else "")


def best_name(study: StudyRecord) -> str:
    """The label for the best config in plots and tables."""
    if study.result is None:
        return "Best so far"
    return "Your settings" if study.result.verdict == "keep" else "Tuned"
