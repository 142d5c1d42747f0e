"""When offloaded tensors move. That the moves change no result is tested with the other knobs."""

import json

import pytest

from tests.support.layouts import fsdp, micro_batch
from tests.support.models import make_model, make_parquet
from tests.support.recordings import run_ranks
from trainer.config.load import load_job

pytestmark = pytest.mark.slow

JOBS = {
    "both offloaded": {},
    "resident actor state": {"actor_rollout_ref.actor.fsdp_config.optimizer_offload": False},
    "larger critic": {"critic.model.path": "deeper"},
    "critic warm-up": {"trainer.critic_warmup": 5},
}


@pytest.fixture(scope="module")
def moves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("residency")
    make_model(folder / "model")
    make_model(folder / "deeper", num_hidden_layers=8)
    make_parquet(folder / "train.parquet")
    common = fsdp(param_offload=True, optimizer_offload=True) | micro_batch(2)
    common |= {
        "data.train_files": folder / "train.parquet",
        "data.train_batch_size": 4,
        "data.max_prompt_length": 64,
        "data.max_response_length": 4,
        "actor_rollout_ref.model.path": folder / "model",
        "actor_rollout_ref.actor.ppo_mini_batch_size": 4,
        "actor_rollout_ref.rollout.name": "hf",
        "critic.model.path": "model",
        "trainer.n_gpus_per_node": 1,
        "trainer.device": "cpu",
    }
    jobs = {}
    for name, values in JOBS.items():
        values = common | values
        values["critic.model.path"] = folder / values["critic.model.path"]
        jobs[name] = [load_job(None, [f"{key}={value}" for key, value in values.items()]).config]
    output = run_ranks("tests.support.offloading_rank", jobs, folder / "out", 1)
    assert all((folder / "out" / f"{name}.json").exists() for name in JOBS), output
    return {name: json.loads((folder / "out" / f"{name}.json").read_text()) for name in JOBS}


def test_the_critics_state_leaves_during_the_actors_first_forward_pass_and_makes_room_for_the_actors(moves):
    assert "critic state leaves" not in moves["both offloaded"]["update_critic"]
    assert moves["both offloaded"]["update_actor"][:5] == [
        *("critic state leaves", "forward"),
        *("critic state is freed", "actor state arrives", "forward"),
    ]


def test_the_actors_weights_leave_while_the_engine_reads_them_and_its_state_has_gone_by_then(moves):
    assert moves["both offloaded"]["update_actor"][-2:] == ["actor state leaves", "actor state is freed"]
    assert moves["both offloaded"]["update_weights"] == ["actor weights leaves", "actor weights is freed"]


@pytest.mark.parametrize("job", ["resident actor state", "larger critic"])
def test_a_state_that_would_take_more_memory_does_not_stay(moves, job):
    assert "critic state is freed" in moves[job]["update_critic"]


def test_the_critics_state_leaves_also_when_the_actor_is_not_trained(moves):
    update = moves["critic warm-up"]["update_actor"]
    assert "forward" not in update
    assert update.index("critic state is freed") < update.index("actor state arrives")
