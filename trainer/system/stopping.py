"""Ctrl-C, SIGTERM, SIGUSR1 and SIGHUP ask for an orderly stop, and a further Ctrl-C for an immediate one."""

import os
import select
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, Self


class StopRequests:
    """Notes the requests instead of ending on them. The callbacks run in the signal's handler."""

    def __init__(
        self, on_asked: Callable[[], None] = lambda: None, on_at_once: Callable[[], None] = lambda: None
    ) -> None:
        self._on_asked, self._on_at_once = on_asked, on_at_once
        self.asked = False
        self.at_once = False

    def listen(self) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the command must go on
            numbers.append(signal.SIGHUP)
        self._before = {number: signal.signal(number, self._note) for number in numbers}

    def __enter__(self) -> Self:
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:
            _discard_unread_output()
        if not self.asked:
            self.asked = True
            self._on_asked()
        elif number == signal.SIGINT:  # schedulers and wrappers repeat SIGTERM, which must not cost a save
            self.at_once = True
            self._on_at_once()


def interrupt() -> NoReturn:
    """Stop as Python does on Ctrl-C."""
    raise KeyboardInterrupt


def _discard_unread_output() -> None:
    """Send stdout and stderr to /dev/null if their terminal or pipe has closed, so that no write fails."""
    streams = select.poll()
    for descriptor in (1, 2):
        streams.register(descriptor, 0)  # hang-ups and errors are reported without asking
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor, _ in streams.poll(0):
            os.dup2(nowhere.fileno(), descriptor)
