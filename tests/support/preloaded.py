"""The fork server's side: the slow imports, and turning a fork into ``python -m MODULE``.

A command forks its ranks from itself, so they are its real children, with their own sessions, descriptors,
signal handlers and random states. Their reaper and reward processes are new interpreters. Unlike a new
interpreter, a fork shares the server's hash seed, finds torch and the product imported, and shows the
server's command line and environment in /proc. A test that minds passes ``fresh=True`` to ``Python``.
"""

import atexit
import gc
import io
import logging
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

SLOW_IMPORTS = (
    "pandas",
    "trainer.loop",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.qwen3.modeling_qwen3",
    "tuner.cli.main",
    "tuner.run.supervisor",
    "tuner.search.process",
    "tuner.trials.measure",
)
_SEARCH_PATH = list(sys.path)

for _name in SLOW_IMPORTS:
    import_module(_name)
gc.freeze()  # a collection in a fork would otherwise copy every page of these modules


def run_command(arguments, environment, cwd, log):
    """Become ``python ARGUMENTS``. multiprocessing turns the way in which it ends into the exit status."""
    os.chdir(cwd)
    with Path(log).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    _start_afresh(environment)
    os.setsid()  # the test waits for this before it sends a signal
    sys.path.insert(0, str(cwd))
    subprocess.Popen = _ForkingPopen
    try:
        _run_module(*arguments[1:])
    finally:
        atexit._run_exitfuncs()


class _ForkingPopen(subprocess.Popen):
    """Runs a rank's module in the forked child, at the point where ``Popen`` would execute Python."""

    def __init__(self, command, *arguments, **options):
        if command[:3] == [sys.executable, "-P", "-m"]:
            sys.stdout.flush()
            become = partial(_run_rank, command[3:], options["env"], options["pass_fds"])
            options |= {"preexec_fn": become, "restore_signals": False}
        super().__init__(command, *arguments, **options)


def _run_rank(arguments, environment, descriptors):
    try:
        gc.freeze()  # the launcher's garbage must not close descriptors whose numbers the rank has reused
        gc.enable()
        Path("/proc/self/comm").write_text(f"rank {environment['RANK']}")
        _start_afresh(environment)
        kept = sorted({2, *descriptors})
        for low, high in zip(kept, [*kept[1:], os.sysconf("SC_OPEN_MAX")], strict=True):
            os.closerange(low + 1, high)  # closing Popen's own pipe tells it that the child has started
        _run_module(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # a rank exits by itself, unless it breaks before it can


def _start_afresh(environment):
    """Drop the state that executing a new interpreter would have dropped."""
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = _SEARCH_PATH
    tempfile.tempdir = None
    logging.root.handlers.clear()
    torch.seed()
    np.random.seed()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    sys.stdin = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    sys.stdout = _output(1, "strict", buffered=not environment.get("PYTHONUNBUFFERED"))
    sys.stderr = _output(2, "backslashreplace", buffered=False)


def _output(descriptor, errors, buffered):
    return io.TextIOWrapper(io.FileIO(descriptor, "w", False), errors=errors, write_through=not buffered)


def _run_module(module, *arguments):
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
