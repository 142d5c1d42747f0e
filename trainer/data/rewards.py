"""Scoring responses with a reward function, in a child process.

There it runs beside the GPU's work, has a main thread for its own alarms, and can be ended if it hangs.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Self

from trainer.config.schema import Config, RewardFunction
from trainer.data import scorers
from trainer.data.rows import Row
from trainer.errors import InputError, RewardError

SCRIPT = Path(__file__).with_name("reward_process.py")
BEAT_SECONDS = 1.0
MIN_IMPORT_SECONDS = 120.0  # a short reward.timeout is meant for calls, not for importing a large library
STDERR = 2


def has_function(config: Config, prompts: Sequence[Row]) -> bool:
    """Whether the user's function or a built-in one can score all of these prompts."""
    if config.reward.custom_reward_function.path:
        return True
    return all(p.data_source in scorers.ANSWER_READERS and p.ground_truth is not None for p in prompts)


class RewardScorer:
    """Scores one list of responses at a time. The process starts on first use, and after a failure."""

    def __init__(self, config: Config) -> None:
        custom = config.reward.custom_reward_function
        self._function = custom if custom.path else RewardFunction(path=scorers.__file__)
        self._timeout = config.reward.timeout
        self._child: _Child | None = None
        self._scores: Future[list[float]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self, beat: Callable[[], None]) -> None:
        """Start the process, and wait until it has imported the function."""
        self.submit([], [])
        self.collect(beat)

    def submit(self, prompts: Sequence[Row], texts: Sequence[str]) -> None:
        """Start on a response to each prompt, and return at once."""
        if self._scores is not None:  # a step that failed left these behind
            self.close()
        self._child = self._child or _Child(self._function, self._timeout)
        self._scores = self._child.score(list(zip(prompts, texts, strict=True)))

    def collect(self, beat: Callable[[], None]) -> list[float]:
        """Wait for the scores, calling ``beat`` every second. The wait is bounded by ``reward.timeout``."""
        assert self._scores is not None, "nothing was submitted"
        try:
            while wait([self._scores], BEAT_SECONDS).not_done:
                beat()
            scores = self._scores.result()
        except BaseException:
            self.close()
            raise
        self._scores = None
        return scores

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
        self._child = self._scores = None


class _Child:
    """The process, and a thread that talks to it so that neither side waits on a full pipe."""

    def __init__(self, function: RewardFunction, timeout: float) -> None:
        self._function, self._timeout = function, timeout
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", SCRIPT, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=STDERR,
                start_new_session=True,
            )
        self._thread = ThreadPoolExecutor(1, "reward")
        self._loaded = self._thread.submit(self._load)

    def score(self, responses: list[tuple[Row, str]]) -> Future[list[float]]:
        return self._thread.submit(self._score, responses)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._thread.shutdown()
        self._connection.close()

    def _load(self) -> None:
        function = self._function
        path = Path(str(function.path)).expanduser().absolute()
        if not path.is_file():
            raise InputError(
                f"The reward file {function.path} (reward.custom_reward_function.path) does not exist."
            )
        self._send((str(path), function.name, function.reward_kwargs))
        if isinstance(reply := self._reply(max(self._timeout, MIN_IMPORT_SECONDS)), str):
            raise InputError(f"The reward file {function.path} {reply}.")

    def _score(self, responses: list[tuple[Row, str]]) -> list[float]:
        self._loaded.result()
        self._send([(row.data_source, text, row.ground_truth, row.extra_info) for row, text in responses])
        scores = []
        for row, _ in responses:
            if isinstance(reply := self._reply(self._timeout), str):
                function = f"{self._function.name} in {self._function.path}"
                raise RewardError(f"On {row.origin}, the reward function {function} {reply}.")
            scores.append(reply)
        return scores

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # the reply will say that the process ended
            self._connection.send(message)

    def _reply(self, seconds: float) -> float | str:
        """A number, or what went wrong."""
        try:
            if self._connection.poll(seconds):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            return f"ended its process with status {self._process.wait()}"
        return f"did not finish within {seconds:g} seconds (reward.timeout)"
