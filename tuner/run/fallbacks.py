"""The step-down: leaner settings for a run whose phase has run out of memory. None changes the maths."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from trainer.config.roles import engine_spec, roles
from trainer.config.schema import Config
from trainer.specs.phases import ENGINE_PHASES, PHASE_ROLE, Phase, RoleName
from tuner.space.declaration import Knob, Memory, Slowdown, Value
from tuner.space.knobs import DECLARED, KEYS, memory_savers
from tuner.space.savings import UTILIZATION_STEP

Changes = dict[str, Any]

_ENGINE_PHASES = (*ENGINE_PHASES, Phase.TESTING)
_UTILIZATION = KEYS[Phase.GEN, "gpu_memory_utilization"]
_HIGHEST_UTILIZATION = 0.9


def step_down(config: Config, phase: str, message: str) -> Changes | None:
    """The keys to change after an OOM with this message in this phase, or None if nothing is left to try."""
    for level in _fallback_levels(config, phase, message.lower()):
        if changes := {key: value for key, value in level.items() if config.value(key) != value}:
            return changes
    return None


def _fallback_levels(config: Config, phase: str, message: str) -> Iterator[Changes]:
    """The savings that help this phase, cheapest first. Those of one model that cost the same are a level.

    Idle models are offloaded all at once, since that does not slow the phase itself.
    """
    engine = engine_spec(config)
    if any(sign in message for sign in engine.too_small_messages):
        present = config.value(_UTILIZATION)
        yield {_UTILIZATION: max(present, min(round(present + UTILIZATION_STEP, 2), _HIGHEST_UTILIZATION))}
        return
    names_engine = any(sign in message for sign in ("gpu_memory_utilization", *engine.not_free_messages))
    job = {knob.key: config.value(knob.key) for knob in DECLARED}
    levels: dict[tuple[Slowdown, RoleName | None], Changes] = defaultdict(dict)
    for knob, memory, slowdown in memory_savers(config):
        if _helps(config, knob, memory, phase) or (names_engine and knob.owner == Phase.GEN):
            level = levels[slowdown, None if memory.while_idle else knob.role]
            if knob.active(level, job) and (value := _fallback(config, knob, memory, phase)) is not None:
                level[knob.key] = value
    yield from levels.values()


def _helps(config: Config, knob: Knob, memory: Memory, phase: str) -> bool:
    """Whether the knob lowers the memory of this phase, which may be one outside the step."""
    if knob.owner == Phase.GEN:
        return phase in _ENGINE_PHASES
    if knob.phases is not None:
        return phase in knob.phases
    running = PHASE_ROLE.get(phase)
    if memory.while_idle:
        return knob.role != running or phase in _ENGINE_PHASES
    return knob.role == running or running not in roles(config)


def _fallback(config: Config, knob: Knob, memory: Memory, phase: str) -> Value:
    if callable(memory.after_oom):
        return memory.after_oom(config, knob, phase)
    values: list[Value] = knob.leaner_values(config) if memory.after_oom else []
    return values[0] if values else None
