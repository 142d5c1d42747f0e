import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import report_studies
from trainer.config.roles import roles
from trainer.errors import InputError
from trainer.pretrained.model_config import load_shape
from tuner.cli import plan
from tuner.estimate.memory.model import MemoryModel
from tuner.hardware import HOST_LIMIT_VARIABLE, GpuInfo
from tuner.records import save_study

ROOT = Path(__file__).parents[3]
OFFLOADED = ["actor.fsdp_config.optimizer_offload=true"]


def python(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)


@pytest.fixture
def planned(capsys):
    def run(*args, as_json=True, **flags):
        plan.command(list(args), **{"model": "qwen2-7b", "gpus": 8} | flags, as_json=as_json)
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return run


def test_with_no_gpu_it_states_the_gpu_that_it_assumes_and_imports_no_torch():
    done = python("-X", "importtime", "-m", "tuner", "plan", "--model", "qwen2-7b", "--gpus", "1", "--json")
    answer = json.loads(done.stdout)
    assert answer["fits"] is False
    assert answer["phases"]["update_actor"]["peak_gib"] > answer["card_gib"] == 79
    assert "79 GiB are assumed" in done.stderr
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "optuna", "pandas"}


def test_the_printed_fix_makes_the_job_fit(planned):
    small = {"gpus": 4, "gpu_memory": 40.0, "as_json": False}
    text = planned(**small)
    assert "Estimated" in text
    assert "Does not fit in the 38.0 GiB" in text
    fix = text.split("The cheapest change")[1].splitlines()[1:]
    assert "Fits: " in planned(*map(str.strip, fix), **small)


def test_the_parts_add_up(planned):
    for phase in planned(gpu_memory=79.0)["phases"].values():
        assert sum(phase["parts_gib"].values()) == pytest.approx(phase["peak_gib"], abs=0.01)


def test_the_host_is_judged_only_for_this_machine(planned, monkeypatch):
    monkeypatch.setattr(
        plan, "list_gpus", lambda: [GpuInfo("Big", "a", 140.0, 0), GpuInfo("Small", "b", 79.0, 0)]
    )
    monkeypatch.setenv(HOST_LIMIT_VARIABLE, "1")
    here = planned(*OFFLOADED)
    assert (here["fits"], here["card_origin"], here["fix"]) == (False, "Small", None)
    assert "host memory" in here["obstacles"][0]
    elsewhere = planned(*OFFLOADED, gpu_memory=79.0)
    assert (elsewhere["fits"], elsewhere["host_gib"]) == (True, here["host_gib"])


def test_a_layout_that_the_heads_forbid_is_bad_input(planned):
    with pytest.raises(InputError, match="28 attention heads"):
        planned("actor.ulysses_sequence_parallel_size=8", gpu_memory=79.0)


def test_the_accuracy_benchmark_finds_a_known_error(tmp_path):
    study = report_studies.finished()
    shapes = {name: load_shape(role.model) for name, role in roles(study.job).items()}
    for trial in study.trials:
        prior = MemoryModel(shapes, study.hardware.card_gib).phases(study.job.with_values(trial.knobs))
        for name, phase in trial.phases.items():
            phase.need_gib = prior[name].need_gib / 0.97
    save_study(tmp_path, study)
    rows = [
        row.split(" | ")
        for row in python("-m", "benchmarks.memory_accuracy", tmp_path).stdout.splitlines()[2:]
    ]
    assert {row[4] for row in rows} == {"-3.0%"}
    assert max(float(row[5].rstrip("%")) for row in rows) < 2.0
