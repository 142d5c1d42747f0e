"""Send the search's requests to the workers, and repeat those that were disturbed or crashed."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from tuner.estimate.time.rates import Links
from tuner.search.progress import Progress
from tuner.trials.pool import OnPhase
from tuner.trials.protocol import BROKEN, Outcome, TrialRequest

log = logging.getLogger(__name__)


class Pool(Protocol):
    """What the search needs of a ``WorkerPool``."""

    def run(
        self, request: TrialRequest, log: Path, *, fresh: bool = False, on_phase: OnPhase | None = None
    ) -> Outcome: ...


class TrialRunner:
    """Runs trials, checks and confirmation runs on a pool."""

    def __init__(
        self,
        pool: Pool,
        folder: Path,
        rehearsal: Rehearsal,
        clock: Callable[[], float],
        before_request: Callable[[], None] = lambda: None,
    ) -> None:
        self.rehearsal, self.clock, self.progress = rehearsal, clock, Progress(clock)
        self.links = Links()
        self._pool, self._folder, self._before_request = pool, folder, before_request

    def run(
        self, kind: Any, config: Config, log_name: str, *, optional: bool = False, **fields: Any
    ) -> Outcome:
        """Run one request and return its outcome. A worst-case check always gets new workers.

        A request that a foreign process disturbed is run once more. So is one that crashed or hung, unless it
        is ``optional``, which means that the search can go on without it.
        """
        request = TrialRequest(kind=kind, config=config, rehearsal=self.rehearsal, links=self.links, **fields)
        deadline = None if request.time_limit is None else self.clock() + request.time_limit
        retry_if_disturbed, retry_if_broken = True, not optional
        while True:
            self._before_request()
            log_file, fresh = self._folder / log_name, kind == "check"
            outcome = self._pool.run(request, log_file, fresh=fresh, on_phase=self.progress.set_phase)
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
