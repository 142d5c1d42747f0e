"""Each phase's time and memory over a grid of its settings."""

import math
import statistics
from collections import defaultdict

from pydantic import BaseModel

from trainer.config.rehearsal import Lengths
from trainer.config.roles import BATCHING_KEYS, UPDATES
from trainer.config.rules import checked_shapes
from trainer.config.schema import Config
from tuner.estimate.memory import MemoryModel
from tuner.records import Hardware, Knobs
from tuner.search.costs import Costs
from tuner.search.evidence import Evidence, Limits
from tuner.search.settings import merged
from tuner.space.definition import Choice, Definition
from tuner.space.knobs import ENGINE_PHASES, KEYS
from tuner.space.ranges import Ranges
from tuner.space.space import Space
from tuner.trials.protocol import PhaseResult


class Table(BaseModel):
    job: Config
    hardware: Hardware
    shares: list[float]  # of the card, for the engine
    results: dict[str, PhaseResult | None] = {}  # None: it does not fit the card
    estimated: list[str] = []  # of those that do not fit: judged by the corrected memory model, not run
    starts: list[float] = []
    wall_seconds: float = 0.0  # of all requests, less their starts

    def space(self) -> Space:
        choices: dict[str, Choice] = {KEYS["gen", "gpu_memory_utilization"]: tuple(self.shares)}
        for phase in BATCHING_KEYS:
            grid = (2048, 4096, 8192, 12288, 16384, 32768) if phase in UPDATES else (2048, 8192, 32768, 65536)
            choices[KEYS[phase, "limit"]] = grid
        for phase in UPDATES:
            choices |= {KEYS[phase, "checkpointing"]: (False, True), KEYS[phase, "share"]: (0.0, 1.0)}
        shapes = checked_shapes(self.job)
        return Space(Definition("replay", choices=choices), Ranges(self.job, shapes, self.job.world_size > 1))


def cell(space: Space, phase: str, knobs: Knobs) -> str:
    return " ".join([phase, *(f"{key}={value}" for key, value in space.inputs(phase, knobs))])


def settings(space: Space, phase: str) -> list[Knobs]:
    """Each distinct setting of a phase, as the keys that it chooses. The job's own comes first."""
    keys = space.owned("gen" if phase in ENGINE_PHASES else phase)
    grid = merged([space.own], *([{key: value} for value in space.values[key]] for key in keys))
    cells = {cell(space, phase, knobs): knobs for knobs in [space.own, *grid]}
    return [{key: knobs[key] for key in keys} for knobs in cells.values()]


def pool_generation(table: Table, space: Space) -> Table:
    """Generation is too noisy to rank engines by one time each: the luckiest would be the best.

    Engines that do the same work share their median, and so do two whose smaller cache measured faster.
    """
    model = MemoryModel(space.ranges.shapes, table.hardware.card_gib or math.inf)
    costs = Costs(Evidence(space, model, Limits(math.inf)), Lengths.typical(space.job))
    pooled, alike = table.model_copy(deep=True), defaultdict(list)
    engines = (space.own | setting for setting in settings(space, "gen"))
    for knobs in sorted(engines, key=lambda knobs: model.kv_tokens(space.config(knobs))):
        if result := pooled.results[cell(space, "gen", knobs)]:
            alike[costs.generation(knobs)].append(result)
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
