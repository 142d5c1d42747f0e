from pathlib import Path

import pytest

from trainer.config.load import load_job
from trainer.config.reward_rules import length_penalty
from trainer.config.roles import roles

EXAMPLES = Path(__file__).parents[1] / "examples"
#: Each example's estimator, loss and models, and whether it filters groups and penalises length.
EXPECTED = {
    "ppo": ("gae", "vanilla", {"actor", "critic", "ref"}, False),
    "grpo": ("grpo", "vanilla", {"actor", "ref"}, False),
    "lora": ("grpo", "vanilla", {"actor", "ref"}, False),
    "dapo": ("grpo", "vanilla", {"actor"}, True),
    "gspo": ("grpo", "gspo", {"actor"}, False),
}


@pytest.mark.parametrize("gpus", [1, 8])
@pytest.mark.parametrize("name", EXPECTED)
def test_each_example_is_its_algorithm_and_has_no_key_without_effect(name, gpus):
    job = load_job(EXAMPLES / f"{name}.yaml", [], gpus=gpus)
    algorithm, actor = job.config.algorithm, job.config.actor_rollout_ref.actor
    *expected, is_dapo = EXPECTED[name]
    assert [algorithm.adv_estimator, actor.policy_loss.loss_mode, set(roles(job.config))] == expected
    assert algorithm.filter_groups.enable == bool(length_penalty(job.config)) == is_dapo
    assert job.notes == []
