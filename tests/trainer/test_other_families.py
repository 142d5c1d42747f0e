"""Families that run as transformers' own models train the same thing under every knob, on two real ranks.

As in test_same_gradient.py, each gradient is worked out again by tests/support/plain_ppo.py.
"""

from functools import cache
from statistics import fmean
from unittest import mock

import pytest
import torch

from tests.support import plain_ppo
from tests.support.layouts import MODELS, A, fsdp, micro_batch, model, tokens, ulysses, under
from tests.support.models import OTHER_FAMILIES, make_other_model, make_parquet
from tests.support.recordings import assert_same, rows_of, run_ranks
from tests.trainer.test_same_gradient import (
    END_TOKENS,
    LEARNERS,
    LONGEST,
    NO_SYNC,
    OFFLOADED,
    PPO,
    REWARD,
    REWARD_MODEL,
    SMALL_CHUNKS,
    scores_of,
)
from trainer.config.schema import Config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]  # the first test waits for all the cases

PADDED = ("bloom", "lfm2")
SMALL = {"data.train_batch_size": 4, A + "rollout.n": 2} | under(LEARNERS, ppo_mini_batch_size=3)
SMALL["critic.cliprange_value"] = 5.0  # a mini-batch this small could be clipped whole


def steps_of(kind):
    """The knobs of each step. The ranks keep their models from one to the next."""
    lean = OFFLOADED | NO_SYNC | SMALL_CHUNKS | tokens(LONGEST) | ulysses(1 if kind in PADDED else 2)
    lean |= model(enable_activation_offload=True, gradient_checkpointing_share=0.5)
    steps = [tokens(4096), lean]
    if kind == "qwen3_moe":  # the last mini-batch leaves most experts without a token
        steps.append(micro_batch(1) | model(use_remove_padding=False) | fsdp(offload_policy=True))
    return [each | (REWARD_MODEL if kind == "gemma2" else {}) for each in steps]


def configs_of(folder, kind):
    files = under(MODELS, path=str(folder / kind)) | {
        "reward.reward_model.model_path": str(folder / "classifier"),
        "reward.custom_reward_function.path": str(folder / "reward.py"),
        "data.train_files": [str(folder / "train.parquet")],
        "trainer.n_gpus_per_node": 2,
    }
    return [Config().with_values(PPO | SMALL | files | knobs) for knobs in steps_of(kind)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    for kind in OTHER_FAMILIES:
        make_other_model(folder / kind, kind, eos_token_id=END_TOKENS)
    make_other_model(folder / "classifier", "gemma2", classifier=True, seed=1, pad_token_id=3)
    make_parquet(folder / "train.parquet", 14)
    (folder / "reward.py").write_text(REWARD)
    jobs = {kind: configs_of(folder, kind) for kind in OTHER_FAMILIES}
    return folder, run_ranks("tests.support.recording_rank", jobs, folder / "out", 2)


@cache
def load_plainly(kind, folder, _use):
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    loaded = kind.from_pretrained(folder, dtype=torch.float64, **options).eval()
    loaded.config.use_cache = loaded.config.output_router_logits = False
    # The padding comes last and needs no mask. With one, a window that holds only padding gives NaN.
    loaded.register_forward_pre_hook(lambda _, arguments: arguments[:1])
    return loaded


def as_plain(role, tensors):
    """The plain critic calls its body ``model`` in every family."""
    if role != "critic":
        return tensors
    return {name.replace("transformer.", "model."): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("kind", OTHER_FAMILIES)
@mock.patch.object(plain_ppo, "load", load_plainly)
def test_log_probs_and_gradients_are_those_of_transformers(run, kind):
    folder, printed = run
    assert (folder / "out" / f"{kind}.pt").exists(), printed
    records = torch.load(folder / "out" / f"{kind}.pt", weights_only=False)
    for number, (config, record) in enumerate(zip(configs_of(folder, kind), records, strict=True), 1):
        weights = {role: as_plain(role, updates[0]["before"]) for role, updates in record["updates"].items()}
        scores, kl_coef = scores_of(config, record, number), PPO["algorithm.kl_ctrl.kl_coef"]
        plain = plain_ppo.PlainStep(config, record["sequences"], scores, weights, kl_coef)
        for role, updates in record["updates"].items():
            for update, rows in zip(updates, rows_of(config, config.critic, number), strict=True):
                expected = plain.gradients(role, as_plain(role, update["before"]), rows)
                assert_same(as_plain(role, update["gradients"]), expected, f"step {number}, {role}")
        for metric, values in plain.metrics.items():
            assert record["metrics"][metric] == pytest.approx(fmean(values), rel=1e-4, abs=1e-5), metric
        assert record["metrics"]["training/rollout_probs_diff_max"] < 1e-5  # the engine had the new weights


def test_some_experts_got_no_token_in_a_whole_mini_batch(run):
    records = torch.load(run[0] / "out" / "qwen3_moe.pt", weights_only=False)
    updates = [update for record in records for update in record["updates"]["actor"]]
    used = [
        update["gradients"]["model.layers.1.mlp.experts.down_proj"].flatten(1).any(1) for update in updates
    ]
    assert any(each.any() and not each.all() for each in used)


def test_a_family_that_runs_padded_says_so(run):
    printed = (run[0] / "out" / "0.log").read_text()
    assert [kind for kind in OTHER_FAMILIES if f"{kind} runs padded" in printed] == list(PADDED)
