# The reference job gemma-2b: GRPO on a dense family with sliding windows and soft caps.
# Its flags: --weights random --gpu-memory 79
data:
  train_batch_size: 32
  max_prompt_length: 512
  max_response_length: 1024
actor_rollout_ref:
  model:
    path: google/gemma-2-2b
  actor:
    ppo_mini_batch_size: 16
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 24000
    use_kl_loss: true
  rollout:
    name: vllm
    gpu_memory_utilization: 0.5
    n: 8
algorithm:
  adv_estimator: grpo
trainer:
  device: cuda
  n_gpus_per_node: 1
  experiment_name: gemma-2b
