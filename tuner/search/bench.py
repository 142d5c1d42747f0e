"""The search's requests to its workers."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.rollout.settings import engine_settings
from tuner.trials.protocol import BROKEN, Outcome, Request

log = logging.getLogger(__name__)


class Pool(Protocol):
    def run(self, request: Request, log: Path, *, fresh: bool = False) -> Outcome: ...


class Bench:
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
        return engine_settings(config) != self._engine

    def run(
        self, kind: Any, config: Config, log_name: str, *, optional: bool = False, **fields: Any
    ) -> Outcome:
        """A check gets new workers.

        What another process disturbed is run once more. So is what crashed or hung, unless it is
        ``optional``: the search can go on without it.
        """
        request = Request(kind=kind, config=config, rehearsal=self.rehearsal, **fields)
        deadline = None if request.time_limit is None else self.clock() + request.time_limit
        forgives_sharing, forgives_crash = True, not optional
        while True:
            outcome = self._once(request, self._folder / log_name)
            settled = outcome.status == "interrupted" or (kind == "check" and outcome.status == "ok")
            if outcome.disturbed and not settled and forgives_sharing:
                forgives_sharing = False
                log.warning("Another process used the GPU meanwhile, so this is measured again.")
            elif outcome.status in BROKEN and forgives_crash:
                forgives_crash = False
                ending = f"{outcome.status} in {outcome.failed_phase}: {outcome.cause[:200]}"
                log.warning("This gets a second try, after the %s", ending)
            else:
                return outcome
            if deadline is not None:
                request = request.model_copy(update={"time_limit": deadline - self.clock()})

    def _once(self, request: Request, log_file: Path) -> Outcome:
        self._before_request()
        starts = request.kind == "check" or self.needs_start(request.config)
        self._engine = None
        outcome = self._pool.run(request, log_file, fresh=request.kind == "check")
        if outcome.status == "ok":
            self._engine = engine_settings(request.config)
        if starts and outcome.status != "interrupted":
            self.start_seconds = outcome.start_seconds or self.start_seconds
        return outcome
