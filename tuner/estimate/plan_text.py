"""A plan as the text that ``tuner plan`` prints."""

import math
import statistics

from tuner.estimate.plan import ConfigEstimate, Plan
from tuner.space.definition import HEADROOM


def plan_text(plan: Plan) -> str:
    blocks = (
        _heading(plan),
        _memory_table(plan),
        _time_table(plan),
        _totals(plan),
        _verdict(plan),
        _advice(plan),
    )
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _heading(plan: Plan) -> list[str]:
    config, machine, ranks = plan.config, plan.machine, plan.config.world_size
    unit = "GPU" if config.trainer.device == "cuda" else "CPU rank"
    return [
        f"{config.actor_rollout_ref.model.path} on {ranks} {unit}{'s' * (ranks > 1)} "
        f"of {machine.gpu_gib:.1f} GiB ({machine.origin})",
        f"Estimated GiB on one {unit} at each phase's peak, with every sequence at its maximum length:",
    ]


def _memory_table(plan: Plan) -> list[str]:
    phases, usable = plan.own.memory, plan.machine.usable_gib
    last = {name: "over" if phase.need_gib > usable else "" for name, phase in phases.items()}
    return _table({name: phase.parts for name, phase in phases.items()}, "", last)


def _time_table(plan: Plan) -> list[str]:
    rates, lengths = plan.rates, plan.lengths
    source = f"the published peak rates of the {rates.name}{'' if rates.known else ', which is assumed'}"
    if plan.config.trainer.device == "cpu":
        source = "rates that are only a CPU's order of magnitude"
    heading = [
        f"Estimated seconds at {source}. A real step takes longer.",
        f"Lengths are assumed, with medians of {statistics.median(lengths.prompts):.0f} tokens for prompts "
        f"and {statistics.median(lengths.responses):.0f} for responses:",
        "",
    ]
    times = {name: time for name, time in plan.own.times.items() if time.seconds}
    advised = (
        {name: f"{plan.advised.times[name].seconds:.1f}" for name in times}
        if plan.changes and plan.advised
        else {}
    )
    parts = {name: time.parts for name, time in times.items()}
    return heading + _table(parts, "advised" if advised else "", advised)


def _table(phases: dict[str, dict[str, float]], last_title: str, last: dict[str, str]) -> list[str]:
    """A row for each phase, with a column for each part that is not always zero, the total, and one more."""
    parts = [part for part in next(iter(phases.values())) if any(each[part] for each in phases.values())]
    rows = [["phase", *parts, "total", last_title]]
    for name, each in phases.items():
        total = sum(each.values())
        cells = [f"{each[part]:.1f}" if each[part] and math.isfinite(total) else "-" for part in parts]
        rows.append(
            [name, *cells, f"{total:.1f}" if math.isfinite(total) else "cannot run", last.get(name, "")]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]


def _totals(plan: Plan) -> list[str]:
    own, limit = plan.own, plan.machine.host_gib
    host = f"Host memory: a node must have {own.host_gib:.1f} GiB. Give --host-memory to have it checked."
    if limit:
        host = f"Host memory: {own.host_gib:.1f} GiB per node of {limit:.1f}."
    return [host, f"KV cache: {_cache(plan, own)}.", *plan.remarks]


def _cache(plan: Plan, estimate: ConfigEstimate) -> str:
    sequences = estimate.kv_tokens // plan.config.max_sequence_length
    return f"{estimate.kv_tokens:,} tokens per engine, or {sequences:,} full sequence{'s' * (sequences != 1)}"


def _verdict(plan: Plan) -> list[str]:
    usable = f"{plan.machine.usable_gib:.1f} GiB that {HEADROOM:.0%} headroom leaves"
    if plan.obstacles:
        return [f"Does not fit in the {usable}:", *(f"  {obstacle}" for obstacle in plan.obstacles)]
    name, peak = plan.own.fullest
    return [f"Fits: the fullest phase, {name}, needs {peak.need_gib:.1f} of the {usable}."]


def _advice(plan: Plan) -> list[str]:
    own, advised = plan.own, plan.advised
    if advised is None:
        return ["No setting makes it fit. It needs more memory, a smaller model or shorter sequences."]
    if not plan.changes:
        return [f"A step takes {own.step_seconds:.1f} s at these rates, and no other settings look faster."]
    instead = "" if plan.obstacles else f" in place of {own.step_seconds:.1f}"
    return [
        f"The fastest settings that fit take {advised.step_seconds:.1f} s per step{instead}. They need "
        f"{advised.fullest[1].need_gib:.1f} GiB, and {advised.host_gib:.1f} on the host,",
        f"and their KV cache holds {_cache(plan, advised)}:",
        *(f"  {key}={str(value).lower()}" for key, value in plan.changes.items()),
    ]
