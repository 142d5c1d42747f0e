# The settings of verl's example grpo_trainer/run_qwen3_8b_fsdp.sh, with a quarter of its batch and mini-batch.
# Its flags: --weights random --gpu-memory 79 --emulate
data:
  train_batch_size: 256
  max_prompt_length: 1024
  max_response_length: 2048
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-8B
  actor:
    ppo_mini_batch_size: 64
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 24576
    use_kl_loss: true
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
  rollout:
    name: vllm
    tensor_model_parallel_size: 2
    gpu_memory_utilization: 0.6
    n: 5
    log_prob_use_dynamic_bsz: true
    log_prob_max_token_len_per_gpu: 24576
  ref:
    log_prob_use_dynamic_bsz: true
    log_prob_max_token_len_per_gpu: 24576
    fsdp_config:
      param_offload: true
algorithm:
  adv_estimator: grpo
trainer:
  device: cuda
  n_gpus_per_node: 8
  experiment_name: script-qwen3-8b
