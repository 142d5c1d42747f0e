"""The engines and devices that tests run on.

vLLM's CPU build lives in an environment of its own, whose Python ``VLLM_CPU_PYTHON`` names.
"""

import os
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock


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
    marks = [pytest.mark.gpu] if setup.device == "cuda" else [pytest.mark.slow] * (setup.engine == "vllm")
    return pytest.param(setup, id=str(setup), marks=marks)


def interpreter(setup):
    if (setup.engine, setup.device) != ("vllm", "cpu"):
        return sys.executable
    if "VLLM_CPU_PYTHON" not in os.environ:
        assert not os.environ.get("CI"), "CI must set VLLM_CPU_PYTHON"
        pytest.skip("VLLM_CPU_PYTHON is not set")
    return os.environ["VLLM_CPU_PYTHON"]


def exclusive(setup):
    """Hold this while the ranks run. Those of vLLM's CPU build share memory under a name that is fixed."""
    if (setup.engine, setup.device) != ("vllm", "cpu") or setup.ranks == 1:
        return nullcontext()
    return FileLock(Path(tempfile.gettempdir(), f"vllm-cpu-tests-{os.getuid()}.lock"))
