"""``tuner search``."""

import logging
import math
import re
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import estimator_spec
from trainer.config.schema import Config
from trainer.config.secrets import masked_argument
from trainer.config.verl.kept import keys_to_keep
from trainer.errors import InputError
from trainer.pretrained.checks import checked_shapes
from trainer.pretrained.downloads import download_models
from tuner.cli.job import (
    DeviceOption,
    EmulateOption,
    GpuMemoryOption,
    GpusOption,
    HostMemoryOption,
    JobArgs,
    LinkSpeedOption,
    ModelOption,
    NetworkSpeedOption,
    WeightsOption,
    links_from,
    rehearsal_from,
)
from tuner.cli.nodes import resolve_on_nodes

if TYPE_CHECKING:
    from tuner.space.definition import Definition
    from tuner.space.ranges import Ranges
    from tuner.space.space import Space

log = logging.getLogger(__name__)

SpaceOption = Annotated[
    str, typer.Option("--space", metavar="NAME|FILE", help="quick, default, long-context, verl, or your own.")
]
SamplerOption = Annotated[
    Literal["phase", "tpe", "random", "gp"],
    typer.Option("--sampler", help="What proposes the trials: our phase-aware sampler, or one of Optuna's."),
]
TrialsOption = Annotated[
    int | None,
    typer.Option(
        "--trials", metavar="N", min=1, help="Trials in the whole study. Default: until none is promising."
    ),
]
BudgetOption = Annotated[
    str | None,
    typer.Option(
        "--budget", metavar="TIME", help="Finish within this time, such as 20m, verification included."
    ),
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
    sampler: SamplerOption = "phase",
    trials: TrialsOption = None,
    budget: BudgetOption = None,
    out: OutOption = None,
    weights: WeightsOption = None,
    emulate: EmulateOption = False,
    gpu_memory: GpuMemoryOption = None,
    host_memory: HostMemoryOption = None,
    link_speed: LinkSpeedOption = None,
    network_speed: NetworkSpeedOption = None,
) -> None:
    """Find the fastest settings that fit, and write best.yaml and report.html. The same command resumes."""
    # Every command imports this module, and the others must start without these.
    from tuner.launch.cluster import join_nodes
    from tuner.search.budget import parse_duration
    from tuner.search.process import launch
    from tuner.search.trials import Goal
    from tuner.space.definition import load_definition
    from tuner.space.ranges import Ranges
    from tuner.storage.describe import find_hardware, job_source, new_study
    from tuner.trials.pool import WorkerPool

    allowed_seconds = math.inf if budget is None else parse_duration(budget)
    definition, links = load_definition(space), links_from(link_speed, network_speed)
    job = resolve_on_nodes(args, model, gpus, device, emulate=emulate)
    rehearsal = rehearsal_from(weights, emulate, gpu_memory, None, job.config)
    download_models(job.config, rehearsal)
    with join_nodes("search", job.config, rehearsal) as cluster:
        if cluster.place.index:
            with WorkerPool(cluster=cluster) as pool:
                pool.launcher.follow(job.config, rehearsal)
            return
        began = time.monotonic()  # downloads and late nodes cost neither the budget nor the reported time
        folder = (out or Path("reports", _name(job.written.file, job.config))).expanduser()
        resolved = _space(definition, Ranges(job.config, checked_shapes(job.config), emulate), folder)
        hardware = find_hardware(job.config, rehearsal, definition.settings)
        hardware.target_host_gib, hardware.links = host_memory, links
        typed = shlex.join(["tuner", *(masked_argument(argument, job.config) for argument in sys.argv[1:])])
        study = new_study(folder.resolve().name, typed, resolved, rehearsal, hardware)
        study.inputs.data, study.inputs.rows = _training_rows(job.config, rehearsal)
        study.source = job_source(job.written)
        study.source.no_effect = keys_to_keep(job)
        for note in [f"Searching into {folder}.", *study.method.notes]:
            log.info("%s", note)
        goal = Goal(trials, began + allowed_seconds, job.starter, sampler)
        launch(folder, study, resolved, rehearsal, goal, began, cluster)


def _space(definition: "Definition", ranges: "Ranges", folder: Path) -> "Space":
    """The job's space. A study from before spaces could tune for verl goes on as it began."""
    from tuner.coupling import space_for_verl
    from tuner.records import load_study
    from tuner.space.space import Space

    with suppress(InputError):  # there is no study yet, or one whose fault is reported later
        study = load_study(folder)
        if study.space.tune_for is None and study.trials and study.state != "failed":
            definition = replace(
                definition, settings=definition.settings.model_copy(update={"tune_for": "tuner"})
            )
    return (
        space_for_verl(definition, ranges)
        if definition.settings.tune_for == "verl"
        else Space(definition, ranges)
    )


def _training_rows(job: Config, rehearsal: Rehearsal) -> tuple[str, int]:
    """Check the job's files, and hash and count its training rows, which are not kept in memory."""
    from trainer.models.vocabulary import check_critic_vocabulary
    from trainer.runtime.preflight import check_inputs

    check_critic_vocabulary(job, rehearsal)
    prompts = check_inputs(job, rehearsal)
    return (prompts.fingerprint, len(prompts.train)) if prompts else ("", 0)


def _name(file: Path | None, job: Config) -> str:
    """A study's default name: that of the job's file, or else its algorithm, model and ranks."""
    algorithm = estimator_spec(job).algorithm
    ranks = f"{job.world_size}{'cpu' if job.trainer.device == 'cpu' else 'gpu'}"
    name = file.stem if file else f"{algorithm}-{Path(job.actor_rollout_ref.model.path).name}-{ranks}"
    return re.sub(r"[^\w.-]+", "-", name.lower())
