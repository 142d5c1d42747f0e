"""Starts ``python -m MODULE`` as a fork of a server that has already imported torch and transformers.

Those imports take a new interpreter about five seconds, which is more than most tests' training takes.
``preloaded.py`` is the server's side, and says how a fork differs from a new interpreter.
"""

import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

#: The modules that do nothing before their imports that a fork would miss, such as adding to a registry.
_FORKABLE = (
    "tuner",
    "trainer",
    "torch.distributed.run",
    "tests.support.recording_rank",
    "tests.support.scripted_node",
)
#: Variables that begin so are read when Python starts or a library is imported, which is too early to fork.
_READ_EARLY = ("PYTHON", "LANG", "LC_", "LD_", "HF_", "TRANSFORMERS_", "TORCH_", "CUDA_")
_ENVIRONMENT = dict(os.environ)  # taken while tests are collected, so before any of them changes it


def can_fork(arguments, environment, search_path):
    """Whether a fork would behave as ``python ARGUMENTS`` does. A GPU's driver does not survive a fork."""

    def read_early(variables):
        return {name: value for name, value in variables.items() if name.startswith(_READ_EARLY)}

    same_start = read_early(environment) == read_early(_ENVIRONMENT | {"PYTHONPATH": search_path})
    forkable = arguments[0] == "-m" and arguments[1] in _FORKABLE
    return forkable and same_start and not Path("/dev/nvidiactl").exists()


class Fork:
    """A process in a session of its own, with the part of ``subprocess.Popen``'s interface that tests use."""

    def __init__(self, arguments, environment, cwd, log, host):
        self.args = arguments
        context = _server(environment["PYTHONPATH"])
        self._process = context.Process(
            target=_run, args=(host, arguments, environment, cwd, log), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid
        with suppress(ProcessLookupError):
            while self.poll() is None and os.getsid(self.pid) != self.pid:
                time.sleep(0.001)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server(search_path):
    from trainer.runtime.process import DEFAULTS

    context = multiprocessing.get_context("forkserver")
    # multiprocessing imports pytest's main script again in every fork.
    context.set_forkserver_preload(["pytest", "tests.support.preloaded"])
    # OpenMP's threads do not survive a fork. A rank that wants more than one asks torch for them.
    variables = DEFAULTS | _ENVIRONMENT | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1"}
    with patch.dict(os.environ, variables | {"PYTHONSAFEPATH": "1"}, clear=True):
        forkserver.ensure_running()
    return context


def _run(host, *arguments):
    from tests.support.preloaded import run_command

    if host:
        host.enter()
    run_command(*arguments)
