"""What is known of a job before any trial: its counted work, its estimated memory and its limits."""

import math
from collections.abc import Callable, Collection
from functools import cache, lru_cache
from typing import NamedTuple, TypeVar

from trainer.config.rehearsal import Lengths
from trainer.specs.phases import PHASE_ROLE, Phase
from tuner.estimate.memory.model import MemoryModel, PhaseMemory
from tuner.estimate.memory.verl import VerlMemoryModel
from tuner.estimate.time.model import TimeModel
from tuner.estimate.time.rates import rates_of
from tuner.records import Hardware, Knobs, Value
from tuner.space.knobs import KEYS, KNOBS
from tuner.space.parameters import Parameters
from tuner.space.space import Inputs, Space

#: The fraction of a host's memory that the workers may plan to fill.
HOST_FRACTION = 0.9
T = TypeVar("T")


@cache
def computed_in(key: str) -> Collection[str]:
    """The phases whose computation a knob changes. Offload between phases changes none."""
    knob = KNOBS[key]
    if knob.phases or knob.only_with or (knob.memory and knob.memory.while_idle):
        return knob.phases or ()
    return [phase for phase, role in PHASE_ROLE.items() if role == knob.role and phase != Phase.GEN]


class Estimate(NamedTuple):
    """One phase under one setting, by the analytic models."""

    inputs: Inputs
    memory: PhaseMemory
    cache_tokens: float  # of the engine: 0 if it cannot start, and infinite in the other phases
    verl_excess_gib: float  # what verl would need beyond the usable memory, if the study tunes for it


class Priors:
    """The analytic models of one study. They are asked thousands of times, so their answers are kept."""

    def __init__(self, space: Space, lengths: Lengths, hardware: Hardware) -> None:
        self.space, self.lengths, self.hardware = space, lengths, hardware
        self.parameters = Parameters(space)
        ranks = space.job.trainer.n_gpus_per_node
        # A trial must fit this machine, where only one of an emulated node's ranks runs.
        self.host_gib = HOST_FRACTION * hardware.host_gib * (ranks if space.ranges.emulated else 1)
        if hardware.target_host_gib:
            self.host_gib = min(self.host_gib, HOST_FRACTION * hardware.target_host_gib)
        self.usable_gib = hardware.usable_gib or self.host_gib / ranks
        self.memory = MemoryModel(space.ranges.shapes, hardware.card_gib or self.usable_gib)
        for_verl = space.definition.settings.tune_for == "verl" and hardware.device == "cuda"
        self.verl = VerlMemoryModel(space.ranges.shapes, self.memory.gpu_gib) if for_verl else None
        rates = rates_of(hardware.device, hardware.name, hardware.links)
        self.time = TimeModel(space.ranges.shapes, lengths, rates, self.memory.gpu_gib)
        #: The searched keys that each phase depends on.
        self.keys = {
            phase: [k for k in space.values if phase in space.phases_of(k)] for phase in space.phases
        }
        dynamic = KEYS[Phase.UPDATE_ACTOR, "dynamic"]  # verl batches the old log-probs by this key too
        if self.verl and dynamic in space.values and Phase.OLD_LOG_PROB in self.keys:
            self.keys[Phase.OLD_LOG_PROB].append(dynamic)
        self.config = self._per_config(space.config)
        self.problems = self._per_config(space.problems)
        self.host_need_gib = self._per_config(lambda knobs: self.memory.host_gib(self.config(knobs)))
        self.estimate = self.per_phase(self._estimate)
        self.parts = self.per_phase(lambda phase, knobs: self.time.phase(self.config(knobs), phase).parts)

    def likely_step_seconds(self) -> float:
        """A step's time under the user's settings: twice what it would take at peak rates."""
        counted = (sum(self.parts(phase, self.space.own).values()) for phase in self.space.phases)
        return 2 * sum(seconds for seconds in counted if seconds < math.inf)

    def per_phase(self, function: Callable[[str, Knobs], T]) -> Callable[[str, Knobs], T]:
        """Cache a function of a phase by the knobs that the phase depends on.

        It sees the user's value of every other knob, so that no answer depends on who asked first.
        """
        known: dict[tuple[str | Value, ...], T] = {}

        def cached(phase: str, knobs: Knobs) -> T:
            if (key := (phase, *map(knobs.get, self.keys[phase]))) not in known:
                relevant = {name: knobs[name] for name in self.keys[phase]}
                known[key] = function(phase, self.space.own | relevant)
            return known[key]

        return cached

    def _per_config(self, function: Callable[[Knobs], T]) -> Callable[[Knobs], T]:
        keys = list(self.space.values)
        cached = lru_cache(maxsize=1024)(lambda values: function(dict(zip(keys, values, strict=True))))
        return lambda knobs: cached(tuple(map(knobs.get, keys)))

    def _estimate(self, phase: str, knobs: Knobs) -> Estimate:
        config, tokens = self.config(knobs), math.inf
        if phase == Phase.GEN:
            tokens = 0 if self.memory.engine_problem(config) else self.memory.kv_tokens(config)
        excess = max(0.0, self.verl.required_gib(config, phase) - self.usable_gib) if self.verl else 0.0
        return Estimate(self.space.inputs(phase, knobs), self.memory.phase(config, phase), tokens, excess)
