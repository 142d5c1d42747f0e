"""The fullest micro-batches, against those that the trainer really cuts."""

import numpy as np
import pytest
import torch

from trainer.batching.batch import Batch, Trajectory
from trainer.batching.micro_batches import MicroBatchPlanner
from trainer.batching.packing import pack
from trainer.config.load import load_job
from trainer.config.roles import batching, roles
from tuner.estimate.memory.micro_batch import fullest

PROMPT, RESPONSE, N = 200, 100, 4


@pytest.mark.parametrize("layout", ["shared", "packed", "padded"])
@pytest.mark.parametrize(("prompts", "limit"), [(8, 2000), (3, 2000), (8, 450)])
def test_no_lengths_give_more_tokens_keys_or_outputs_than_the_fullest_micro_batches(layout, prompts, limit):
    padded, shared = layout == "padded", layout == "shared"
    keys = [f"data.max_prompt_length={PROMPT}", f"data.max_response_length={RESPONSE}", f"rollout.n={N}"]
    keys += [f"data.train_batch_size={prompts}", f"actor.ppo_max_token_len_per_gpu={limit}"]
    keys += [f"actor_rollout_ref.model={{use_remove_padding:{not padded},share_prompts:{shared}}}"]
    config = load_job(None, keys, model="qwen2-7b", gpus=1).config
    worst = fullest(config, "update_actor", roles(config)["actor"])
    for prompt in (1, 20, 67, 126, PROMPT):
        for response in (2, 10, 40, 90, RESPONSE):
            rows = [
                Trajectory(id, np.zeros(prompt, int), np.zeros(response, int)) for id in range(prompts * N)
            ]
            batch = Batch(rows, N, np.full(len(rows), response))
            planner = MicroBatchPlanner(batch, batching(config, "update_actor"), 1, padded, shared)
            for units in planner.plan(range(len(rows))):
                cut = pack(batch, units, torch.device("cpu"), padded=padded)
                # Lengths are whole numbers, so a worst case may fall short by a token in each row.
                real = np.array([len(cut.tokens), sum(cut.segments.key_lengths), len(cut.cells)])
                bounds = np.max([(each.tokens, each.keys, each.outputs) for each in worst], axis=0)
                assert (real <= bounds + sum(map(len, units))).all(), (prompt, response)
