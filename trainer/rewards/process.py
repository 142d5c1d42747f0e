"""A rank's reward process. It imports no large library, so it starts at once.

The process that the rank starts is a reaper. It runs none of the user's code, so it can always end everything
below it. Its child, the dispatcher, imports the reward file and answers the rank. The dispatcher runs an
``async`` function on its own event loop, and hands the calls of a plain one to workers.
"""

import asyncio
import inspect
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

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
from trainer.rewards.resources import can_fork, open_descriptors
from trainer.rewards.workers import Workers

#: The reaper ends everything at this signal, which it also gets when the rank dies.
CLOSE_SIGNAL = signal.SIGUSR2
_REAPER_SIGNALS = {CLOSE_SIGNAL, signal.SIGCHLD}
#: The dispatcher's exit status when the import has left it in a state that workers cannot inherit.
_CANNOT_FORK = 213


def main() -> None:
    """Run the dispatcher, and end all its descendants when it or the rank ends."""
    descriptor, rank = map(int, sys.argv[1:])
    children.outlast_stop_requests()
    children.signal_at_death_of(rank, CLOSE_SIGNAL)
    children.adopt_orphans()
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        setup = connection.recv()
        signal.pthread_sigmask(signal.SIG_BLOCK, _REAPER_SIGNALS)
        status = _supervise(connection, setup, import_first=True)
        if status is not None and os.waitstatus_to_exitcode(status) == _CANNOT_FORK:
            connection.send(Loaded(final=False))
            status = _supervise(connection, setup, import_first=False)
        if status is not None:
            connection.send(CallFailure.of_exit(status))


def _supervise(connection: Connection, setup: Setup, *, import_first: bool) -> int | None:
    """Run a dispatcher. Returns its wait status, or None if the rank has closed the process."""
    dispatcher = children.fork(partial(_dispatch, connection, setup, import_first))
    try:
        while signal.sigwait(_REAPER_SIGNALS) != CLOSE_SIGNAL:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == dispatcher:
                    return ended[1]
        return None
    finally:
        _kill_descendants()


def _kill_descendants() -> None:
    """Kill a generation at a time: the children of each killed process become this one's."""
    while generation := psutil.Process().children():
        for process in generation:
            process.kill()
        for process in generation:
            os.waitpid(process.pid, 0)


def _dispatch(connection: Connection, setup: Setup, import_first: bool) -> None:
    """Answer the rank. Without ``import_first``, each worker imports the reward file for itself."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _REAPER_SIGNALS)
    children.keep_from_children(connection)
    descriptors = open_descriptors()
    function = load(setup) if import_first else None
    if isinstance(function, CallFailure):
        connection.send(function)
    elif inspect.iscoroutinefunction(function):
        _serve_async(connection, function, setup)
    elif import_first and not can_fork(descriptors):
        os._exit(_CANNOT_FORK)
    else:
        Workers(connection, setup, function).serve()


def _serve_async(connection: Connection, function: Function, setup: Setup) -> None:
    """Answer the rank by running up to ``max_calls`` calls at once on one event loop."""
    max_calls = setup.max_calls

    async def take_calls(calls: Iterator[tuple[int, Call]]) -> None:
        for index, call in calls:
            connection.send(Started(index))
            deadline = asyncio.timeout(setup.abandon_after)
            try:
                async with deadline:
                    outcome = returned(setup, index, call, await function(**call))
            except BaseException as error:
                outcome = raised(index, error)
            if setup.abandon_after and deadline.expired():
                outcome = CallFailure.of_timeout(setup.abandon_after, index)
            connection.send(outcome)

    async def score(calls: list[Call]) -> None:
        waiting = enumerate(calls)
        await asyncio.gather(*(take_calls(waiting) for _ in calls[:max_calls]))

    connection.send(Loaded())
    with asyncio.Runner() as runner:  # one loop for the whole run, since HTTP clients bind themselves to it
        # ``asyncio.to_thread`` would otherwise allow fewer calls at once on a node with few cores.
        runner.get_loop().set_default_executor(ThreadPoolExecutor(max_calls))
        while True:
            runner.run(score(connection.recv()))
