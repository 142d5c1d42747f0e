"""The fast paths give the plain float64 implementation's gradient, within bf16 rounding."""

import json

import pytest
import torch

from tests.support.layouts import MODELS, ROLES, A, fsdp, micro_batch, model, tokens, under
from tests.support.models import make_model, make_parquet
from tests.support.plain_ppo import PlainStep
from tests.support.processes import Python
from trainer.config.schema import Config

pytestmark = pytest.mark.gpu

#: A vocabulary that fills the head's kernel blocks unevenly, and stops one token in twenty.
SIZES = {"vocab_size": 5000, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
JOB = {
    "data.train_batch_size": 6,
    "data.max_prompt_length": 16,
    "data.max_response_length": 40,
    A + "rollout.name": "hf",
    A + "rollout.n": 3,
    A + "rollout.temperature": 0.8,
    A + "actor.entropy_coeff": 0.05,
    A + "actor.use_kl_loss": True,
    **under((A + "actor", "critic"), ppo_mini_batch_size=3),
    **under(ROLES[:2], entropy_from_logits_chunk_size=50),
    **tokens(100),
}
OFFLOADED = model(enable_activation_offload=True)
CASES = {
    "fused": {},
    "plain ops and head": model(use_liger=False, use_fused_kernels=False),
    "unshared prompts": model(share_prompts=False),
    "padded": model(use_remove_padding=False) | micro_batch(4),
    "no checkpointing": model(enable_gradient_checkpointing=False),
    "cheap recompute": model(gradient_checkpointing_share=0.0),
    "activation offload": OFFLOADED | model(enable_gradient_checkpointing=False),
    "activation offload, half checkpointed": OFFLOADED | model(gradient_checkpointing_share=0.5),
    "activation offload over four layers": OFFLOADED
    | model(gradient_checkpointing_share=0.25)
    | under(MODELS, path="four-layers"),
    "offloaded": fsdp(param_offload=True, optimizer_offload=True),
    "offload policy": fsdp(offload_policy=True),
    "offload policy, adding up on the host": fsdp(offload_policy=True, accumulate_on_host=True),
    "no reshard or sync": fsdp(reshard_after_forward=False, use_no_sync_for_gradient_accumulation=True),
    "old log-probs from the update": under((A + "actor", "critic"), ppo_mini_batch_size=6),
    "qwen3": under(MODELS, path="qwen3") | model(gradient_checkpointing_share=0.5),
    "fp32": {"trainer.mixed_precision": "fp32"},
}


def config_of(folder, name):
    values = JOB | under(MODELS, path="qwen2") | CASES[name]
    values |= {f"{section}.path": str(folder / values[f"{section}.path"]) for section in MODELS}
    files = {"data.train_files": [str(folder / "train.parquet")]}
    return Config().with_values(
        values | files | {"reward.custom_reward_function.path": str(folder / "reward.py")}
    )


#: With the second program, sequences of 16 tokens count as long, so that cuDNN's attention takes them.
RANKS = {
    "FlashAttention": ["-m", "tests.support.recording_rank"],
    "cuDNN": [
        "-c",
        "import runpy, trainer.models.long_attention as attention; attention.LEAST_WORK = 16 * 16 * 128; "
        "runpy.run_module('tests.support.recording_rank', run_name='__main__')",
    ],
}


@pytest.fixture(scope="module", params=RANKS)
def run(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("bf16")
    fields = SIZES | {"eos_token_id": list(range(4750, 5000)), "initializer_range": 0.03}
    make_model(folder / "qwen2", **fields)
    make_model(folder / "qwen3", "qwen3", tied=True, **fields)
    make_model(folder / "four-layers", num_hidden_layers=4, **fields)
    make_parquet(folder / "train.parquet", 12)
    (folder / "reward.py").write_text(
        "def compute_score(extra_info, **_):\n    return extra_info['index'] % 3\n"
    )
    jobs = {name: [config_of(folder, name).model_dump()] for name in CASES}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    with Python([*RANKS[request.param], folder / "jobs.json", folder], folder / "log") as rank:
        rank.wait()
    return folder, rank.output[-4000:]


@pytest.mark.parametrize("name", CASES)
def test_same_gradient(run, name):
    folder, printed = run
    assert (folder / f"{name}.pt").exists(), printed
    config, errors = config_of(folder, name), []
    for record in torch.load(folder / f"{name}.pt", map_location="cpu", weights_only=False):
        indices = [int(messages[0]["content"].split("+")[0]) for messages in record["messages"]]
        scores = [index % 3 for index in indices for _ in range(3)]
        weights = {role: updates[0]["before"] for role, updates in record["updates"].items()}
        plain = PlainStep(config, record["sequences"], scores, weights, 0.0)
        for role, updates in record["updates"].items():
            for update, rows in zip(
                updates, torch.arange(18).split(3 * config.critic.ppo_mini_batch_size), strict=True
            ):
                expected = plain.gradients(role, update["before"], rows)
                floor = torch.nn.utils.get_total_norm(expected.values()) / 30
                errors += [
                    (float((update["gradients"][key] - value).norm() / max(value.norm(), floor)), role, key)
                    for key, value in expected.items()
                ]
                assert not torch.equal(
                    update["before"]["model.norm.weight"], update["after"]["model.norm.weight"]
                )
    print(name, max(errors))
    assert max(errors)[0] < (1e-4 if name == "fp32" else 0.05)
