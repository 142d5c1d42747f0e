"""``tuner search``."""

import logging
import math
import re
import shlex
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from trainer.config.rehearsal import Rehearsal
from trainer.config.rules import checked_shapes
from trainer.config.schema import Config
from trainer.config.sources import split_arguments
from tuner.cli.job import (
    DeviceOption,
    EmulateOption,
    GpuMemoryOption,
    GpusOption,
    JobArgs,
    ModelOption,
    WeightsOption,
    rehearsal_from,
    resolve_job,
)

log = logging.getLogger(__name__)

SpaceOption = Annotated[
    str, typer.Option("--space", metavar="NAME|FILE", help="quick, default, long-context, verl, or your own.")
]
TrialsOption = Annotated[
    int | None,
    typer.Option(
        "--trials", metavar="N", min=1, help="Trials in the whole study. Default: until none is promising."
    ),
]
BudgetOption = Annotated[
    str | None,
    typer.Option("--budget", metavar="TIME", help="End in this time, such as 20m, checks included."),
]
OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="The study's folder. Default: reports/<name>.")
]


def command(
    args: JobArgs = None,
    model: ModelOption = None,
    gpus: GpusOption = None,
    device: DeviceOption = None,
    space: SpaceOption = "default",
    trials: TrialsOption = None,
    budget: BudgetOption = None,
    out: OutOption = None,
    weights: WeightsOption = None,
    emulate: EmulateOption = False,
    gpu_memory: GpuMemoryOption = None,
) -> None:
    """Find the fastest settings that fit, and write best.yaml and report.html. The same command resumes."""
    began = time.monotonic()
    # Every command imports this module, and the others must start without these.
    from tuner.search.budget import parse_duration
    from tuner.search.describe import find_hardware, new_study
    from tuner.search.driver import Goal
    from tuner.search.launch import launch
    from tuner.space.definition import load_definition
    from tuner.space.ranges import Ranges
    from tuner.space.space import Space
    from tuner.trials.cluster import follow

    deadline = math.inf if budget is None else began + parse_duration(budget)
    definition = load_definition(space)
    job = resolve_job(args, model, gpus, device, emulate=emulate)
    rehearsal = rehearsal_from(weights, emulate, gpu_memory, None, job.config)
    if follow(job.config, rehearsal):
        return
    resolved = Space(definition, Ranges(job.config, checked_shapes(job.config), emulate))
    hardware = find_hardware(job.config, rehearsal, definition.settings)
    data = _data_fingerprint(job.config, rehearsal)
    folder = (out or Path("reports", _name(split_arguments(args or [])[0], job.config))).expanduser()
    study = new_study(
        folder.resolve().name, shlex.join(["tuner", *sys.argv[1:]]), resolved, rehearsal, hardware, data
    )
    for note in [f"Searching {len(resolved.values)} knobs into {folder}.", *study.method.notes]:
        log.info("%s", note)
    launch(folder, study, resolved, rehearsal, Goal(trials, deadline, job.starter), began)


def _data_fingerprint(job: Config, rehearsal: Rehearsal) -> str:
    """Checks the job's files too. The prompts themselves are not kept for the whole search."""
    from trainer.data.preflight import check_inputs

    prompts = check_inputs(job, rehearsal)
    return prompts.fingerprint if prompts else ""


def _name(file: Path | None, job: Config) -> str:
    algorithm = "ppo" if job.algorithm.adv_estimator == "gae" else "grpo"
    ranks = f"{job.world_size}{'cpu' if job.trainer.device == 'cpu' else 'gpu'}"
    name = file.stem if file else f"{algorithm}-{Path(job.actor_rollout_ref.model.path).name}-{ranks}"
    return re.sub(r"[^\w.-]+", "-", name.lower())
