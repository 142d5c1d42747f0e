"""Advantage estimators, which run on the host. A rank may hold no rows at all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from trainer.config.algorithm import Algorithm

WHITEN_EPSILON = 1e-8
GROUP_EPSILON = 1e-6
BASELINE_EPSILON = 1e-8


@dataclass(frozen=True)
class EstimatorInputs:
    """This rank's part of a scored batch. Per-token tensors are ``[rows, width]``, padded with zeros.

    The responses to one prompt may be on different ranks, so every rank must make the same calls.
    """

    settings: Algorithm
    columns: Mapping[str, Tensor]  # ``rewards``, and what earlier phases wrote, such as ``values``
    mask: Tensor  # 0 for padding, and for tokens that rollout correction has rejected
    ids: Tensor  # each row's place in the whole batch
    groups: Tensor  # for each response of the whole batch, the number of its prompt
    sum_over_ranks: Callable[[Tensor], Tensor]
    gather: Callable[
        [Tensor], Tensor
    ]  # from a number for each row to one for each response of the whole batch
    #: For each response of the whole batch: the score of its prompt's greedy response, if that is needed.
    greedy_scores: Tensor | None = None
    #: For each response of the whole batch: the reward function's values that the estimator asked for.
    reward_values: Mapping[str, Tensor] = field(default_factory=dict)

    def totals(self) -> Tensor:
        """The sum of the rewards of each response of the whole batch."""
        return self.gather(self.columns["rewards"].sum(dim=1)).double()

    def per_token(self, values: Tensor) -> Tensor:
        """Given a number for each response of the whole batch, give it to each token of this rank's rows."""
        return values[self.ids, None].to(self.mask.dtype) * self.mask

    def whitened(self, values: Tensor) -> Tensor:
        return whiten(values, self.mask, self.sum_over_ranks)


def estimate_gae(batch: EstimatorInputs) -> dict[str, Tensor]:
    """Generalised advantage estimation (Schulman et al., 2016), whitened over the whole batch."""
    rewards, values, settings = batch.columns["rewards"], batch.columns["values"], batch.settings
    advantages, returns = gae(rewards, values, batch.mask, settings.gamma, settings.lam)
    return {"advantages": batch.whitened(advantages), "returns": returns}


def estimate_grpo(batch: EstimatorInputs) -> dict[str, Tensor]:
    """Each response's reward against the others to its prompt (DeepSeekMath, Shao et al., 2024)."""
    normalise = batch.settings.norm_adv_by_std_in_grpo
    return {
        "advantages": batch.per_token(group_advantages(batch.totals(), batch.groups, normalise=normalise))
    }


def estimate_rloo(batch: EstimatorInputs) -> dict[str, Tensor]:
    """Each response's reward less the mean of the others to its prompt (Ahmadian et al., 2024)."""
    centred, size = group_advantages(batch.totals(), batch.groups, normalise=False), _sizes(batch.groups)
    return {"advantages": batch.per_token(centred * size / (size - 1).clamp(min=1))}


def estimate_remax(batch: EstimatorInputs) -> dict[str, Tensor]:
    """The reward still to come, less the score of a greedy response to the prompt (Li et al., 2024)."""
    assert batch.greedy_scores is not None
    returns = _rewards_to_come(batch)
    return {"advantages": returns - batch.per_token(batch.greedy_scores), "returns": returns}


def estimate_reinforce_plus_plus(batch: EstimatorInputs) -> dict[str, Tensor]:
    """The discounted return, whitened over the whole batch (REINFORCE++, Hu et al., 2025)."""
    rewards = batch.columns["rewards"]
    _, returns = gae(rewards, torch.zeros_like(rewards), batch.mask, batch.settings.gamma, lam=1.0)
    return {"advantages": batch.whitened(returns), "returns": returns}


def estimate_reinforce_plus_plus_baseline(batch: EstimatorInputs) -> dict[str, Tensor]:
    """Each reward less its group's mean, then whitened over the whole batch (Hu et al., 2025)."""
    centred = group_advantages(batch.totals(), batch.groups, normalise=False)
    return {"advantages": batch.whitened(batch.per_token(centred))}


def estimate_opo(batch: EstimatorInputs) -> dict[str, Tensor]:
    """Each reward less its group's mean, in which responses count by their length (Hao et al., 2025)."""
    totals, lengths, groups = batch.totals(), batch.gather(batch.mask.sum(dim=1)).double(), batch.groups
    baseline = group_sum(lengths * totals, groups) / group_sum(lengths, groups).clamp(min=1)
    return {"advantages": batch.per_token(totals - baseline * (_sizes(groups) > 1))}


def estimate_gpg(batch: EstimatorInputs) -> dict[str, Tensor]:
    """Each reward less its group's mean, over the fraction of nonzero rewards (Chu et al., 2025)."""
    totals = batch.totals()
    scale = len(totals) / max(1, int(totals.count_nonzero()))
    return {"advantages": batch.per_token(scale * group_advantages(totals, batch.groups, normalise=False))}


def estimate_grpo_passk(batch: EstimatorInputs) -> dict[str, Tensor]:
    """A group's best response gets its lead over the second, and the rest nothing (Tang et al., 2025)."""
    totals = batch.totals()
    lead = (totals - _runner_up(totals, batch.groups)).clamp(min=0)
    if batch.settings.norm_adv_by_std_in_grpo:
        lead = lead / (_group_deviation(totals, batch.groups) + GROUP_EPSILON)
    return {"advantages": batch.per_token(lead)}


def estimate_gdpo(batch: EstimatorInputs) -> dict[str, Tensor]:
    """GRPO's advantage for each part of the reward, summed with weights and whitened (Liu et al., 2026)."""
    settings, combined = batch.settings, torch.zeros(len(batch.groups), dtype=torch.float64)
    weights = settings.gdpo_reward_weights or [1.0] * len(settings.gdpo_reward_keys)
    for name, weight in zip(settings.gdpo_reward_keys, weights, strict=True):
        values = batch.reward_values[name]
        combined += weight * group_advantages(
            values, batch.groups, normalise=settings.norm_adv_by_std_in_grpo
        )
    return {"advantages": batch.whitened(batch.per_token(combined))}


def estimate_optimal_token_baseline(batch: EstimatorInputs) -> dict[str, Tensor]:
    """The reward to come less its group's mean at that position (Optimal Token Baseline, Li et al., 2026).

    In that mean, a response counts by the squared norm of its logits' gradients so far.
    """
    columns, mask, own_groups = batch.columns, batch.mask, batch.groups[batch.ids]
    returns = _rewards_to_come(batch)
    squared_norms = (1 - 2 * columns["old_log_probs"].exp() + columns["sum_pi_squared"]).double()
    if "rollout_is_weights" in columns:
        squared_norms *= columns["rollout_is_weights"].square()
    weights = (squared_norms * mask).cumsum(dim=1) * mask
    sums = weights.new_zeros(2, int(batch.groups.max()) + 1, mask.shape[1])
    sums.index_add_(1, own_groups, torch.stack((returns * weights, weights)))
    weighted, total = batch.sum_over_ranks(sums)[:, own_groups]
    # Where the longest response goes on alone, the mean would be its own return, and cancel it.
    lengths = batch.gather(mask.sum(dim=1))
    second = _runner_up(lengths, batch.groups).clamp(min=0)
    alone = (lengths > second)[batch.ids, None] & (torch.arange(mask.shape[1]) >= second[batch.ids, None])
    baseline = (weighted / (total + BASELINE_EPSILON)).masked_fill(alone, 0)
    return {"advantages": (returns - baseline).to(mask.dtype) * mask, "returns": returns}


def _rewards_to_come(batch: EstimatorInputs) -> Tensor:
    return (batch.columns["rewards"] * batch.mask).flip(1).cumsum(dim=1).flip(1)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalised advantages (not whitened) and returns, ``[rows, R]``. Masked tokens are skipped."""
    valid = mask.bool()
    # The loop makes R tiny steps, and numpy's cost for each is a fraction of torch's.
    reward, value = (x.detach().T.double().contiguous().numpy() for x in (rewards, values))
    counted = valid.T.contiguous().numpy()
    found = np.zeros_like(value)
    next_value, next_advantage = np.zeros((2, len(mask)))
    for t in reversed(range(len(found))):
        found[t] = reward[t] - value[t] + gamma * (next_value + lam * next_advantage)
        np.copyto(next_advantage, found[t], where=counted[t])
        np.copyto(next_value, value[t], where=counted[t])
    advantages, returns = (
        torch.from_numpy(x).T.contiguous().to(values.dtype) for x in (found, found + value)
    )
    return advantages.where(valid, 0), returns.where(valid, 0)


def whiten(values: Tensor, mask: Tensor, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Zero mean and unit variance over the unmasked tokens of all ranks, over which ``total`` sums."""
    valid = mask.bool()
    exact = values.double().where(valid, 0)
    count, first, second = total(torch.stack([valid.sum().double(), exact.sum(), exact.square().sum()]))
    mean = first / count.clamp(min=1)
    variance = (second - first * mean).clamp(min=0) / (count - 1).clamp(min=1)
    return ((exact - mean) * torch.rsqrt(variance + WHITEN_EPSILON)).where(valid, 0).to(values.dtype)


def group_advantages(scores: Tensor, groups: Tensor, *, normalise: bool) -> Tensor:
    """Each score against the others of its group, which are numbered from zero.

    As in verl, a group of one has mean 0 and deviation 1.
    """
    exact, size = scores.double(), _sizes(groups)
    centred = torch.where(size > 1, exact - group_sum(exact, groups) / size, exact)
    if normalise:
        centred = centred / (_group_deviation(exact, groups) + GROUP_EPSILON)
    return centred.to(scores.dtype)


def group_sum(values: Tensor, groups: Tensor) -> Tensor:
    """For each value, the sum over its group."""
    return torch.zeros_like(values).index_add_(0, groups, values)[groups]


def _sizes(groups: Tensor) -> Tensor:
    return torch.bincount(groups)[groups]


def _group_deviation(values: Tensor, groups: Tensor) -> Tensor:
    size = _sizes(groups)
    squares = (values - group_sum(values, groups) / size).square()
    return torch.where(size > 1, group_sum(squares, groups) / (size - 1), 1).sqrt()


def _runner_up(values: Tensor, groups: Tensor) -> Tensor:
    """The second highest of each value's group: the highest if that is tied, and -inf in a group of one."""

    def group_max(each: Tensor) -> Tensor:
        return torch.full_like(each, -torch.inf).scatter_reduce_(0, groups, each, "amax")[groups]

    highest = group_max(values)
    leads = values == highest
    tied = group_sum(leads.long(), groups) > 1
    return torch.where(tied, highest, group_max(values.masked_fill(leads, -torch.inf)))
