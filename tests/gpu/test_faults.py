"""Real OOMs on a real GPU, which ``--gpu-memory`` makes small enough for a small model to fill."""

import json
import time
from importlib.util import find_spec

import pytest

from tests.support.training import metrics, train, write_job
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths, Rehearsal
from tuner.hardware import list_gpus
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import TrialRequest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM"),
]

GPU_GIB = 30
LIMIT = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu"
SHARE = "actor_rollout_ref.rollout.gpu_memory_utilization"
#: By `tuner plan`, an update of all these tokens at once needs 36 GiB, and one of half of them 24.
BATCH_TOKENS = 32 * 2 * 512
JOB = {
    "actor_rollout_ref.model.path": "qwen2.5-0.5b",
    "actor_rollout_ref.model": {"enable_gradient_checkpointing": False, "share_prompts": False},
    "actor_rollout_ref.actor.entropy_from_logits_chunk_size": 512,
    "actor_rollout_ref.rollout": {"n": 2, "enforce_eager": True, "max_num_seqs": 64},
    "actor_rollout_ref.rollout.name": "vllm",
    "algorithm.adv_estimator": "grpo",
    "data": {"train_batch_size": 32, "max_prompt_length": 496, "max_response_length": 16},
    "data.val_max_samples": 8,
    "trainer": {"n_gpus_per_node": 1, "total_training_steps": 2, "val_before_train": False},
    "trainer.device": "cuda",
    SHARE: 0.2,
    LIMIT: BATCH_TOKENS,
}
REHEARSAL = ("--weights", "random", "--lengths", "max")


@pytest.fixture(scope="module")
def pool():
    """Shared only so that each test finds spare workers that have done their imports."""
    with WorkerPool() as pool:
        yield pool


@pytest.fixture
def trial(pool, tmp_path):
    """Runs a trial. At the test's end, the GPU must be as empty as before, spare workers and all."""
    config = load_job(write_job(tmp_path, JOB), []).config
    rehearsal = Rehearsal(random_weights=True, gpu_memory_gib=GPU_GIB, lengths=Lengths.maximum(config))
    used, outcomes = [list_gpus()[0].used_gib], []

    def run(values):
        request = TrialRequest(kind="trial", config=config.with_values(values), rehearsal=rehearsal)
        log, start = tmp_path / f"{len(outcomes)}.log", time.monotonic()
        outcomes.append(outcome := pool.run(request, log))
        used.append(list_gpus()[0].used_gib)
        print(f"\n{values} took {time.monotonic() - start:.0f} s; GiB in use before and after: {used[-2:]}")
        print(outcome.model_dump_json(exclude_defaults=True), log.read_text()[-4000:], sep="\n", flush=True)
        return outcome

    yield run
    assert used[-1] < used[0] + 0.3
    assert not any(outcome.disturbed for outcome in outcomes)


def test_an_oom_in_an_update(trial):
    fits, full = trial({LIMIT: 2048}), trial({})
    assert fits.status == "ok"
    assert (full.status, full.failed_phase) == ("oom", "update_actor")
    assert 7 < fits.peak_gib < full.peak_gib < GPU_GIB + 0.5


def test_an_oom_on_waking_the_engine(trial):
    outcome = trial({SHARE: 0.95, LIMIT: 2048})  # fits only until the actor is built
    assert (outcome.status, outcome.failed_phase) == ("oom", "gen")


def test_an_oom_in_the_engines_start(trial):
    outcome = trial({SHARE: 0.01})  # less than the weights
    assert (outcome.status, outcome.failed_phase) == ("oom", "start")


def test_a_run_steps_down_after_a_real_oom(tmp_path):
    out = tmp_path / "run"
    output = train(write_job(tmp_path, JOB), out, *REHEARSAL, "--gpu-memory", GPU_GIB, status=1)
    print(output, flush=True)
    assert "ran out of memory in update_actor" in output
    assert "did NOT fit" in output
    changes = [step["after"] for step in json.loads((out / "step_downs.json").read_text())]
    assert changes == [{LIMIT: BATCH_TOKENS // 2}]
    assert [row["training/global_step"] for row in metrics(out)] == [1, 2]


def test_a_run_with_offloaded_state_resumes_from_its_checkpoint(tmp_path):
    small = {
        "actor_rollout_ref.model.override_config": {"num_hidden_layers": 1, "vocab_size": 512},
        "actor_rollout_ref.actor.fsdp_config": {"param_offload": True, "optimizer_offload": True},
        "actor_rollout_ref.actor.optim.lr": 0.01,
        "actor_rollout_ref.rollout.name": "hf",
        "trainer.save_freq": 1,
    }
    job, whole, resumed = write_job(tmp_path, JOB | small), tmp_path / "whole", tmp_path / "resumed"
    print(train(job, whole, *REHEARSAL), flush=True)
    origin = ("trainer.resume_mode=resume_path", f"trainer.resume_from_path={whole}/global_step_1")
    print(train(job, resumed, *REHEARSAL, *origin), flush=True)
    (first, second), (again,) = ([row["actor/entropy"] for row in metrics(out)] for out in (whole, resumed))
    print(f"Entropy: {first} and {second} unbroken, {again} resumed")
    assert abs(again - second) < 0.1 * abs(first - second)  # unloaded weights would repeat the first
