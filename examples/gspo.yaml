# GSPO on MATH (Zheng et al., 2025): GRPO's advantages, with one clipped importance ratio per response.
#
#   tuner search examples/gspo.yaml data.train_files=YOUR_FILE data.val_files=YOUR_FILE
data:
  train_files: data/math/train.parquet  # lighteval/MATH and HuggingFaceH4/MATH-500 rows need no reward function
  val_files: data/math/test.parquet
  train_batch_size: 128  # prompts per step
  max_prompt_length: 1024
  filter_overlong_prompts: true
  max_response_length: 2048
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B-Instruct
  actor:
    ppo_mini_batch_size: 32  # with one mini-batch per step, the ratio would always be 1
    policy_loss:
      loss_mode: gspo
    loss_agg_mode: seq-mean-token-mean  # every response counts the same
    clip_ratio_low: 0.0003  # a mean over a response moves far less than one token's ratio does
    clip_ratio_high: 0.0004
  rollout:
    n: 8  # responses per prompt
algorithm:
  adv_estimator: grpo
trainer:
  experiment_name: gspo
  total_epochs: 5
  test_freq: 10
