"""Starting the processes that score rewards, and tying each one's life to its parent's."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

_STOP_REQUESTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def fork(main: Callable[[], None]) -> int:
    """Run ``main`` in a child that dies with this process, and return the child's id."""
    parent = os.getpid()
    if child := os.fork():
        return child
    try:
        outlast_stop_requests()
        signal_at_death_of(parent, signal.SIGKILL)
        main()
    except (EOFError, ConnectionError):  # nobody waits for its answers any more
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def outlast_stop_requests() -> None:
    """A run that is told to stop finishes its step, and needs that step's rewards.

    The function's own children must still be able to be stopped, so the signals are handled rather than
    ignored, and a forked child gets the default handlers back. They are blocked until it has, or a child
    that is terminated as soon as it starts would live on, and a pool would wait for it for ever.
    """
    for number in _STOP_REQUESTS:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(
        before=partial(signal.pthread_sigmask, signal.SIG_BLOCK, _STOP_REQUESTS),
        after_in_parent=partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, _STOP_REQUESTS),
        after_in_child=_obey_stop_requests,
    )


def signal_at_death_of(parent: int, number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(0)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, even one in a session of its own."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def keep_from_children(connection: Connection) -> None:
    """Close the connection in forked children, so that its other end notices when this process dies."""
    os.register_at_fork(after_in_child=connection.close)


def _obey_stop_requests() -> None:
    for number in _STOP_REQUESTS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_REQUESTS)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)
