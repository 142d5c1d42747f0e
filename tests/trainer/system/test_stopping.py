import os
import pty
import signal
import subprocess
import sys

from tests.support.processes import ROOT
from trainer.system.stopping import StopRequests

IN_A_TERMINAL = """
import fcntl, sys, termios, time
from trainer.system.stopping import StopRequests
fcntl.ioctl(0, termios.TIOCSCTTY)
with StopRequests() as stops:
    print("listening", flush=True)
    while not stops.asked:
        time.sleep(0.01)
    print("saving", flush=True)
    print("saved", file=sys.stderr, flush=True)
"""


def test_closing_the_terminal_asks_for_a_stop_and_later_output_does_not_fail():
    terminal, its_end = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    command = [sys.executable, "-c", IN_A_TERMINAL]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams) as process:
        os.close(its_end)
        shown = b""
        while b"\n" not in shown:
            shown += os.read(terminal, 1000)
        os.close(terminal)
        assert process.wait() == 0, shown


def test_a_hang_up_stays_ignored_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with StopRequests() as stops:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert not stops.asked
