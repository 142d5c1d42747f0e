"""The trainer's functions against outputs recorded from verl's.

The file says where its values come from. The variable PPO_REFERENCE may name another of the same form.
"""

import json
import os
from pathlib import Path

import pytest
import torch

from trainer.algorithms.advantages import gae, group_advantages, whiten
from trainer.algorithms.aggregation import CountedTokens, MiniBatchSize
from trainer.algorithms.kl import KlController, kl_estimate
from trainer.algorithms.losses import PolicyInputs, ppo_loss, value_loss
from trainer.batching.partition import split_under_cap
from trainer.config.algorithm import KlControl
from trainer.config.schema import Actor
from trainer.models.head import log_probs_and_entropy

FILE = Path(os.environ.get("PPO_REFERENCE") or Path(__file__).with_name("ppo_reference.json"))
REFERENCE = json.loads(FILE.read_text())


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def alone(total):
    return total


def masked_mean(values, mask):
    return (values * mask).sum() / mask.sum()


def aggregate(per_token, mask, given):
    size = MiniBatchSize(
        tokens=given.get("batch_num_tokens") or int(mask.sum()),
        sequences=given.get("global_batch_size") or int(mask.any(-1).sum()),
        scale=given.get("loss_scale_factor") or mask.shape[-1],
    )
    # verl scales each rank's share up, because it averages gradients over the ranks.
    return CountedTokens(mask, size).total(per_token, given["loss_agg_mode"]) * given.get("dp_size", 1)


def run_gae(given):
    rewards, values, mask = (tensor(given[key]) for key in ("token_level_rewards", "values", "response_mask"))
    advantages, returns = gae(rewards, values, mask, given["gamma"], given["lam"])
    return {"advantages": whiten(advantages, mask, alone), "returns": returns}


def run_whiten(given):
    return {"whitened": whiten(tensor(given["values"]), tensor(given["mask"]), alone)}


def run_grpo(given):
    groups = torch.tensor([given["index"].index(name) for name in given["index"]])
    scores = tensor(given["token_level_rewards"]).sum(-1)
    advantages = group_advantages(scores, groups, normalise=given["norm_adv_by_std_in_grpo"])
    return {"advantages": advantages[:, None] * tensor(given["response_mask"])}


def run_aggregation(given):
    return {"loss": aggregate(tensor(given["loss_mat"]), tensor(given["loss_mask"]), given)}


def run_policy_loss(given):
    log_probs, mask = tensor(given["log_prob"]).requires_grad_(), tensor(given["response_mask"])
    actor = Actor(**{name: given[name] for name in ("clip_ratio_low", "clip_ratio_high", "clip_ratio_c")})
    found = ppo_loss(
        PolicyInputs(log_probs, tensor(given["old_log_prob"]), tensor(given["advantages"]), actor, None)
    )
    loss = aggregate(found.loss, mask, given)
    return {
        "pg_loss": loss,
        **{name: masked_mean(values, mask) for name, values in found.metrics.items()},
        "grad_log_prob": torch.autograd.grad(loss, log_probs)[0],
    }


def run_value_loss(given):
    predicted, mask = tensor(given["vpreds"]).requires_grad_(), tensor(given["response_mask"])
    found = value_loss(predicted, tensor(given["values"]), tensor(given["returns"]), given["cliprange_value"])
    loss = aggregate(found.loss, mask, given)
    return {
        "vf_loss": loss,
        "vf_clipfrac": masked_mean(found.clipped, mask),
        "grad_vpreds": torch.autograd.grad(loss, predicted)[0],
    }


def run_kl(given):
    log_probs = tensor(given["logprob"]).requires_grad_()
    kl = kl_estimate(log_probs, tensor(given["ref_logprob"]), given["kl_penalty"])
    return {"kl": kl, "grad_logprob_of_sum": torch.autograd.grad(kl.sum(), log_probs)[0]}


def run_controller(given):
    settings = {
        "kl_coef": given["init_kl_coef"],
        "target_kl": given["target_kl"],
        "horizon": given["horizon"],
    }
    controller, values = KlController(KlControl(type="adaptive", **settings)), []
    for step in given["steps"]:
        controller.update(step["current_kl"], step["n_steps"])
        values.append(controller.value)
    return {"value_after_each_step": tensor(values)}


def run_entropy(given):
    logits = tensor(given["logits"])
    hidden, identity = logits.flatten(0, -2), torch.eye(logits.shape[-1], dtype=logits.dtype)
    labels = torch.zeros(len(hidden), dtype=torch.long)
    _, entropy = log_probs_and_entropy(hidden, identity, labels, temperature=1.0, chunk=2, fused=False)
    return {"entropy": entropy.view(logits.shape[:-1])}


#: verl's function -> ours, and the mask outside which its outputs mean nothing.
RUNNERS = {
    "compute_gae_advantage_return": (run_gae, "response_mask"),
    "masked_whiten": (run_whiten, "mask"),
    "compute_grpo_outcome_advantage": (run_grpo, None),
    "agg_loss": (run_aggregation, None),
    "compute_policy_loss_vanilla": (run_policy_loss, None),
    "compute_value_loss": (run_value_loss, None),
    "kl_penalty": (run_kl, None),
    "AdaptiveKLController": (run_controller, None),
    "entropy_from_logits": (run_entropy, None),
}
BATCHING = [case for case in REFERENCE["cases"] if case["function"] == "rearrange_micro_batches"]
EXACT = [case for case in REFERENCE["cases"] if case not in BATCHING]


@pytest.mark.parametrize("case", EXACT, ids=lambda case: case["id"])
def test_ppo_reference_values(case):
    run, mask = RUNNERS[case["function"]]
    found = run(case["inputs"])
    for name, values in case["expected"].items():
        expected = tensor(values) * (tensor(case["inputs"][mask]) if mask else 1)
        torch.testing.assert_close(found[name].double(), expected, **REFERENCE["tolerance"])


@pytest.mark.parametrize("case", BATCHING, ids=lambda case: case["id"])
def test_ppo_reference_batching(case):
    lengths, cap, theirs = case["inputs"]["seq_lens"], case["inputs"]["max_token_len"], case["expected"]
    parts = split_under_cap(lengths, cap)
    loads = [sum(lengths[index] for index in part) for part in parts]
    assert sorted(index for part in parts for index in part) == list(range(len(lengths)))
    assert max(loads) <= cap
    assert len(parts) <= theirs["num_micro_batches"]
    if len(parts) == theirs["num_micro_batches"]:
        assert max(loads) <= theirs["max_tokens"]
        assert min(loads) >= theirs["min_tokens"]
