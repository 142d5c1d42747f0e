"""The change that makes a job fit at the least cost in speed. None of them changes what is trained."""

import math
from collections.abc import Iterator
from typing import Any

from trainer.config.rules import longest_sequence, problems, shape_problems
from trainer.config.schema import Config
from trainer.specs.phases import Phase
from tuner.estimate.memory.model import MemoryModel
from tuner.space.declaration import Knob, Memory, Slowdown
from tuner.space.knobs import DECLARED, KEYS, KNOBS, LEARNERS, memory_savers
from tuner.space.savings import UTILIZATIONS

Changes = dict[str, Any]

_UTILIZATION = KEYS[Phase.GEN, "gpu_memory_utilization"]
#: Among equal savings, those of the model that runs least come first.
_ROLES = ("reward_model", "ref", "critic", "actor")
_KINDS = [knob.kind for knob in DECLARED]


def cheapest_fix(
    model: MemoryModel, config: Config, usable_gib: float, host_gib: float = math.inf
) -> Changes | None:
    """The keys to change: none if the job fits as it is, and None if nothing makes it fit.

    It takes ever costlier savings until the job fits. Then it undoes, costliest first, all that it can spare.
    """

    def excess(changes: Changes) -> tuple[float, ...]:
        changed = config.with_values(changes)
        if problems(changed) or shape_problems(changed, model.shapes):
            return (math.inf,)
        on_gpu = sum(max(0.0, phase.need_gib - usable_gib) for phase in model.phases(changed).values())
        on_host = max(0.0, model.host_gib(changed) - host_gib) if host_gib < math.inf else 0.0
        return bool(model.engine_problem(changed)), on_gpu + on_host

    changes: Changes = {}
    taken: list[tuple[str, Any]] = []
    left = excess(changes)
    for step in savings_in_order(model, config):
        if not any(left):
            break
        is_new = any(value != config.value(key) for key, value in step.items())
        if is_new and (after := excess(changes | step)) <= left:
            changes, left = changes | step, after
            taken += step.items()
    if any(left):
        return None
    for key in dict.fromkeys(key for key, _ in reversed(taken)):
        milder = [config.value(key), *(value for other, value in taken if other == key)]
        changes[key] = next(value for value in milder if not any(excess(changes | {key: value})))
    return {key: value for key, value in changes.items() if value != config.value(key)}


def savings_in_order(model: MemoryModel, config: Config) -> Iterator[Changes]:
    """Every change that can save memory, from those that cost next to no time to those that cost most."""
    if model.engine_problem(config):  # the engine has too little, so its steps start from enough
        configs = (config.with_values({_UTILIZATION: value}) for value in UTILIZATIONS)
        enough = next((each for each in configs if not model.engine_problem(each)), None)
        config = enough or config.with_values({_UTILIZATION: UTILIZATIONS[-1]})
        yield {_UTILIZATION: config.value(_UTILIZATION)}
    steps = [
        (_slowdown(knob, memory, declared, value), knob, value)
        for knob, memory, declared in memory_savers(config)
        for value in knob.leaner_values(config)
    ]
    steps.sort(key=lambda step: _rank(*step))
    for _, knob, value in steps:
        if knob.kind != "ulysses":
            yield {knob.key: value}
        elif limits := _split_token_limits(config, knob, value):
            yield {knob.key: value} | limits
        if knob.kind == "tensor_model_parallel_size":  # smaller weights let the engine start with less
            yield from ({_UTILIZATION: each} for each in KNOBS[_UTILIZATION].leaner_values(config))


def _slowdown(knob: Knob, memory: Memory, declared: Slowdown, value: Any) -> Slowdown:
    """What this very step costs. A frozen model is cheap to offload, since it is never copied back."""
    if memory.while_idle and knob.role not in LEARNERS:
        return Slowdown.FROZEN_MODEL_OFFLOAD
    return Slowdown.UNDERUSED_GPU if 0 < value < memory.ample else declared


def _rank(slowdown: Slowdown, knob: Knob, value: Any) -> tuple[int, ...]:
    """Where a step goes in the order. Every model tries a small Ulysses group before any tries a larger."""
    group = value if knob.kind == "ulysses" else 0
    return slowdown, _KINDS.index(knob.kind), group, _ROLES.index(knob.role)


def _split_token_limits(config: Config, ulysses: Knob, size: int) -> Changes:
    """Ulysses saves nothing itself, but lets its model's token limits fall below one sequence."""
    tokens = math.ceil(longest_sequence(config, ulysses.role)[0] / size)
    return {
        knob.key: tokens
        for knob, _, _ in memory_savers(config)
        if (knob.kind, knob.role) == ("limit", ulysses.role) and config.value(KEYS[knob.owner, "dynamic"])
    }
