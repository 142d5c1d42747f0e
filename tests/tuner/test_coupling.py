import pytest

from tests.support.jobs import own_job
from trainer.config.keys import ACTOR, FIELDS, MODEL, REF, ROLLOUT
from trainer.errors import InputError
from trainer.pretrained.checks import checked_shapes
from tuner.coupling import lower_to_fit, undo_coupled
from tuner.estimate.memory.model import MemoryModel
from tuner.estimate.memory.verl import VerlMemoryModel

LIMIT = f"{ACTOR}.ppo_max_token_len_per_gpu"
SHARE = f"{MODEL}.gradient_checkpointing_share"
CHECKPOINTING = f"{MODEL}.enable_gradient_checkpointing"
REF_LIMIT = f"{REF}.log_prob_max_token_len_per_gpu"
OLD_LIMIT = f"{ROLLOUT}.log_prob_max_token_len_per_gpu"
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


def test_batching_by_tokens_stays_and_gets_as_many_tokens_as_the_jobs_fixed_size_had():
    job = own_job(f"{ACTOR}.ppo_micro_batch_size_per_gpu=16", f"{ACTOR}.use_dynamic_bsz=false", gpus=8).config
    tuned = job.with_values({f"{ACTOR}.use_dynamic_bsz": True, LIMIT: 4096, SHARE: 0.5})
    config, notes = undo_coupled(job, tuned, job_fits=True)
    assert config == tuned.with_values({LIMIT: 16 * job.max_sequence_length})
    assert len(notes) == 1 and "use_dynamic_bsz" not in notes[0]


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


def lowered(*arguments, model="qwen2-7b", gpu_gib=79):
    """A job on 8 GPUs: whether it fits here, what the export changes, and its notes."""
    config = own_job("rollout.n=8", "actor.use_kl_loss=true", *arguments, model=model, gpus=8).config
    shapes = checked_shapes(config)
    verl = VerlMemoryModel(shapes, gpu_gib)
    fitted, notes = lower_to_fit(config, verl, 0.95 * gpu_gib)
    assert max(phase.need_gib for phase in verl.phases(fitted).values()) <= 0.95 * gpu_gib
    here = max(phase.need_gib for phase in MemoryModel(shapes, gpu_gib).phases(config).values())
    changed = {key: fitted.value(key) for key in FIELDS if fitted.value(key) != config.value(key)}
    return here <= 0.95 * gpu_gib, changed, "".join(notes)


def test_what_fits_in_verl_is_not_lowered():
    assert lowered(f"{LIMIT}=24000") == (True, {}, "")


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        ((UNFUSED, f"{LIMIT}=98304"), LIMIT),
        ((UNFUSED, f"{REF_LIMIT}=262144"), REF_LIMIT),
        # This trainer skips that pass when a batch is one mini-batch, and verl does not.
        ((UNFUSED, "actor.ppo_mini_batch_size=1024", f"{OLD_LIMIT}=262144"), OLD_LIMIT),
    ],
)
def test_a_limit_that_fits_only_here_is_lowered_and_named(arguments, key):
    fits_here, changed, notes = lowered(*arguments, model="gemma-2-2b")  # verl cannot fuse its head
    assert fits_here and 8192 < changed[key] < int(arguments[-1].partition("=")[2])
    assert all(f"{name} from " in notes for name in changed) and "verl would need an estimated" in notes


def test_fused_kernels_are_switched_on_before_a_limit_is_lowered():
    assert lowered(UNFUSED, f"{LIMIT}=98304")[:2] == (True, {f"{MODEL}.use_fused_kernels": True})


def test_a_job_that_cannot_fit_in_verl_is_refused():
    with pytest.raises(InputError, match=r"No setting makes this job fit in verl.*update_actor"):
        lowered(gpu_gib=8)
