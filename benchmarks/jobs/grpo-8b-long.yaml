# The reference job grpo-8b-long, at the hand-tuned baseline's settings.
# Its flags: --weights random --gpu-memory 79 --emulate
data:
  train_batch_size: 128
  max_prompt_length: 1024
  max_response_length: 8192
actor_rollout_ref:
  model:
    path: Qwen/Qwen3-8B
  actor:
    ppo_mini_batch_size: 32
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 24000
  rollout:
    name: vllm
    gpu_memory_utilization: 0.5
    n: 8
algorithm:
  adv_estimator: grpo
trainer:
  device: cuda
  n_gpus_per_node: 8
  experiment_name: grpo-8b-long
