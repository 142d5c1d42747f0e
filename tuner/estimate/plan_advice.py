"""The fastest settings that fit, by the models of time and memory alone. None changes what is trained."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from trainer.config.roles import engine_ranks, phases
from trainer.config.rules import problems, shape_problems
from trainer.config.schema import Config
from trainer.specs.phases import BATCHING_KEYS, UPDATES, Phase
from tuner.estimate.advice import Changes, cheapest_fix
from tuner.estimate.memory.model import MemoryModel
from tuner.estimate.time.model import TimeModel
from tuner.space.knobs import GRIDS, KEYS, KNOBS, LEARNERS
from tuner.space.ranges import Ranges

#: A change is advised only if it saves this fraction of the step, or if the job needs it to fit.
SMALLEST_GAIN = 0.005
#: The kinds of knob that are chosen together with a size or a layout. Any other is tried alone.
_TUNED_KINDS = {
    *("dynamic", "limit", "size", "checkpointing", "share", "param_offload", "optimizer_offload"),
    *("offload_policy", "gpu_memory_utilization", "max_num_seqs", "tensor_model_parallel_size"),
}
#: These mainly trade the host's time, which no published rate tells, so they are left to the search.
_UNADVISED_KINDS = {"decode_burst", "max_num_batched_tokens"}


class Advisor:
    """Looks for one job's fastest settings. Phases share only their offload, so each is tuned by itself."""

    def __init__(
        self, job: Config, memory: MemoryModel, time: TimeModel, usable_gib: float, host_gib: float = math.inf
    ) -> None:
        self._job, self._memory, self._time = job, memory, time
        self._usable, self._host, self._phases = usable_gib, host_gib, phases(job)
        self._ranges = Ranges(job, memory.shapes)
        self._configs = lru_cache(maxsize=256)(lambda items: job.with_values(dict(items)))

    def fastest(self) -> Changes | None:
        """The keys to change: none if the job is as fast as it can be, and None if nothing makes it fit."""
        candidates = [self._tuned(offload) for offload in self._offloads() if self._leaves_room(offload)]
        if not (fitting := [each for each in ({}, *candidates) if self._fits(each)]):
            if (fix := cheapest_fix(self._memory, self._job, self._usable, self._host)) is None:
                return None
            fitting = [each for each in (fix, self._tuned(fix)) if self._fits(each)]
        changes = self._without_idle_changes(self._with_single_changes(min(fitting, key=self._seconds)))
        as_fast = {} in fitting and self._seconds({}) <= self._seconds(changes) * (1 + SMALLEST_GAIN)
        return {} if as_fast else changes

    def _offloads(self) -> Iterator[Changes]:
        """Offload nothing, then the frozen models, then optimizer state too, and then all weights."""
        kinds = ("param_offload", "optimizer_offload", "offload_policy")
        knobs = [knob for key, knob in KNOBS.items() if knob.kind in kinds and self._values(key)]
        frozen = {knob.key for knob in knobs if knob.kind == "param_offload" and knob.role not in LEARNERS}
        states = frozen | {knob.key for knob in knobs if knob.kind == "optimizer_offload"}
        weights = states | {knob.key for knob in knobs if knob.kind == "param_offload"}
        for offloaded in dict.fromkeys(map(frozenset, ((), frozen, states, weights))):
            yield {knob.key: knob.key in offloaded for knob in knobs}

    def _leaves_room(self, offload: Changes) -> bool:
        """Whether the weights and the optimizer state alone fit in every phase."""
        held = (phase.parts for phase in self._memory.phases(self._config(offload)).values())
        return all(parts["weights"] + parts["optimizer"] < self._usable for parts in held)

    def _tuned(self, changes: Changes) -> Changes:
        """Add each phase's fastest setting that fits beside these changes."""
        tuned = dict(changes)
        for phase in self._phases:
            settings = self._engines(changes) if phase == Phase.GEN else self._passes(changes, phase)
            tuned |= min(settings, key=lambda each: self._seconds(changes | each, [phase]), default={})
        return tuned

    def _engines(self, changes: Changes) -> Iterator[Changes]:
        """At each tensor-parallel size, the largest cache that fits, with room for the sequences in it."""
        kinds = ("tensor_model_parallel_size", "max_num_seqs", "gpu_memory_utilization")
        parallel, sequences, utilization = (KEYS[Phase.GEN, kind] for kind in kinds)
        lengths = self._time.lengths
        for ranks in self._values(parallel) or [self._job.value(parallel)]:
            setting = self._largest(changes, {parallel: ranks}, utilization, Phase.GEN)
            if setting and not self._memory.engine_problem(config := self._config(changes | setting)):
                held = self._memory.kv_tokens(config) * len(lengths.responses) / sum(lengths.responses)
                sizes = self._values(sequences, config) or [self._job.value(sequences)]
                setting[sequences] = next((size for size in sizes if size >= held), sizes[-1])
                if setting := self._largest(changes, setting, utilization, Phase.GEN):
                    yield setting

    def _passes(self, changes: Changes, phase: str) -> Iterator[Changes]:
        """For each amount of recomputation, the largest token limit that fits."""
        if phase not in BATCHING_KEYS or not self._values(limit := KEYS[phase, "limit"]):
            return
        recomputations: list[Changes] = [{}]
        if phase in UPDATES:
            switch, share = KEYS[phase, "checkpointing"], KEYS[phase, "share"]
            recomputations = [{switch: False}, *({switch: True, share: each} for each in self._values(share))]
        for recomputation in recomputations:
            if setting := self._largest(
                changes, {KEYS[phase, "dynamic"]: True} | recomputation, limit, phase
            ):
                yield setting

    def _largest(self, changes: Changes, setting: Changes, key: str, phase: str) -> Changes:
        """The setting with the largest value of the key at which the phase fits. Empty if there is none."""

        def too_large(value: Any) -> bool:
            return (
                self._memory.phase(self._config(changes | setting | {key: value}), phase).need_gib
                > self._usable
            )

        values = self._values(key, self._config(changes | setting))
        fitting = bisect_left(values, True, key=too_large)
        return setting | {key: values[fitting - 1]} if fitting else {}

    def _with_single_changes(self, changes: Changes) -> Changes:
        """Try the other knobs one at a time, and each model's offload by itself."""
        for key, knob in KNOBS.items():
            offloads = knob.kind.endswith("offload") and changes.get(key)
            if knob.kind in _TUNED_KINDS | _UNADVISED_KINDS and not offloads:
                continue
            changed = [phase for phase in self._phases if phase != Phase.GEN or knob.owner == Phase.GEN]
            changed = [phase for phase in changed if phase in (knob.phases or changed)]
            least = self._seconds(changes, changed) if (values := self._values(key)) else 0.0
            for value in (each for each in values if each != changes.get(key, self._job.value(key))):
                if (seconds := self._seconds(changes | {key: value}, changed)) < least and self._fits(
                    changes | {key: value}
                ):
                    changes, least = changes | {key: value}, seconds
        return changes

    def _without_idle_changes(self, changes: Changes) -> Changes:
        """Put the job's own value back wherever that fits and costs next to nothing."""
        changes = {key: value for key, value in changes.items() if value != self._job.value(key)}
        for key in list(changes):
            without = {other: value for other, value in changes.items() if other != key}
            if self._seconds(without) < (1 + SMALLEST_GAIN) * self._seconds(changes) and self._fits(without):
                changes = without
        return changes

    def _values(self, key: str, config: Config | None = None) -> Sequence[Any]:
        """The values that the knob can take in this job, from the smallest. None if it must stay as it is."""
        knob, config = KNOBS[key], config or self._job
        if self._ranges.no_effect(knob) or knob.changes_gradient(self._job):
            return []
        parallel = engine_ranks(config) if knob.owner == Phase.GEN else config.value(knob.group_key)
        return GRIDS[key].values(self._ranges, knob, parallel)

    def _config(self, changes: Changes) -> Config:
        config: Config = self._configs(frozenset(changes.items()))
        return config

    def _seconds(self, changes: Changes, only: Sequence[str] | None = None) -> float:
        config = self._config(changes)
        return sum(self._time.phase(config, phase).seconds for phase in only or self._phases)

    def _fits(self, changes: Changes) -> bool:
        config, memory = self._config(changes), self._memory
        if problems(config) or shape_problems(config, memory.shapes) or memory.engine_problem(config):
            return False
        on_gpu = all(phase.need_gib <= self._usable for phase in memory.phases(config).values())
        return on_gpu and (self._host == math.inf or memory.host_gib(config) <= self._host)
