import pytest

from trainer.config.roles import phases
from trainer.config.rules import problems
from trainer.config.schema import Config
from tuner.run.fallbacks import step_down

A = "actor_rollout_ref"
UTILIZATION = f"{A}.rollout.gpu_memory_utilization"
JOB = Config().with_values(
    {
        "algorithm.use_kl_in_reward": True,
        "reward.reward_model.enable": True,
        "reward.reward_model.model_path": "scorer",
        f"{A}.actor.ppo_max_token_len_per_gpu": 3000,
        f"{A}.model.enable_gradient_checkpointing": False,
    }
)
SPEED_KNOBS = ("token_len_per_gpu", "micro_batch_size_per_gpu", "checkpointing", "checkpointing_share")
SPEED_KNOBS += ("offload", "offload_policy", "accumulate_on_host", "gpu_memory_utilization")


def descend(config, phase, message="CUDA out of memory"):
    levels = []
    while changes := step_down(config, phase, message):
        config = config.with_values(changes)
        levels.append(changes)
        assert not problems(config)
        assert len(levels) < 30
    return levels


def test_an_update_gives_up_tokens_then_activations_then_the_gpu():
    assert descend(JOB, "update_actor") == [
        {f"{A}.actor.ppo_max_token_len_per_gpu": 1500},
        {f"{A}.actor.ppo_max_token_len_per_gpu": 1024},
        {f"{A}.model.enable_gradient_checkpointing": True},
        {
            f"{A}.ref.fsdp_config.param_offload": True,
            "critic.fsdp.param_offload": True,
            "critic.fsdp.optimizer_offload": True,
            "reward.reward_model.fsdp_config.param_offload": True,
        },
        {f"{A}.model.enable_activation_offload": True},
        {f"{A}.actor.fsdp_config.offload_policy": True},
        {f"{A}.actor.fsdp_config.accumulate_on_host": True},
    ]


@pytest.mark.parametrize("phase", [*phases(JOB), "start", "testing", "save_checkpoint"])
def test_every_phase_has_fallbacks_that_end_and_leave_the_maths_alone(phase):
    keys = [key for level in descend(JOB, phase) for key in level]
    assert keys
    assert all(key.endswith(SPEED_KNOBS) for key in keys)


def test_a_limit_that_was_never_reached_drops_to_where_it_bites():
    size = "critic.ppo_micro_batch_size_per_gpu"
    small = JOB.with_values({"critic.ppo_mini_batch_size": 8, "trainer.n_gpus_per_node": 2})
    assert step_down(small, "update_critic", "") == {"critic.ppo_max_token_len_per_gpu": 2048}
    fixed = small.with_values({"critic.use_dynamic_bsz": False, size: 64})
    assert descend(fixed, "update_critic")[:2] == [{size: 2}, {size: 1}]


@pytest.mark.parametrize("phase", ["gen", "update_weights"])
def test_the_engine_lowers_its_utilization_and_then_the_models_offload(phase):
    first, second, third, *_ = descend(JOB, phase)
    assert (first, second) == ({UTILIZATION: 0.4}, {UTILIZATION: 0.3})
    assert third[f"{A}.actor.fsdp_config.optimizer_offload"]


def test_the_transformers_engine_runs_fewer_sequences_at_once():
    job = JOB.with_values({f"{A}.rollout.name": "hf"})
    assert step_down(job, "gen", "") == {f"{A}.rollout.max_num_seqs": 128}


def test_the_engines_start_says_which_way_its_utilization_must_go():
    assert step_down(JOB, "start", "Free memory is less than desired GPU memory utilization") == {
        UTILIZATION: 0.4
    }
    assert step_down(JOB, "start", "CUDA out of memory. Lower `gpu_memory_utilization`.") == {
        UTILIZATION: 0.4
    }
    assert step_down(JOB, "start", "No available memory for the cache blocks.") == {UTILIZATION: 0.6}
