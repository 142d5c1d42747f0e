"""What the actor and the critic minimise. Each micro-batch gives its part of a sum over the mini-batch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pkgutil import resolve_name
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.algorithms import correction
from trainer.algorithms.aggregation import CountedTokens
from trainer.algorithms.kl import kl_estimate
from trainer.algorithms.lookup import function_of
from trainer.algorithms.losses import PolicyInputs, PolicyLoss, value_loss
from trainer.algorithms.selection import MiniBatchInputs
from trainer.config.roles import loss_spec
from trainer.config.schema import Config, Critic

WEIGHT_EPSILON = 1e-10


class Terms(NamedTuple):
    """One micro-batch's part of the loss and of the metrics."""

    loss: Tensor
    losses: dict[str, Tensor]  # metrics that are aggregated as the loss is
    means: Mapping[str, Tensor]  # metrics for each token, to be averaged over ``mask``
    mask: Tensor


#: From the model's outputs and the batch's columns, at the same tokens.
Objective = Callable[[tuple[Tensor, ...], Mapping[str, Tensor], CountedTokens], Terms]


def actor_terms(
    config: Config, outputs: tuple[Tensor, ...], columns: Mapping[str, Tensor], counted: CountedTokens
) -> Terms:
    """The job's policy loss, less the entropy bonus, plus the KL to the reference model."""
    actor, spec, (log_probs, entropy) = config.actor_rollout_ref.actor, loss_spec(config), outputs
    kept, weights = _corrected(config, log_probs, columns, counted)
    old, selected = old_log_probs(config, log_probs, columns), columns.get("selected", 0.0)
    policy: PolicyLoss = function_of(spec)(
        PolicyInputs(log_probs, old, columns["advantages"], actor, kept.sequence_mean, selected)
    )
    if weights is not None and spec.geometric_weights:
        weights = kept.sequence_mean((weights + WEIGHT_EPSILON).log()).exp()
    mode = "seq-mean-token-mean" if spec.averages_sequences else actor.loss_agg_mode
    loss = kept.total(policy.loss if weights is None else policy.loss * weights, mode)
    losses = {"pg_loss": loss}
    if actor.entropy_coeff:
        losses["entropy_loss"] = counted.total(entropy, actor.loss_agg_mode)
        loss = loss - actor.entropy_coeff * losses["entropy_loss"]
    if actor.use_kl_loss:
        kl = kl_estimate(log_probs, columns["ref_log_probs"], actor.kl_loss_type)
        losses["kl_loss"] = counted.total(kl, actor.loss_agg_mode)
        loss = loss + actor.kl_loss_coef * losses["kl_loss"]
    return Terms(loss, losses, policy.metrics, kept.mask)


def critic_terms(
    critic: Critic, outputs: tuple[Tensor, ...], columns: Mapping[str, Tensor], counted: CountedTokens
) -> Terms:
    """The clipped value loss."""
    (predicted,) = outputs
    value = value_loss(predicted, columns["values"], columns["returns"], critic.cliprange_value)
    loss = counted.total(value.loss, critic.loss_agg_mode)
    return Terms(
        loss, {"vf_loss": loss}, {"vf_clipfrac": value.clipped, "vpred_mean": predicted}, counted.mask
    )


def old_log_probs(config: Config, log_probs: Tensor, columns: Mapping[str, Tensor]) -> Tensor:
    """The log-probs that the ratio compares with. A batch's only update has no column of them."""
    if config.algorithm.rollout_correction.bypass_mode:
        sampled = columns["rollout_log_probs"]
        return torch.where(sampled.isnan(), log_probs.detach(), sampled)  # made-up responses have none
    return columns.get("old_log_probs", log_probs.detach())


def mini_batch_columns(config: Config, batch: MiniBatchInputs) -> dict[str, Tensor]:
    """The columns that depend on the current log-probs of the whole mini-batch."""
    settings, columns = config.algorithm.rollout_correction, {}
    if settings.bypass_mode:
        log_ratio = batch.tokens.log_probs - batch.tokens.old_log_probs
        columns = correction.correction_columns(settings, log_ratio, batch.mask, batch.sum_over_ranks)
        batch = replace(batch, mask=columns.pop("response_mask", batch.mask))
    if selection := loss_spec(config).selection:
        columns["selected"] = resolve_name(selection)(batch)
    return columns


def _corrected(
    config: Config, log_probs: Tensor, columns: Mapping[str, Tensor], counted: CountedTokens
) -> tuple[CountedTokens, Tensor | None]:
    """The tokens that count in the policy loss, and their importance weights if there are any.

    Bypass mode takes both from the current log-probs. Otherwise they were fixed along with the advantages.
    """
    settings, weights = config.algorithm.rollout_correction, columns.get("rollout_is_weights")
    if not settings.bypass_mode:
        return counted, weights
    sequences = (
        correction.rollout_log_ratio(log_probs, columns["rollout_log_probs"]),
        counted.mask,
        counted.sequence_sum,
    )
    if settings.weighs and weights is None:
        weights = correction.bounded_weights(settings, correction.importance_ratios(settings, *sequences))
    return replace(counted, mask=correction.kept_tokens(settings, *sequences)), weights
