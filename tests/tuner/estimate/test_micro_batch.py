"""The fullest micro-batch, against those that the trainer really cuts."""

import numpy as np
import pytest
import torch

from trainer.config.load import load_job
from trainer.config.roles import batching, roles
from trainer.data.batch import Batch, Row
from trainer.data.micro_batches import Planner
from trainer.data.packing import pack
from tuner.estimate.micro_batch import fullest

PROMPT, RESPONSE, N, PROMPTS = 200, 100, 4, 8


@pytest.mark.parametrize("response", [2, 10, 40, RESPONSE])
def test_responses_of_any_length_to_shared_prompts_have_no_more_keys_or_outputs(response):
    keys = [f"data.max_prompt_length={PROMPT}", f"data.max_response_length={RESPONSE}", f"rollout.n={N}"]
    keys += [f"data.train_batch_size={PROMPTS}", "actor.ppo_max_token_len_per_gpu=2000"]
    config = load_job(None, keys, model="qwen2-7b", gpus=1).config
    rows = [Row(id, np.zeros(PROMPT, int), np.zeros(response, int)) for id in range(PROMPTS * N)]
    batch = Batch(rows, N, np.full(len(rows), response))
    planner = Planner(batch, batching(config, "update_actor"), ranks=1, padded=False, share_prompts=True)
    packs = [pack(batch, units, torch.device("cpu")) for units in planner.plan(range(len(rows)))]
    worst = fullest(config, "update_actor", roles(config)["actor"])
    assert max(sum(each.segments.key_lengths) for each in packs) <= max(each.keys for each in worst)
    assert max(len(each.cells) for each in packs) <= max(each.outputs for each in worst)
