"""What a search shows while it runs."""

import io
import logging
import time

from tests.support.processes import wait_until
from tuner.search.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def begun():
    progress = Progress(time.monotonic)
    progress.begin("Trial 3", {"actor.[bold]limit": 4096}, quietly=True)
    progress.set_phase("update_actor")
    progress.best = "trial 1"
    progress.expect(600)
    return progress


def test_a_log_gets_plain_lines_while_one_activity_lasts(monkeypatch, caplog, capsys):
    monkeypatch.setattr("tuner.search.progress.QUIET_SECONDS", 0.01)
    monkeypatch.setenv("FORCE_COLOR", "1")
    caplog.set_level("INFO")
    with begun().shown():
        wait_until(lambda: len(caplog.messages) > 1)
    assert caplog.messages[0] == "  Trial 3: update_actor. About 10.0 min left."
    assert "\x1b" not in capsys.readouterr().err


def test_a_terminal_gets_one_display_and_log_lines_above_it(monkeypatch):
    terminal = Terminal()
    handler = logging.StreamHandler(terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(logging.root, "handlers", [handler])
    with begun().shown():
        logging.getLogger("tuner").warning("A line.")
    before, _, after = terminal.getvalue().partition("A line.\n")
    for text in (
        "Trial 3: update_actor",
        "actor.[bold]limit=4096",
        "Best so far: trial 1. About 10.0 min left.",
    ):
        assert text in after
    assert "Trial 3" not in before.rpartition("\x1b[2K")[2]  # the display is erased first
    assert handler.stream is terminal
