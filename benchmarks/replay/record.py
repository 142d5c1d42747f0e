"""Record the replay's table by running trials on a GPU."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.replay.table import Table, cell, settings
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.rollout.settings import engine_settings
from trainer.specs.phases import BATCHING_KEYS, ENGINE_PHASES
from trainer.system.files import replace_file
from tuner.estimate.memory.correction import CorrectedMemory
from tuner.estimate.memory.model import MemoryModel, PhaseMemory
from tuner.records import Knobs
from tuner.search.runner import Pool
from tuner.space.space import Space
from tuner.trials.protocol import TrialRequest

#: A setting is run only if it is estimated to leave this fraction of the GPU free.
MARGIN = 0.02


def record(table: Table, file: Path, pool: Pool) -> None:
    """Measure every setting with no headroom withheld. Its required memory decides later whether it fits."""
    space, gpu_gib = table.space(), table.hardware.card_gib or math.inf
    model = MemoryModel(space.ranges.shapes, gpu_gib)
    rehearsal = Rehearsal(
        random_weights=True,
        emulate=space.ranges.emulated,
        gpu_memory_gib=table.hardware.card_gib,
        lengths=Lengths.typical(table.job),
    )
    knobs, engine = space.own, None
    measured: list[tuple[str, PhaseMemory, float]] = []
    while pending := dict(_pending(table, space, model, CorrectedMemory(measured), knobs)):
        for setting in pending.values():
            knobs = knobs | setting
        config, began = space.config(knobs), time.monotonic()
        request = TrialRequest(kind="trial", config=config, rehearsal=rehearsal, phases=tuple(pending))
        outcome = pool.run(request, file.with_suffix(".log"))
        if outcome.status not in ("ok", "oom"):
            raise SystemExit(f"{outcome.status} in {outcome.failed_phase}: {outcome.cause}")
        for phase, result in (outcome.steps[0] if outcome.steps else {}).items():
            table.results[cell(space, phase, knobs)] = result
            if result.need_gib is not None:
                measured.append((phase, model.phase(config, phase), result.need_gib))
        if outcome.status == "oom":
            for phase in [outcome.failed_phase] if outcome.failed_phase in BATCHING_KEYS else ENGINE_PHASES:
                table.results[cell(space, phase or "", knobs)] = None
            knobs = space.own
        if engine != engine_settings(config):
            table.starts.append(outcome.start_seconds)
        engine = engine_settings(config) if outcome.status == "ok" else None
        table.wall_seconds += max(0.0, time.monotonic() - began - outcome.start_seconds)
        replace_file(file, table.model_dump_json(indent=1))
        print(f"{len(table.results)} cells after {table.wall_seconds + sum(table.starts):.0f} s", flush=True)
    replace_file(file, table.model_dump_json(indent=1))


def _pending(
    table: Table, space: Space, model: MemoryModel, corrected: CorrectedMemory, knobs: Knobs
) -> Iterator[tuple[str, Knobs]]:
    """For each phase, its next setting that is not in the table. An OOM would cost a restart."""
    for phase in space.phases:
        for setting in settings(space, phase):
            name, config = cell(space, phase, knobs | setting), space.config(knobs | setting)
            if name in table.results:
                continue
            affected = ENGINE_PHASES if phase in ENGINE_PHASES else [phase]
            need = max(corrected.predict(each, model.phase(config, each))[0] for each in affected)
            starved = phase in ENGINE_PHASES and model.engine_problem(config)
            if not starved and need <= model.gpu_gib * (1 - MARGIN):
                yield phase, setting
                break
            table.results[name] = None
            table.estimated.append(name)
