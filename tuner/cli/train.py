"""``tuner train``."""

import sys
from typing import Annotated

import typer

from trainer.errors import RunStopped
from trainer.pretrained.downloads import download_models
from tuner.cli.job import (
    DeviceOption,
    EmulateOption,
    GpuMemoryOption,
    GpusOption,
    JobArgs,
    ModelOption,
    WeightsOption,
    rehearsal_from,
)
from tuner.cli.nodes import resolve_on_nodes

LengthsOption = Annotated[
    str | None,
    typer.Option("--lengths", metavar="DIR|max", help="Force sequence lengths: a study's, or the maximum."),
]


def command(
    args: JobArgs = None,
    model: ModelOption = None,
    gpus: GpusOption = None,
    device: DeviceOption = None,
    weights: WeightsOption = None,
    emulate: EmulateOption = False,
    gpu_memory: GpuMemoryOption = None,
    lengths: LengthsOption = None,
) -> None:
    """Train a job. If it runs out of memory, step down to settings that use less.

    The same command resumes from the last checkpoint. With --weights random, --emulate, --gpu-memory or
    --lengths, the run is a rehearsal, which exits 1 if it had to step down. Of these, only --gpu-memory
    still trains and saves a real model.

    A run that a signal stopped, and that saved, exits 75.
    """
    from tuner.run.supervisor import train

    config = resolve_on_nodes(args, model, gpus, device, emulate=emulate).config
    rehearsal = rehearsal_from(weights, emulate, gpu_memory, lengths, config)
    download_models(config, rehearsal)
    try:
        train(config, rehearsal)
    except RunStopped as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(stop.exit_status) from None
