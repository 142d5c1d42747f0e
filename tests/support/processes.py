"""Starting real processes in tests, and looking for what they leave."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.fork_server import Fork, can_fork

ROOT = Path(__file__).parents[2]
SEARCH_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def litter(folder):
    """The processes and files that scripted ranks noted in this folder, and that are still there."""
    notes = [json.loads(path.read_text()) for path in folder.glob("*.litter")]
    pids = [pid for note in notes for pid in note["pids"] if alive(pid)]
    return pids + [file for note in notes for file in note["files"] if Path(file).exists()]


class Python:
    """``python ARGUMENTS`` in a session of its own, like a shell's job, with its output in a file.

    It has ``Popen``'s ways to wait and to signal. A module starts from the fork server where that makes no
    difference to it. With ``fresh``, it and its ranks are new interpreters, as a user's are. It runs on
    ``host``, which is one of ``hosts.py``, if one is given.
    """

    def __init__(self, arguments, log, cwd=None, fresh=False, host=None, **variables):
        self.log = log
        arguments, cwd = list(map(str, arguments)), cwd or log.parent
        environment = os.environ | {"PYTHONPATH": SEARCH_PATH} | variables
        with log.open("w") as file:
            if not fresh and can_fork(arguments, environment, SEARCH_PATH):
                self._process = Fork(arguments, environment, cwd, log, host)
            else:
                self._process = subprocess.Popen(
                    [sys.executable, *arguments],
                    env=environment,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                    preexec_fn=host and host.enter,
                )

    def __getattr__(self, name):
        return getattr(self._process, name)

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition):
        """Wait for something that must happen while the process runs."""

        def happened():
            ended = self.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_until(happened, 500)

    def press_ctrl_c(self):
        os.killpg(self.pid, 2)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()


@contextmanager
def foreign_process():
    """A process that is none of the product's business."""
    with subprocess.Popen(["sleep", "600"]) as process:
        try:
            yield process
        finally:
            process.kill()
