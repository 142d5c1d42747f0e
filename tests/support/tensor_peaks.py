"""The real trainer's peak tensor memory in each pass, on CPU, as rank 0 of an emulated job.

As a program, it reads a JSON list of cases from one file and writes their peaks to another.
"""

import json
import sys
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.schema import Config
from trainer.models.stock.activations import LigerAllocations
from trainer.parallel.sharding import local
from trainer.runtime.inputs import Inputs
from trainer.runtime.rank import Rank
from trainer.runtime.sources import step_sources
from trainer.runtime.startup import join
from trainer.step import Step
from trainer.telemetry.events import Events
from tuner.trials.measure import made_up_batch
from tuner.trials.stress import stress


class FusedOps(LigerAllocations):
    def rotate(self, q, k, cos, sin):
        return q, k


class FusedSoftmax:
    """Allocates as the Triton head does: nothing beside the logits."""

    def statistics(self, logits, labels, scale):
        return torch.zeros(3, len(logits))

    def gradient(self, logits, labels, scale, stats, grads):
        return logits


def peak_bytes(work):
    """The most that torch's allocator held during ``work``, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events = [event for event in recorded.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def sync_weights(rank):
    for _name, _tensor in rank.actor_weights():
        pass


def whole_phase(step, phase):
    step.batch = made_up_batch(step)
    for column in ("advantages", "old_log_probs"):
        step.batch.columns[column] = torch.ones_like(step.batch.mask)
    step.run_phase(phase)


def measure(case, world):
    config = Config.model_validate(case["config"])
    rehearsal = Rehearsal(random_weights=True, emulate=True, lengths=Lengths.maximum(config))
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch("trainer.runtime.rank.compute_dtype", lambda _: getattr(torch, case["dtype"]))
        )
        if case["fused"]:
            stack.enter_context(mock.patch("trainer.runtime.role.PlainOps", FusedOps))
            stack.enter_context(mock.patch("trainer.models.head.PlainSoftmax", FusedSoftmax))
        rank = Rank(config, rehearsal, Inputs.open(config, rehearsal), world, Events())
        stack.callback(rank.close)
        step, roles = Step(rank, 1, *step_sources(rank, 1)), rank.roles.values()
        shards = [local(each) for model in {role.model for role in roles} for each in model.parameters()]
        shards += [moment for role in roles if role.optimizer for moment in role.optimizer.local_state()]
        peaks = {"shards": sum(shard.nbytes for shard in shards)}
        for phase in case["phases"]:
            work = partial(whole_phase if case["whole"] else stress, step, phase)
            peaks[phase] = peak_bytes(partial(sync_weights, rank) if phase == "update_weights" else work)
    return peaks


if __name__ == "__main__":
    # The bf16 cases stand for a GPU. On some CPUs, oneDNN gives each bf16 product an fp32 scratch copy.
    torch.backends.mkldnn.enabled = False
    cases = json.loads(Path(sys.argv[1]).read_text())
    world = join(Config.model_validate(cases[0]["config"]), emulate=True)
    Path(sys.argv[2]).write_text(json.dumps([measure(case, world) for case in cases]))
