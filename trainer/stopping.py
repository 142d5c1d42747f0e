"""What Ctrl-C and SIGTERM mean: either asks for an orderly stop, and a further Ctrl-C for one at once."""

import signal
from collections.abc import Callable
from typing import Self


class StopRequests:
    """Notes the requests instead of ending on them. The callbacks run in the signal's handler."""

    def __init__(
        self, on_asked: Callable[[], None] = lambda: None, on_at_once: Callable[[], None] = lambda: None
    ) -> None:
        self._on_asked, self._on_at_once = on_asked, on_at_once
        self.asked = False
        self.at_once = False

    def listen(self) -> None:
        self._before = {
            number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)
        }

    def __enter__(self) -> Self:
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if not self.asked:
            self.asked = True
            self._on_asked()
        elif number == signal.SIGINT:  # schedulers and wrappers repeat SIGTERM, which must not cost a save
            self.at_once = True
            self._on_at_once()
