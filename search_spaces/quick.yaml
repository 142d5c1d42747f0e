# The knobs that matter most, with few trials and two rounds of confirmation runs.
rounds: 2
patience: 0
knobs:
  # Token limits
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu: auto
  critic.ppo_max_token_len_per_gpu: auto
  actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu: auto
  actor_rollout_ref.ref.log_prob_max_token_len_per_gpu: auto
  critic.forward_max_token_len_per_gpu: auto
  reward.reward_model.forward_max_token_len_per_gpu: auto
  # Checkpointing
  actor_rollout_ref.model.enable_gradient_checkpointing: auto
  actor_rollout_ref.model.gradient_checkpointing_share: auto
  critic.model.enable_gradient_checkpointing: auto
  critic.model.gradient_checkpointing_share: auto
  # Offload between phases
  actor_rollout_ref.actor.fsdp_config.param_offload: auto
  actor_rollout_ref.actor.fsdp_config.optimizer_offload: auto
  critic.fsdp.param_offload: auto
  critic.fsdp.optimizer_offload: auto
  actor_rollout_ref.ref.fsdp_config.param_offload: auto
  reward.reward_model.fsdp_config.param_offload: auto
  trainer.offload_prefetch: auto
  # The engine
  actor_rollout_ref.rollout.gpu_memory_utilization: auto
