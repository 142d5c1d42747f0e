"""Steps of ppo-1.5b: the time outside every phase, and generation beside vLLM's own ``LLM.generate``."""

import time
from collections import defaultdict
from pathlib import Path
from timeit import timeit
from typing import Any, cast

from trainer.process import prepare_process, run_rank

prepare_process()

from benchmarks.speed import work  # noqa: E402
from trainer.config.load import load_job  # noqa: E402
from trainer.config.rehearsal import Rehearsal  # noqa: E402
from trainer.inputs import Inputs  # noqa: E402
from trainer.metrics import step_metrics  # noqa: E402
from trainer.parallel.startup import join  # noqa: E402
from trainer.rank import Rank  # noqa: E402
from trainer.rollout.vllm import VllmEngine, preload, sampling_parameters  # noqa: E402
from trainer.step import Step  # noqa: E402
from trainer.telemetry.events import Events  # noqa: E402
from trainer.telemetry.sampler import Sampler  # noqa: E402

JOB = Path(__file__).parents[1] / "jobs" / "ppo-1.5b.yaml"
#: The cache still holds every sequence, and the card has room for the parts that wait their turn.
OVERRIDES = ["rollout.gpu_memory_utilization=0.3"]


def time_in_no_phase(rank: Rank) -> float:
    """As a share of a whole step."""
    start = time.perf_counter()
    step = Step(rank, 1)
    step.run()
    step_metrics(step, 1.0)
    return 1 - sum(cost.seconds for cost in step.costs.values()) / (time.perf_counter() - start)


def generate_inside(rank: Rank) -> dict[str, float]:
    step = Step(rank, 1)
    step.run_phase("update_weights")
    start = time.thread_time()
    seconds = step.run_phase("gen").seconds
    return {"inside": seconds, "host_busy": (time.thread_time() - start) / seconds}


def generate_bare(rank: Rank) -> dict[str, float]:
    """On an engine that is awake already, with no sampler beside it."""
    engine, rollout = cast(VllmEngine, rank.engine), rank.config.actor_rollout_ref.rollout
    generation = Step(rank, 1).generation
    requests = [generation.request(id) for id in range(generation.count)]
    prompts: list[Any] = [{"prompt_token_ids": request.prompt.tolist()} for request in requests]
    parameters = [sampling_parameters(each, rollout, rollout.calculate_log_probs) for each in requests]
    rank.meter.sampler.close()
    engine.load(rank.actor_weights())
    engine.generate([], rollout, rollout, rank.meter.beat)  # wakes the cache
    start = time.perf_counter()
    engine.llm.generate(prompts, parameters, use_tqdm=False)
    seconds = time.perf_counter() - start
    engine.sleep()
    rank.meter.sampler = Sampler(rank.meter.card)
    return {"bare": seconds}


def main(events: Events) -> int:
    preload()
    repeats = work.wait_for_turn()
    config, rehearsal = load_job(JOB, OVERRIDES).config, Rehearsal(random_weights=True)
    rank = Rank(config, rehearsal, Inputs.open(config, rehearsal), join(config), events)
    work.report_versions("step", "vllm", "torch")

    outside = [time_in_no_phase(rank) for _ in range(2)][-1]
    work.report("poll", seconds=timeit(lambda: rank.meter.sampler.poll(host=False), number=100) / 100)
    figures = defaultdict(list)
    for pair in range(2 * repeats):  # the host's speed drifts, so the two take turns to go first
        for generate in (generate_inside, generate_bare)[:: (-1) ** pair]:
            for name, figure in generate(rank).items():
                figures[name].append(figure)
    work.report("whole step", outside=outside, **figures)
    return 0


if __name__ == "__main__":
    run_rank(main)
