"""Send the search's requests to the workers, and repeat those that were disturbed or crashed."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.rollout.settings import engine_settings
from tuner.trials.protocol import BROKEN, Outcome, TrialRequest

log = logging.getLogger(__name__)


class Pool(Protocol):
    """What the search needs of a ``WorkerPool``."""

    def run(self, request: TrialRequest, log: Path, *, fresh: bool = False) -> Outcome: ...


class TrialRunner:
    """Runs trials, checks and confirmation runs on a pool, and tracks what restarting its workers costs."""

    def __init__(
        self,
        pool: Pool,
        folder: Path,
        rehearsal: Rehearsal,
        clock: Callable[[], float],
        before_request: Callable[[], None] = lambda: None,
    ) -> None:
        self.rehearsal, self.clock = rehearsal, clock
        self.start_seconds = 0.0  # what new workers took when they last started
        self._pool, self._folder, self._before_request = pool, folder, before_request
        self._engine: object = None  # what the warm workers hold

    def needs_start(self, config: Config) -> bool:
        """Whether the config needs new workers, because the warm ones hold another engine."""
        return engine_settings(config) != self._engine

    def run(
        self, kind: Any, config: Config, log_name: str, *, optional: bool = False, **fields: Any
    ) -> Outcome:
        """Run one request and return its outcome. A worst-case check always gets new workers.

        A request that a foreign process disturbed is run once more. So is one that crashed or hung, unless it
        is ``optional``, which means that the search can go on without it.
        """
        request = TrialRequest(kind=kind, config=config, rehearsal=self.rehearsal, **fields)
        deadline = None if request.time_limit is None else self.clock() + request.time_limit
        retry_if_disturbed, retry_if_broken = True, not optional
        while True:
            outcome = self._once(request, self._folder / log_name)
            settled = outcome.status == "interrupted" or (kind == "check" and outcome.status == "ok")
            if outcome.disturbed and not settled and retry_if_disturbed:
                retry_if_disturbed = False
                log.warning("Another process used the GPU during this measurement, so it is repeated.")
            elif outcome.status in BROKEN and retry_if_broken:
                retry_if_broken = False
                failure = f"{outcome.status} in {outcome.failed_phase}: {outcome.cause[:200]}"
                log.warning("The workers failed, and get a second try. The failure was: %s", failure)
            else:
                return outcome
            if deadline is not None:
                request = request.model_copy(update={"time_limit": deadline - self.clock()})

    def _once(self, request: TrialRequest, log_file: Path) -> Outcome:
        self._before_request()
        starts = request.kind == "check" or self.needs_start(request.config)
        self._engine = None
        outcome = self._pool.run(request, log_file, fresh=request.kind == "check")
        if outcome.status == "ok":
            self._engine = engine_settings(request.config)
        if starts and outcome.status != "interrupted":
            self.start_seconds = outcome.start_seconds or self.start_seconds
        return outcome
