"""The search's workers on all nodes. They stay warm between requests, and restart only when they must."""

import math
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from trainer.config.schema import Config
from trainer.errors import RunError
from trainer.rollout.settings import process_settings
from tuner.launch.cluster import Cluster
from tuner.launch.launcher import Launcher
from tuner.launch.node import Task
from tuner.launch.ranks import module_command
from tuner.trials.protocol import Outcome, TrialRequest
from tuner.trials.reports import merge

OnPhase = Callable[[str], None]


class WorkerPool:
    """Runs requests on workers, which it starts as needed. ``command`` replaces each rank's program."""

    def __init__(self, command: Sequence[str] | None = None, cluster: Cluster | None = None) -> None:
        self.launcher = Launcher(cluster or Cluster(), lambda config: command or _worker_command(config))
        self._built_for: Hashable = None  # None: the workers cannot serve again

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.launcher.close()

    def run(
        self, request: TrialRequest, log: Path, *, fresh: bool = False, on_phase: OnPhase | None = None
    ) -> Outcome:
        """Run a request, on new workers if ``fresh``, and append the ranks' output to ``log``.

        A failed trial is returned as an outcome. Only bad input, a lost node and an interrupt are raised.
        ``on_phase`` is told the first rank's phase several times a second.
        """
        needs = _fixed_settings(request)
        fresh = fresh or needs != self._built_for
        self._built_for = None
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            file = log.open("ab", buffering=0)
        except OSError as error:
            raise RunError(f"Cannot write the log {log}: {error.strerror}.") from error

        def show(text: str) -> None:
            with suppress(OSError):  # a full disk costs the log, not the measurement
                file.write(text.encode())

        with file:
            try:
                outcome = self._serve(request, fresh, show, on_phase)
            except BaseException:
                self.close()
                raise
            if outcome.status == "ok":
                self._built_for = needs
            else:
                where = f" in {outcome.failed_phase}" if outcome.failed_phase else ""
                show(f"{outcome.status}{where}: {outcome.cause}\n")
        return outcome

    def _serve(
        self, request: TrialRequest, fresh: bool, show: Callable[[str], None], on_phase: OnPhase | None
    ) -> Outcome:
        deadline = math.inf if request.time_limit is None else time.monotonic() + request.time_limit
        stops = self.launcher.cluster.received["stop"]  # from signals on other nodes

        def give_up(task: Task, _: object) -> bool:
            if on_phase:
                on_phase(task.watch.phases[0])
            return bool(stops) or time.monotonic() > deadline

        fields = request.model_dump(mode="json", exclude={"config"})
        reports = self.launcher.run(request.config, request.rehearsal, show, give_up, fields, fresh)
        if stops:  # the same signal may have killed that node's ranks, which is no fault of this config
            raise KeyboardInterrupt
        emulated = request.rehearsal.emulate
        return merge(reports, copies=request.config.trainer.n_gpus_per_node if emulated else 1)


def _worker_command(config: Config) -> list[str]:
    return module_command("tuner.trials.worker", config.actor_rollout_ref.rollout.name)


def _fixed_settings(request: TrialRequest) -> Hashable:
    """All that a worker cannot change once it has served a request."""
    config, rehearsal = request.config, request.rehearsal.model_copy(update={"lengths": None})
    return process_settings(config), config.trainer.device, config.world_size, rehearsal.model_dump_json()
