"""The generation phase: the engine's sequences and KV cache over time, and the responses' lengths."""

import math
from collections.abc import Sequence

import numpy as np

from trainer.config.rehearsal import Lengths
from trainer.specs.phases import Phase
from tuner.control import acts_on
from tuner.estimate.time.results import GenerationReplay
from tuner.records import Measured, StudyRecord
from tuner.report import style
from tuner.report.comparison import Comparison
from tuner.report.style import Spec, axis, figure, scatter
from tuner.report.words import best_name, count, number, whole_percent

_HEIGHT, _BINS = 250, 32


def generation_of(side: Measured | None) -> GenerationReplay | None:
    """A config's generation on its slowest engine, if the study recorded it."""
    phase = side.phases.get(Phase.GEN) if side else None
    return phase.generation if phase else None


def percentile(lengths: Sequence[int], fraction: float) -> int:
    """The least length that this fraction of them does not exceed."""
    return sorted(lengths)[math.ceil(fraction * len(lengths)) - 1]


def engine_facts(comparison: Comparison) -> dict[str, str]:
    """The figures of the best config's engine, by their labels."""
    after, before = generation_of(comparison.after), generation_of(comparison.before)
    if after is None:
        return {}
    facts = {"Running at once": f"up to {_most_running(after):,} of {count(after.sequences, 'sequence')}"}
    if after.cache_tokens:
        used = max(state.cached_tokens for state in after.timeline) / after.cache_tokens
        facts["KV cache"] = f"{count(after.cache_tokens, 'token')}, up to {whole_percent(used)} used"
        facts["Preemptions"] = f"{after.preemptions:,}"
        if before and before.preemptions != after.preemptions:
            facts["Preemptions"] += f", against {before.preemptions:,} with your settings"
    facts["The longest response alone"] = (
        f"{number(after.slowest_response_seconds)} of {number(after.seconds, 's')}"
    )
    return facts


def describe_lengths(study: StudyRecord, lengths: Lengths) -> str:
    """The responses' lengths in a sentence."""
    responses, limit = lengths.responses, study.job.data.max_response_length
    at_limit = sum(length >= limit for length in responses) / len(responses)
    return (
        f"Half are within {count(percentile(responses, 0.5), 'token')}, and 95% within "
        f"{percentile(responses, 0.95):,}. The limit is {limit:,}, which {whole_percent(at_limit)} reach."
    )


def running_plot(study: StudyRecord, comparison: Comparison) -> Spec:
    """Plot the sequences that run, and those that wait, through the generation."""
    traces = []
    for name, generation, look in _sides(study, comparison):
        traces.append(_line(name, generation, [state.running for state in generation.timeline], look))
    if (after := generation_of(comparison.after)) and any(state.waiting for state in after.timeline):
        dotted = {"line": {"color": style.ACCENT, "dash": "dot", "width": 1.5}}
        traces.append(_line("Waiting", after, [state.waiting for state in after.timeline], dotted))
    return figure(traces, _HEIGHT, xaxis=axis("Seconds"), yaxis=axis("Sequences", rangemode="tozero"))


def cache_plot(study: StudyRecord, comparison: Comparison) -> Spec:
    """Plot the part of the KV cache that is in use, or the tokens in a cache that has no fixed size."""
    after = generation_of(comparison.after)
    bounded, traces = bool(after and after.cache_tokens), []
    for name, generation, look in _sides(study, comparison):
        scale = 100 / generation.cache_tokens if generation.cache_tokens else 1
        used = [round(scale * state.cached_tokens, 1) for state in generation.timeline]
        traces.append(_line(name, generation, used, look))
    scale_axis = axis("In use, %", range=[0, 104]) if bounded else axis("Tokens", rangemode="tozero")
    return figure(traces, _HEIGHT, xaxis=axis("Seconds"), yaxis=scale_axis)


def lengths_plot(study: StudyRecord, lengths: Lengths | None) -> Spec:
    """Plot how many of a step's responses have each length, up to the job's limit."""
    limit = study.job.data.max_response_length
    width = math.ceil(limit / _BINS)
    counts = np.bincount((np.array(lengths.responses) - 1) // width).tolist() if lengths else []
    bars = {
        "type": "bar",
        "x": [index * width + (width + 1) / 2 for index in range(len(counts))],
        "y": counts,
        "width": 0.88 * width,
        "hovertext": [f"{index * width + 1:,} to {(index + 1) * width:,}" for index in range(len(counts))],
        "hovertemplate": "%{hovertext} tokens: %{y:,}<extra></extra>",
        "marker": {"color": style.ACCENT},
    }
    lengths_axis = axis("Tokens", range=[0.5, limit + width / 2], showgrid=False)
    return figure([bars], _HEIGHT, showlegend=False, xaxis=lengths_axis, yaxis=axis("Responses"))


def _most_running(generation: GenerationReplay) -> int:
    return max(state.running for state in generation.timeline)


def _sides(study: StudyRecord, comparison: Comparison) -> list[tuple[str, GenerationReplay, Spec]]:
    """The best config's generation, and the user's if it is scheduled differently, each with its look."""
    after, before = generation_of(comparison.after), generation_of(comparison.before)
    if after is None:
        return []
    filled = {"line": {"color": style.ACCENT, "width": 2}, "fill": "tozeroy", "fillcolor": style.WASH}
    sides: list[tuple[str, GenerationReplay, Spec]] = [(best_name(study), after, filled)]
    if before and any(Phase.GEN in acts_on(study, key) for key in comparison.changed):
        sides.append(("Your settings", before, {"line": {"color": style.BEFORE, "dash": "dash", "width": 2}}))
    return sides


def _line(name: str, generation: GenerationReplay, heights: Sequence[float], look: Spec) -> Spec:
    seconds = [round(state.seconds, 4) for state in generation.timeline]
    return scatter(name, seconds, list(heights), mode="lines", hovertemplate="%{x:.3g} s: %{y:,}", **look)
