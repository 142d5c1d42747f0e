"""The arguments that describe a job, shared by the commands."""

import math
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from trainer.config.keys import ROLLOUT
from trainer.config.load import Job, load_job
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.roles import engine_spec
from trainer.config.schema import Config
from trainer.config.secrets import engine_arguments
from trainer.config.sources import split_arguments
from trainer.errors import InputError
from trainer.rollout.settings import engine_is_installed, require_engine
from trainer.specs.engines import FALLBACK_ENGINE
from trainer.specs.presets import presets
from tuner.estimate.time.rates import LINK_SPEEDS, Links
from tuner.hardware import count_gpus
from tuner.launch.node_check import check_node
from tuner.records import LENGTHS_FILE

#: The most GPUs that a usual node has.
_USUAL_NODE = 8


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("give the memory in GiB, above 0.")
    return value


JobArgs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE.yaml|KEY=VALUE",
        help="A job file, and overrides as a verl script gives them. Hydra's --config-path and --config-name "
        "may name the file instead. With no file and no data.train_files, a small built-in job is used.",
        show_default=False,
    ),
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="PRESET|HUB_ID|FOLDER",
        help=f"The model to train. Presets: {', '.join(presets())}.",
    ),
]
GpusOption = Annotated[
    int | None,
    typer.Option(
        "--gpus", metavar="N", min=1, help="GPUs per node, or CPU ranks. Default: all visible GPUs."
    ),
]
DeviceOption = Annotated[
    Literal["cpu", "cuda"] | None,
    typer.Option("--device", help="Where to run. On cpu, ranks use gloo and compute in fp32."),
]
WeightsOption = Annotated[
    Literal["real", "random"] | None,
    typer.Option(
        "--weights", help="Use the model's real weights, or random ones (no download for a preset)."
    ),
]
EmulateOption = Annotated[
    bool, typer.Option("--emulate", help="Emulate a multi-GPU job by running only its rank 0.")
]
GpuMemoryOption = Annotated[
    float | None,
    typer.Option("--gpu-memory", metavar="GIB", callback=_positive, help="The memory of the target GPU."),
]
HostMemoryOption = Annotated[
    float | None,
    typer.Option(
        "--host-memory",
        metavar="GIB",
        callback=_positive,
        help="The host memory of one target node. Default: this machine's, unless it stands in for another.",
    ),
]
LinkSpeedOption = Annotated[
    str | None,
    typer.Option(
        "--link-speed",
        metavar="nvlink|pcie|GB/S",
        help="The speed between a node's GPUs, for projecting communication. Default: the GPU's own.",
    ),
]
NetworkSpeedOption = Annotated[
    str | None,
    typer.Option(
        "--network-speed",
        metavar="infiniband|GB/S",
        help="The speed between nodes per GPU, for projecting communication. Default: infiniband.",
    ),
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
    """Load the job and accept it. With ``assume_gpu``, one that names no device is for GPUs in any case."""
    file, overrides = split_arguments(args or [])
    visible = 0 if device == "cpu" else count_gpus()
    job = load_job(
        file, overrides, model=model, gpus=gpus, device=device, visible_gpus=max(visible, int(assume_gpu))
    )
    return accept_job(job, visible, emulate=emulate, runs=runs)


def accept_job(job: Job, visible: int, *, emulate: bool, runs: bool = True) -> Job:
    """Print a job's notes. One that ``runs`` must fit this machine's GPUs and engines."""
    print(_nodes_and_gpus(job.config, visible), file=sys.stderr)
    if runs:
        check_node(job.config, emulate=emulate)
        job = _with_installed_engine(job)
        engine_arguments(job.config)  # refuses a variable that is not set
    for note in job.notes:
        print(note, file=sys.stderr)
    return job


def rehearsal_from(
    weights: str | None, emulate: bool, gpu_memory: float | None, lengths: str | None, config: Config
) -> Rehearsal:
    """Turn the flags --weights, --emulate, --gpu-memory and --lengths into a ``Rehearsal``."""
    return Rehearsal(
        random_weights=weights == "random",
        emulate=emulate,
        gpu_memory_gib=gpu_memory,
        lengths=None if lengths is None else _forced_lengths(lengths, config),
    )


def links_from(link_speed: str | None, network_speed: str | None) -> Links:
    """Turn the flags --link-speed and --network-speed into ``Links``."""
    return Links(
        node=None if link_speed is None else _speed("--link-speed", link_speed),
        network=_speed("--network-speed", "infiniband" if network_speed is None else network_speed),
    )


def _speed(flag: str, text: str) -> float:
    with suppress(ValueError):
        if 0 < (speed := LINK_SPEEDS.get(text.strip().lower()) or float(text)) < math.inf:
            return speed
    named = ", ".join(f"{name} ({speed:g})" for name, speed in LINK_SPEEDS.items())
    raise InputError(f"{flag} takes gigabytes per second in each direction, or one of {named}, not {text!r}.")


def _nodes_and_gpus(config: Config, visible: int) -> str:
    """State the job's nodes and GPUs, and suggest several nodes for more GPUs than one usually has."""
    nodes, each = config.trainer.nnodes, config.trainer.n_gpus_per_node
    on_gpus = config.trainer.device == "cuda"
    unit = "GPU" if on_gpus else "CPU rank"
    statement = f"The job is for {nodes} node{'s' * (nodes > 1)} of {each} {unit}{'s' * (each > 1)}."
    if not on_gpus or each <= max(_USUAL_NODE, visible):
        return statement
    size = math.gcd(each, _USUAL_NODE)
    return (
        f"{statement} --gpus and trainer.n_gpus_per_node count the GPUs of one node. For {each} GPUs on "
        f"several nodes, give for example --gpus {size} trainer.nnodes={each // size}."
    )


def _with_installed_engine(job: Job) -> Job:
    """A job that names no engine falls back on transformers. One that names a missing engine is refused."""
    key = f"{ROLLOUT}.name"
    if key in job.stated_keys:
        require_engine(job.config)
    if engine_is_installed(job.config):
        return job
    engine = engine_spec(job.config)
    note = (
        f"{engine.title} is not installed, so rollouts run on the slower transformers engine "
        f"(rollout.name={FALLBACK_ENGINE}) and gpu_memory_utilization is not being tuned. "
        f"Install the {engine.package} extra to use it."
    )
    config = job.config.with_values({key: FALLBACK_ENGINE})
    return replace(job, config=config, notes=[*job.notes, note])


def _forced_lengths(choice: str, config: Config) -> Lengths:
    """Resolve --lengths: the job's maximum lengths, or a study's if they suit the job."""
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
