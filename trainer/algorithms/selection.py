"""Picking the tokens of high covariance between log-prob and advantage (Cui et al., 2025).

The covariance is centred on the whole mini-batch, and the tokens are picked from all of it. verl does both
within each micro-batch, so that its gradient depends on the batching.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.algorithms.losses import PolicyInputs, clipped_surrogate
from trainer.algorithms.summaries import Reduce


@dataclass(frozen=True)
class MiniBatchInputs:
    """This rank's rows of a mini-batch, padded and on the host, just before its update."""

    tokens: PolicyInputs
    mask: Tensor
    ids: Tensor  # each row's place in the whole batch
    seed: tuple[int, ...]  # differs for each mini-batch of a run
    on_policy: bool  # whether the old log-probs are those of the current weights
    sum_over_ranks: Reduce
    from_every_rank: Callable[[Any], list[Any]]


def select_kl_cov(batch: MiniBatchInputs) -> Tensor:
    """1 for the tokens of the highest covariance.

    On policy it picks none. The penalty is then zero, and the sign of its gradient would be that of a
    rounding error.
    """
    if batch.on_policy:
        return torch.zeros_like(batch.mask)
    covariance, count = _covariance(batch)
    return _highest(
        batch, covariance, batch.mask.bool(), batch.tokens.settings.policy_loss.kl_cov_ratio * count
    )


def select_clip_cov(batch: MiniBatchInputs) -> Tensor:
    """1 for a random few of the unclipped tokens whose covariance is within the bounds."""
    settings, (covariance, count) = batch.tokens.settings.policy_loss, _covariance(batch)
    _, clipped = clipped_surrogate(batch.tokens, batch.tokens.log_ratio.exp())
    within = (covariance > settings.clip_cov_lb) & (covariance < settings.clip_cov_ub)
    draws = torch.empty_like(covariance)
    for row, id in enumerate(batch.ids.tolist()):
        draws[row] = torch.from_numpy(np.random.default_rng([*batch.seed, id]).random(draws.shape[1]))
    return _highest(batch, draws, within & ~clipped & batch.mask.bool(), settings.clip_cov_ratio * count)


def _covariance(batch: MiniBatchInputs) -> tuple[Tensor, float]:
    """Each token's term of the covariance, and the number of tokens on all ranks."""
    advantages, log_probs = batch.tokens.advantages.double(), batch.tokens.log_probs.double()
    sums = torch.stack(
        [(each * batch.mask).sum() for each in (torch.ones_like(advantages), advantages, log_probs)]
    )
    count, of_advantages, of_log_probs = batch.sum_over_ranks(sums).tolist()
    return (advantages - of_advantages / max(count, 1)) * (log_probs - of_log_probs / max(count, 1)), count


def _highest(batch: MiniBatchInputs, values: Tensor, eligible: Tensor, count: float) -> Tensor:
    """1 for the ``count`` eligible tokens of all ranks with the highest values, and for one at least.

    A token's place in the whole batch settles ties, so it does not matter which rank holds it.
    """
    wanted, width = max(1, int(count)), values.shape[1]
    places = batch.ids[:, None] * width + torch.arange(width)
    own_values, own_places = values[eligible].numpy(), places[eligible].numpy()
    best = np.lexsort((own_places, own_values))[-wanted:]
    offered = list(zip(own_values[best].tolist(), own_places[best].tolist(), strict=True))
    winners = [place for _, place in heapq.nlargest(wanted, chain(*batch.from_every_rank(offered)))]
    return torch.isin(places, torch.tensor(winners, dtype=torch.int64)).to(batch.mask.dtype)
