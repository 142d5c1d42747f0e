"""Ctrl-C and SIGTERM in a search."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from trainer.stopping import StopRequests


class Interrupts(StopRequests):
    """A request to stop is a ``KeyboardInterrupt`` where that is ``allowed``, and elsewhere it waits."""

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
        """Call it now and then: Python drops an exception that a signal raises inside a finalizer."""
        if self.asked and self._allowed:
            raise KeyboardInterrupt


def _stop_at_once() -> NoReturn:
    """A kill loses no finished trial, and the workers' keeper clears up after it."""
    try:
        os.write(sys.stderr.fileno(), b"Stopped at once. The same command resumes.\n")
    finally:
        os._exit(1)
