"""Estimates of the KL divergence from the reference model, and the coefficient that weighs them."""

from torch import Tensor

from trainer.algorithms.losses import MAX_LOG_RATIO
from trainer.config.algorithm import KlControl, KlEstimator

MAX_K3 = 10.0
MAX_CONTROL_ERROR = 0.2


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimate the KL for each token. A name that ends in ``+`` takes k2's unbiased gradient."""
    log_ratio = log_probs - ref_log_probs
    if not estimator.endswith("+"):
        return _estimate(log_ratio, estimator)
    k2 = _estimate(log_ratio, "k2")
    return _estimate(log_ratio.detach(), estimator.removesuffix("+")) + (k2 - k2.detach())


def _estimate(log_ratio: Tensor, name: str) -> Tensor:
    match name:
        case "kl" | "k1":
            return log_ratio
        case "abs":
            return log_ratio.abs()
        case "mse" | "k2":
            return 0.5 * log_ratio.square()
        case "low_var_kl" | "k3":
            bounded = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
            return ((-bounded).exp() + bounded - 1).clamp(max=MAX_K3)
    raise ValueError(f"Unknown KL estimator {name}")


class KlController:
    """The coefficient of the KL penalty in the reward: fixed, or steered towards ``target_kl``."""

    def __init__(self, settings: KlControl) -> None:
        self._settings = settings
        self.value = settings.kl_coef

    def update(self, kl: float, sequences: int) -> None:
        """Take in the mean KL of a batch of this many sequences."""
        settings = self._settings
        if settings.type == "adaptive":
            error = max(-MAX_CONTROL_ERROR, min(MAX_CONTROL_ERROR, kl / settings.target_kl - 1))
            self.value *= 1 + error * sequences / settings.horizon
