"""Steps of ppo-1.5b: the time that is spent outside every phase."""

import time
from pathlib import Path
from timeit import timeit

from trainer.runtime.process import prepare_process, run_rank

prepare_process()

from benchmarks.speed import work  # noqa: E402
from trainer.config.load import load_job  # noqa: E402
from trainer.config.rehearsal import Rehearsal  # noqa: E402
from trainer.metrics import step_metrics  # noqa: E402
from trainer.rollout.vllm import VllmEngine  # noqa: E402
from trainer.runtime.inputs import Inputs  # noqa: E402
from trainer.runtime.rank import Rank  # noqa: E402
from trainer.runtime.sources import step_sources  # noqa: E402
from trainer.runtime.startup import join  # noqa: E402
from trainer.step import Step  # noqa: E402
from trainer.telemetry.events import Events  # noqa: E402

JOB = Path(__file__).parents[1] / "jobs" / "ppo-1.5b.yaml"
#: The cache still holds every sequence, and the GPU has room for the parts that wait their turn.
OVERRIDES = ["rollout.gpu_memory_utilization=0.3"]


def time_in_no_phase(rank: Rank) -> float:
    """The fraction of a whole step that is spent outside every phase."""
    start = time.perf_counter()
    step = Step(rank, 1, *step_sources(rank, 1))
    step.run()
    step_metrics(step, 1.0)
    return 1 - sum(cost.seconds for cost in step.costs.values()) / (time.perf_counter() - start)


def main(events: Events) -> int:
    VllmEngine.preload()
    work.wait_for_turn()
    config, rehearsal = load_job(JOB, OVERRIDES).config, Rehearsal(random_weights=True)
    rank = Rank(config, rehearsal, Inputs.open(config, rehearsal), join(config), events)
    work.report_versions("step", "vllm", "torch")

    outside = [time_in_no_phase(rank) for _ in range(2)][-1]
    work.report("poll", seconds=timeit(lambda: rank.meter.sampler.poll(host=False), number=100) / 100)
    work.report("whole step", outside=outside)
    return 0


if __name__ == "__main__":
    run_rank(main)
