"""A download's progress on stderr: a bar in a terminal, and an occasional plain line anywhere else."""

import shutil
import sys
import time
from typing import Any

from tqdm import tqdm  # type: ignore[import-untyped]

REPORT_SECONDS = 20.0


def file_progress(name: str) -> Any:
    """Return the progress bar class that the hub's client is to use for this file."""

    class DownloadProgress(tqdm):  # type: ignore[type-arg,misc]
        """Draws a bar in a terminal, and otherwise prints a line every ``REPORT_SECONDS``."""

        def __init__(self, *, total: int | None = None, initial: int = 0, **_: Any) -> None:
            columns, lines = shutil.get_terminal_size()  # tqdm draws nothing where a terminal has no size
            super().__init__(
                desc=name,
                total=total,
                initial=initial,
                unit="B",
                unit_scale=True,
                leave=False,
                ncols=columns - 1,
                nrows=lines,
                disable=not sys.stderr.isatty(),
            )
            self._reported = time.monotonic()

        def update(self, n: float | None = 1) -> None:
            if not self.disable:
                super().update(n)
                return
            self.n += n or 0
            if time.monotonic() - self._reported >= REPORT_SECONDS:
                self._reported = time.monotonic()
                whole = f" of {self.format_sizeof(self.total, 'B')}" if self.total else ""
                print(f"{name}: {self.format_sizeof(self.n, 'B')}{whole}", file=sys.stderr, flush=True)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Do nothing. Without these two methods, the client draws a second bar for compressed bytes."""

        set_transfer_postfix_str = update_transfer

    return DownloadProgress
