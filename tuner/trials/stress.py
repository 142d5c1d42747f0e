"""The fullest micro-batches that a config allows, run once: a trial's warm-up, and its worst case."""

import math

import numpy as np
import torch

from trainer.config.roles import PHASE_ROLE, UPDATES, batching
from trainer.data.batch import Batch, Row
from trainer.data.micro_batches import MicroBatch
from trainer.passes import Pass
from trainer.role import Role
from trainer.step import Step
from tuner.estimate import micro_batch


def stress(step: Step, phase: str) -> None:
    """Leaves the weights as they were."""
    role = step.rank.roles[PHASE_ROLE[phase]]
    for full in micro_batch.fullest(step.config, phase, role.config):
        _run(step, phase, role, full)


def _run(step: Step, phase: str, role: Role, full: micro_batch.MicroBatch) -> None:
    batch, limit = _random_batch(step, role, full.rows), batching(step.config, phase)
    if phase not in UPDATES:
        Pass(role, batch, limit).infer()
        return
    objective, names = step.objective(phase)
    batch.columns.update({name: torch.randn_like(batch.mask) for name in names})
    work = Pass(role, batch, limit, columns=names)
    plan = work.planner.plan(list(range(len(work.batch.rows))))
    if full.more_follow:  # then the gradients of earlier micro-batches are there too
        another: MicroBatch = [[len(batch.rows) - 1]]
        # Weights that stay whole do so until the last micro-batch.
        plan = [another, *plan] if role.config.fsdp.reshard_after_forward else [another, *plan, another]
    work.sample.begin(len(plan), 0, 0)
    tokens = int(work.batch.mask.sum())
    role.state.wait()
    work.accumulate(plan, work.flat(work.batch.mask / tokens), tokens, objective)
    assert role.optimizer is not None
    role.optimizer.gradient_norm()
    role.optimizer.zero_grad()


def _random_batch(step: Step, role: Role, lengths: tuple[tuple[int, int], ...]) -> Batch:
    world, n = step.rank.world, step.generation.n
    source, vocab = np.random.default_rng(0), role.source.shape.vocab
    ids = math.ceil(len(lengths) / n) * n  # each rank has its own, since Ulysses peers pool their rows
    rows = [
        Row(world.rank * ids + at, source.integers(vocab, size=prompt), source.integers(vocab, size=response))
        for at, (prompt, response) in enumerate(lengths)
    ]
    return Batch(rows, n, np.tile(np.resize([response for _, response in lengths], ids), world.size))
