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
from tuner.space.knobs import DECLARED
from tuner.storage.files import save_study

ROOT = Path(__file__).parents[3]
OFFLOADED = ["actor.fsdp_config.optimizer_offload=true"]


def python(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)


def overrides(changes):
    return [f"{key}={str(value).lower()}" for key, value in changes.items()]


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
    fix = text.split("The fastest settings")[1].splitlines()[2:]
    assert "Fits: " in planned(*map(str.strip, fix), **small)


def test_the_advice_is_faster_than_the_smallest_change_that_fits(planned):
    following = "critic.forward_max_token_len_per_gpu=${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}"
    crowded = ["rollout.gpu_memory_utilization=0.8", following]
    answer = planned(*crowded, gpu_memory=79.0)
    smallest = planned("rollout.gpu_memory_utilization=0.6", gpu_memory=79.0)
    advised = planned(*crowded, *overrides(answer["fix"]), gpu_memory=79.0)
    assert (answer["fits"], smallest["fits"], advised["fits"]) == (False, True, True)
    assert advised["step_seconds"] == answer["advice"]["step_seconds"] < 0.9 * smallest["step_seconds"]
    assert smallest["fix"] is None and smallest["advice"]["changes"]
    assert set(answer["fix"]) <= {knob.key for knob in DECLARED}


def test_a_32b_job_is_advised_tensor_parallelism_and_not_a_cache_of_one_sequence(planned):
    sizes = ["data.max_prompt_length=2048", "data.max_response_length=8192", "data.train_batch_size=128"]
    grpo = ["algorithm.adv_estimator=grpo", "rollout.n=8", "actor.ppo_mini_batch_size=32", "trainer.nnodes=4"]
    answer = planned(*sizes, *grpo, model="qwen2.5-32b", gpu_memory=79.0)
    assert (answer["fits"], answer["step_seconds"]) == (False, None)
    assert answer["fix"]["actor_rollout_ref.rollout.tensor_model_parallel_size"] >= 4
    assert answer["advice"]["kv_tokens"] > 35 * 10240
    assert not any("offload" in key for key in answer["fix"])


def test_a_starved_cache_and_unused_memory_are_pointed_out_only_where_they_are(planned):
    def remarks(*arguments):
        answer = planned(
            str(ROOT / "benchmarks/jobs/grpo-8b-long.yaml"), *arguments, model=None, gpu_memory=79.0
        )
        return " ".join(answer["remarks"]), answer["advice"]["changes"]

    said, changes = remarks("rollout.gpu_memory_utilization=0.3")
    assert "KV cache is starved" in said and "unused that would speed up gen" in said
    assert remarks("rollout.gpu_memory_utilization=0.3", *overrides(changes))[0] == ""


def test_the_advice_stays_within_the_nodes_host_memory(planned):
    small = {"gpus": 4, "gpu_memory": 48.0}
    free = planned(**small)["advice"]["host_gib"]
    bound = planned(**small, host_memory=free - 1)
    assert bound["advice"] is None or bound["advice"]["host_gib"] <= free - 1
    assert "a node must have" in planned(**small, as_json=False)
    assert "host memory" in planned(*OFFLOADED, gpu_memory=79.0, host_memory=40.0)["obstacles"][0]


def test_the_gpu_and_its_links_set_the_times(planned):
    def update(**flags):
        return planned(gpu_memory=79.0, **flags)["phases"]["update_actor"]["parts_seconds"]

    assert update(gpu_name="a100")["compute"] == pytest.approx(update()["compute"] * 989 / 312, rel=0.01)
    assert update(link_speed="PCIe")["communication"] == update(link_speed="32")["communication"] > 1


@pytest.mark.parametrize(
    "flags",
    [{"gpu_name": "T4"}, *({"link_speed": text} for text in ("fast", "0", "-1", "nan", "inf", "", "50GB"))],
)
def test_an_unknown_gpu_or_speed_is_refused_with_the_choices(planned, flags):
    with pytest.raises(InputError, match=r"H100|nvlink"):
        planned(**flags)


def test_the_parts_add_up(planned):
    for phase in planned(gpu_memory=79.0)["phases"].values():
        assert sum(phase["parts_gib"].values()) == pytest.approx(phase["peak_gib"], abs=0.01)
        assert sum(phase["parts_seconds"].values()) == pytest.approx(phase["seconds"], abs=0.01)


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


def test_a_tuned_job_is_not_told_to_change_for_next_to_nothing(planned):
    best = str(ROOT / "reports/published/grpo-1.5b/best.yaml")
    assert planned(best, model=None, gpus=None, gpu_memory=79)["advice"]["changes"] == {}
