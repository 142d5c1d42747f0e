# The reference job grpo-1.5b, at the hand-tuned baseline's settings.
# Its flags: --weights random --gpu-memory 79
data:
  train_batch_size: 16
  max_prompt_length: 512
  max_response_length: 4096
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B
  actor:
    ppo_mini_batch_size: 16
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 24000
    use_kl_loss: true
  rollout:
    name: vllm
    gpu_memory_utilization: 0.5
    n: 8
  ref:
    fsdp_config:
      param_offload: true
algorithm:
  adv_estimator: grpo
trainer:
  device: cuda
  n_gpus_per_node: 1
  experiment_name: grpo-1.5b
