"""A rank that runs real steps of many jobs, and records what each sampled and what its optimizers saw.

``python -m tests.support.recording_rank JOBS.json FOLDER``: the file maps names to a config a step.
"""

import json
import sys
from itertools import chain
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.metrics import step_metrics
from trainer.runtime.inputs import Inputs
from trainer.runtime.passes import Pass
from trainer.runtime.process import run_rank
from trainer.runtime.rank import Rank
from trainer.runtime.sources import step_sources
from trainer.runtime.startup import join
from trainer.step import Step


def whole(tensors):
    """As ``full_tensor`` on each, in one exchange."""
    group = next(iter(tensors.values())).device_mesh.get_group("inner")
    shards = [None] * group.size()
    own = {name: each.to_local().detach().to("cpu", copy=True) for name, each in tensors.items()}
    dist.all_gather_object(shards, own, group)
    return {name: torch.cat([shard[name] for shard in shards]) for name in tensors}


def watch(role, updates):
    """Append the weights before and after each of the role's optimizer steps, and the gradients."""
    parameters = dict(role.model.named_parameters())

    def step(*arguments):
        gradients = {name: each.grad for name, each in parameters.items() if each.requires_grad}
        seen = {"before": whole(parameters), "gradients": whole(gradients)}
        type(role.optimizer).step(role.optimizer, *arguments)
        updates.append(seen | {"after": whole(parameters)})

    role.optimizer.step = step


def blur(engine):
    """Give the engine's log-probs a seeded error, for rollout correction to act on."""

    def generate(requests, *arguments):
        responses = type(engine).generate(engine, requests, *arguments)
        for request, response in zip(requests, responses, strict=True):
            response.log_probs[:] += np.random.default_rng(request.seed).normal(0, 0.25, len(response.tokens))
        return responses

    engine.generate = generate


def from_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def rows_by_id(batch):
    """The prompt, the response and the engine's log-probs of every rank's rows."""
    own = [
        (row.id, row.prompt.tolist(), row.response.tolist(), log_probs[: len(row.response)].tolist())
        for row, log_probs in zip(batch.rows, batch.columns["rollout_log_probs"], strict=True)
    ]
    return [row[1:] for row in sorted(chain(*from_every_rank(own)))]


def record_step(rank, number):
    updates, trained = {name: [] for name, role in rank.roles.items() if role.optimizer}, set()
    for name in updates:
        watch(rank.roles[name], updates[name])
    if rank.config.algorithm.rollout_correction.enabled:
        blur(rank.engine)

    def accumulate(work, plan, *arguments, real=Pass.accumulate):
        trained.update(work.batch.rows[index].id for units in plan for index in chain(*units))
        return real(work, plan, *arguments)

    step = Step(rank, number, *step_sources(rank, number))
    with mock.patch.object(Pass, "accumulate", accumulate):
        step.run()
    rows = rows_by_id(step.batch)
    return {
        "roles": set(rank.roles),
        "messages": [prompt.messages for prompt in step.prompts],
        "sequences": [row[:2] for row in rows],
        "log_probs": [row[2] for row in rows],
        "greedy": [row[:2] for row in rows_by_id(step.greedy)] if step.greedy else [],
        "shares": from_every_rank(len(step.batch.rows)),
        "trained": set().union(*from_every_rank(trained)),  # the ids that had a backward pass
        "updates": updates,
        "metrics": step_metrics(step, 1.0),
    }


def main(events):
    jobs, world = json.loads(Path(sys.argv[1]).read_text()), None
    for name, steps in jobs.items():
        print("Running", name, flush=True)
        configs = [Config.model_validate(fields) for fields in steps]
        world = world or join(configs[0])
        rank = Rank(configs[0], Rehearsal(), Inputs.open(configs[0], Rehearsal()), world, events)
        records = []
        for number, config in enumerate(configs, 1):
            if config != rank.config:
                rank.configure(config)
            records.append(record_step(rank, number))
        rank.close()
        if world.rank == 0:
            torch.save(records, Path(sys.argv[2]) / f"{name}.pt")
    world.barrier()
    return 0


if __name__ == "__main__":
    run_rank(main)
