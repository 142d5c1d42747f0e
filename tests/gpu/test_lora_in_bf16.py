"""On a GPU, with bf16 frozen weights and fused kernels, LoRA gives the plain implementation's gradient."""

import pytest
import torch

from tests.gpu.test_same_gradient_in_bf16 import JOB, SIZES
from tests.support.layouts import fsdp, model
from tests.support.models import make_model, make_parquet
from tests.support.plain_ppo import PlainStep
from tests.support.recordings import rows_of, run_ranks
from tests.trainer.lora.test_gradient import ALPHA, RANK, merged, trained_part
from trainer.config.schema import Config

pytestmark = pytest.mark.gpu

CASES = {
    "checkpointed": {},
    "nothing recomputed": model(enable_gradient_checkpointing=False, enable_activation_offload=True),
    "offloaded": model(gradient_checkpointing_share=0.0) | fsdp(param_offload=True, optimizer_offload=True),
    "offload policy": fsdp(offload_policy=True),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora_bf16")
    base = make_model(folder / "model", **SIZES, eos_token_id=list(range(4750, 5000)), initializer_range=0.03)
    (folder / "reward.py").write_text(
        "def compute_score(extra_info, **_):\n    return extra_info['index'] % 3\n"
    )
    common = JOB | model(path=str(base), lora_rank=RANK, lora_alpha=ALPHA)
    common |= {
        "data.train_files": [str(make_parquet(folder / "train.parquet", 12))],
        "reward.custom_reward_function.path": str(folder / "reward.py"),
        "actor_rollout_ref.actor.optim.lr": 1e-3,
        "critic.optim.lr": 1e-3,
    }
    jobs = {name: [Config().with_values(common | changes)] * 2 for name, changes in CASES.items()}
    return folder / "out", jobs, run_ranks("tests.support.recording_rank", jobs, folder / "out", 1)


@pytest.mark.parametrize("name", CASES)
def test_same_gradient(run, name):
    out, jobs, printed = run
    assert (out / f"{name}.pt").exists(), printed
    config, record = jobs[name][1], torch.load(out / f"{name}.pt", map_location="cpu", weights_only=False)[1]
    indices = [int(messages[0]["content"].split("+")[0]) for messages in record["messages"]]
    scores = [index % 3 for index in indices for _ in range(3)]
    weights = {role: merged(updates[0]["before"]) for role, updates in record["updates"].items()}
    plain = PlainStep(config, record["sequences"], scores, weights, 0.0)
    for role, (update, *_) in record["updates"].items():
        assert update["before"]["model.layers.0.mlp.up_proj.weight"].dtype == torch.bfloat16
        whole = plain.gradients(role, weights[role], rows_of(config, config.critic, 2)[0])
        expected = trained_part(whole, update["before"])
        floor = torch.nn.utils.get_total_norm(expected.values()) / 30
        for key, value in expected.items():
            assert (update["gradients"][key] - value).norm() < 0.05 * max(value.norm(), floor), (role, key)
