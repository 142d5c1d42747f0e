"""Run the fullest micro-batches that a config allows, as a trial's warm-up and as its worst case."""

import math

import numpy as np
import torch

from trainer.algorithms.aggregation import MiniBatchSize
from trainer.batching.batch import Batch, Trajectory
from trainer.batching.micro_batches import MicroBatch
from trainer.config.roles import batching, input_columns, output_columns, previews_mini_batches
from trainer.runtime.passes import Pass
from trainer.runtime.role import Role
from trainer.specs.phases import PHASE_ROLE, UPDATES, Phase
from trainer.step import Step
from tuner.estimate.memory import micro_batch


def stress(step: Step, phase: str) -> None:
    """Run the phase on its fullest micro-batches of random tokens, without changing the weights."""
    role = step.rank.roles[PHASE_ROLE[phase]]
    for full in micro_batch.fullest(step.config, phase, role.config):
        _run(step, phase, role, full)


def _run(step: Step, phase: str, role: Role, full: micro_batch.MicroBatch) -> None:
    batch, limit = _random_batch(step, role, full.rows), batching(step.config, phase)
    if phase not in UPDATES:
        Pass(role, batch, limit).infer(sum_pi_squared="sum_pi_squared" in output_columns(step.config, phase))
        return
    objective, names = step.objective(phase), input_columns(step.config, phase)
    names += ["selected"] * (phase == Phase.UPDATE_ACTOR and previews_mini_batches(step.config))
    batch.columns.update({name: torch.randn_like(batch.mask) for name in names})
    if "response_mask" in names:
        batch.columns["response_mask"] = batch.mask
    work = Pass(role, batch, limit, columns=names)
    plan = work.planner.plan(list(range(len(work.batch.rows))))
    if full.more_follow:  # then the gradients of earlier micro-batches are there too
        another: MicroBatch = [[len(batch.rows) - 1]]
        # Weights that stay whole do so until the last micro-batch.
        plan = [another, *plan] if role.config.fsdp.reshard_after_forward else [another, *plan, another]
    size = MiniBatchSize(int(work.batch.mask.sum()), len(work.batch.rows), work.batch.width)
    role.state.wait()
    work.accumulate(plan, size, objective)
    assert role.optimizer is not None
    role.optimizer.gradient_norm()
    role.optimizer.zero_grad()


def _random_batch(step: Step, role: Role, lengths: tuple[tuple[int, int], ...]) -> Batch:
    world, n = step.rank.world, step.request.sampling.n
    source, vocab = np.random.default_rng(0), role.source.shape.vocab
    ids = math.ceil(len(lengths) / n) * n  # each rank has its own, since Ulysses peers pool their rows
    rows = [
        Trajectory(
            world.rank * ids + at, source.integers(vocab, size=prompt), source.integers(vocab, size=response)
        )
        for at, (prompt, response) in enumerate(lengths)
    ]
    return Batch(rows, n, np.tile(np.resize([response for _, response in lengths], ids), world.size))
