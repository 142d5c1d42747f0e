import pytest

from tests.support.jobs import own_job, refusal
from trainer.config.roles import roles
from trainer.config.rules import shape_problems
from trainer.pretrained.model_config import load_shape


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ("data.train_batch_size=8 actor.ppo_mini_batch_size=9", "ppo_mini_batch_size train_batch_size"),
        ("critic.ppo_max_token_len_per_gpu=1023", "critic.ppo_max_token_len_per_gpu max_response_length"),
        ("actor.use_dynamic_bsz=false", "actor.ppo_micro_batch_size_per_gpu"),
        ("actor.ulysses_sequence_parallel_size=3", "ulysses n_gpus_per_node"),
        (
            "critic.ulysses_sequence_parallel_size=2 critic.model.use_remove_padding=false",
            "ulysses critic.model.use_remove_padding",
        ),
        ("critic.fsdp.fsdp_size=3", "critic.fsdp.fsdp_size"),
        ("rollout.tensor_model_parallel_size=8", "tensor_model_parallel_size"),
        ("rollout.temperature=0", "temperature do_sample"),
        ("rollout.max_num_batched_tokens=128", "max_num_batched_tokens max_num_seqs"),
        ("reward_model.enable=true", "model_path"),
        ("trainer.resume_mode=resume_path", "resume_from_path"),
        ("trainer.val_only=true", "data.val_files"),
    ],
)
def test_a_broken_rule_names_its_keys(overrides, names):
    message = refusal(*overrides.split(), gpus=4)
    assert [name for name in names.split() if name not in message] == []


def test_ulysses_shares_a_sequence_between_ranks():
    overrides = ("actor.ulysses_sequence_parallel_size=2", "actor.ppo_max_token_len_per_gpu=512")
    assert own_job(*overrides, gpus=2).config.max_sequence_length == 1024
    assert "cannot hold" in refusal(*overrides, "data.max_prompt_length=513", gpus=2)


def test_a_role_that_is_not_built_breaks_no_rule():
    config = own_job("algorithm.adv_estimator=grpo", "critic.fsdp.fsdp_size=3").config
    assert config.critic.fsdp.fsdp_size == 3


@pytest.mark.parametrize(
    ("override", "fits"),
    [
        ("critic.ulysses_sequence_parallel_size=4", True),
        ("critic.ulysses_sequence_parallel_size=8", False),
        ("rollout.tensor_model_parallel_size=4", True),
        ("rollout.tensor_model_parallel_size=3", False),
        ("rollout.tensor_model_parallel_size=8", False),
    ],
)
def test_12_heads_in_2_groups(override, fits):
    config = own_job(override, model="qwen2.5-1.5b", gpus=24).config
    found = shape_problems(config, {name: load_shape(role.model) for name, role in roles(config).items()})
    assert [override in problem for problem in found] == ([] if fits else [True])
