"""``tuner export``."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from trainer.errors import InputError
from tuner.export import export_verl, export_yaml


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A study's folder.")],
    form: Annotated[
        Literal["yaml", "verl"] | None,
        typer.Option("--format", help="A job file (the default), or overrides for verl 0.9.1."),
    ] = None,
    changed_only: Annotated[
        bool,
        typer.Option(
            "--changed-only",
            help="Only the overrides to append to your own verl script. Implies --format verl.",
        ),
    ] = False,
) -> None:
    """Print a study's winning config."""
    if changed_only and form == "yaml":
        raise InputError("--changed-only prints overrides for verl, not YAML. Give --format verl.")
    if not changed_only and form != "verl":
        sys.stdout.write(export_yaml(folder))
        return
    overrides, notes = export_verl(folder, changed_only=changed_only)
    print(*notes, sep="\n", file=sys.stderr)
    if overrides:
        # A line each to copy from a terminal; one line for eval or xargs.
        print(*overrides, sep=" \\\n" if sys.stdout.isatty() else " ")
