"""The engines and devices that tests run on.

On a CPU, vLLM and SGLang each live in an environment of their own, whose Python ``VLLM_CPU_PYTHON`` or
``SGLANG_CPU_PYTHON`` names. On a GPU, the tests run the engines that are installed.
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock

from trainer.specs.engines import ENGINES


@dataclass(frozen=True)
class Setup:
    engine: str
    device: str
    ranks: int = 1
    #: If set, vLLM decodes in bursts of this length, in fp32, with a cache that forces preemptions.
    burst: int | None = None

    def __str__(self):
        return f"{self.engine}-{self.device}-{self.ranks}" + (f"-burst{self.burst}" if self.burst else "")


def case(*fields):
    setup = Setup(*fields)
    marks = [pytest.mark.gpu] if setup.device == "cuda" else [pytest.mark.slow] * (setup.engine != "hf")
    return pytest.param(setup, id=str(setup), marks=marks)


def interpreter(setup):
    package = ENGINES[setup.engine].package
    if package and setup.device == "cpu":
        variable = f"{package.upper()}_CPU_PYTHON"
        if variable not in os.environ:
            assert not os.environ.get("CI"), f"CI must set {variable}"
            pytest.skip(f"{variable} is not set")
        return os.environ[variable]
    if package and not find_spec(package):
        pytest.skip(f"{package} is not installed")
    return sys.executable


def exclusive(setup):
    """Hold this while the ranks run. Those of vLLM's CPU build share memory under a name that is fixed."""
    if (setup.engine, setup.device) != ("vllm", "cpu") or setup.ranks == 1:
        return nullcontext()
    return FileLock(Path(tempfile.gettempdir(), f"vllm-cpu-tests-{os.getuid()}.lock"))
