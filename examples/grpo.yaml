# GRPO on GSM8K (Shao et al., 2024). There is no critic: a response is compared with the others to its prompt.
#
#   tuner search examples/grpo.yaml data.train_files=YOUR_FILE data.val_files=YOUR_FILE
data:
  train_files: data/gsm8k/train.parquet  # rows whose data_source is openai/gsm8k need no reward function
  val_files: data/gsm8k/test.parquet
  train_batch_size: 128  # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B-Instruct
  actor:
    ppo_mini_batch_size: 32  # prompts per optimizer step, each with all its responses
    use_kl_loss: true  # the KL to the reference model goes into the loss, not into the reward
    kl_loss_coef: 0.001
  rollout:
    n: 8  # responses per prompt
algorithm:
  adv_estimator: grpo
trainer:
  experiment_name: grpo
  total_epochs: 5
  test_freq: 10
  log_val_generations: 2  # show two responses at each validation
