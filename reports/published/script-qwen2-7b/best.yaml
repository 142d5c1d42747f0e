format_version: 1
data:
  train_files: []
  val_files: []
  train_max_samples: -1
  val_max_samples: -1
  prompt_key: prompt
  reward_fn_key: data_source
  max_prompt_length: 1024
  max_response_length: 1024
  train_batch_size: 256
  gen_batch_size: null
  shuffle: true
  seed: null
  filter_overlong_prompts: false
  truncation: error
  apply_chat_template_kwargs: {}
actor_rollout_ref:
  model:
    path: Qwen/Qwen2-7B
    tokenizer_path: null
    trust_remote_code: false
    custom_chat_template: null
    override_config: {}
    use_remove_padding: true
    enable_gradient_checkpointing: true
    gradient_checkpointing_share: 1.0
    enable_activation_offload: false
    use_liger: true
    use_fused_kernels: true
    share_prompts: true
    lora_rank: 0
    lora_alpha: 16
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
  actor:
    strategy: fsdp2
    ppo_mini_batch_size: 64
    ppo_micro_batch_size_per_gpu: 16
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 28672
    ppo_epochs: 1
    shuffle: false
    data_loader_seed: 42
    loss_agg_mode: token-mean
    loss_scale_factor: null
    ulysses_sequence_parallel_size: 1
    clip_ratio: 0.2
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
    clip_ratio_c: 3.0
    tau_pos: 1.0
    tau_neg: 1.05
    entropy_coeff: 0.0
    use_kl_loss: true
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    policy_loss:
      loss_mode: vanilla
      clip_cov_ratio: 0.0002
      clip_cov_lb: 1.0
      clip_cov_ub: 5.0
      kl_cov_ratio: 0.0002
      ppo_kl_coef: 0.1
      custom_loss:
        path: null
        name: policy_loss
        depends_on_micro_batch: false
    entropy_checkpointing: false
    entropy_from_logits_with_chunking: false
    entropy_from_logits_chunk_size: 8192
    optim:
      lr: 1.0e-06
      betas:
      - 0.9
      - 0.999
      weight_decay: 0.01
      clip_grad: 1.0
      lr_warmup_steps: -1
      lr_warmup_steps_ratio: 0.0
      lr_scheduler_type: constant
      min_lr_ratio: 0.0
      num_cycles: 0.5
      zero_indexed_step: true
    fsdp_config:
      param_offload: false
      optimizer_offload: false
      offload_policy: false
      accumulate_on_host: false
      reshard_after_forward: true
      fsdp_size: -1
      forward_prefetch: false
      backward_prefetch: false
      use_no_sync_for_gradient_accumulation: false
  rollout:
    log_prob_micro_batch_size_per_gpu: 16
    log_prob_use_dynamic_bsz: true
    log_prob_max_token_len_per_gpu: 131072
    do_sample: true
    temperature: 1.0
    top_k: -1
    top_p: 1.0
    n: 5
    name: vllm
    seed: 42
    ignore_eos: false
    gpu_memory_utilization: 0.35
    max_num_batched_tokens: 16384
    max_num_seqs: 768
    decode_burst: 32
    enforce_eager: false
    enable_prefix_caching: true
    tensor_model_parallel_size: 1
    calculate_log_probs: true
    val_kwargs:
      do_sample: false
      temperature: 0.0
      top_k: -1
      top_p: 1.0
      n: 1
    engine_kwargs:
      vllm: {}
      sglang: {}
    checkpoint_engine:
      update_weights_bucket_megabytes: 512
  ref:
    log_prob_micro_batch_size_per_gpu: 16
    log_prob_use_dynamic_bsz: true
    log_prob_max_token_len_per_gpu: 131072
    strategy: fsdp2
    ulysses_sequence_parallel_size: 1
    entropy_from_logits_chunk_size: 2048
    fsdp_config:
      param_offload: true
      optimizer_offload: false
      offload_policy: false
      accumulate_on_host: false
      reshard_after_forward: true
      fsdp_size: -1
      forward_prefetch: false
      backward_prefetch: true
      use_no_sync_for_gradient_accumulation: false
  nccl_timeout: 600
critic:
  strategy: fsdp2
  ppo_mini_batch_size: 64
  ppo_micro_batch_size_per_gpu: null
  use_dynamic_bsz: true
  ppo_max_token_len_per_gpu: 32768
  ppo_epochs: 1
  shuffle: false
  data_loader_seed: 42
  loss_agg_mode: token-mean
  loss_scale_factor: null
  ulysses_sequence_parallel_size: 1
  forward_max_token_len_per_gpu: 32768
  forward_micro_batch_size_per_gpu: null
  forward_use_dynamic_bsz: true
  cliprange_value: 0.5
  model:
    path: Qwen/Qwen2-7B
    tokenizer_path: null
    trust_remote_code: false
    custom_chat_template: null
    override_config: {}
    use_remove_padding: true
    enable_gradient_checkpointing: true
    gradient_checkpointing_share: 1.0
    enable_activation_offload: false
    use_liger: true
    use_fused_kernels: true
    share_prompts: true
    lora_rank: 0
    lora_alpha: 16
    target_modules: all-linear
    exclude_modules: null
    lora_adapter_path: null
  optim:
    lr: 1.0e-05
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.01
    clip_grad: 1.0
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    lr_scheduler_type: constant
    min_lr_ratio: 0.0
    num_cycles: 0.5
    zero_indexed_step: true
  fsdp:
    param_offload: false
    optimizer_offload: false
    offload_policy: false
    accumulate_on_host: false
    reshard_after_forward: true
    fsdp_size: -1
    forward_prefetch: false
    backward_prefetch: true
    use_no_sync_for_gradient_accumulation: false
reward:
  custom_reward_function:
    path: null
    name: compute_score
    reward_kwargs: {}
  reward_manager:
    name: naive
  reward_kwargs:
    overlong_buffer_cfg:
      enable: false
      len: 0
      penalty_factor: 0.0
      log: false
    max_resp_len: null
  timeout: 300.0
  max_concurrent_calls: 64
  reward_model:
    enable: false
    strategy: fsdp2
    model_path: null
    tokenizer_path: null
    trust_remote_code: false
    max_length: null
    use_dynamic_bsz: true
    micro_batch_size_per_gpu: null
    forward_max_token_len_per_gpu: 32768
    ulysses_sequence_parallel_size: 1
    fsdp_config:
      param_offload: false
      optimizer_offload: false
      offload_policy: false
      accumulate_on_host: false
      reshard_after_forward: true
      fsdp_size: -1
      forward_prefetch: false
      backward_prefetch: true
      use_no_sync_for_gradient_accumulation: false
algorithm:
  adv_estimator: grpo
  gamma: 1.0
  lam: 1.0
  norm_adv_by_std_in_grpo: true
  use_kl_in_reward: false
  kl_penalty: kl
  gdpo_reward_keys: []
  gdpo_reward_weights: []
  kl_ctrl:
    type: fixed
    kl_coef: 0.001
    horizon: 10000
    target_kl: 0.1
  filter_groups:
    enable: false
    metric: reward
    max_num_gen_batches: 0
  rollout_correction:
    rollout_is: null
    rollout_is_threshold: 2.0
    rollout_is_batch_normalize: false
    rollout_rs: null
    rollout_rs_threshold: null
    rollout_rs_threshold_lower: null
    rollout_token_veto_threshold: null
    bypass_mode: false
    loss_type: ppo_clip
  custom_estimator:
    path: null
    name: estimate_advantages
    needs: []
    reward_keys: []
trainer:
  device: cuda
  nnodes: 1
  n_gpus_per_node: 2
  mixed_precision: bf16
  seed: 42
  total_epochs: 30
  total_training_steps: null
  critic_warmup: 0
  balance_batch: true
  offload_prefetch: true
  project_name: tuner
  experiment_name: script-qwen2-7b
  default_local_dir: checkpoints/tuner/script-qwen2-7b
  logger:
  - console
  log_val_generations: 0
  rollout_data_dir: null
  validation_data_dir: null
  val_before_train: true
  val_only: false
  test_freq: -1
  save_freq: -1
  recovery_save_minutes: 30.0
  save_merged_model: false
  max_actor_ckpt_to_keep: null
  resume_mode: auto
  resume_from_path: null
  max_skipped_updates: 5
  max_oom_restarts: 3
  prometheus:
    enable: false
    host: 127.0.0.1
    port: 0
  alerts:
    kl: 0.1
    grad_norm: 10000.0
    gpu_utilization: 0.85
global_profiler:
  tool: torch
  steps: []
  save_path: outputs/profile
