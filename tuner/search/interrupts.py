"""Handle Ctrl-C and SIGTERM during a search."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from trainer.system.stopping import StopRequests


class Interrupts(StopRequests):
    """Raises ``KeyboardInterrupt`` on a request to stop, but only inside an ``allowed`` block."""

    def __init__(self) -> None:
        super().__init__(on_asked=self.check, on_at_once=_stop_at_once)
        self._allowed = False

    @contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._allowed = True
            self.check()
            yield
        finally:
            self._allowed = False

    def check(self) -> None:
        """Raise if a stop is pending. Call it regularly: Python drops exceptions raised in finalizers."""
        if self.asked and self._allowed:
            raise KeyboardInterrupt


def _stop_at_once() -> NoReturn:
    """Exit now. Finished trials are already saved, and the reaper cleans up after the workers."""
    try:
        os.write(sys.stderr.fileno(), b"Stopped at once. The same command resumes.\n")
    finally:
        os._exit(1)
