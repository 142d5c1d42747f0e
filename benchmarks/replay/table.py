"""Each phase's time and memory over a grid of its settings."""

import math
import statistics
from collections import defaultdict
from itertools import product

from pydantic import BaseModel

from trainer.config.rehearsal import Lengths
from trainer.config.schema import Config
from trainer.pretrained.checks import checked_shapes
from trainer.specs.phases import BATCHING_KEYS, ENGINE_PHASES, UPDATES, Phase
from tuner.estimate.memory.model import MemoryModel
from tuner.records import Hardware, Knobs
from tuner.space.definition import Choice, Definition
from tuner.space.knobs import KEYS
from tuner.space.ranges import Ranges
from tuner.space.space import Space
from tuner.trials.protocol import PhaseResult


class Table(BaseModel):
    """The recorded result of every setting of every phase, for one job on one GPU."""

    job: Config
    hardware: Hardware
    shares: list[float]  # the values of gpu_memory_utilization
    results: dict[str, PhaseResult | None] = {}  # None: it does not fit the GPU
    estimated: list[str] = []  # of those that do not fit: judged by the corrected memory model, not run
    starts: list[float] = []
    wall_seconds: float = 0.0  # of all requests, less their starts

    def space(self) -> Space:
        choices: dict[str, Choice] = {KEYS[Phase.GEN, "gpu_memory_utilization"]: tuple(self.shares)}
        for phase in BATCHING_KEYS:
            grid = (2048, 4096, 8192, 12288, 16384, 32768) if phase in UPDATES else (2048, 8192, 32768, 65536)
            choices[KEYS[phase, "limit"]] = grid
        for phase in UPDATES:
            choices |= {KEYS[phase, "checkpointing"]: (False, True), KEYS[phase, "share"]: (0.0, 1.0)}
        shapes = checked_shapes(self.job)
        return Space(Definition("replay", choices=choices), Ranges(self.job, shapes, self.job.world_size > 1))


def cell(space: Space, phase: str, knobs: Knobs) -> str:
    """The key of a phase's setting in the table."""
    return " ".join([phase, *(f"{key}={value}" for key, value in space.inputs(phase, knobs))])


def settings(space: Space, phase: str) -> list[Knobs]:
    """Each distinct setting of a phase, as the keys that it chooses. The job's own comes first."""
    keys = space.owned(Phase.GEN if phase in ENGINE_PHASES else phase)
    combinations = product(*(space.values[key] for key in keys))
    grid = [space.own | dict(zip(keys, values, strict=True)) for values in combinations]
    cells = {cell(space, phase, knobs): knobs for knobs in [space.own, *grid]}
    return [{key: knobs[key] for key in keys} for knobs in cells.values()]


def pool_generation(table: Table, space: Space) -> Table:
    """Return a copy of the table in which engine settings that differ only by noise have the same time.

    Each setting is timed once, so the luckiest would otherwise be the best. Settings that do the same work
    get their median time, and so do two settings if the one with the smaller cache measured faster.
    """
    model = MemoryModel(space.ranges.shapes, table.hardware.card_gib or math.inf)
    batch = Lengths.typical(space.job).tokens / space.job.world_size  # a larger cache stays empty
    pooled, alike = table.model_copy(deep=True), defaultdict(list)
    engines = (space.own | setting for setting in settings(space, Phase.GEN))
    for knobs in sorted(engines, key=lambda knobs: model.kv_tokens(space.config(knobs))):
        if result := pooled.results[cell(space, Phase.GEN, knobs)]:
            alike[min(batch, model.kv_tokens(space.config(knobs)))].append(result)
    groups: list[list[PhaseResult]] = []
    for group in alike.values():
        while groups and _median_seconds(groups[-1]) < _median_seconds(group):
            group.extend(groups.pop())
        groups.append(group)
    for group in groups:
        seconds = _median_seconds(group)
        for result in group:
            result.seconds = seconds
    return pooled


def _median_seconds(results: list[PhaseResult]) -> float:
    return statistics.median(result.seconds for result in results)
