"""Rollout correction: weights and rejection for the gap between the engine's policy and the trainer's.

The functions take padded ``[rows, width]`` tensors on the host, or a micro-batch's flat ones with its own
``sequence_sum``. ``log_ratio`` is always the trainer's log-prob less the engine's.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.algorithms.aggregation import SequenceSum, row_sum
from trainer.algorithms.losses import MAX_LOG_RATIO
from trainer.config.correction import RejectionRule, RolloutCorrection

MIN_MEAN_WEIGHT = 1e-8


def rollout_log_ratio(log_probs: Tensor, rollout_log_probs: Tensor) -> Tensor:
    """The log of each token's importance ratio. It is 0 for made-up responses, whose log-probs are NaN."""
    return (log_probs.detach() - rollout_log_probs).masked_fill(rollout_log_probs.isnan(), 0)


def correction_columns(
    settings: RolloutCorrection, log_ratio: Tensor, mask: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """``rollout_is_weights`` and ``response_mask`` for padded rows, where the settings call for them.

    As in verl, the weights are normalised before anything is rejected.
    """
    columns = {}
    if settings.weighs:
        weights = bounded_weights(settings, importance_ratios(settings, log_ratio, mask))
        if settings.rollout_is_batch_normalize:
            weights = weights / mean_weight(settings, weights, mask, sum_over_ranks)
        columns["rollout_is_weights"] = weights
    if settings.rejects:
        columns["response_mask"] = kept_tokens(settings, log_ratio, mask)
    return columns


def importance_ratios(
    settings: RolloutCorrection, log_ratio: Tensor, mask: Tensor, sequence_sum: SequenceSum = row_sum
) -> Tensor:
    """Each token's own ratio, or the product of the ratios of its sequence."""
    if settings.rollout_is == "sequence":
        log_ratio = sequence_sum(log_ratio * mask)
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp() * mask


def bounded_weights(settings: RolloutCorrection, ratios: Tensor) -> Tensor:
    """Cap the ratios (truncated importance sampling), or zero those outside a range (IcePop)."""
    low, high = settings.weight_bounds()
    return ratios.clamp(max=high) if low is None else ratios * ((ratios >= low) & (ratios <= high))


def mean_weight(
    settings: RolloutCorrection, weights: Tensor, mask: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]
) -> float:
    """The mean over all ranks' tokens, or sequences for weights by sequence. It is 1 if all weights are 0."""
    sums, counts = weights.sum(dim=1, dtype=torch.float64), mask.sum(dim=1, dtype=torch.float64)
    if settings.rollout_is == "sequence":
        sums, counts = sums / counts.clamp(min=1), counts.clamp(max=1)
    total, count = sum_over_ranks(torch.stack((sums.sum(), counts.sum()))).tolist()
    return float(total / count) if total > MIN_MEAN_WEIGHT * count else 1.0


def kept_tokens(
    settings: RolloutCorrection, log_ratio: Tensor, mask: Tensor, sequence_sum: SequenceSum = row_sum
) -> Tensor:
    """The mask without the tokens that any rule, or the veto, rejects."""
    kept = mask
    for rule in settings.rejection_rules():
        kept = kept * ~rejected_by(rule, log_ratio, mask, sequence_sum)
    if settings.rollout_token_veto_threshold is not None:
        kept = kept * (sequence_sum(vetoing_tokens(settings, log_ratio) * mask) == 0)
    return kept


def vetoing_tokens(settings: RolloutCorrection, log_ratio: Tensor) -> Tensor:
    assert settings.rollout_token_veto_threshold is not None
    return log_ratio < math.log(settings.rollout_token_veto_threshold)


def rejected_by(
    rule: RejectionRule, log_ratio: Tensor, mask: Tensor, sequence_sum: SequenceSum = row_sum
) -> Tensor:
    """Whether the rule rejects each token. The result broadcasts against the mask."""
    values = divergence(rule, log_ratio, mask, sequence_sum)
    outside = values > rule.high
    if rule.divergence == "k1":
        outside |= values < rule.low
    # A sequence's maximum is too high if any token is, and a sum also works where ranks split the sequence.
    return sequence_sum(outside * mask) > 0 if rule.scope == "seq_max" else outside


def divergence(
    rule: RejectionRule, log_ratio: Tensor, mask: Tensor, sequence_sum: SequenceSum = row_sum
) -> Tensor:
    """The rule's estimate of the KL: for each token, unless it sums or averages over the sequence."""
    bounded = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    match rule.divergence:
        case "k1":
            values = -bounded
        case "k2":
            values = bounded.square() / 2
        case _:
            values = bounded.expm1() - bounded
    if rule.scope == "seq_sum":
        return sequence_sum(values * mask)
    if rule.scope == "seq_mean":
        return sequence_sum(values * mask) / sequence_sum(mask).clamp(min=1)
    return values
