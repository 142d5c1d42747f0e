"""A real run on one repeated prompt with a frozen model, in which only the seeds can tell responses apart."""

import json
import os
import subprocess

import pytest

from tests.support.engines import case, exclusive, interpreter
from tests.support.models import make_model, make_parquet
from tests.support.processes import ROOT
from tests.support.training import write_job

STEPS, PROMPTS, N = 12, 2, 2
RECORDER = """
import json

def compute_score(data_source, solution_str, ground_truth, extra_info, file):
    with open(file, "a") as responses:
        responses.write(json.dumps(solution_str) + "\\n")
    return len(solution_str)
"""


@pytest.mark.slow
@pytest.mark.parametrize("setup", [case("vllm", "cpu", 2), case("vllm", "cuda")])
def test_every_step_rank_and_request_has_its_own_stream(setup, tmp_path):
    python = interpreter(setup)
    row = {"data_source": "any", "prompt": "1+1=?", "reward_model": {"ground_truth": "2"}}
    (tmp_path / "reward.py").write_text(RECORDER)
    responses = tmp_path / "responses.jsonl"
    job = {
        "actor_rollout_ref.model.path": str(make_model(tmp_path / "model", hidden_size=256, head_dim=64)),
        "actor_rollout_ref.actor.optim.lr": 0.0,
        "actor_rollout_ref.rollout": {"n": N, "ignore_eos": True, "gpu_memory_utilization": 0.2},
        "actor_rollout_ref.rollout.name": setup.engine,
        "algorithm.adv_estimator": "grpo",
        "data.train_files": str(make_parquet(tmp_path / "rows.parquet", [row] * PROMPTS)),
        "data": {"train_batch_size": PROMPTS, "max_prompt_length": 16, "max_response_length": 24},
        "reward.custom_reward_function.path": str(tmp_path / "reward.py"),
        "reward.custom_reward_function.reward_kwargs": {"file": str(responses)},
        "trainer": {"n_gpus_per_node": setup.ranks, "total_training_steps": STEPS},
        "trainer.default_local_dir": str(tmp_path / "run"),
        "trainer.device": setup.device,
    }
    cpu_build = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    command = [python, "-m", "tuner", "train", write_job(tmp_path, job)]
    with exclusive(setup):
        run = subprocess.run(command, cwd=ROOT, env=os.environ | cpu_build, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-6000:]
    texts = [json.loads(line) for line in responses.read_text().splitlines()]
    assert len(set(texts)) == len(texts) == STEPS * PROMPTS * N
