# Tunes for verl 0.9.1: its knobs alone, without this trainer's fast paths, and within the memory that verl needs.
tune_for: verl
knobs:
  # Each pass's token limit. verl ties the passes' switches together, and has one limit for the critic.
  actor_rollout_ref.actor.use_dynamic_bsz: true
  actor_rollout_ref.actor.ppo_max_token_len_per_gpu: auto
  actor_rollout_ref.rollout.log_prob_use_dynamic_bsz: true
  actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu: auto
  actor_rollout_ref.ref.log_prob_use_dynamic_bsz: true
  actor_rollout_ref.ref.log_prob_max_token_len_per_gpu: auto
  critic.ppo_max_token_len_per_gpu: auto
  # Activations
  actor_rollout_ref.model.use_remove_padding: auto
  actor_rollout_ref.model.enable_gradient_checkpointing: auto
  actor_rollout_ref.model.enable_activation_offload: auto
  critic.model.use_remove_padding: auto
  critic.model.enable_gradient_checkpointing: auto
  critic.model.enable_activation_offload: auto
  # Offload
  actor_rollout_ref.actor.fsdp_config.param_offload: auto
  actor_rollout_ref.actor.fsdp_config.optimizer_offload: auto
  actor_rollout_ref.actor.fsdp_config.offload_policy: auto
  critic.fsdp.param_offload: auto
  critic.fsdp.optimizer_offload: auto
  critic.fsdp.offload_policy: auto
  # Communication
  actor_rollout_ref.actor.fsdp_config.reshard_after_forward: auto
  actor_rollout_ref.actor.fsdp_config.forward_prefetch: auto
  actor_rollout_ref.actor.fsdp_config.fsdp_size: auto
  actor_rollout_ref.actor.fsdp_config.use_no_sync_for_gradient_accumulation: auto
  critic.fsdp.reshard_after_forward: auto
  critic.fsdp.forward_prefetch: auto
  critic.fsdp.fsdp_size: auto
  critic.fsdp.use_no_sync_for_gradient_accumulation: auto
  actor_rollout_ref.ref.fsdp_config.fsdp_size: auto
  actor_rollout_ref.actor.ulysses_sequence_parallel_size: auto
  actor_rollout_ref.ref.ulysses_sequence_parallel_size: auto
  critic.ulysses_sequence_parallel_size: auto
  # The engine
  actor_rollout_ref.rollout.tensor_model_parallel_size: auto
  actor_rollout_ref.rollout.gpu_memory_utilization: auto
  actor_rollout_ref.rollout.max_num_seqs: auto
  actor_rollout_ref.rollout.max_num_batched_tokens: auto
  actor_rollout_ref.rollout.enforce_eager: auto
