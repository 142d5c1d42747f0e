# DAPO on DAPO-Math (Yu et al., 2025): GRPO with no KL term, and with the four changes that are numbered below.
#
#   tuner search examples/dapo.yaml data.train_files=YOUR_FILE data.val_files=YOUR_FILE
data:
  train_files: data/dapo-math-17k.parquet  # math_dapo and aime* rows need no reward function
  val_files: data/aime-2024.parquet
  train_batch_size: 64  # prompts that a step trains on
  gen_batch_size: 128  # prompts per round of generation
  max_prompt_length: 1024
  filter_overlong_prompts: true
  max_response_length: 4096
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B-Instruct
  actor:
    ppo_mini_batch_size: 16
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28  # 1. A higher upper clip lets unlikely tokens gain probability.
    loss_agg_mode: token-mean  # 2. Every token counts the same, however long its response is.
  rollout:
    n: 8
    val_kwargs: {do_sample: true, temperature: 1.0, top_p: 0.7, n: 4}  # gives mean@4, best@4 and maj@4
algorithm:
  adv_estimator: grpo
  filter_groups:  # 3. Prompts whose responses are all right or all wrong are replaced by others.
    enable: true
    metric: acc
    max_num_gen_batches: 10
reward:
  reward_manager:
    name: dapo
  reward_kwargs:
    overlong_buffer_cfg:  # 4. Over the last 1,024 tokens before the limit, a penalty grows from 0 to 1.
      enable: true
      len: 1024
      penalty_factor: 1.0
trainer:
  experiment_name: dapo
  total_training_steps: 200
  test_freq: 10
  validation_data_dir: outputs/dapo/validation  # every validation response, with its score
