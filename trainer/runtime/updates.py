"""Updating a model: one optimizer step for each mini-batch."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.algorithms.aggregation import CountedTokens, MiniBatchSize
from trainer.algorithms.losses import PolicyInputs
from trainer.algorithms.objectives import Objective, mini_batch_columns, old_log_probs
from trainer.algorithms.selection import MiniBatchInputs
from trainer.batching.batch import Batch, Ints
from trainer.config.schema import Config
from trainer.parallel.world import World
from trainer.runtime.passes import Pass, Sums
from trainer.runtime.role import Role

log = logging.getLogger(__name__)

#: Gives a loss more columns, from a mini-batch's number and ids and the log-probs of this rank's rows.
Preview = Callable[[int, Ints, Tensor], dict[str, Tensor]]


def update(
    work: Pass,
    mini_batches: Sequence[Ints],
    objective: Objective,
    lr: float,
    scale: int,
    *,
    skipped: Collection[int] = (),
    preview: Preview | None = None,
) -> dict[str, float]:
    """An optimizer step for each mini-batch of sequence ids. Returns each metric's mean over them.

    ``scale`` is the loss's scale factor. The sequences with the ``skipped`` ids do not run, but still count
    in the loss's denominators. With a ``preview``, each mini-batch gets a forward pass first.
    """
    role, batch, ids = work.role, work.batch, work.batch.ids
    groups = [np.flatnonzero(np.isin(ids, members)) for members in mini_batches]
    groups = [rows[np.argsort(ids[rows], kind="stable")] for rows in groups]
    left_out = np.isin(ids, list(skipped))
    plans = work.plans(groups, len(groups), left_out=np.flatnonzero(left_out).tolist())
    tokens = batch.columns["response_mask"].sum(dim=1) if "response_mask" in batch.columns else batch.lengths
    history: defaultdict[str, list[float]] = defaultdict(list)
    for number, (members, rows, plan) in enumerate(zip(mini_batches, groups, plans, strict=True)):
        if work.micro_batches.finished:
            break
        work.forget_outputs(rows[~left_out[rows]])
        if preview:
            work.add_columns(preview(number, members, work.preview(plan)))
        size = MiniBatchSize(int(batch.response_lengths[members].sum()), len(members), scale)
        sums = work.accumulate(plan, size, objective)
        skipped_tokens = float(tokens[rows[left_out[rows]]].sum()) / role.config.ulysses  # peers pool rows
        for name, value in _metrics(work, sums, skipped_tokens).items():
            history[name] += [] if value is None else [value]
        role.state.wait()
        with work.micro_batches.optimizer_step():
            history["grad_norm"].append(_step(role, lr))
    role.rounds += 1
    return {name: float(np.mean(values or 0)) for name, values in history.items()}


def preview_columns(
    config: Config, batch: Batch, world: World, step: int, number: int, members: Ints, log_probs: Tensor
) -> dict[str, Tensor]:
    """The actor's ``Preview``, once given the first four arguments. Rows of other mini-batches get zeros."""
    rows, actor = np.flatnonzero(np.isin(batch.ids, members)), config.actor_rollout_ref.actor
    columns = {name: column[rows] for name, column in batch.columns.items()}
    mask, current = columns.get("response_mask", batch.mask[rows]), log_probs[rows]
    mean = CountedTokens(mask, MiniBatchSize(1, 1, 1)).sequence_mean
    inputs = MiniBatchInputs(
        PolicyInputs(current, old_log_probs(config, current, columns), columns["advantages"], actor, mean),
        mask,
        torch.from_numpy(batch.ids[rows]),
        seed=(config.trainer.seed, step, number),
        on_policy=number == 0 and not config.algorithm.rollout_correction.bypass_mode,
        sum_over_ranks=world.sum,
        from_every_rank=lambda own: list(world.exchange(dict.fromkeys(range(world.size), own)).values()),
    )
    return {
        name: torch.zeros_like(log_probs).index_copy_(0, torch.from_numpy(rows), column)
        for name, column in mini_batch_columns(config, inputs).items()
    }


def _metrics(work: Pass, sums: Sums, skipped_tokens: float) -> dict[str, float | None]:
    """A mini-batch's metrics over all ranks. A mean over no tokens is None.

    No clip acts on a skipped token, so clip fractions count those too. Other means cover the tokens that ran.
    """
    own = torch.stack([sums.tokens, *sums.losses.values(), *sums.means.values()]).tolist()
    skipped, ran, *totals = work.world.sum(torch.tensor([skipped_tokens, *own], dtype=torch.float64)).tolist()
    metrics: dict[str, float | None] = dict(zip(sums.losses, totals, strict=False))
    for name, total in zip(sums.means, totals[len(sums.losses) :], strict=True):
        count = ran + skipped * ("clipfrac" in name)
        metrics[name] = total / count if count else None
    return metrics


def _step(role: Role, lr: float) -> float:
    """Step the optimizer unless the gradient is not finite, and return the gradient's norm."""
    assert role.optimizer is not None and role.config.optim is not None
    norm = role.optimizer.gradient_norm()
    if math.isfinite(norm):
        role.optimizer.step(role.config.optim, lr, norm)
        role.weights.changed()
        role.state.changed()
        role.skipped = 0
    else:
        role.skipped += 1
        name = role.config.name
        log.warning("The %s's gradient norm is %s: this update is SKIPPED on all ranks.", name, norm)
    role.optimizer.zero_grad()
    role.world.synchronize()
    return norm
