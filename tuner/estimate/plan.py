"""A job's estimated memory and time on a machine, and the fastest settings that fit it."""

import math
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, Self

from trainer.config.defaults import FOLLOWS
from trainer.config.keys import lineage
from trainer.config.rehearsal import Lengths
from trainer.config.roles import phases, roles, round_size
from trainer.config.schema import Config
from trainer.pretrained.checks import checked_shapes
from trainer.specs.phases import BATCHING_KEYS, Phase
from tuner.estimate.advice import Changes
from tuner.estimate.memory.model import MemoryModel, PhaseMemory
from tuner.estimate.plan_advice import Advisor
from tuner.estimate.time.model import TimeModel
from tuner.estimate.time.rates import Links, Rates, rates_of
from tuner.estimate.time.work import PhaseTime
from tuner.space.definition import HEADROOM
from tuner.space.knobs import KNOBS

#: A KV cache is starved if generation takes this many times as long as it would with all the room it wants.
STARVED = 1.1
#: A phase leaves memory unused if this fraction of the usable memory stays free.
UNUSED = 0.2
#: Lengths are drawn for at most so many prompts. A larger batch repeats them.
DRAWN_PROMPTS = 4096


@dataclass(frozen=True)
class Machine:
    """The hardware that a job is planned for."""

    gpu_gib: float  # on CPU, what one rank may use
    origin: str  # where that figure comes from
    host_gib: float | None = None  # of a node. None: another machine, whose host is not checked
    gpu_name: str | None = None
    links: Links = field(default_factory=Links)

    @property
    def usable_gib(self) -> float:
        return self.gpu_gib * (1 - HEADROOM)


@dataclass(frozen=True)
class ConfigEstimate:
    """What the models say of one config."""

    memory: dict[str, PhaseMemory]
    times: dict[str, PhaseTime]
    host_gib: float
    kv_tokens: int

    @classmethod
    def of(cls, config: Config, memory: MemoryModel, time: TimeModel) -> Self:
        return cls(
            memory.phases(config), time.phases(config), memory.host_gib(config), memory.kv_tokens(config)
        )

    @property
    def fullest(self) -> tuple[str, PhaseMemory]:
        return max(self.memory.items(), key=lambda item: item[1].need_gib)

    @property
    def step_seconds(self) -> float:
        return sum(time.seconds for time in self.times.values())


@dataclass(frozen=True)
class Plan:
    """What ``tuner plan`` reports: each phase's estimated memory and time, and what to change."""

    config: Config
    machine: Machine
    rates: Rates
    lengths: Lengths  # that the times are for
    own: ConfigEstimate
    obstacles: list[str]  # why it does not fit
    remarks: list[str]  # what slows it down
    #: The changes that make it fastest, and the estimate with them. Both are None if nothing fits.
    changes: Changes | None
    advised: ConfigEstimate | None

    @classmethod
    def of(cls, config: Config, machine: Machine, references: Set[str] = frozenset()) -> Self:
        """Estimate the job, and look for the fastest settings that fit the machine.

        ``references`` are the keys and sections that the user wrote as a ``${...}``.
        """
        shapes, lengths = checked_shapes(config), _assumed_lengths(config)
        rates = rates_of(config.trainer.device, machine.gpu_name, machine.links)
        memory, time = (
            MemoryModel(shapes, machine.gpu_gib),
            TimeModel(shapes, lengths, rates, machine.gpu_gib),
        )
        own = ConfigEstimate.of(config, memory, time)
        changes = Advisor(config, memory, time, machine.usable_gib, machine.host_gib or math.inf).fastest()
        advised = None if changes is None else ConfigEstimate.of(config.with_values(changes), memory, time)
        changes = changes and changes | _held(config, changes, references)
        obstacles = _obstacles(own, machine, memory.engine_problem(config))
        remarks = _starved_cache(config, own, time)
        if advised and not obstacles:
            remarks += _unused_memory(own, advised, machine.usable_gib)
        return cls(config, machine, rates, lengths, own, obstacles, remarks, changes, advised)

    def as_json(self) -> dict[str, Any]:
        own, machine = self.own, self.machine
        return {
            "fits": not self.obstacles,
            "basis": "estimated",
            "phases": {name: self._phase_json(name) for name in own.memory},
            "card_gib": round(machine.gpu_gib, 3),
            "card_origin": machine.origin,
            "usable_gib": round(machine.usable_gib, 3),
            "host_gib": round(own.host_gib, 3),
            "host_limit_gib": machine.host_gib and round(machine.host_gib, 3),
            "kv_tokens": own.kv_tokens,
            "step_seconds": _seconds(own.step_seconds),
            "rates_of": self.rates.name,
            "obstacles": self.obstacles,
            "remarks": self.remarks,
            "fix": self.changes if self.obstacles else None,
            "advice": self.advised
            and {
                "changes": self.changes,
                "step_seconds": _seconds(self.advised.step_seconds),
                "peak_gib": round(self.advised.fullest[1].need_gib, 3),
                "host_gib": round(self.advised.host_gib, 3),
                "kv_tokens": self.advised.kv_tokens,
            },
        }

    def _phase_json(self, name: str) -> dict[str, Any]:
        memory, time = self.own.memory[name], self.own.times[name]
        return {
            "peak_gib": round(memory.need_gib, 3),
            "fits": memory.need_gib <= self.machine.usable_gib,
            "moment": memory.moment,
            "parts_gib": {part: round(gib, 3) for part, gib in memory.parts.items()},
            "seconds": _seconds(time.seconds),
            "parts_seconds": {part: _seconds(seconds) for part, seconds in time.parts.items()},
        }


def _assumed_lengths(config: Config) -> Lengths:
    """Typical lengths. The rounds of dynamic sampling shrink with the batch, so that their number stays."""
    batch = config.data.train_batch_size
    drawn = min(batch, DRAWN_PROMPTS)
    sizes = {
        "data.train_batch_size": drawn,
        "data.gen_batch_size": math.ceil(round_size(config) * drawn / batch),
    }
    return Lengths.typical(config.with_values(sizes))


def _held(config: Config, changes: Changes, references: Set[str]) -> Changes:
    """The knobs that would follow a changed one, by default or by reference, at their present values."""
    before, order, built = [config.value(key) for key in changes], phases(config), roles(config)
    follows = FOLLOWS | {BATCHING_KEYS[Phase.VALUES].dynamic: BATCHING_KEYS[Phase.UPDATE_CRITIC].dynamic}
    return {
        key: config.value(key)
        for key, knob in KNOBS.items()
        if key not in changes and knob.role in built and (knob.phases is None or knob.owner in order)
        if follows.get(key) in changes or (references & set(lineage(key)) and config.value(key) in before)
    }


def _seconds(seconds: float) -> float | None:
    """JSON has no infinity, so the time of what cannot run is null."""
    return round(seconds, 3) if math.isfinite(seconds) else None


def _obstacles(own: ConfigEstimate, machine: Machine, engine_problem: str | None) -> list[str]:
    (name, peak), host = own.fullest, machine.host_gib
    found = [f"{name} needs {peak.need_gib:.1f} GiB ({peak.moment})."] * (peak.need_gib > machine.usable_gib)
    if engine_problem:
        found.append(engine_problem)
    if host and own.host_gib > host:
        found.append(f"A node's ranks need {own.host_gib:.1f} GiB of host memory, and it has {host:.1f}.")
    return found


def _starved_cache(config: Config, own: ConfigEstimate, time: TimeModel) -> list[str]:
    if not math.isfinite(own.times[Phase.GEN].seconds):
        return []
    generation = time.generation(config)
    if (slowdown := generation.seconds / generation.unlimited_cache_seconds) < STARVED:
        return []
    return [
        f"The KV cache is starved: generation takes {slowdown - 1:.0%} longer than it would if no sequence "
        "had to wait for room."
    ]


def _unused_memory(own: ConfigEstimate, advised: ConfigEstimate, usable_gib: float) -> list[str]:
    """The phases that could go faster on memory that they leave free, or else that none can use it."""
    free = {name: usable_gib - phase.need_gib for name, phase in own.memory.items()}
    roomy = [name for name, gib in free.items() if gib > UNUSED * usable_gib]
    wasteful = [
        f"{name} ({free[name]:.1f} GiB)"
        for name in roomy
        if advised.memory[name].need_gib > own.memory[name].need_gib
        and own.times[name].seconds - advised.times[name].seconds > 0.01 * own.step_seconds
    ]
    if wasteful:
        return [f"Memory is left unused that would speed up {', '.join(wasteful)}."]
    if len(roomy) == len(free):
        return [
            f"Every phase leaves at least {min(free.values()):.1f} GiB unused, which a larger job could take."
        ]
    return []
