import pytest

from tests.support.jobs import own_job
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT
from tuner.coupling import undo_coupled

LIMIT = f"{ACTOR}.ppo_max_token_len_per_gpu"
SHARE = f"{MODEL}.gradient_checkpointing_share"
CHECKPOINTING = f"{MODEL}.enable_gradient_checkpointing"
REF_LIMIT = f"{REF}.log_prob_max_token_len_per_gpu"
FIXED = {f"{ACTOR}.use_dynamic_bsz": False, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 4}
UNFUSED = f"{MODEL}.use_fused_kernels=false"


def undone(arguments, knobs, job_fits=True):
    """The keys that go back to the job's value, and the notes."""
    job = own_job("algorithm.use_kl_in_reward=true", f"{LIMIT}=24000", *arguments, gpus=8).config
    tuned = job.with_values(knobs)
    config, notes = undo_coupled(job, tuned, job_fits=job_fits)
    keys = {key for key in knobs if config.value(key) != knobs[key]}
    assert config == tuned.with_values({key: job.value(key) for key in keys})
    assert all(key in "".join(notes) for key in keys)
    return keys, "".join(notes)


@pytest.mark.parametrize(
    ("arguments", "cost", "others"),
    [
        ((), {LIMIT: 8192}, {SHARE: 0.0}),
        ((), FIXED, {SHARE: 0.5}),
        ((), {f"{MODEL}.enable_activation_offload": True}, {SHARE: 0.0}),
        ((f"{CHECKPOINTING}=false",), {CHECKPOINTING: True, LIMIT: 32768}, {SHARE: 0.0}),
        ((), {"critic.ppo_max_token_len_per_gpu": 8192}, {"critic.model.gradient_checkpointing_share": 0.0}),
        ((), {REF_LIMIT: 8192}, {f"{REF}.entropy_from_logits_chunk_size": 8192}),
        (("ref.fsdp_config.param_offload=true",), {LIMIT: 8192}, {f"{REF}.fsdp_config.param_offload": False}),
        (
            ("actor.fsdp_config.optimizer_offload=true",),
            {LIMIT: 8192},
            {SHARE: 0.0, f"{ACTOR}.fsdp_config.optimizer_offload": False},
        ),
    ],
)
def test_what_made_room_for_a_knob_that_verl_cannot_use_goes_back(arguments, cost, others):
    assert undone(arguments, cost | others)[0] == set(cost)


@pytest.mark.parametrize(
    ("arguments", "knobs"),
    [
        ((), {LIMIT: 8192}),
        ((), {LIMIT: 32768, SHARE: 0.5}),
        ((), {LIMIT: 8192, "critic.model.gradient_checkpointing_share": 0.0}),
        ((), {LIMIT: 8192, CHECKPOINTING: False, SHARE: 0.0}),
        ((f"{SHARE}=0.5",), {LIMIT: 65536, SHARE: 1.0}),
        (("rollout.n=8",), {LIMIT: 32768, REF_LIMIT: 65536}),
        ((UNFUSED,), {LIMIT: 8192, "critic.ppo_max_token_len_per_gpu": 65536}),
    ],
)
def test_other_tuned_batching_stays(arguments, knobs):
    assert undone(arguments, knobs) == (set(), "")


def test_a_limit_stays_down_if_the_job_did_not_fit():
    keys, notes = undone((), {LIMIT: 8192, SHARE: 0.5}, job_fits=False)
    assert not keys and "did not fit" in notes


@pytest.mark.parametrize(
    ("arguments", "key", "value"),
    [
        ((), f"{ACTOR}.fsdp_config.reshard_after_forward", False),
        ((), f"{ACTOR}.fsdp_config.fsdp_size", 4),
        (("critic.fsdp.optimizer_offload=true",), "critic.fsdp.optimizer_offload", False),
    ],
)
def test_a_limit_stays_down_if_it_also_made_room_for_a_knob_that_verl_has(arguments, key, value):
    keys, notes = undone(arguments, {LIMIT: 8192, SHARE: 0.5, key: value})
    assert not keys and f"also for {key}={value}" in notes


@pytest.mark.parametrize("job_fits", [True, False])
@pytest.mark.parametrize(
    ("arguments", "raised", "others"),
    [
        ((UNFUSED,), {REF_LIMIT: 98304, f"{ROLLOUT}.log_prob_max_token_len_per_gpu": 98304}, {}),
        ((), {LIMIT: 32768}, {f"{ACTOR}.fsdp_config.backward_prefetch": False}),
        (("rollout.n=8",), FIXED | {f"{ACTOR}.ppo_micro_batch_size_per_gpu": 32}, {}),
        # With shared prompts, this rank's whole mini-batch is too small to reach the limit.
        (("rollout.n=8", "actor.ppo_mini_batch_size=16", "data.max_prompt_length=4096"), {LIMIT: 65536}, {}),
    ],
)
def test_a_batch_that_grew_thanks_to_something_verl_lacks_goes_back(arguments, raised, others, job_fits):
    assert undone(arguments, raised | others, job_fits)[0] == set(raised)


def test_a_restored_limit_still_holds_one_sequence():
    ulysses = f"{ACTOR}.ulysses_sequence_parallel_size"
    job = own_job(UNFUSED, f"{ulysses}=2", f"{LIMIT}=512", gpus=8).config
    config, _ = undo_coupled(job, job.with_values({ulysses: 1, LIMIT: 4096}), job_fits=True)
    assert config.value(LIMIT) == job.max_sequence_length
