"""Time LoRA on a job with random weights: its update against a full one, and its two ways into vLLM.

    python -m benchmarks.lora update JOB [KEY=VALUE ...]   # a LoRA update and a full one, on the same tokens
    python -m benchmarks.lora merged JOB [KEY=VALUE ...]   # the weight sync and generation of a run
    python -m benchmarks.lora native JOB [KEY=VALUE ...]   # generation with vLLM's own LoRA kernels

A job of several GPUs is emulated. ``native`` never lets the engine sleep, so a run that used it would also
pay for the sync of the frozen weights, which ``merged`` prints too.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from trainer.runtime.process import prepare_process

prepare_process()

import torch  # noqa: E402

from benchmarks.speed.passes import prepared, update  # noqa: E402
from trainer.checkpoint.adapter import write_adapter  # noqa: E402
from trainer.config.keys import MODEL, ROLLOUT  # noqa: E402
from trainer.config.load import load_job  # noqa: E402
from trainer.config.rehearsal import Lengths, Rehearsal  # noqa: E402
from trainer.config.schema import Config  # noqa: E402
from trainer.parallel.sharding import local  # noqa: E402
from trainer.parallel.world import World  # noqa: E402
from trainer.runtime.inputs import Inputs  # noqa: E402
from trainer.runtime.rank import Rank  # noqa: E402
from trainer.runtime.sources import step_sources  # noqa: E402
from trainer.runtime.startup import join  # noqa: E402
from trainer.specs.phases import Phase  # noqa: E402
from trainer.step import Step  # noqa: E402
from trainer.telemetry.events import Events  # noqa: E402

REPEATS = 3


def seconds(name: str, call: Callable[[], object], world: World) -> float:
    """Print and return the median time of a call, after one warm-up."""
    times = []
    for _ in range(1 + REPEATS):
        world.synchronize()
        start = time.perf_counter()
        call()
        world.synchronize()
        times.append(time.perf_counter() - start)
    print(f"{name}: {median(times[1:]):.3f} s, from {min(times[1:]):.3f} to {max(times[1:]):.3f}", flush=True)
    return median(times[1:])


def started(config: Config, world: World) -> Rank:
    """A rank whose adapter is not zero, since products with zeros run faster."""
    rehearsal = Rehearsal(random_weights=True, emulate=True, lengths=Lengths.typical(config))
    rank = Rank(config, rehearsal, Inputs.open(config, rehearsal), world, Events())
    for low_rank in rank.roles["actor"].low_ranks.values():
        local(low_rank.B).normal_(0, 1e-3)
    return rank


def update_seconds(name: str, config: Config, world: World) -> float:
    rank = started(config, world)
    taken = seconds(name, partial(update, prepared(rank, config, Lengths.typical(config))), world)
    rank.close()
    return taken


def compare_updates(config: Config, world: World) -> None:
    one_step = {"data.train_batch_size": config.actor_rollout_ref.actor.ppo_mini_batch_size}
    no_reference = {"actor_rollout_ref.actor.use_kl_loss": False, "algorithm.use_kl_in_reward": False}
    config = config.with_values({f"{ROLLOUT}.name": "hf"} | one_step | no_reference)
    lora = update_seconds("LoRA update", config, world)
    gc.collect()  # FSDP2's hooks form cycles
    full = update_seconds("Full update", config.with_values({f"{MODEL}.lora_rank": 0}), world)
    print(f"LoRA ÷ full: {lora / full:.3f}")


def time_merged(config: Config, world: World) -> None:
    rank, numbers = started(config, world), count(1)

    def sync(*, generate: bool = False) -> None:
        number = next(numbers)
        step = Step(rank, number, *step_sources(rank, number))
        step.run_phase(Phase.UPDATE_WEIGHTS)
        if generate:
            step.run_phase(Phase.GEN)
        else:
            rank.engine.sleep()

    seconds("Sync with merging, and generation", partial(sync, generate=True), world)
    seconds("Sync with merging", sync, world)
    with mock.patch("trainer.runtime.rank.merged", _without_adapter):
        seconds("Sync of the frozen weights alone", sync, world)


def _without_adapter(tensors: Any, _: Any) -> Any:
    return ((name, tensor) for name, tensor in tensors if ".lora." not in name)


def time_native(config: Config, world: World) -> None:
    from vllm.lora.request import LoRARequest

    from trainer.rollout.vllm import VllmEngine

    arguments = {"enable_lora": True, "max_lora_rank": config.actor_rollout_ref.model.lora_rank}
    key = f"{ROLLOUT}.engine_kwargs.vllm"
    config = config.with_values({key: config.value(key) | arguments})
    with mock.patch.object(VllmEngine, "sleep"), tempfile.TemporaryDirectory() as folder:
        rank, numbers = started(config, world), count(1)
        assert isinstance(rank.engine, VllmEngine)
        engine = rank.engine.llm.llm_engine
        add_request = engine.add_request

        def generate() -> None:
            number = next(numbers)
            write_adapter(rank, Path(folder))
            engine.add_request = partial(add_request, lora_request=LoRARequest(str(number), number, folder))
            Step(rank, number, *step_sources(rank, number)).run_phase(Phase.GEN)

        seconds("Handing the adapter over, and generation", generate, world)


def main() -> None:
    parts = {"update": compare_updates, "merged": time_merged, "native": time_native}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("job", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    config = load_job(arguments.job, arguments.overrides).config
    if not config.actor_rollout_ref.model.lora_rank:
        parser.error(f"The job needs {MODEL}.lora_rank.")
    world = join(config, emulate=True)
    print(torch.cuda.get_device_name() if world.device.type == "cuda" else "CPU")
    parts[arguments.part](config, world)


if __name__ == "__main__":
    main()
