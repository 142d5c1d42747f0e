"""The estimators, losses, rollout correction and group filter against outputs recorded from verl's.

The file says where its values come from. The variable ALGORITHM_REFERENCE may name another of the same form.
Its scorers, reward managers and validation statistics are checked in tests/trainer/rewards/.
"""

import json
import os
from pathlib import Path

import pytest
import torch

from tests.support.whole_batch import actor_loss, alone
from trainer.algorithms.advantages import EstimatorInputs
from trainer.algorithms.aggregation import MiniBatchSize
from trainer.algorithms.correction import correction_columns, rollout_log_ratio
from trainer.algorithms.correction_metrics import PolicyGap
from trainer.algorithms.lookup import function_of
from trainer.config.keys import ACTOR, FIELDS
from trainer.config.roles import estimator_spec
from trainer.config.schema import Config
from trainer.runtime.dynamic_sampling import is_filtered_out

FILE = Path(os.environ.get("ALGORITHM_REFERENCE") or Path(__file__).with_name("algorithm_reference.json"))
REFERENCE = json.loads(FILE.read_text())
CHECKED_ELSEWHERE = ("default_compute_score", "DAPORewardManager.run_single", "process_validation_metrics")
SECTIONS = ("algorithm", "algorithm.rollout_correction", ACTOR, f"{ACTOR}.policy_loss")


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def config_of(given):
    """The config keys among a case's inputs. verl's loss named bypass_mode is a switch here."""
    keys = {f"{section}.{name}": value for section in SECTIONS for name, value in given.items()}
    if given.get("loss_mode") == "bypass_mode":
        keys |= {
            "algorithm.rollout_correction.bypass_mode": True,
            f"{ACTOR}.policy_loss.loss_mode": "vanilla",
        }
    return Config().with_values({key: value for key, value in keys.items() if key in FIELDS})


def run_estimator(given):
    config, index = config_of(given), given["index"]
    columns = {"rewards": tensor(given["token_level_rewards"])}
    further = ("old_log_probs", "sum_pi_squared", "rollout_is_weights")
    inputs = EstimatorInputs(
        config.algorithm,
        columns | {name: tensor(given[name]) for name in further if name in given},
        tensor(given["response_mask"]),
        ids=torch.arange(len(index)),
        groups=torch.tensor([index.index(name) for name in index]),
        sum_over_ranks=alone,
        gather=alone,
        greedy_scores=tensor(given.get("reward_baselines", [])),
        reward_values={name: tensor(values) for name, values in given.get("non_tensor_batch", {}).items()},
    )
    return function_of(estimator_spec(config))(inputs)


def run_loss(given):
    config, log_probs, mask = config_of(given), tensor(given["log_prob"]), tensor(given["response_mask"])
    settings = config.algorithm.rollout_correction
    columns = {name: tensor(given[name]) for name in ("advantages", "rollout_is_weights") if name in given}
    columns["rollout_log_probs" if settings.bypass_mode else "old_log_probs"] = old = tensor(
        given["old_log_prob"]
    )
    # Told of no larger mini-batch, verl counts only what is not rejected. Its geo_mean counts the rows.
    kept = correction_columns(settings, log_probs - old, mask, alone).get("response_mask", mask)
    tokens = given.get("batch_num_tokens") or int(kept.sum())
    sequences, ranks = given.get("global_batch_size") or int(kept.any(dim=1).sum()), given.get("dp_size", 1)
    if given["loss_mode"] == "geo_mean":
        sequences, ranks = len(mask), 1
    size = MiniBatchSize(tokens, sequences, given.get("loss_scale_factor") or mask.shape[1])
    loss, metrics = actor_loss(config, (log_probs.requires_grad_(), None), columns, mask, size)
    loss = loss * ranks  # verl scales each rank's part up, because it averages gradients over the ranks
    return metrics | {"pg_loss": loss, "grad_log_prob": torch.autograd.grad(loss, log_probs)[0]}


def run_correction(given):
    settings = config_of(given).algorithm.rollout_correction
    old, sampled, mask = (
        tensor(given[name]) for name in ("old_log_prob", "rollout_log_prob", "response_mask")
    )
    columns = correction_columns(settings, rollout_log_ratio(old, sampled), mask, alone)
    metrics = PolicyGap(old, sampled, mask, alone, alone).metrics(settings)
    return metrics | columns | {"modified_response_mask": columns.get("response_mask", mask)}


def runner(function):
    if function.endswith("_advantage"):
        return run_estimator
    if function.startswith("compute_policy_loss_"):
        return run_loss
    return {"compute_rollout_correction_and_rejection_mask": run_correction}[function]


FILTERING = [case for case in REFERENCE["cases"] if case["function"] == "ReplayBuffer._dapo_filtered_keys"]
NUMERIC = [
    case for case in REFERENCE["cases"] if case["function"] not in CHECKED_ELSEWHERE and case not in FILTERING
]


@pytest.mark.parametrize("case", NUMERIC, ids=lambda case: case["id"])
def test_algorithm_reference_values(case):
    found = runner(case["function"])(case["inputs"])
    for name, values in case["expected"].items():
        value = torch.as_tensor(found[name], dtype=torch.float64)
        torch.testing.assert_close(
            value, tensor(values), **REFERENCE["tolerance"], msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize("case", FILTERING, ids=lambda case: case["id"])
def test_algorithm_reference_group_filter(case):
    given, groups = case["inputs"], {}
    for name, value in zip(given["uid"], given[given["metric"]], strict=True):
        groups.setdefault(name, []).append(value)
    filtered = {name for name, values in groups.items() if is_filtered_out(values)}
    assert {"filtered": sorted(filtered), "kept": sorted(groups.keys() - filtered)} == case["expected"]
