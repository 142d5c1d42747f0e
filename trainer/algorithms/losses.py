"""The policy losses and the value loss, token by token. ``aggregation.py`` makes one number of them."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.config.schema import Actor

MAX_LOG_RATIO = 20.0  # keeps exp() finite
MAX_SEQUENCE_LOG_RATIO = 10.0


class PolicyInputs(NamedTuple):
    """The response tokens of one micro-batch on this rank, each tensor flat."""

    log_probs: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    settings: Actor
    #: Replaces each token's value by the mean over its whole sequence, also where ranks split the sequence.
    sequence_mean: Callable[[Tensor], Tensor]
    #: 1 for the tokens that the loss's ``selection`` has picked from the mini-batch.
    selected: Tensor | float = 0.0

    @property
    def log_ratio(self) -> Tensor:
        """The new log-prob less the old one, within bounds that keep its exponential finite."""
        return (self.log_probs - self.old_log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)

    def clipped(self, ratio: Tensor) -> Tensor:
        return ratio.clamp(1 - self.settings.clip_ratio_low, 1 + self.settings.clip_ratio_high)


class PolicyLoss(NamedTuple):
    """A policy loss for each token, and metrics for each token, whose means are logged under ``actor/``."""

    loss: Tensor
    metrics: Mapping[str, Tensor] = MappingProxyType({})


class ValueLoss(NamedTuple):
    """The critic's loss for each token, and 1 where its clip acts."""

    loss: Tensor
    clipped: Tensor


def ppo_loss(tokens: PolicyInputs) -> PolicyLoss:
    """PPO's clipped surrogate (Schulman et al., 2017) with the dual clip (Ye et al., 2020).

    The dual clip caps the loss at ``clip_ratio_c`` times a negative advantage.
    """
    surrogate, clipped = clipped_surrogate(tokens, tokens.log_ratio.exp())
    ceiling = -tokens.advantages * tokens.settings.clip_ratio_c
    capped = (tokens.advantages < 0) & (surrogate > ceiling)
    return PolicyLoss(torch.where(capped, ceiling, surrogate), _clip_metrics(tokens, clipped, capped))


def gspo_loss(tokens: PolicyInputs) -> PolicyLoss:
    """The clipped surrogate of the sequence's geometric mean ratio (GSPO, Zheng et al., 2025).

    This is the paper's token form: the value is the sequence's, and the gradient is the token's own.
    """
    of_sequence = tokens.sequence_mean((tokens.log_probs - tokens.old_log_probs).detach())
    log_ratio = of_sequence + (tokens.log_probs - tokens.log_probs.detach())
    surrogate, clipped = clipped_surrogate(tokens, log_ratio.clamp(max=MAX_SEQUENCE_LOG_RATIO).exp())
    return PolicyLoss(surrogate, _clip_metrics(tokens, clipped))


def cispo_loss(tokens: PolicyInputs) -> PolicyLoss:
    """REINFORCE weighted by the clipped ratio, so that every token keeps a gradient (MiniMax-M1, 2025)."""
    ratio = tokens.log_ratio.detach().exp()
    weight = tokens.clipped(ratio)
    return PolicyLoss(-weight * tokens.advantages * tokens.log_probs, _clip_metrics(tokens, weight != ratio))


def sapo_loss(tokens: PolicyInputs) -> PolicyLoss:
    """A sigmoid gate on the ratio in place of the clip (SAPO, Gao et al., 2025)."""
    advantages, actor = tokens.advantages, tokens.settings
    tau = torch.full_like(advantages, actor.tau_neg).masked_fill(advantages > 0, actor.tau_pos)
    gate = torch.sigmoid(tau * tokens.log_ratio.expm1()) * 4 / tau
    return PolicyLoss(-gate * advantages, _clip_metrics(tokens, torch.zeros_like(advantages)))


def geo_mean_loss(tokens: PolicyInputs) -> PolicyLoss:
    """The geometric mean of a sequence's ratios, each clipped in log space (GMPO, Zhao et al., 2025)."""
    log_ratio, sign, actor = tokens.log_ratio, tokens.advantages.sign(), tokens.settings
    bounded = log_ratio.clamp(-actor.clip_ratio_low, actor.clip_ratio_high)
    pessimistic = sign * torch.minimum(sign * log_ratio, sign * bounded)
    loss = -tokens.sequence_mean(tokens.advantages) * tokens.sequence_mean(pessimistic).exp()
    outside = bounded != log_ratio
    return PolicyLoss(loss, _clip_metrics(tokens, outside & (sign > 0), outside & (sign < 0)))


def reinforce_loss(tokens: PolicyInputs) -> PolicyLoss:
    """The plain policy gradient, with no ratio (Williams, 1992), which GPG uses (Chu et al., 2025)."""
    return PolicyLoss(-tokens.advantages * tokens.log_probs, {"ppo_kl": -tokens.log_ratio})


def clip_cov_loss(tokens: PolicyInputs) -> PolicyLoss:
    """The clipped surrogate without a few tokens of high covariance (Clip-Cov, Cui et al., 2025)."""
    surrogate, _ = clipped_surrogate(tokens, tokens.log_ratio.exp())
    dropped = torch.zeros_like(surrogate) + tokens.selected
    return PolicyLoss(surrogate * (1 - dropped), {"pg_clipfrac": dropped, "ppo_kl": -tokens.log_ratio})


def kl_cov_loss(tokens: PolicyInputs) -> PolicyLoss:
    """The unclipped surrogate, with a penalty on tokens of high covariance (KL-Cov, Cui et al., 2025)."""
    log_ratio = tokens.log_ratio
    penalty = tokens.settings.policy_loss.ppo_kl_coef * tokens.selected * log_ratio.abs()
    return PolicyLoss(penalty - tokens.advantages * log_ratio.exp(), {"ppo_kl": log_ratio.abs()})


def clipped_surrogate(tokens: PolicyInputs, ratio: Tensor) -> tuple[Tensor, Tensor]:
    """The worse of the losses with this ratio and with its clip, and whether that is the clipped one."""
    free, bounded = -tokens.advantages * ratio, -tokens.advantages * tokens.clipped(ratio)
    return torch.maximum(free, bounded), bounded > free


def _clip_metrics(tokens: PolicyInputs, clipped: Tensor, lower: Tensor | None = None) -> dict[str, Tensor]:
    lower = torch.zeros_like(clipped) if lower is None else lower
    return {"pg_clipfrac": clipped, "pg_clipfrac_lower": lower, "ppo_kl": -tokens.log_ratio}


def value_loss(predicted: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> ValueLoss:
    """Half the squared error, of the prediction or of its clip around the old value, whichever is worse."""
    near = torch.maximum(torch.minimum(predicted, old_values + clip), old_values - clip)
    free, bounded = (predicted - returns).square(), (near - returns).square()
    return ValueLoss(loss=0.5 * torch.maximum(free, bounded), clipped=(bounded > free).to(free.dtype))
