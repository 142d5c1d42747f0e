"""A full run: start the trainer, and after an OOM start it again with leaner settings."""

from collections.abc import Sequence
from typing import NoReturn

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.stopping import StopRequests
from tuner.run.attempt import Ending, attempt, say
from tuner.run.history import History
from tuner.run.ladder import step_down
from tuner.trials.cards import CardMonitor
from tuner.trials.ranks import Layout, module_command
from tuner.trials.watch import Failure

_WHAT_HAPPENED = {
    "oom": "ran out of memory",
    "host_oom": "ran out of host memory",
    "timeout": "hung",
    "error": "failed",
}


def train(config: Config, rehearsal: Rehearsal, command: Sequence[str] | None = None) -> None:
    """Return when the run is complete. ``command`` replaces the program that each rank runs."""
    layout = Layout.of(config, rehearsal)
    if layout.nodes > 1:
        _point_to_torchrun(layout)
    history = History(config, rehearsal)
    for step in history.applied:
        say(f"Keeping an earlier step-down, from {history.path}: {step}.\n")
    cards = CardMonitor(layout.ranks if config.trainer.device == "cuda" else 0)
    restarts = 0
    resume: dict[str, str] = {}
    with StopRequests() as stops:
        while True:
            settings = history.config.with_values(resume)
            ending = attempt(settings, rehearsal, command or module_command("trainer"), stops, cards)
            if not ending.failure or ending.failure.kind != "oom" or stops.asked:
                break
            _step_down(history, ending.failure, layout, restarts)
            restarts += 1
            if ending.saved:  # whatever it started from, it now has a later checkpoint of its own
                resume = {"trainer.resume_mode": "auto"}
            cards.wait_for_release()
    _raise_unless_complete(ending, layout, config)
    if history.applied:
        what = "rehearsal" if rehearsal.active else "run"
        say(f"Warning: the settings as given did NOT fit. This {what} finished only after stepping down:\n")
        say("".join(f"  {step}\n" for step in history.applied))


def _step_down(history: History, failure: Failure, layout: Layout, restarts: int) -> None:
    limit, problem = history.config.trainer.max_oom_restarts, _describe(failure, layout)
    if restarts >= limit:
        why = f"Giving up after {restarts} step-down(s)" if limit else "The step-down is off"
        raise RunError(
            f"{problem}\n{why} (trainer.max_oom_restarts={limit}). `tuner search` finds what fits."
        )
    changes = step_down(history.config, failure.phase, failure.message)
    if changes is None:
        raise RunError(f"{problem}\nNo knob is left to step down. `tuner plan` shows what fills the memory.")
    step = history.add(failure.phase, failure.message, changes)
    say(f"{problem}\nStepping down ({restarts + 1} of at most {limit}): {step}.\n")
    say(f"Recorded in {history.path}. Resuming from the last checkpoint, if there is one.\n")


def _raise_unless_complete(ending: Ending, layout: Layout, config: Config) -> None:
    if ending.failure and ending.failure.kind == "input":
        raise InputError(ending.failure.message)
    if ending.failure:
        raise RunError(_describe(ending.failure, layout))
    again = (
        "The same command" if config.trainer.resume_mode == "auto" else "With trainer.resume_mode=auto, it"
    )
    if ending.killed:
        raise RunError(f"Stopped at once. {again} resumes from the last whole checkpoint, if there is one.")
    if ending.stopped_after is not None:
        saved = f", and saved in {config.trainer.default_local_dir}. {again} resumes" if ending.saved else ""
        raise RunError(f"Stopped on request after step {ending.stopped_after}{saved}.")


def _describe(failure: Failure, layout: Layout) -> str:
    return f"The run {_WHAT_HAPPENED[failure.kind]} in {failure.phase}: {failure.describe(layout.ranks)}"


def _point_to_torchrun(layout: Layout) -> NoReturn:
    raise InputError(
        f"`tuner train` runs one node, and trainer.nnodes is {layout.nodes}. Start this on every node:\n"
        f"  torchrun --nnodes {layout.nodes} --nproc-per-node {layout.ranks} --node-rank NODE "
        "--master-addr HOST --master-port PORT -m trainer FILE.yaml\n"
        "To rehearse the job on one card, add --emulate."
    )
