"""Send a rank's events to its launcher, as JSON Lines on an inherited pipe."""

import json
import os
import time
from typing import Any

from trainer.errors import InputError, RewardError, RunError
from trainer.specs.engines import ENGINES
from trainer.specs.phases import Phase

EVENTS_VARIABLE = "TRAINER_EVENTS_FD"
_OUT_OF_MEMORY = (
    "out of memory",
    "cublas_status_alloc_failed",
    *(
        text
        for engine in ENGINES.values()
        for text in (*engine.too_small_messages, *engine.not_free_messages)
    ),
)


class Events:
    """Reports a rank's progress, results and failures. It does nothing if no launcher supervises the rank."""

    def __init__(self) -> None:
        descriptor = os.environ.get(EVENTS_VARIABLE)
        self._pipe = open(int(descriptor), "w", closefd=False) if descriptor else None  # noqa: SIM115
        self.phase: str = Phase.START

    @property
    def supervised(self) -> bool:
        return self._pipe is not None

    def send(self, event: str, **fields: Any) -> None:
        if self._pipe:
            self._pipe.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")
            self._pipe.flush()

    def heartbeat(self, phase: str | None = None) -> None:
        """Show progress, and say when a new phase begins."""
        self.phase = phase or self.phase
        self.send("heartbeat", phase=self.phase)

    def failure(self, error: BaseException, *, final: bool = True) -> None:
        """Report an error. After one that is not ``final``, the rank is left time to save."""
        kind = failure_kind(error)
        message = (
            str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        )
        self.send("failure" if final else "failing", kind=kind, phase=self.phase, message=message)


def failure_kind(error: BaseException) -> str:
    """Classify an error as ``input``, ``oom``, ``host_oom`` or ``error``."""
    if isinstance(error, InputError):
        return "input"
    if isinstance(error, RewardError):
        return "error"
    cause: BaseException | None = error
    while cause is not None:
        text = str(cause).lower()
        if isinstance(cause, MemoryError) or "can't allocate memory" in text:
            return "host_oom"
        if any(sign in text for sign in _OUT_OF_MEMORY):
            return "oom"
        cause = cause.__cause__
    return "error"
