"""``tuner plan``."""

import json
import sys
from dataclasses import replace
from typing import Annotated

import typer

from trainer.config.schema import Config
from trainer.config.verl.spellings import current_name
from trainer.errors import InputError
from tuner.cli.job import (
    DeviceOption,
    GpuMemoryOption,
    GpusOption,
    HostMemoryOption,
    JobArgs,
    LinkSpeedOption,
    ModelOption,
    NetworkSpeedOption,
    links_from,
    resolve_job,
)
from tuner.estimate.plan import Machine, Plan
from tuner.estimate.plan_text import plan_text
from tuner.estimate.time.rates import LISTED_GPUS, rates_of
from tuner.hardware import host_memory_gib, list_gpus

ASSUMED_GPU_GIB = 79.0  # what an 80 GB A100 or H100 offers

GpuNameOption = Annotated[
    str | None,
    typer.Option(
        "--gpu-name", metavar="NAME", help="The target GPU's model, such as A100, whose rates give the times."
    ),
]


def command(
    args: JobArgs = None,
    model: ModelOption = None,
    gpus: GpusOption = None,
    device: DeviceOption = None,
    gpu_memory: GpuMemoryOption = None,
    gpu_name: GpuNameOption = None,
    host_memory: HostMemoryOption = None,
    link_speed: LinkSpeedOption = None,
    network_speed: NetworkSpeedOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Estimate each phase's memory and time, and the fastest settings that fit. Needs no GPU or weights."""
    links = links_from(link_speed, network_speed)
    if gpu_name is not None and not rates_of("cuda", gpu_name).known:
        raise InputError(f"--gpu-name takes one of {', '.join(LISTED_GPUS)}, not {gpu_name!r}.")
    job = resolve_job(args, model, gpus, device, runs=False, assume_gpu=True)
    machine = _machine(job.config, gpu_memory, host_memory)
    references = {current_name(key) for key, value in job.written.values.items() if "${" in str(value)}
    plan = Plan.of(
        job.config, replace(machine, gpu_name=gpu_name or machine.gpu_name, links=links), references
    )
    print(json.dumps(plan.as_json(), indent=1) if as_json else plan_text(plan))


def _machine(config: Config, gpu_memory: float | None, host_memory: float | None) -> Machine:
    """The memory to plan for: --gpu-memory, or this machine's, or an assumed GPU's."""
    if gpu_memory is not None:
        return Machine(gpu_memory, "--gpu-memory", host_memory)
    host = host_memory or host_memory_gib()
    if config.trainer.device == "cpu":
        origin = "--host-memory" if host_memory else "this machine's memory"
        return Machine(host / config.trainer.n_gpus_per_node, f"{origin}, split between the ranks", host)
    if gpus := list_gpus():
        gpu = min(gpus, key=lambda gpu: gpu.total_gib)
        return Machine(gpu.total_gib, gpu.name, host, gpu.name)
    print(
        f"No GPU is visible, so GPUs of {ASSUMED_GPU_GIB:g} GiB are assumed. Give yours with --gpu-memory.",
        file=sys.stderr,
    )
    return Machine(ASSUMED_GPU_GIB, "assumed", host_memory)
