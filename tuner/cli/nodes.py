"""Where ``search`` and ``train`` run: on this node, on those of srun, or on a Ray cluster."""

import sys
from importlib.util import find_spec

import typer

from trainer.config.load import Job, load_job
from trainer.config.sources import split_arguments
from tuner.cli.job import accept_job
from tuner.hardware import count_gpus
from tuner.launch.place import find_place, srun_nodes


def resolve_on_nodes(
    args: list[str] | None, model: str | None, gpus: int | None, device: str | None, *, emulate: bool
) -> Job:
    """Load a job that is to run here. If Ray must place it instead, exit when it has ended there."""

    def load(visible: int, *overrides: str) -> Job:
        given = split_arguments([*(args or []), *overrides])
        return load_job(*given, model=model, gpus=gpus, device=device, visible_gpus=visible)

    visible = 0 if device == "cpu" else count_gpus()
    job = load(visible)  # only once on a single node, since the file may be a pipe
    nodes = job.config.trainer.nnodes
    if not emulate and nodes > 1 and not find_place(nodes) and find_spec("ray"):
        from tuner.launch.ray_nodes import run_on_ray

        raise typer.Exit(run_on_ray(lambda visible: load(visible).config))
    if not emulate and nodes == 1 and srun_nodes() > 1:
        if "trainer.nnodes" in job.stated_keys:
            print(f"trainer.nnodes is 1, so each of srun's {srun_nodes()} nodes runs alone.", file=sys.stderr)
        else:
            job = load(visible, f"trainer.nnodes={srun_nodes()}")
    return accept_job(job, visible, emulate=emulate)
