"""``tuner plan``."""

import json
import sys
from typing import Annotated

import typer

from trainer.config.schema import Config
from tuner.cli.job import DeviceOption, GpuMemoryOption, GpusOption, JobArgs, ModelOption, resolve_job
from tuner.estimate.plan import Machine, Plan
from tuner.hardware import host_memory_gib, list_gpus

ASSUMED_GPU_GIB = 79.0  # what an 80 GB A100 or H100 offers


def command(
    args: JobArgs = None,
    model: ModelOption = None,
    gpus: GpusOption = None,
    device: DeviceOption = None,
    gpu_memory: GpuMemoryOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Estimate what fills the memory in each phase, and whether the job fits. Needs no GPU or weights."""
    config = resolve_job(args, model, gpus, device, runs=False, assume_gpu=True).config
    plan = Plan.of(config, _machine(config, gpu_memory))
    print(json.dumps(plan.as_json(), indent=1) if as_json else plan.as_text())


def _machine(config: Config, gpu_memory: float | None) -> Machine:
    """The memory to plan for: --gpu-memory, or this machine's, or an assumed GPU's."""
    if gpu_memory is not None:
        return Machine(gpu_memory, "--gpu-memory")
    host = host_memory_gib()
    if config.trainer.device == "cpu":
        return Machine(
            host / config.trainer.n_gpus_per_node, "this machine's memory, split between the ranks", host
        )
    if gpus := list_gpus():
        gpu = min(gpus, key=lambda gpu: gpu.total_gib)
        return Machine(gpu.total_gib, gpu.name, host)
    print(
        f"No GPU is visible, so GPUs of {ASSUMED_GPU_GIB:g} GiB are assumed. Give yours with --gpu-memory.",
        file=sys.stderr,
    )
    return Machine(ASSUMED_GPU_GIB, "assumed")
