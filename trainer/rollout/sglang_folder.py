"""What the ranks and SGLang's processes share: a private folder, and the messages on its sockets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainer.config.keys import ROLLOUT
from trainer.errors import InputError, RunError


class StartedServer(NamedTuple):
    server_pid: int
    cache_tokens: int


class SchedulerState(NamedTuple):
    running: int
    waiting: int
    cached_tokens: int


class FinishedRequest(NamedTuple):
    tokens: list[int]
    log_probs: list[float]
    preemptions: int


@dataclass(frozen=True)
class EngineFolder:
    """Holds an engine's model config, a socket for each of its ranks, and its processes' first error."""

    path: Path

    def address(self, rank: int) -> str:
        """Where the engine's rank with this index listens."""
        return str(self.path / f"rank{rank}")

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Write down the block's error for the ranks, before SGLang ends all of its processes over it."""
        try:
            yield
        except Exception as error:
            draft = self.path / f"failure-{os.getpid()}"
            with suppress(OSError), draft.open("x", errors="replace") as file:
                print(f"{type(error).__name__}: {error}", end="", file=file, flush=True)
                (self.path / "failure").hardlink_to(draft)  # whole, and only if it is the first
            raise

    @contextmanager
    def waking(self) -> Iterator[None]:
        """Mark the block in which a scheduler exits without an error if the GPU has no room for it."""
        mark = self.path / "waking"
        mark.touch()
        yield
        mark.unlink()

    def failure(self) -> InputError | RunError:
        """Why SGLang's processes have ended."""
        try:
            kind, _, message = (self.path / "failure").read_text().partition(": ")
        except FileNotFoundError:
            if (self.path / "waking").exists():
                return RunError(
                    "SGLang ended while it was waking up, as it does when the GPU is out of memory: "
                    f"{ROLLOUT}.gpu_memory_utilization leaves too little for the models."
                )
            return RunError("One of SGLang's processes crashed or was killed, and left no error message.")
        if kind == InputError.__name__:
            return InputError(message)
        return RunError(f"SGLang failed with {kind}: {message}")
