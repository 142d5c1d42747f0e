"""A job's estimated memory against a machine, as data and as text."""

import math
from dataclasses import dataclass
from typing import Any, Self

from trainer.config.schema import Config
from trainer.pretrained.checks import checked_shapes
from tuner.estimate.advice import cheapest_fix
from tuner.estimate.memory.model import MemoryModel, PhaseMemory
from tuner.space.definition import HEADROOM


@dataclass(frozen=True)
class Machine:
    """The memory that a job is planned for."""

    gpu_gib: float  # on CPU, what one rank may use
    origin: str  # where that figure comes from
    host_gib: float | None = None  # None: another machine, whose host is not checked

    @property
    def usable_gib(self) -> float:
        return self.gpu_gib * (1 - HEADROOM)


@dataclass(frozen=True)
class Plan:
    """What ``tuner plan`` reports: each phase's estimated memory, and what to change if it does not fit."""

    config: Config
    machine: Machine
    phases: dict[str, PhaseMemory]
    host_gib: float
    kv_tokens: int
    obstacles: list[str]  # why it does not fit
    fix: dict[str, Any] | None
    fixed_gpu_gib: float | None = None
    fixed_host_gib: float | None = None

    @classmethod
    def of(cls, config: Config, machine: Machine) -> Self:
        """Estimate the job's memory, and look for a fix if the machine has too little."""
        model, usable = MemoryModel(checked_shapes(config), machine.gpu_gib), machine.usable_gib
        phases, host, host_limit = model.phases(config), model.host_gib(config), machine.host_gib or math.inf
        name, peak = _fullest(phases)
        obstacles = [f"{name} needs {peak.need_gib:.1f} GiB ({peak.moment})."] * (peak.need_gib > usable)
        if problem := model.engine_problem(config):
            obstacles.append(problem)
        if host > host_limit:
            obstacles.append(f"The ranks need {host:.1f} GiB of host memory, and there are {host_limit:.1f}.")
        fix = cheapest_fix(model, config, usable, host_limit) if obstacles else None
        estimates = (config, machine, phases, host, model.kv_tokens(config), obstacles, fix)
        if not fix:
            return cls(*estimates)
        fixed = config.with_values(fix)
        return cls(*estimates, _fullest(model.phases(fixed))[1].need_gib, model.host_gib(fixed))

    def as_json(self) -> dict[str, Any]:
        phases = {
            name: {
                "peak_gib": round(phase.need_gib, 3),
                "fits": phase.need_gib <= self.machine.usable_gib,
                "moment": phase.moment,
                "parts_gib": {part: round(gib, 3) for part, gib in phase.parts.items()},
            }
            for name, phase in self.phases.items()
        }
        return {
            "fits": not self.obstacles,
            "basis": "estimated",
            "phases": phases,
            "card_gib": round(self.machine.gpu_gib, 3),
            "card_origin": self.machine.origin,
            "usable_gib": round(self.machine.usable_gib, 3),
            "host_gib": round(self.host_gib, 3),
            "kv_tokens": self.kv_tokens,
            "obstacles": self.obstacles,
            "fix": self.fix,
        }

    def as_text(self) -> str:
        return "\n\n".join("\n".join(lines) for lines in (self._heading(), self._table(), self._verdict()))

    def _heading(self) -> list[str]:
        config, machine, ranks = self.config, self.machine, self.config.world_size
        unit = "GPU" if config.trainer.device == "cuda" else "CPU rank"
        return [
            f"{config.actor_rollout_ref.model.path} on {ranks} {unit}{'s' * (ranks > 1)} "
            f"of {machine.gpu_gib:.1f} GiB ({machine.origin})",
            f"Estimated GiB on one {unit} at each phase's peak, with every sequence at its maximum length:",
        ]

    def _table(self) -> list[str]:
        first = next(iter(self.phases.values()))
        parts = [part for part in first.parts if any(phase.parts[part] for phase in self.phases.values())]
        rows = [["phase", *parts, "total", ""]]
        for name, phase in self.phases.items():
            cells = [f"{phase.parts[part]:.1f}" if phase.parts[part] else "-" for part in parts]
            over = "over" if phase.need_gib > self.machine.usable_gib else ""
            rows.append([name, *cells, f"{phase.need_gib:.1f}", over])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        ]

    def _verdict(self) -> list[str]:
        machine, sequences = self.machine, self.kv_tokens // self.config.max_sequence_length
        there = f"of {machine.host_gib:.1f}" if machine.host_gib else "(not checked)"
        lines = [
            f"Host memory: {self.host_gib:.1f} GiB per node {there}.",
            f"KV cache: {self.kv_tokens:,} tokens per engine, or {sequences:,} full sequences.",
            "",
        ]
        usable = f"{machine.usable_gib:.1f} GiB that {HEADROOM:.0%} headroom leaves"
        if not self.obstacles:
            name, peak = _fullest(self.phases)
            return [*lines, f"Fits: the fullest phase, {name}, needs {peak.need_gib:.1f} of the {usable}."]
        lines += [f"Does not fit in the {usable}:", *(f"  {obstacle}" for obstacle in self.obstacles), ""]
        if not self.fix:
            return [
                *lines,
                "No setting makes it fit. It needs more memory, a smaller model or shorter sequences.",
            ]
        return [
            *lines,
            f"The cheapest change that fits ({self.fixed_gpu_gib:.1f} GiB, "
            f"and {self.fixed_host_gib:.1f} on the host):",
            *(f"  {key}={str(value).lower()}" for key, value in self.fix.items()),
        ]


def _fullest(phases: dict[str, PhaseMemory]) -> tuple[str, PhaseMemory]:
    return max(phases.items(), key=lambda item: item[1].need_gib)
