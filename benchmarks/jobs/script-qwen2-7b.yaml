# The settings of verl's example tuning/7b/qwen2-7b_grpo_2_h800_fsdp_vllm.sh, with a quarter of its batch and
# mini-batch. Its model is the instruction-tuned one, which has the same shape.
# Its flags: --weights random --gpu-memory 79 --emulate
data:
  train_batch_size: 256
  max_prompt_length: 1024
  max_response_length: 1024
actor_rollout_ref:
  model:
    path: Qwen/Qwen2-7B
  actor:
    ppo_mini_batch_size: 64
    ppo_micro_batch_size_per_gpu: 16
    use_kl_loss: true
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    fsdp_config:
      param_offload: true
      optimizer_offload: true
  rollout:
    name: vllm
    tensor_model_parallel_size: 2
    gpu_memory_utilization: 0.6
    n: 5
    log_prob_micro_batch_size_per_gpu: 16
  ref:
    log_prob_micro_batch_size_per_gpu: 16
    fsdp_config:
      param_offload: true
algorithm:
  adv_estimator: grpo
trainer:
  device: cuda
  n_gpus_per_node: 2
  experiment_name: script-qwen2-7b
