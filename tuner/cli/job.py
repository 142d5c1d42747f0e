"""The arguments that describe a job, shared by the commands."""

import math
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from trainer.config.load import Job, load_job
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.schema import Config
from trainer.config.sources import split_arguments
from trainer.errors import InputError
from tuner.hardware import count_gpus
from tuner.records import LENGTHS_FILE


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("give the card's memory in GiB, above 0.")
    return value


JobArgs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE.yaml|KEY=VALUE",
        help="A job file, and overrides as a verl script gives them. With no file and no "
        "data.train_files, the starter job.",
        show_default=False,
    ),
]
ModelOption = Annotated[
    str | None, typer.Option("--model", metavar="PRESET|HUB_ID|FOLDER", help="The model to train.")
]
GpusOption = Annotated[
    int | None,
    typer.Option("--gpus", metavar="N", min=1, help="GPUs a node, or CPU ranks. Default: the visible GPUs."),
]
DeviceOption = Annotated[
    Literal["cpu", "cuda"] | None,
    typer.Option("--device", help="With cpu, ranks are gloo processes that compute in fp32."),
]
WeightsOption = Annotated[
    Literal["real", "random"] | None,
    typer.Option("--weights", help="With random, a preset needs no download."),
]
EmulateOption = Annotated[bool, typer.Option("--emulate", help="Run rank 0 of the job's GPUs on one card.")]
GpuMemoryOption = Annotated[
    float | None,
    typer.Option("--gpu-memory", metavar="GIB", callback=_positive, help="The memory of the target card."),
]


def resolve_job(
    args: list[str] | None,
    model: str | None,
    gpus: int | None,
    device: str | None,
    *,
    emulate: bool = False,
    runs: bool = True,
    assume_gpu: bool = False,
) -> Job:
    """Load the job and print its notes.

    A job that ``runs`` must fit this machine's GPUs and engines. With ``assume_gpu``, one that names no
    device is for GPUs even where there are none.
    """
    file, overrides = split_arguments(args or [])
    visible = 0 if device == "cpu" else count_gpus()
    job = load_job(
        file, overrides, model=model, gpus=gpus, device=device, visible_gpus=max(visible, int(assume_gpu))
    )
    if runs:
        _check_gpus(job.config, visible, emulate)
        job = _with_installed_engine(job)
    for note in job.notes:
        print(note, file=sys.stderr)
    return job


def rehearsal_from(
    weights: str | None, emulate: bool, gpu_memory: float | None, lengths: str | None, config: Config
) -> Rehearsal:
    return Rehearsal(
        random_weights=weights == "random",
        emulate=emulate,
        gpu_memory_gib=gpu_memory,
        lengths=None if lengths is None else _forced_lengths(lengths, config),
    )


def _check_gpus(config: Config, visible: int, emulate: bool) -> None:
    asked = config.trainer.n_gpus_per_node
    if config.trainer.device == "cpu" or visible >= (1 if emulate else asked):
        return
    raise InputError(
        f"The job asks for {asked} GPU{'s' * (asked > 1)} (--gpus, trainer.n_gpus_per_node), "
        f"and this machine shows {visible or 'none'}.\n"
        "With one card, --emulate runs rank 0 of them all. With none, `tuner plan` estimates the memory, "
        "and --device cpu runs the ranks on the CPU."
    )


def _with_installed_engine(job: Job) -> Job:
    if job.config.actor_rollout_ref.rollout.name != "vllm" or find_spec("vllm"):
        return job
    note = (
        "vLLM is not installed, so rollouts run on the slower transformers engine (rollout.name=hf) and "
        "gpu_memory_utilization is not being tuned. Install the vllm extra to use it."
    )
    config = job.config.with_values({"actor_rollout_ref.rollout.name": "hf"})
    return replace(job, config=config, notes=[*job.notes, note])


def _forced_lengths(choice: str, config: Config) -> Lengths:
    most = Lengths.maximum(config)
    if choice == "max":
        return most
    file = Path(choice).expanduser() / LENGTHS_FILE
    try:
        lengths = Lengths.model_validate_json(file.read_bytes())
    except OSError as error:
        raise InputError(f"--lengths takes max or a study's folder. {file}: {error.strerror}.") from error
    except ValidationError as error:
        raise InputError(f"{file} does not hold a study's lengths: {error.errors()[0]['msg']}.") from error
    if (len(lengths.prompts), len(lengths.responses)) != (len(most.prompts), len(most.responses)):
        raise InputError(
            f"{file} has {len(lengths.prompts)} prompts and {len(lengths.responses)} responses, but this "
            f"job's data.train_batch_size and rollout.n give {len(most.prompts)} and {len(most.responses)}."
        )
    if max(lengths.prompts) > most.prompts[0] or max(lengths.responses) > most.responses[0]:
        raise InputError(f"{file} exceeds this job's data.max_prompt_length or data.max_response_length.")
    return lengths
