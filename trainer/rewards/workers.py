"""Running a plain reward function's calls at once, each in the main thread of a worker process."""

import asyncio
import inspect
import os
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait

import psutil

from trainer.rewards import children
from trainer.rewards.calls import (
    Call,
    CallFailure,
    Function,
    Loaded,
    Setup,
    Started,
    load,
    raised,
    returned,
)
from trainer.rewards.resources import Usage

#: A batch that is scored within this time needs no more workers.
QUICK_BATCH_SECONDS = 0.1
#: Nor do calls that are shorter than this, since passing them around takes about as long.
QUICK_CALL_SECONDS = 0.002
POLL_SECONDS = 0.005


@dataclass
class _Worker:
    pid: int
    connection: Connection
    loaded: bool = False
    index: int | None = None  # of the call that it is running
    since: float = 0.0


class Workers:
    """Starts with one worker, and adds more while calls queue behind slow ones. They stay for the run.

    The workers inherit ``function``. If that is None, each imports the reward file for itself.
    """

    def __init__(self, rank: Connection, setup: Setup, function: Function | None) -> None:
        self._rank, self._setup, self._function = rank, setup, function
        self._limit = setup.max_calls
        self._workers: list[_Worker] = []
        self._warm = False
        self._next_measurement = 0.0

    def serve(self) -> None:
        """Answer the rank until it closes the connection."""
        first = self._start()
        self._rank.send(self._receive(first))
        first.loaded = True
        while True:
            self._score(deque(enumerate(self._rank.recv())))

    def _score(self, waiting: deque[tuple[int, Call]]) -> None:
        self._next_measurement = time.monotonic() + QUICK_BATCH_SECONDS
        while waiting or any(worker.index is not None for worker in self._workers):
            for worker in self._workers:
                if waiting and worker.loaded and worker.index is None:
                    self._assign(worker, *waiting.popleft())
            if wanted := min(len(waiting), self._limit - len(self._workers)):
                self._grow(wanted)
            busy = [worker for worker in self._workers if worker.index is not None or not worker.loaded]
            limit = self._setup.abandon_after
            answered = wait([worker.connection for worker in busy], POLL_SECONDS if wanted or limit else None)
            for worker in busy:
                if worker.connection in answered:
                    self._handle_answer(worker)
                elif limit and worker.index is not None and time.monotonic() - worker.since > limit:
                    self._rank.send(CallFailure.of_timeout(limit, worker.index))
                    _kill(worker)
                    self._replace(worker)

    def _assign(self, worker: _Worker, index: int, call: Call) -> None:
        worker.index, worker.since = index, time.monotonic()
        self._rank.send(Started(index))
        with suppress(ConnectionError):  # its answer will say that it ended
            worker.connection.send((index, call))

    def _handle_answer(self, worker: _Worker) -> None:
        answer = self._receive(worker)
        if worker.loaded:
            worker.index, self._warm = None, True
            self._rank.send(answer)
            if isinstance(answer, CallFailure) and not self._setup.abandon_after:
                os._exit(0)  # the batch is lost, and the reaper ends the other calls
            if worker.connection.closed:
                self._replace(worker)
        elif isinstance(answer, Loaded):
            worker.loaded = True
        elif isinstance(answer, CallFailure) and len(self._workers) == 1:  # it was to replace the last one
            self._rank.send(CallFailure(f"needed a new process, in which its file {answer.reason}"))
            os._exit(0)
        else:  # the file may take a port or a lock that only one process can have
            self._workers.remove(worker)
            self._stop_growing("could not import the file once more")

    def _replace(self, ended: _Worker) -> None:
        self._workers.remove(ended)
        self._start()

    def _grow(self, wanted: int) -> None:
        """Start up to ``wanted`` more workers, if calls are slow and the node has room."""
        now = time.monotonic()
        if now < self._next_measurement or not all(worker.loaded for worker in self._workers):
            return
        if 2 * sum(now - worker.since > QUICK_CALL_SECONDS for worker in self._workers) < len(self._workers):
            return
        usage = Usage.measure(len(self._workers))
        # A worker that has answered looks idle, but it was not waiting for anything.
        usage.computing += len(wait([worker.connection for worker in self._workers], 0))
        count = min(wanted, usage.room(self._setup.cores, self._setup.memory_bytes, warm=self._warm))
        if not count:  # spend at most a tenth of the time on measuring in vain
            self._next_measurement = now + 10 * (time.monotonic() - now)
        try:
            for _ in range(count):
                self._start()
        except OSError as error:
            self._stop_growing(f"could not start ({error.strerror})")

    def _stop_growing(self, reason: str) -> None:
        if self._limit == self._setup.max_calls:
            print(f"A further worker for the reward function {reason}. The others go on.", file=sys.stderr)
        self._limit = len(self._workers)

    def _start(self) -> _Worker:
        ours, theirs = Pipe()
        children.keep_from_children(ours)
        with theirs:
            worker = _Worker(children.fork(partial(_work, theirs, self._setup, self._function)), ours)
        self._workers.append(worker)
        return worker

    def _receive(self, worker: _Worker) -> object:
        try:
            return worker.connection.recv()
        except (EOFError, ConnectionError):
            worker.connection.close()
            return CallFailure.of_exit(os.waitpid(worker.pid, 0)[1], worker.index)


def _kill(worker: _Worker) -> None:
    """End a worker, and the processes that it started."""
    process = psutil.Process(worker.pid)
    for each in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    os.waitpid(worker.pid, 0)
    worker.connection.close()


def _work(connection: Connection, setup: Setup, inherited: Function | None) -> None:
    """Run calls one at a time in a worker process."""
    children.keep_from_children(connection)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # or every worker would draw the same numbers; Python reseeds ``random`` itself
    function = load(setup) if inherited is None else inherited
    if isinstance(function, CallFailure):
        connection.send(function)
        return
    connection.send(Loaded())
    runner = asyncio.Runner()  # a plain wrapper around an ``async`` function returns a coroutine
    while True:
        index, call = connection.recv()
        try:
            value = function(**call)
            value = runner.run(value) if inspect.iscoroutine(value) else value
            outcome = returned(setup, index, call, value)
        except BaseException as error:
            outcome = raised(index, error)
        connection.send(outcome)
