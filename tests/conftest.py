import importlib.util
import os
import signal
from pathlib import Path

import pytest

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# OpenMP's idle threads would otherwise spin on the core that the other worker's test needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
GPU_DRIVER = Path("/dev/nvidiactl")
USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(USER_CACHE / "huggingface"))
# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_prompt_cache(tmp_path_factory):
    """Keep tokenized prompts out of the user's cache. Downloaded models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def hosts(tmp_path_factory):
    from tests.support.hosts import two_hosts

    with two_hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Run two files at a time, except where the tests would share a GPU or there is only one file."""
    one_file = len(config.args) == 1 and not Path(config.args[0]).is_dir()
    return 0 if one_file or GPU_DRIVER.exists() else 2


def pytest_collection_modifyitems(items):
    wanting = [item for item in items if item.get_closest_marker("gpu")]
    if wanting and not _has_gpu():
        for item in wanting:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def _has_gpu():
    if not GPU_DRIVER.exists() or importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()
