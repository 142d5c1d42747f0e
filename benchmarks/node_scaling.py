"""The time that ``tuner plan`` and the search take themselves, for a job of 8 GPUs and one of 512.

Needs no GPU. Exits 1 if a job of 512 GPUs takes more than twice as long as that of 8.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from trainer.config.load import load_job
from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import batching, phases
from trainer.config.schema import Config
from trainer.pretrained.checks import checked_shapes
from trainer.specs.phases import BATCHING_KEYS
from tuner.estimate.memory.model import MemoryModel
from tuner.estimate.plan import Machine, Plan
from tuner.launch.node import NodeReport
from tuner.records import Hardware
from tuner.search.driver import Search
from tuner.search.runner import TrialRunner
from tuner.search.trials import Goal
from tuner.space.definition import load_definition
from tuner.space.ranges import Ranges
from tuner.space.space import Space
from tuner.storage.describe import new_study
from tuner.storage.folder import open_folder
from tuner.trials.protocol import Outcome, PhaseResult, TrialRequest
from tuner.trials.reports import merge

JOB = Path(__file__).with_name("jobs") / "ppo-7b.yaml"
GPU_GIB, TRIALS, REPEATS = 79.0, 10, 3
#: Nodes of 8 GPUs, and the prompts in a batch. The first is the yardstick.
SIZES = ((1, 2048), (64, 2048), (64, 2048 * 64))


class InstantPool:
    """Stands in for the ranks. Its clock stops while it makes up their reports, but not to merge them."""

    def __init__(self, job: Config) -> None:
        self._model = MemoryModel(checked_shapes(job), GPU_GIB)
        self._paused = 0.0

    def clock(self) -> float:
        return time.process_time() - self._paused

    def run(
        self, request: TrialRequest, log: Path, *, fresh: bool = False, on_phase: object = None
    ) -> Outcome:
        json.dumps(request.model_dump(mode="json"))  # as the launcher does, to send it
        began, config = time.process_time(), request.config
        memory, results = self._model.phases(config), {}
        for phase in request.phases or phases(config):
            tokens = batching(config, phase).max_tokens if phase in BATCHING_KEYS else None
            results[phase] = PhaseResult(seconds=1 + 1000 / (tokens or 1000), need_gib=memory[phase].need_gib)
        events = [
            {"event": "phase", "step": 0, "name": name, "result": result.model_dump()}
            for name, result in results.items()
        ]
        events.append({"event": "step", "seconds": sum(result.seconds for result in results.values())})
        report = NodeReport(results=dict.fromkeys(range(8), events), done=True).model_dump_json()
        self._paused += time.process_time() - began
        return merge([NodeReport.model_validate(json.loads(report)) for _ in range(config.trainer.nnodes)])


def load(nodes: int, prompts: int) -> Config:
    sizes = [f"data.train_batch_size={prompts}", f"actor.ppo_mini_batch_size={prompts // 4}"]
    return load_job(JOB, [f"trainer.nnodes={nodes}", *sizes]).config


def plan_seconds(nodes: int, prompts: int) -> float:
    """Load the job and plan it, for GPUs that it fits and for ones that need a search for a fix."""
    began = time.process_time()
    job = load(nodes, prompts)
    for gib in (GPU_GIB, 24.0):
        Plan.of(job, Machine(gib, "assumed"))
    return time.process_time() - began


def search_seconds(nodes: int, prompts: int) -> float:
    """Run a whole search in the default space, with its verification and its files."""
    job, rehearsal, definition = (
        load(nodes, prompts),
        Rehearsal(random_weights=True),
        load_definition("default"),
    )
    hardware = Hardware(
        device="cuda",
        name="No GPU",
        count=job.world_size,
        memory_kind="nvml",
        card_gib=GPU_GIB,
        headroom_gib=definition.settings.headroom_gib(GPU_GIB),
        host_gib=1024.0,
    )
    pool = InstantPool(job)
    began = pool.clock()
    space = Space(definition, Ranges(job, checked_shapes(job), False))
    study = new_study("scaling", "tuner search", space, rehearsal, hardware)
    with (
        tempfile.TemporaryDirectory() as path,
        open_folder(Path(path), study, space, pool.clock) as folder,
    ):
        Search(folder, TrialRunner(pool, Path(path), rehearsal, pool.clock), Goal(TRIALS)).run()
    assert folder.study.result and len(folder.study.trials) == TRIALS
    return pool.clock() - began


def main() -> int:
    worst = 0.0
    for name, measure in (("plan", plan_seconds), ("search", search_seconds)):
        rounds = [[measure(*size) for size in SIZES] for _ in range(REPEATS)]
        medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
        for (nodes, prompts), seconds in zip(SIZES, medians, strict=True):
            ratio = seconds / medians[0]
            print(
                f"{name:6} {8 * nodes:3} GPUs {prompts:7,} prompts {seconds:7.3f} s {ratio:5.2f}×", flush=True
            )
            worst = max(worst, ratio)
    return int(worst > 2)


if __name__ == "__main__":
    sys.exit(main())
