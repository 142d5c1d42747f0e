"""The counted work against what the trainer and the engines really do."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.engines import case, interpreter
from tests.support.layouts import A, fsdp, micro_batch, model, tokens, ulysses, under
from tests.support.models import make_model, make_parquet
from tests.support.processes import ROOT
from trainer.config.rehearsal import Lengths
from trainer.config.schema import Config
from trainer.pretrained.checks import checked_shapes
from tuner.estimate.time.generation import Replayer
from tuner.estimate.time.model import TimeModel
from tuner.estimate.time.rates import PYTHON_CALL, rates_of
from tuner.estimate.time.scheduler import SchedulerLimits

pytestmark = pytest.mark.slow

PASSES = ("old_log_prob", "update_actor")
JOB = {
    **under(["data"], train_batch_size=32, max_prompt_length=32, max_response_length=16),
    **under([A + "rollout"], name="hf", n=2, max_num_seqs=6, max_num_batched_tokens=40),
    **under(["trainer"], device="cpu", n_gpus_per_node=4),
    **tokens(96),
    A + "actor.ppo_mini_batch_size": 16,
    "algorithm.adv_estimator": "grpo",
}
LAYOUTS = {
    "sharded": {},
    "gathered once": fsdp(reshard_after_forward=False, use_no_sync_for_gradient_accumulation=True)
    | model(enable_gradient_checkpointing=False),
    "replicas": fsdp(fsdp_size=2) | micro_batch(3),
    "ulysses": ulysses(2),
    "padded": model(use_remove_padding=False) | micro_batch(4),
}
#: Groups of long responses, in a cache that holds a few of them.
CROWDED = {
    **under(["data"], train_batch_size=6, max_prompt_length=192, max_response_length=256),
    **under([A + "rollout"], name="vllm", n=4, max_num_seqs=16, max_num_batched_tokens=256),
    A + "rollout.gpu_memory_utilization": 0.2,
    A + "rollout.engine_kwargs.vllm": {
        "block_size": 32,
        "num_gpu_blocks_override": 49,
        "kv_cache_memory_bytes": 1 << 26,
    },
    A + "actor.ppo_mini_batch_size": 6,
    "trainer.n_gpus_per_node": 1,
    **tokens(448),
}


def run_jobs(folder, jobs, python=sys.executable):
    """Each job's config and counts."""
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    files = {
        A + "model.path": str(make_model(folder / "model", num_hidden_layers=3, **sizes)),
        "data.train_files": [str(make_parquet(folder / "rows.parquet", 32))],
    }
    configs = {name: Config().with_values(JOB | files | values) for name, values in jobs.items()}
    (folder / "jobs.json").write_text(json.dumps({name: each.model_dump() for name, each in configs.items()}))
    command = [python, "-m", "tests.support.counting_rank", folder / "jobs.json", folder / "found.json"]
    variables = os.environ | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    found = json.loads((folder / "found.json").read_text())
    return {name: (config, found[name]) for name, config in configs.items()}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    return run_jobs(tmp_path_factory.mktemp("steps"), LAYOUTS)


def time_of(config, phase):
    model = TimeModel(checked_shapes(config), Lengths.typical(config), rates_of("cpu", None), 8.0)
    return model.phase(config, phase)


def work_of(config, phase):
    return time_of(config, phase).work


def schedule_of(config, cache_tokens=None):
    return Replayer(Lengths.typical(config)).first_engine(config, SchedulerLimits.of(config, cache_tokens))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("phase", PASSES)
def test_a_pass_has_the_counted_micro_batches_and_products(steps, layout, phase):
    config, found = steps[layout]
    work = work_of(config, phase)
    assert work.micro_batches == pytest.approx(found[phase]["micro_batches"], abs=1)
    # torch does not count attention on a CPU, and rank 0 is not quite the average rank.
    assert work.flop == pytest.approx(found[phase]["flop"], rel=0.15)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("phase", PASSES)
def test_a_pass_makes_about_the_counted_calls_of_pytorch(steps, layout, phase):
    config, found = steps[layout]
    counted = time_of(config, phase).parts["overhead"] / PYTHON_CALL  # a CPU hides none of them
    assert 0.5 < found[phase]["calls"] / counted < 2.5


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("phase", ["update_weights", *PASSES])
def test_a_phase_sends_the_counted_bytes(steps, layout, phase):
    config, found = steps[layout]
    assert work_of(config, phase).collectives == pytest.approx(found[phase]["sent"], rel=0.1)


def test_transformers_takes_exactly_the_replayed_steps(steps):
    config, found = steps["sharded"]
    schedule = schedule_of(config)
    decoded = (schedule.steps * schedule.running)[schedule.prefill == 0].sum()
    assert (schedule.steps.sum(), schedule.prefill.sum() + decoded) == (
        found["gen"]["steps"],
        found["gen"]["tokens"],
    )


@pytest.mark.parametrize("setup", [case("vllm", "cpu")])
def test_vllm_takes_about_the_replayed_steps_in_a_crowded_cache(setup, tmp_path):
    jobs = {
        name: CROWDED | {A + "rollout.decode_burst": burst} for name, burst in (("long", 16), ("short", 2))
    }
    for config, found in run_jobs(tmp_path, jobs, interpreter(setup)).values():
        real = found["gen"]
        schedule = schedule_of(config, real["cache_tokens"])
        assert schedule.steps.sum() == pytest.approx(real["steps"], rel=0.1)
        assert schedule.steps @ schedule.running + schedule.prefill.sum() == pytest.approx(
            real["tokens"], rel=0.15
        )
        assert schedule.preemptions == pytest.approx(real["preemptions"], rel=0.4)
        assert schedule.preemptions > 0
