"""The ``tuner`` command: its subcommands, and the exit status of each kind of failure."""

import logging
import sys
from importlib import import_module
from typing import NoReturn

import typer

from trainer.errors import InputError, RunError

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
    ),
    "export": ("tuner export reports/my-study", "tuner export reports/my-study --format verl"),
    "report": ("tuner report reports/my-study",),
}


def _epilog(examples: tuple[str, ...]) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {example}" for example in examples)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Find the fastest settings that fit for PPO and GRPO on FSDP2 and vLLM, and train with them.",
        epilog=_epilog(tuple(examples[0] for examples in EXAMPLES.values())),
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


def _refuse_hydra_flags(arguments: list[str]) -> None:
    for flag in (argument.partition("=")[0] for argument in arguments):
        if flag in ("--config-name", "--config-path", "--config-dir"):
            raise InputError(
                f"{flag} is Hydra's flag. Give your YAML file as the first argument instead. For verl's own "
                "ppo_trainer, leave the flags out; ppo_megatron_trainer is not supported."
            )


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # job files are UTF-8 in any locale
    logging.basicConfig(format="%(message)s")
    for package in ("trainer", "tuner"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        _refuse_hydra_flags(sys.argv[1:])
        build_app()(prog_name="tuner")
    except InputError as error:
        _fail(f"Error: {error}", 2)
    except (RunError, OSError) as error:
        _fail(f"Error: {error}", 1)
    except SystemExit as end:
        if end.code == 130:  # Typer's status for Ctrl-C
            _fail("Interrupted.", 1)
        raise
