# GRPO with LoRA on GSM8K, for one or two GPUs. Only a small adapter is trained, and the reference model is
# the same weights without it.
#
#   tuner search examples/lora.yaml data.train_files=YOUR_FILE data.val_files=YOUR_FILE
data:
  train_files: data/gsm8k/train.parquet  # rows whose data_source is openai/gsm8k need no reward function
  val_files: data/gsm8k/test.parquet
  train_batch_size: 32  # prompts per step
  max_prompt_length: 512
  max_response_length: 1024
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-3B-Instruct
    lora_rank: 32
    lora_alpha: 32
    target_modules: all-linear
  actor:
    ppo_mini_batch_size: 16  # prompts per optimizer step, each with all its responses
    use_kl_loss: true
    kl_loss_coef: 0.001
    optim:
      lr: 1.0e-5  # an adapter needs a higher rate than the default, which is for full training
  rollout:
    n: 8  # responses per prompt
algorithm:
  adv_estimator: grpo
trainer:
  experiment_name: lora
  total_epochs: 1
  test_freq: 20
