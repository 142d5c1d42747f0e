"""Older and shorter spellings of the keys."""

from trainer.config.correction import CORRECTION
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, SCORER, lineage
from trainer.config.reward_managers import MANAGER, MANAGER_SETTINGS, OVERLONG

SHORT_SECTIONS = ("actor", "rollout", "ref")

#: Only DAPO's recipe has had these sections, and its reward manager is dapo unless a script names another.
RECIPE_OVERLONG = ("reward_model.overlong_buffer", "custom_reward_function.overlong_buffer")

#: Each key or section, with the name that it has here.
RENAMED = {
    "critic.model.fsdp_config": "critic.fsdp",
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model": SCORER,
    "reward_model.reward_manager": MANAGER,
    "reward_manager": "reward.reward_manager",
    f"{SCORER}.reward_kwargs": MANAGER_SETTINGS,
    **dict.fromkeys(RECIPE_OVERLONG, OVERLONG),
    "reward_model.sandbox_fusion": "reward.sandbox_fusion",
    "sandbox_fusion": "reward.sandbox_fusion",
    f"{SCORER}.model.path": f"{SCORER}.model_path",
    f"{SCORER}.model.fsdp_config": f"{SCORER}.fsdp_config",
    f"{SCORER}.model.trust_remote_code": f"{SCORER}.trust_remote_code",
    "trainer.val_generations_to_log_to_wandb": "trainer.log_val_generations",
    "trainer.profile_steps": "global_profiler.steps",
    **{f"{ACTOR}.policy_loss.{name}": f"{ACTOR}.{name}" for name in ("tau_pos", "tau_neg")},
    **{
        f"{ACTOR}.{name}": f"{ACTOR}.policy_loss.{name}"
        for name in (
            "loss_mode",
            "clip_cov_ratio",
            "clip_cov_lb",
            "clip_cov_ub",
            "kl_cov_ratio",
            "ppo_kl_coef",
        )
    },
    f"{ACTOR}.policy_loss.rollout_correction": CORRECTION,
    f"{CORRECTION}.bypass_old_logprob_for_rollout": f"{CORRECTION}.bypass_mode",
    f"{ACTOR}.grad_clip": f"{ACTOR}.optim.clip_grad",
    f"{ACTOR}.optim.grad_clip": f"{ACTOR}.optim.clip_grad",
    "critic.optim.grad_clip": "critic.optim.clip_grad",
    "critic.grad_clip": "critic.optim.clip_grad",
    f"{ACTOR}.optim.warmup_style": f"{ACTOR}.optim.lr_scheduler_type",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "critic.ppo_infer_max_token_len_per_gpu": "critic.forward_max_token_len_per_gpu",
    "critic.ppo_infer_micro_batch_size_per_gpu": "critic.forward_micro_batch_size_per_gpu",
    "critic.fsdp.ulysses_sequence_parallel_size": "critic.ulysses_sequence_parallel_size",
    f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
    f"{REF}.fsdp_config.ulysses_sequence_parallel_size": f"{REF}.ulysses_sequence_parallel_size",
    f"{ACTOR}.fsdp_config.entropy_from_logits_chunk_size": f"{ACTOR}.entropy_from_logits_chunk_size",
    f"{REF}.fsdp_config.entropy_from_logits_chunk_size": f"{REF}.entropy_from_logits_chunk_size",
    f"{ACTOR}.use_remove_padding": f"{MODEL}.use_remove_padding",
    f"{ACTOR}.use_fused_kernels": f"{MODEL}.use_fused_kernels",
    f"{ROLLOUT}.prompt_length": "data.max_prompt_length",
    f"{ROLLOUT}.response_length": "data.max_response_length",
    f"{ROLLOUT}.update_weights_bucket_megabytes": (
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"
    ),
}

#: Micro-batch sizes over all GPUs. Each stands for the same key with ``_per_gpu``.
GLOBAL_SIZES = (
    f"{ACTOR}.ppo_micro_batch_size",
    f"{ROLLOUT}.log_prob_micro_batch_size",
    f"{REF}.log_prob_micro_batch_size",
    "critic.ppo_micro_batch_size",
    "critic.forward_micro_batch_size",
    f"{SCORER}.micro_batch_size",
)


def in_full(key: str) -> str:
    """The key with ``actor.``, ``rollout.`` or ``ref.`` written out."""
    return f"actor_rollout_ref.{key}" if key.partition(".")[0] in SHORT_SECTIONS else key


def current_name(key: str) -> str:
    """The name that a key has here, however it was spelt."""
    key = in_full(key)
    for old in reversed(lineage(key)):
        if old in RENAMED:
            return current_name(RENAMED[old] + key.removeprefix(old))
    return key
