"""No knob changes what LoRA trains.

Two real ranks run two steps of each case. The plain implementation then works out the gradient of the merged
weights, from which the chain rule gives the adapter's. Its reference model is the untouched base model.
"""

from unittest import mock

import pytest
import torch

from tests.support import plain_ppo
from tests.support.layouts import MODELS, A, fsdp, model, ulysses, under
from tests.support.models import make_model, make_other_model, make_parquet
from tests.support.recordings import assert_same, rows_of, run_ranks
from tests.trainer.test_other_families import load_plainly
from tests.trainer.test_same_gradient import END_TOKENS, GRPO, NO_SYNC, OFFLOADED, PPO, REWARD, scores_of
from trainer.config.schema import Config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

RANK, ALPHA = 3, 12  # an odd rank shards unevenly
HALF_CHECKPOINTED = model(gradient_checkpointing_share=0.5, enable_activation_offload=True)
CHEAP = model(gradient_checkpointing_share=0.0)
STEADY = {
    "defaults": {},
    "padded, no checkpointing": model(use_remove_padding=False, enable_gradient_checkpointing=False),
    "ulysses, offloaded": ulysses(2) | OFFLOADED | HALF_CHECKPOINTED | fsdp(forward_prefetch=True),
    "offload policy": fsdp(offload_policy=True) | CHEAP | model(share_prompts=False),
    "replicas": fsdp(fsdp_size=1, offload_policy=True, accumulate_on_host=True),
    "tied, no reshard or sync": GRPO | model(path="tied") | fsdp(reshard_after_forward=False) | NO_SYNC,
    # The first layer then has nothing to train, and the second has only some of its projections.
    "some modules": CHEAP | model(target_modules=["v_proj", "down_proj"], exclude_modules=r".*\.0\..*"),
    "full critic": {"critic.model.lora_rank": 0},
    "gemma2": model(path="gemma2") | ulysses(2) | HALF_CHECKPOINTED | OFFLOADED,
    "qwen3_moe": GRPO | model(path="qwen3_moe"),
}
CASES = {name: [values] * 2 for name, values in STEADY.items()}
CASES["knobs changed between steps"] = [{}, OFFLOADED | CHEAP | {A + "ref.ulysses_sequence_parallel_size": 2}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora_gradient")
    make_model(folder / "untied", eos_token_id=END_TOKENS)
    make_model(folder / "tied", "qwen3", tied=True, eos_token_id=END_TOKENS, vocab_size=67)
    for kind in ("gemma2", "qwen3_moe"):
        make_other_model(folder / kind, kind, eos_token_id=END_TOKENS)
    make_parquet(folder / "train.parquet", 14)
    (folder / "reward.py").write_text(REWARD)
    return folder


def configs_of(folder, name, ranks=2):
    files = under(MODELS, path="untied") | {"reward.custom_reward_function.path": "reward.py"}
    common = PPO | files | model(lora_rank=RANK, lora_alpha=ALPHA) | {"trainer.n_gpus_per_node": ranks}
    for changes in CASES[name]:
        values = common | changes | {"data.train_files": [str(folder / "train.parquet")]}
        yield Config().with_values(values | {key: str(folder / values[key]) for key in files})


def recorded(folder, names, ranks):
    out = folder / f"{ranks} ranks"
    jobs = {name: configs_of(folder, name, ranks) for name in names}
    printed = run_ranks("tests.support.recording_rank", jobs, out, ranks)
    assert all((out / f"{name}.pt").exists() for name in names), printed
    return {name: torch.load(out / f"{name}.pt", weights_only=False) for name in names}


@pytest.fixture(scope="module")
def records(folder):
    return recorded(folder, CASES, 2)


def adapted(weights):
    return [name.removesuffix(".lora.A") for name in weights if name.endswith(".lora.A")]


def merged(weights):
    whole = {name: each.double() for name, each in weights.items()}
    for module in adapted(weights):
        whole[f"{module}.weight"] += ALPHA / RANK * whole[f"{module}.lora.B"] @ whole[f"{module}.lora.A"]
    return whole


def trained_part(gradients, weights):
    """The gradients of what is trained, from those of the merged weights."""
    if not adapted(weights):
        return gradients
    found = {name: each for name, each in gradients.items() if name.startswith("score.")}
    for module in adapted(weights):
        a, b = (weights[f"{module}.lora.{matrix}"].double() for matrix in "AB")
        whole = ALPHA / RANK * gradients[f"{module}.weight"]
        found |= {f"{module}.lora.A": b.T @ whole, f"{module}.lora.B": whole @ a.T}
    return found


@pytest.mark.parametrize("name", CASES)
@mock.patch.object(plain_ppo, "load", load_plainly)
def test_same_gradient(folder, records, name):
    for number, (config, record) in enumerate(zip(configs_of(folder, name), records[name], strict=True), 1):
        weights = {role: merged(updates[0]["before"]) for role, updates in record["updates"].items()}
        scores, kl_coef = scores_of(config, record, number), config.algorithm.kl_ctrl.kl_coef
        plain = plain_ppo.PlainStep(config, record["sequences"], scores, weights, kl_coef)
        for role, updates in record["updates"].items():
            learner = config.critic if role == "critic" else config.actor_rollout_ref.actor
            for update, rows in zip(updates, rows_of(config, learner, number), strict=True):
                whole = plain.gradients(role, merged(update["before"]), rows)
                assert_same(update["gradients"], trained_part(whole, update["before"]), f"{number}, {role}")
        assert record["metrics"]["training/rollout_probs_diff_max"] < 1e-5  # the engine had the new adapter
    assert record["metrics"]["actor/kl_loss"] > 1e-5  # by now the actor differs from its base


@pytest.mark.parametrize("name", CASES)
def test_frozen_weights_never_change(records, name):
    first, last = (records[name][at]["updates"]["actor"][at] for at in (0, -1))
    changed = {key for key, then in first["before"].items() if not torch.equal(then, last["after"][key])}
    assert changed == {f"{module}.lora.{matrix}" for module in adapted(first["before"]) for matrix in "AB"}
    assert len(changed) == {"some modules": 4, "qwen3_moe": 16}.get(name, 28)


def test_a_new_adapter_does_not_depend_on_the_number_of_ranks(folder, records):
    alone, shared = recorded(folder, ["defaults"], 1)["defaults"][0], records["defaults"][0]
    for role in ("actor", "critic"):
        before = [each["updates"][role][0]["before"] for each in (alone, shared)]
        torch.testing.assert_close(*before, rtol=0, atol=0)
