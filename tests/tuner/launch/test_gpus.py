"""Real workers, on GPUs whose readings the tests control."""

import itertools
import time

import pytest

from tests.support import nvml
from tests.support.processes import alive
from tests.support.scripted_rank import COMMAND
from tests.support.trials import pids, request
from tuner.launch import gpus, node
from tuner.launch.ranks import RankGroup
from tuner.trials.pool import WorkerPool

READY = ["send", "ready", {}]
OOM = ["fail", "oom", "CUDA out of memory"]
OURS, THEIRS = 4_000_001, 4_000_002  # as the host numbers them, which a container cannot look up


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(node, "_FOREIGN_PROCESS_SECONDS", 0.01)
    monkeypatch.setattr(gpus, "_QUIET_SECONDS", 0.1)
    with WorkerPool(COMMAND) as pool:
        yield lambda *actions: pool.run(request(actions, ranks=1, device="cuda"), tmp_path / "log")


@pytest.fixture
def cue(tmp_path):
    """A file, and the actions that make it appear for long enough to be seen."""
    path = tmp_path / "cue"
    return path, (["sleep", 0.1], ["touch", str(path)], ["sleep", 0.3])


def test_the_ranks_own_gpu_is_measured_less_what_is_withheld(monkeypatch, run, cue):
    path, actions = cue
    mine = nvml.FakeGpu("GPU-b", lambda: 60 if path.exists() else 0, [OURS])
    nvml.install(monkeypatch, [nvml.FakeGpu("GPU-a", 0.5), mine])
    outcome = run(["send", "gpu", {"uuid": "b", "withheld_gib": 39}], READY, *actions)
    assert (outcome.status, outcome.peak_gib, outcome.disturbed) == ("ok", 21, False)
    assert outcome.start_seconds > 0


def test_a_failure_returns_only_when_the_memory_is_back(monkeypatch, tmp_path, run, cue):
    path, actions = cue
    readings_after_death = []

    def used():
        if path.exists() and not any(map(alive, pids(tmp_path / "log"))):
            readings_after_death.append(time.monotonic())
        return 70 if path.exists() and len(readings_after_death) < 10 else 0

    nvml.install(monkeypatch, [nvml.FakeGpu("GPU-a", used)])
    outcome = run(READY, *actions, OOM)
    assert (outcome.status, outcome.peak_gib, outcome.disturbed) == ("oom", 70, False)
    assert len(readings_after_death) >= 10


def test_memory_that_never_comes_back_was_a_foreign_processes(monkeypatch, capsys, run, cue):
    path, actions = cue
    monkeypatch.setattr(gpus, "_RELEASE_SECONDS", 0.1)
    nvml.install(monkeypatch, [nvml.FakeGpu("GPU-a", lambda: 30 if path.exists() else 0)])
    assert run(*actions, OOM).disturbed
    assert "another process holds 30.0 GiB" in capsys.readouterr().err
    assert not run(OOM).disturbed


def test_our_own_workers_never_disturb_but_a_newcomer_does(monkeypatch, tmp_path, run, cue):
    path, actions = cue
    arrived = tmp_path / "arrived"
    users = lambda: [OURS] * arrived.exists() + [THEIRS] * path.exists()  # noqa: E731
    nvml.install(monkeypatch, [nvml.FakeGpu("GPU-a", pids=users)])
    assert not run(["sleep", 0.1], ["touch", str(arrived)], ["sleep", 0.1], READY, ["sleep", 0.1]).disturbed
    assert run(READY, *actions).disturbed
    assert not run(READY).disturbed  # it holds on, but computes nothing


def test_a_process_that_comes_while_the_spares_import_may_be_one_of_them(monkeypatch, run, cue):
    path, actions = cue
    clock = itertools.count()
    monkeypatch.setattr(RankGroup, "cpu_seconds", lambda group: next(clock))
    nvml.install(monkeypatch, [nvml.FakeGpu("GPU-a", pids=lambda: [OURS] + [OURS + 2] * path.exists())])
    assert not run(READY, *actions).disturbed


@pytest.mark.parametrize(("percent", "disturbed"), [(0, False), (90, True)])
def test_a_busy_gpu_is_reported_and_disturbs_while_it_computes(monkeypatch, capsys, run, percent, disturbed):
    nvml.install(monkeypatch, [nvml.FakeGpu("GPU-a"), nvml.FakeGpu("GPU-b", 12, [THEIRS], percent)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert run(READY).disturbed == disturbed
    assert capsys.readouterr().err.count("GPU-b is busy: another process holds 12.0 GiB") == 1


def test_without_nvml_a_trial_runs_and_has_no_peak(monkeypatch, run):
    monkeypatch.setattr("tuner.hardware._nvml_works", lambda: False)
    outcome = run(["send", "gpu", {"uuid": "GPU-a", "withheld_gib": 0}], READY)
    assert (outcome.status, outcome.peak_gib, outcome.disturbed) == ("ok", None, False)
