"""A rank's line to its supervisor: JSON objects, one a line, on an inherited pipe."""

import json
import os
import time
from typing import Any

from trainer.errors import InputError, RewardError, RunError

EVENTS_VARIABLE = "TRAINER_EVENTS_FD"
#: vLLM's words when its share of the card is too small for the weights and one sequence.
SHARE_TOO_SMALL = ("no available memory for the cache blocks", "larger than the available kv cache memory")
#: Its words when that share is not free.
SHARE_TAKEN = "less than desired gpu memory utilization"
_OUT_OF_MEMORY = ("out of memory", "cublas_status_alloc_failed", SHARE_TAKEN, *SHARE_TOO_SMALL)


class Events:
    """Silent when nobody supervises the process."""

    def __init__(self) -> None:
        descriptor = os.environ.get(EVENTS_VARIABLE)
        self._pipe = open(int(descriptor), "w", closefd=False) if descriptor else None  # noqa: SIM115
        self.phase = "start"

    @property
    def supervised(self) -> bool:
        return self._pipe is not None

    def send(self, event: str, **fields: Any) -> None:
        if self._pipe:
            self._pipe.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")
            self._pipe.flush()

    def beat(self, phase: str | None = None) -> None:
        """Show progress, and say when a new phase begins."""
        self.phase = phase or self.phase
        self.send("beat", phase=self.phase)

    def failure(self, error: BaseException) -> None:
        kind = failure_kind(error)
        message = (
            str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
        )
        self.send("failure", kind=kind, phase=self.phase, message=message)


def failure_kind(error: BaseException) -> str:
    """One of ``input``, ``oom``, ``host_oom`` and ``error``."""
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
