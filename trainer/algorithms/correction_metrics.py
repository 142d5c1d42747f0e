"""How far the engine's policy is from the trainer's, and what rollout correction does about it.

The names are verl's, without their prefix ``rollout_corr/``.
"""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from trainer.algorithms import correction
from trainer.algorithms.losses import MAX_LOG_RATIO
from trainer.algorithms.summaries import Reduce, SeriesSummary, summarise
from trainer.config.correction import RejectionRule, RolloutCorrection

MAX_LOG_PERPLEXITY = 80.0  # keeps exp() finite


@dataclass(frozen=True)
class PolicyGap:
    """Both policies' log-probs for this rank's padded rows. Every rank must ask for the same metrics."""

    log_probs: Tensor
    rollout_log_probs: Tensor
    mask: Tensor
    sum_over_ranks: Reduce
    max_over_ranks: Reduce

    def metrics(self, settings: RolloutCorrection) -> dict[str, float]:
        """The gap, and the figures of each correction that is on. Empty if no rank has a row."""
        if not (found := self._gap()):
            return {}
        if settings.rollout_is:
            found |= self._weights(settings)
        for rule in settings.rejection_rules():
            name = f"rollout_rs_{rule.scope}_{rule.divergence}"
            found |= {f"{name}_{key}": value for key, value in self._rule(rule).items()}
        if settings.rollout_token_veto_threshold is not None:
            tokens, sequences = self._fractions(correction.vetoing_tokens(settings, self._log_ratio))
            found |= {"rollout_is_catastrophic_token_fraction": tokens, "rollout_is_veto_fraction": sequences}
        if settings.rejects:
            tokens, sequences = self._fractions(
                correction.kept_tokens(settings, self._log_ratio, self.mask) == 0
            )
            found |= {"rollout_rs_masked_fraction": tokens, "rollout_rs_seq_masked_fraction": sequences}
        return found

    def _gap(self) -> dict[str, float]:
        tokens = self._tokens(self._log_ratio).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        sums = (self._log_ratio * self.mask).sum(dim=1).double().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        trained, sampled = (-self._means(each) for each in (self.log_probs, self.rollout_log_probs))
        found = self._summarise(
            kl=-tokens,
            k3_kl=tokens.expm1() - tokens,
            chi2_token=(2 * tokens).expm1(),
            chi2_seq=(2 * sums).expm1(),
            training_log_ppl=trained,
            rollout_log_ppl=sampled,
            training_ppl=trained.clamp(max=MAX_LOG_PERPLEXITY).exp(),
            rollout_ppl=sampled.clamp(max=MAX_LOG_PERPLEXITY).exp(),
            log_ppl_diff=trained - sampled,
            log_ppl_abs_diff=(trained - sampled).abs(),
            ppl_ratio=(trained - sampled).clamp(max=MAX_LOG_PERPLEXITY).exp(),
        )
        if not found:
            return {}
        extremes = {
            "log_ppl_diff_max": found["log_ppl_diff"].max,
            "log_ppl_diff_min": found["log_ppl_diff"].min,
        }
        return {name: summary.mean for name, summary in found.items()} | extremes

    def _weights(self, settings: RolloutCorrection) -> dict[str, float]:
        ratios = correction.importance_ratios(settings, self._log_ratio, self.mask)
        weights, (floor, high) = correction.bounded_weights(settings, ratios), settings.weight_bounds()
        low, by_sequence = floor or 1 / high, settings.rollout_is == "sequence"
        tokens, sequences = self._tokens(ratios), self._means(ratios)
        judged = sequences if by_sequence else tokens
        found = self._summarise(
            tokens=self._tokens(weights),
            sequences=self._means(weights),
            ratios=sequences,
            ratio_fraction_high=judged > high,
            ratio_fraction_low=judged < low,
            seq_fraction_high=sequences > high,
            seq_fraction_low=sequences < low,
            **({} if floor is None else {"oob_ratio": (tokens < low) | (tokens > high)}),
        )
        of_tokens, of_sequences, of_ratios = (found.pop(name) for name in ("tokens", "sequences", "ratios"))
        extremes = of_ratios if by_sequence else of_tokens  # verl's are unbounded for sequences only
        metrics = {name: summary.mean for name, summary in found.items()} | {
            "mean": of_tokens.mean,
            "std": of_tokens.std,
            "max": extremes.max,
            "min": extremes.min,
            "eff_sample_size": of_tokens.mean**2 / (of_tokens.mean_square or 1),
            **_sequence_metrics(of_sequences, ideal=1.0),
        }
        if settings.rollout_is_batch_normalize:
            metrics["batch_norm_factor"] = correction.mean_weight(
                settings, weights, self.mask, self.sum_over_ranks
            )
        return {f"rollout_is_{name}": value for name, value in metrics.items()}

    def _rule(self, rule: RejectionRule) -> dict[str, float]:
        values = correction.divergence(rule, self._log_ratio, self.mask)
        if rule.scope == "seq_max":
            values = (values * self.mask).amax(dim=1, keepdim=True)
        tokens, sequences = self._tokens(values), self._means(values)
        judged = tokens if rule.scope == "token" else sequences
        two_sided = rule.divergence == "k1"
        found = self._summarise(
            judged=judged,
            bounded=tokens.clamp(rule.low, rule.high),
            sequences=sequences,
            mean=tokens,
            fraction_high=judged > rule.high,
            fraction_low=(judged < rule.low) & two_sided,
            seq_fraction_high=sequences > rule.high,
            **({"seq_fraction_low": sequences < rule.low} if two_sided else {}),
        )
        extremes, bounded, of_sequences = (found.pop(name) for name in ("judged", "bounded", "sequences"))
        masked, seq_masked = self._fractions(correction.rejected_by(rule, self._log_ratio, self.mask))
        return {name: summary.mean for name, summary in found.items()} | {
            "max": extremes.max,
            "min": extremes.min,
            "std": bounded.std,
            "masked_fraction": masked,
            "seq_masked_fraction": seq_masked,
            **_sequence_metrics(of_sequences, ideal=0.0),
        }

    def _fractions(self, flagged: Tensor) -> tuple[float, float]:
        """The fraction of tokens that are flagged, and of sequences that have any such token."""
        found = self._summarise(tokens=self._tokens(flagged), sequences=(flagged & self._inside).any(dim=1))
        return found["tokens"].mean, found["sequences"].mean

    @cached_property
    def _log_ratio(self) -> Tensor:
        return correction.rollout_log_ratio(self.log_probs, self.rollout_log_probs)

    @cached_property
    def _inside(self) -> Tensor:
        return self.mask.bool()

    def _tokens(self, values: Tensor) -> Tensor:
        return values.expand_as(self.mask)[self._inside]

    def _means(self, values: Tensor) -> Tensor:
        return (values * self.mask).sum(dim=1).double() / self.mask.sum(dim=1)

    def _summarise(self, **series: Tensor) -> dict[str, SeriesSummary]:
        return summarise(series, self.sum_over_ranks, self.max_over_ranks)


def _sequence_metrics(means: SeriesSummary, ideal: float) -> dict[str, float]:
    return {
        "seq_mean": means.mean,
        "seq_std": means.sample_std,
        "seq_max": means.max,
        "seq_min": means.min,
        "seq_max_deviation": max(means.max - ideal, ideal - means.min),
    }
