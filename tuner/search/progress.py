"""Show what a search is doing: one live display on a terminal, and plain lines anywhere else."""

import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from tuner.records import Knobs, TrialRecord
from tuner.search.budget import show_duration

log = logging.getLogger(__name__)

#: A log gets a line after so many seconds, for as long as one activity goes on.
QUIET_SECONDS = 25.0
_SHOWN_CHANGES = 8


class Progress:
    """The search's present activity. The search updates it, and another thread shows it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.best = "none yet"
        self._clock, self._end = clock, math.inf
        self._activity, self._phase = "Preparing", ""
        self._changes: Knobs = {}

    def begin(self, activity: str, changes: Knobs | None = None, *, quietly: bool = False) -> None:
        self._activity, self._phase, self._changes = activity, "", changes or {}
        if not quietly:
            log.info("%s.", activity)

    def set_best(self, trial: TrialRecord | None) -> None:
        self.best = f"trial {trial.number}, {trial.throughput:,.0f} tokens/s" if trial else "none yet"

    def set_phase(self, phase: str) -> None:
        self._phase = phase

    def expect(self, seconds: float) -> None:
        """Set the time that the rest of the search should take."""
        self._end = self._clock() + seconds

    @property
    def time_left(self) -> str:
        if (left := self._end - self._clock()) == math.inf:
            return ""
        return f"About {show_duration(left)} left." if left >= 1 else "This takes longer than expected."

    @contextmanager
    def shown(self) -> Iterator[None]:
        console = Console(stderr=True, soft_wrap=True)
        with self._live(console) if sys.stderr.isatty() and console.is_interactive else self._logged():
            yield

    @contextmanager
    def _live(self, console: Console) -> Iterator[None]:
        terminal = sys.stderr
        live = Live(console=console, get_renderable=self._display, transient=True, redirect_stdout=False)
        with live, ExitStack() as restore:
            for handler in logging.root.handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream is terminal:
                    handler.setStream(sys.stderr)  # now the display's own, which prints above it
                    restore.callback(handler.setStream, terminal)
            yield

    @contextmanager
    def _logged(self) -> Iterator[None]:
        done = threading.Event()

        def speak() -> None:
            while not done.wait(QUIET_SECONDS):
                log.info("  %s. %s", self._status(), self.time_left)

        threading.Thread(target=speak, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _status(self) -> str:
        return f"{self._activity}: {self._phase}" if self._phase else self._activity

    def _display(self) -> Text:
        changes = [f"  {key}={value}" for key, value in self._changes.items()]
        more = [f"  and {len(changes) - _SHOWN_CHANGES} more"] * (len(changes) > _SHOWN_CHANGES)
        lines = ["", *changes[:_SHOWN_CHANGES], *more, f"Best so far: {self.best}. {self.time_left}"]
        return Text.assemble("\n", (self._status(), "bold"), "\n".join(lines))
