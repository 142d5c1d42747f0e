"""Scoring responses with a reward function, in other processes.

There it runs beside the GPU's work, has a main thread for its own alarms, and can be ended if it hangs.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Self

import psutil

from trainer.config.keys import REWARD_ARGUMENTS
from trainer.config.reward_rules import manager_spec
from trainer.config.schema import Config, RewardFunction
from trainer.config.secrets import redact, resolved_arguments
from trainer.data import scorers
from trainer.data.rows import Example
from trainer.errors import InputError, RewardError
from trainer.rewards.calls import (
    BATCH_KEYWORDS,
    KEYWORDS,
    Call,
    CallFailure,
    CallResult,
    Loaded,
    ResponseScore,
    Setup,
    Started,
)
from trainer.rewards.process import CLOSE_SIGNAL
from trainer.system.container import memory_limits, usable_cores
from trainer.units import GIB

#: Runs the reward process from this copy of the package, whether or not it is the installed one.
PROGRAM = f"""
import sys
if (root := {str(Path(__file__).parents[2])!r}) not in sys.path:
    sys.path.insert(0, root)
from trainer.rewards.process import main
main()
"""
HEARTBEAT_SECONDS = 1.0
MIN_IMPORT_SECONDS = 120.0  # a short reward.timeout is meant for calls, not for importing a large library
CLOSE_SECONDS = 30.0
MAX_WORKER_BYTES = 4 * GIB  # for all of a rank's workers
MAX_REASON_CHARACTERS = 1000
STDERR = 2


def has_function(config: Config, prompts: Sequence[Example]) -> bool:
    """Whether the user's function or a built-in one can score all of these prompts."""
    if config.reward.custom_reward_function.path:
        return True
    return all(scorers.scorer_for(p.data_source) and p.ground_truth is not None for p in prompts)


class RewardProcess:
    """Scores one list of responses at a time. The process starts on first use, and after a failure."""

    def __init__(self, config: Config) -> None:
        self.config = config
        #: All that the function returned for each response that was last collected.
        self.results: list[ResponseScore] = []
        self._child: _Child | None = None
        self._pending: Future[list[ResponseScore]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self, heartbeat: Callable[[], None]) -> None:
        """Start the process, and wait until it has imported the function."""
        self.submit([], [])
        self.collect(heartbeat)

    def submit(self, prompts: Sequence[Example], texts: Sequence[str]) -> None:
        """Start on a response to each prompt, and return at once."""
        if self._pending is not None:  # a step that failed left these behind
            self.close()
        self._child = self._child or _Child(self.config)
        self._pending = self._child.score(list(zip(prompts, texts, strict=True)))

    def is_busy(self) -> bool:
        """Wait up to a second for what was submitted, and say whether it is still being scored."""
        return self._pending is not None and bool(wait([self._pending], HEARTBEAT_SECONDS).not_done)

    def collect(self, heartbeat: Callable[[], None]) -> list[float]:
        """Wait for the scores, calling ``heartbeat`` every second. ``reward.timeout`` bounds each call."""
        assert self._pending is not None, "nothing was submitted"
        try:
            while self.is_busy():
                heartbeat()
            self.results = self._pending.result()
        except BaseException:
            self.close()
            raise
        self._pending = None
        return [result.score for result in self.results]

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
        self._child = self._pending = None


class _Child:
    """The process, and a thread that talks to it so that neither side waits on a full pipe."""

    def __init__(self, config: Config) -> None:
        custom = config.reward.custom_reward_function
        self._function = custom if custom.path else RewardFunction(path=scorers.__file__)
        self._config, self._manager = config, manager_spec(config)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", PROGRAM, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=STDERR,
                start_new_session=True,
            )
        self._thread = ThreadPoolExecutor(1, "reward")
        self._loaded = self._thread.submit(self._load)

    def score(self, responses: list[tuple[Example, str]]) -> Future[list[ResponseScore]]:
        return self._thread.submit(self._score, responses)

    def kill(self) -> None:
        """End the process and all that it started."""
        self._process.send_signal(CLOSE_SIGNAL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSE_SECONDS)
        with suppress(ProcessLookupError):  # in case the reaper was itself killed, or is stuck
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._thread.shutdown()
        self._connection.close()

    def _load(self) -> None:
        function, config = self._function, self._config
        path = Path(str(function.path)).expanduser().absolute()
        if not path.is_file():
            raise InputError(
                f"The reward file {function.path} (reward.custom_reward_function.path) does not exist."
            )
        kwargs = resolved_arguments(config, REWARD_ARGUMENTS) if function.reward_kwargs else {}
        cores, memory = _cores_and_memory()
        self._send(
            Setup(
                path,
                function.name,
                kwargs,
                config.reward.max_concurrent_calls,
                cores,
                memory,
                whole_batch=self._manager.whole_batch,
                positional=self._manager.positional,
                abandon_after=config.reward.timeout if self._manager.failure_scores_zero else None,
            )
        )
        seconds = max(config.reward.timeout, MIN_IMPORT_SECONDS)
        while (reply := self._reply(time.monotonic(), seconds)) != Loaded():
            if isinstance(reply, CallFailure):
                raise InputError(f"The reward file {function.path} {self._printable(reply)}.")

    def _score(self, responses: list[tuple[Example, str]]) -> list[ResponseScore]:
        """Send the calls and gather their results. Raises ``RewardError`` at a failure or a timeout."""
        self._loaded.result()
        calls, forgiving = self._calls(responses), self._manager.failure_scores_zero
        self._send(calls)
        # A process that ends its overdue calls itself needs time to do so.
        seconds = self._config.reward.timeout + (CLOSE_SECONDS if forgiving else 0)
        running: dict[int, float] = {}  # when each call began, the oldest first
        results: dict[int, list[ResponseScore]] = {}
        while len(results) < len(calls):
            # With no call running, the next one to start is the one that is waited for.
            oldest, since = next(iter(running.items()), (len(results), None))
            match self._reply(since, seconds):
                case Started(index):
                    running[index] = time.monotonic()
                case CallResult(index, scores):
                    results[index] = scores
                    del running[index]
                case CallFailure(_, int(index)) as failure if forgiving:
                    results[index] = [ResponseScore(0.0, failure=self._message(failure, responses, index))]
                    del running[index]
                case CallFailure(_, culprit) as failure:
                    raise RewardError(
                        self._message(failure, responses, oldest if culprit is None else culprit)
                    )
        return [score for index in range(len(calls)) for score in results[index]]

    def _calls(self, responses: list[tuple[Example, str]]) -> list[Call]:
        """The function's keywords for each call. verl counts the prompt and the response as a turn each."""
        added: dict[str, object] = {"num_turns": 2}
        if self._manager.passes_experiment_name:
            added["experiment_name"] = self._config.trainer.experiment_name
        arguments = []
        for row, text in responses:
            extra_info = row.extra_info
            if isinstance(extra_info, Mapping):
                extra_info = {**extra_info, **added, "rollout_reward_scores": {}}
            arguments.append((row.data_source, text, row.ground_truth, extra_info))
        if self._manager.whole_batch and arguments:
            return [dict(zip(BATCH_KEYWORDS, map(list, zip(*arguments, strict=True)), strict=True))]
        return [dict(zip(KEYWORDS, values, strict=True)) for values in arguments]

    def _message(self, failure: CallFailure, responses: list[tuple[Example, str]], index: int) -> str:
        whole = f"a batch of {len(responses)} responses"
        place = whole if self._manager.whole_batch else responses[index][0].origin
        function = f"the reward function {self._function.name} in {self._function.path}"
        return f"On {place}, {function} {self._printable(failure)}."

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # the reply will say that the process ended
            self._connection.send(message)

    def _reply(self, since: float | None, seconds: float) -> object:
        """The next message, or a failure if none has come when ``seconds`` have passed since ``since``."""
        try:
            if self._connection.poll(None if since is None else max(0, since + seconds - time.monotonic())):
                return self._connection.recv()
        except (EOFError, OSError):
            return CallFailure(f"ended its process with status {self._process.wait()}")
        return CallFailure.of_timeout(seconds)

    def _printable(self, failure: CallFailure) -> str:
        """The reason without secrets. It is shortened only then, since a part of a secret would be missed."""
        reason, half = redact(failure.reason, self._config), MAX_REASON_CHARACTERS // 2
        return reason if len(reason) <= MAX_REASON_CHARACTERS else f"{reason[:half]} ... {reason[-half:]}"


def _cores_and_memory() -> tuple[int, int]:
    """What one rank's workers may use. Those of a node get at most a quarter of its free memory."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    free = min([psutil.virtual_memory().available, *(limit - used for limit, used in memory_limits())])
    return max(1, usable_cores() // ranks), min(MAX_WORKER_BYTES, free // (4 * ranks))
