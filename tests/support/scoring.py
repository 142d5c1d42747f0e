"""Score made-up responses as a step does, on one rank in this process."""

from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from trainer.batching.batch import Batch, Trajectory
from trainer.data.rows import Example
from trainer.parallel.world import World
from trainer.rewards.function import RewardProcess
from trainer.rewards.scoring import FunctionScorer


def rows(count, source="sums", truth="2"):
    return [Example([], source, truth, {"index": i}, f"sums.json, row {i + 1}") for i in range(count)]


def scored(config, prompts, lengths):
    """The ``Scores`` of one response to each prompt, which is the word "a" that many times."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel({"a": 0}, "a")))
    tokens = [np.zeros(length, dtype=np.int64) for length in lengths]
    batch = Batch([Trajectory(id, each, each) for id, each in enumerate(tokens)], 1, np.array(lengths))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        world = World(torch.device("cpu"), timedelta(minutes=5))
    try:
        with RewardProcess(config) as process:
            scorer = FunctionScorer(process, tokenizer, frozenset(), world, heartbeat=int)
            scorer.start(prompts, batch)
            return scorer.finish(prompts, batch, run_model=None)
    finally:
        dist.destroy_process_group()
