"""vLLM as rank 0 of an emulated tensor-parallel engine: its slice, its collectives and its activity."""

import os
import subprocess
from functools import cache

import pytest
import torch

from tests.support.engines import case, interpreter
from tests.support.models import make_model, make_parquet
from tests.support.processes import ROOT
from trainer.config.load import load_job

pytestmark = pytest.mark.parametrize("setup", [case("vllm", device, 2) for device in ("cpu", "cuda")])

BLOCKS, BLOCK_TOKENS = 8, 32


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    @cache
    def run(setup):
        python, folder = interpreter(setup), tmp_path_factory.mktemp(str(setup))
        sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
        # Six sequences of one block each start together, and then outgrow the cache.
        arguments = {"block_size": BLOCK_TOKENS, "num_gpu_blocks_override": BLOCKS}
        settings = {
            "data.train_files": make_parquet(folder / "rows.parquet"),
            "data.train_batch_size": 12,
            "data.max_prompt_length": 16,
            "data.max_response_length": 48,
            "algorithm.adv_estimator": "grpo",
            "rollout.name": "vllm",
            "rollout.tensor_model_parallel_size": setup.ranks,
            "rollout.max_num_seqs": 6,
            "rollout.max_num_batched_tokens": 128,
            "rollout.gpu_memory_utilization": 0.2,
            "+rollout.engine_kwargs.vllm.kv_cache_memory_bytes": 1 << 26,
            **{f"+rollout.engine_kwargs.vllm.{name}": value for name, value in arguments.items()},
        }
        model, overrides = make_model(folder / "model", **sizes), [f"{k}={v}" for k, v in settings.items()]
        job = load_job(None, overrides, model=str(model), gpus=2 * setup.ranks, device=setup.device)
        (folder / "job.json").write_text(job.config.model_dump_json())
        command = [python, "-m", "tests.support.vllm_slice_probe", folder / "job.json", folder / "seen.pt"]
        variables = os.environ | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True, timeout=600)
        return (done.stdout + done.stderr)[-6000:] if done.returncode else folder / "seen.pt"

    def seen(setup):
        result = run(setup)
        assert not isinstance(result, str), result
        return torch.load(result, weights_only=False)

    return seen


def test_the_rank_holds_its_slice_of_the_weights_and_samples_finite_values(probe, setup):
    seen = probe(setup)
    assert seen["embedding_rows"] == 512 / setup.ranks
    log_probs = seen["steps"][0]["log_probs"]
    sampled = log_probs[~log_probs.isnan().all(dim=1)]  # the others stand for other engines' responses
    assert len(sampled) and sampled.isfinite().all() and sampled.std() > 0


def test_the_counted_collectives_are_those_that_the_model_called(probe, setup):
    step = probe(setup)["steps"][0]
    communication = step["gen"].communication
    counted = {
        (traffic.collective.kind, figure): getattr(traffic, figure)
        for traffic in communication.traffic
        for figure in ("calls", "bytes")
    }
    if setup.device == "cuda":  # the all-reduces of a CUDA graph pass no Python
        counted, step["called"] = (
            {k: each[k] for k in each if "all_gather" in k} for each in (counted, step["called"])
        )
    assert counted == step["called"] != {}
    assert communication.seconds is None
    assert step["metrics"]["communication/sent_gib/gen"] > 0


def test_the_engine_reports_its_cache_and_its_preemptions(probe, setup):
    step = probe(setup)["steps"][0]
    activity, metrics = step["gen"].engine, step["metrics"]
    assert activity.cache_tokens == metrics["rollout/kv_cache_tokens"] == (BLOCKS - 1) * BLOCK_TOKENS
    first = activity.samples[0]
    assert (first.running, first.waiting, first.cached_tokens) == (6, 0, 6 * BLOCK_TOKENS)
    assert any(sample.waiting for sample in activity.samples)
    assert metrics["rollout/kv_cache_peak_use"] >= 6 / 7
    assert metrics["rollout/preemptions"] == 2 * activity.preemptions > 0  # of two engines


def test_a_burst_that_is_changed_in_place_plans_as_in_a_new_engine(probe, setup):
    fresh, shorter, again = (
        [(each.running, each.waiting, each.cached_tokens) for each in step["gen"].engine.samples]
        for step in probe(setup)["steps"]
    )
    assert again == fresh
    assert len(shorter) > 3 * len(fresh)
