# PPO on GSM8K: a critic estimates each token's value, and the KL to the reference model is taken off the reward.
#
#   tuner search examples/ppo.yaml data.train_files=YOUR_FILE data.val_files=YOUR_FILE
data:
  train_files: data/gsm8k/train.parquet  # rows whose data_source is openai/gsm8k need no reward function
  val_files: data/gsm8k/test.parquet
  train_batch_size: 256  # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B-Instruct  # the critic starts from it too
  actor:
    ppo_mini_batch_size: 64  # prompts per optimizer step
    optim:
      lr: 1.0e-6
  rollout:
    gpu_memory_utilization: 0.3  # leaves room for the actor and the critic on one 80 GB GPU
critic:
  optim:
    lr: 1.0e-5
algorithm:
  adv_estimator: gae
  use_kl_in_reward: true
  kl_ctrl:
    kl_coef: 0.001
trainer:
  experiment_name: ppo
  total_epochs: 5
  test_freq: 10
  log_val_generations: 2  # show two responses at each validation
