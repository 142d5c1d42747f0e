"""A full run: start the trainer, and after an OOM start it again with leaner settings."""

import itertools
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from trainer.checkpoint.resuming import how_to_resume, what_resumes
from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.errors import InputError, RunError, RunStopped
from trainer.system.stopping import StopRequests
from tuner.launch.cluster import join_nodes
from tuner.launch.launcher import Launcher, say
from tuner.launch.node import Task
from tuner.launch.ranks import Event, Topology, module_command
from tuner.launch.watch import Failure, first_cause
from tuner.run.fallbacks import step_down
from tuner.run.history import History

_WHAT_HAPPENED = {
    "oom": "ran out of memory",
    "host_oom": "ran out of host memory",
    "timeout": "hung",
    "error": "failed",
}


def train(config: Config, rehearsal: Rehearsal, command: Sequence[str] | None = None) -> None:
    """Train the job to its end, on all its nodes. ``command`` replaces the program that each rank runs."""
    with (
        join_nodes("train", config, rehearsal) as cluster,
        closing(Launcher(cluster, lambda _: command or module_command("trainer"))) as launcher,
    ):
        if cluster.place.index:
            launcher.follow(config, rehearsal)
        else:
            Supervisor(config, rehearsal, launcher).run()


class Supervisor:
    """On node 0, starts the trainer as often as it must step down, and passes on a request to stop."""

    def __init__(self, config: Config, rehearsal: Rehearsal, launcher: Launcher) -> None:
        self._config, self._rehearsal, self._launcher = config, rehearsal, launcher
        self._stops = StopRequests()
        self._passed_on = False
        self._killed = False  # on request, with no time to save
        self._stopped: Event | None = None  # from a rank that left after a step, as it was asked to
        self._has_saved = False
        self._checkpoint: Path | None = None  # the last one that the ranks saved or resumed

    def run(self) -> None:
        history = History(self._config, self._rehearsal)
        for step in history.applied:
            say(f"Keeping an earlier step-down, from {history.path}: {step}.\n")
        try:
            with self._stops:
                self._train(history)
        except RunError:
            if self._checkpoint:
                say(how_to_resume(self._config, self._checkpoint, self._has_saved) + "\n")
            raise
        self._raise_if_stopped()
        if history.applied:
            _report_step_downs(history, self._rehearsal)

    @property
    def _stop_asked(self) -> bool:
        return self._stops.asked or bool(self._launcher.cluster.received["stop"])

    def _train(self, history: History) -> None:
        topology = Topology.of(self._config, self._rehearsal)
        for restarts in itertools.count():
            # Whatever the run started from, once it has saved it must go on from its own checkpoint.
            config = history.config.with_values({"trainer.resume_mode": "auto"} if self._has_saved else {})
            reports = self._launcher.run(config, self._rehearsal, say, self._follow, fresh=True)
            failure = first_cause(report.failure for report in reports if report.failure)
            if self._killed or not failure:
                return
            if failure.kind == "input":
                raise InputError(failure.message)
            if failure.kind != "oom" or self._stop_asked:
                raise RunError(_describe(failure, topology))
            _step_down(history, failure, topology, restarts)

    def _follow(self, task: Task, events: list[Event]) -> bool:
        """Note what the ranks save, and ask them to stop if we are asked to. Returns whether to kill them."""
        for event in events:
            if event["event"] == "stopped":
                self._stopped = event
                self._has_saved |= event["saved"]
            elif event["event"] == "checkpoint":
                self._checkpoint = Path(event["path"])
                self._has_saved |= event["new"]
        self._killed = self._stops.at_once or (self._stop_asked and task.watch.starting)
        if self._stop_asked and not (self._killed or self._passed_on):
            say("Stopping at the end of this step. Ctrl-C again stops at once.\n")
            task.group.ask_to_stop()  # these ranks tell those of the other nodes
            self._passed_on = True
        return self._killed

    def _raise_if_stopped(self) -> None:
        again, folder = what_resumes(self._config, self._has_saved), self._config.trainer.default_local_dir
        if self._killed:
            raise RunError(
                f"Stopped at once. {again} resumes from the last whole checkpoint, if there is one."
            )
        if self._stopped:
            stopped = f"Stopped on request after step {self._stopped['step']}"
            if self._stopped["saved"]:
                raise RunStopped(f"{stopped}, and saved in {folder}. {again} resumes.")
            raise RunError(f"{stopped}.")


def _report_step_downs(history: History, rehearsal: Rehearsal) -> None:
    """Warn that the settings did not fit. A rehearsal is run to learn that, so it fails instead."""
    what = "rehearsal" if rehearsal.active else "run"
    steps = "".join(f"\n  {step}" for step in history.applied)
    report = f"settings as given did NOT fit. This {what} finished only after stepping down:{steps}"
    if not rehearsal.active:
        say(f"Warning: the {report}\n")
        return
    saved = f"\nThe trained model is saved in {history.path.parent}." if rehearsal.trains_for_real else ""
    raise RunError(f"The {report}{saved}")


def _step_down(history: History, failure: Failure, topology: Topology, restarts: int) -> None:
    """Record leaner settings after an OOM, or raise ``RunError`` if none is left or allowed."""
    limit, problem = history.config.trainer.max_oom_restarts, _describe(failure, topology)
    if restarts >= limit:
        why = f"Giving up after {restarts} step-down(s)" if limit else "The step-down is off"
        raise RunError(
            f"{problem}\n{why} (trainer.max_oom_restarts={limit}). `tuner search` finds what fits."
        )
    changes = step_down(history.config, failure.phase, failure.message)
    if changes is None:
        raise RunError(
            f"{problem}\nNo setting is left that would use less memory. `tuner plan` shows what fills it."
        )
    step = history.add(failure.phase, failure.message, changes)
    say(f"{problem}\nStepping down ({restarts + 1} of at most {limit}): {step}.\n")
    say(f"Recorded in {history.path}. Resuming from the last checkpoint, if there is one.\n")


def _describe(failure: Failure, topology: Topology) -> str:
    what = failure.describe(topology.nodes * topology.ranks)
    return f"The run {_WHAT_HAPPENED[failure.kind]} in {failure.phase}: {what}"
