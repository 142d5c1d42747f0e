"""The real trainer, whose rank 1 runs out of memory in the actor's update above 8,192 tokens."""

import os
import runpy

import torch

from trainer.step import Step


def update_actor(step, *arguments, real=Step.update_actor):
    limit = step.rank.config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu
    print(f"updating with {limit} tokens")
    if os.environ["RANK"] == "1" and limit > 8192:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return real(step, *arguments)


if __name__ == "__main__":
    Step.update_actor = update_actor
    runpy.run_module("trainer", run_name="__main__")
