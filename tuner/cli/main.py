"""The ``tuner`` command: its subcommands, and the exit status of each kind of failure."""

import logging
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from trainer.config.hydra_flags import as_arguments, take_hydra_flags
from trainer.errors import InputError, RunError
from tuner import __version__

#: Each command, which is ``command`` in the module of that name, with the examples for its ``--help``.
EXAMPLES = {
    "search": (
        "tuner search --device cpu --trials 6",
        "tuner search job.yaml --budget 20m",
        "tuner search --model qwen2-7b --gpus 8 --emulate --weights random",
    ),
    "train": (
        "tuner train reports/my-study/best.yaml",
        "tuner train job.yaml --weights random --lengths max",
    ),
    "plan": ("tuner plan --model qwen2-7b --gpus 8 --gpu-memory 79", "tuner plan job.yaml --json"),
    "config": (
        "tuner config --model qwen2.5-1.5b --gpus 4 > job.yaml",
        "tuner config job.yaml algorithm.adv_estimator=grpo rollout.n=8",
        "tuner config --config-path recipe/config --config-name dapo_trainer",
    ),
    "export": (
        "tuner export reports/my-study",
        "tuner export reports/my-study --format verl",
        "tuner export reports/my-study --changed-only",
    ),
    "report": ("tuner report reports/my-study",),
}


def _epilog(examples: tuple[str, ...]) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {example}" for example in examples)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"tuner {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declare the options that come before a command."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Find the fastest settings that fit for PPO and GRPO on FSDP2 and vLLM, and train with them.",
        epilog=_epilog(tuple(examples[0] for examples in EXAMPLES.values())),
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, examples in EXAMPLES.items():
        app.command(name, epilog=_epilog(examples))(import_module(f"tuner.cli.{name}").command)
    return app


def _fail(message: object, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def _with_hydra_flags_as_arguments(arguments: list[str]) -> list[str]:
    """Move Hydra's flags behind ``--``, so that they reach the job together with its overrides."""
    flags, others = take_hydra_flags(arguments)
    return [*others, *(["--"] if flags and "--" not in others else []), *as_arguments(flags)]


def main() -> None:
    """Run the command line. Bad input exits with status 2, and any other failure with 1."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # job files are UTF-8 in any locale
    logging.basicConfig(format="%(message)s")
    for package in ("trainer", "tuner"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        build_app()(_with_hydra_flags_as_arguments(sys.argv[1:]), prog_name="tuner")
    except InputError as error:
        _fail(f"Error: {error}", 2)
    except (RunError, OSError) as error:
        _fail(f"Error: {error}", 1)
    except SystemExit as end:
        if end.code == 130:  # Typer's status for Ctrl-C
            _fail("Interrupted.", 1)
        raise
