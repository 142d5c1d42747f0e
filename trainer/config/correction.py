"""The config keys of rollout correction, and what their thresholds mean."""

import math
from typing import Literal, NamedTuple

from pydantic import PositiveFloat

from trainer.config.section import Section, Text, setting

CORRECTION = "algorithm.rollout_correction"
REJECTION_RULES = (
    *(
        f"{scope}_{divergence}"
        for scope in ("token", "seq_sum", "seq_mean")
        for divergence in ("k1", "k2", "k3")
    ),
    *("seq_max_k2", "seq_max_k3"),
)
#: The rules of verl before 0.7. They bound the importance ratio, and k1 bounds its inverse.
_RATIO_RULES = {"token": "token_k1", "sequence": "seq_sum_k1", "geometric": "seq_mean_k1"}


class RejectionRule(NamedTuple):
    """Tokens are kept while a divergence, taken over its scope, lies between two bounds."""

    scope: str  # token, seq_sum, seq_mean or seq_max
    divergence: str  # k1, k2 or k3
    low: float  # 0 for k2 and k3, which are never negative
    high: float


class RolloutCorrection(Section):
    """Correcting the loss for the gap between the engine's policy and the trainer's."""

    rollout_is: Literal["token", "sequence"] | None = setting(
        None, "Weigh the loss by the importance ratio of each token or of each sequence."
    )
    rollout_is_threshold: float | Text | None = setting(
        2.0, "The cap on a weight, or LOW_HIGH such as 0.5_2.0 to zero the weights outside that range."
    )
    rollout_is_batch_normalize: bool = setting(False, "Scale the weights to a mean of 1.")
    rollout_rs: Text | None = setting(
        None, "Rules that reject tokens or sequences, separated by commas, such as token_k1,seq_max_k2."
    )
    rollout_rs_threshold: float | Text | None = setting(
        None, "One threshold for all rules, or one for each: LOW_HIGH for k1, and an upper bound otherwise."
    )
    rollout_rs_threshold_lower: PositiveFloat | None = setting(
        None, "The ratio's lower bound under the older rules token, sequence and geometric."
    )
    rollout_token_veto_threshold: PositiveFloat | None = setting(
        None, "Reject a sequence if the importance ratio of any of its tokens is below this."
    )
    bypass_mode: bool = setting(False, "Take the engine's log-probs as the old ones, and skip their pass.")
    loss_type: Literal["ppo_clip", "reinforce"] = setting(
        "ppo_clip", "The loss in bypass mode: the actor's own, or REINFORCE with importance weights."
    )

    @property
    def reinforces(self) -> bool:
        return self.bypass_mode and self.loss_type == "reinforce"

    @property
    def weighs(self) -> bool:
        """Whether importance weights enter the loss. In bypass mode, PPO's own ratio is that weight."""
        return self.rollout_is is not None and (self.reinforces or not self.bypass_mode)

    @property
    def rejects(self) -> bool:
        return self.rollout_rs is not None or self.rollout_token_veto_threshold is not None

    @property
    def enabled(self) -> bool:
        return self.weighs or self.rejects or self.bypass_mode

    def weight_bounds(self) -> tuple[float | None, float]:
        """The lowest weight, if weights outside the bounds become zero, and the highest.

        Raises ``ValueError`` with a message for the user.
        """
        return _bounds("rollout_is_threshold", self.rollout_is_threshold, ratio=True)

    def rejection_rules(self) -> list[RejectionRule]:
        """The rules of ``rollout_rs``. Raises ``ValueError`` with a message for the user."""
        if self.rollout_rs is None:
            return []
        names = list(dict.fromkeys(name.strip() for name in self.rollout_rs.split(",")))
        if unknown := [name for name in names if name not in (*REJECTION_RULES, *_RATIO_RULES)]:
            raise ValueError(
                f"{CORRECTION}.rollout_rs has no rule {unknown[0]!r}. There are {', '.join(REJECTION_RULES)}."
            )
        if self.rollout_rs_threshold is None:
            raise ValueError(f"{CORRECTION}.rollout_rs needs {CORRECTION}.rollout_rs_threshold.")
        thresholds = str(self.rollout_rs_threshold).split(",")
        if len(thresholds) not in (1, len(names)):
            raise ValueError(
                f"{CORRECTION}.rollout_rs_threshold={self.rollout_rs_threshold} must hold one threshold, "
                f"or one for each rule of {CORRECTION}.rollout_rs={self.rollout_rs}."
            )
        return [self._rule(name, thresholds[at % len(thresholds)]) for at, name in enumerate(names)]

    def _rule(self, name: str, threshold: str) -> RejectionRule:
        scope, _, divergence = _RATIO_RULES.get(name, name).rpartition("_")
        if self.rollout_rs_threshold_lower is not None:
            if name not in _RATIO_RULES or "_" in threshold:
                raise ValueError(
                    f"{CORRECTION}.rollout_rs_threshold_lower is only for {', '.join(_RATIO_RULES)} rules "
                    "with one number as their threshold. Give a k1 rule a threshold such as 0.5_2.0."
                )
            threshold = f"{self.rollout_rs_threshold_lower}_{threshold}"
        low, high = _bounds("rollout_rs_threshold", threshold, ratio=divergence == "k1")
        if divergence != "k1":
            return RejectionRule(scope, divergence, 0.0, high)
        low, high = math.log(low or 1 / high), math.log(high)
        return RejectionRule(scope, divergence, *((-high, -low) if name in _RATIO_RULES else (low, high)))


def _bounds(key: str, threshold: float | str | None, *, ratio: bool) -> tuple[float | None, float]:
    """Read ``HIGH``, or for a ratio also ``LOW_HIGH``.

    YAML and Hydra read ``0.5_2`` as the number 0.52, so a ratio's lone bound below 1 is taken for that slip.
    """
    try:
        numbers = [float(part) for part in str(threshold).split("_")]
    except ValueError:
        numbers = []
    if len(numbers) == 1 and numbers[0] > 0 and (numbers[0] >= 1 or not ratio):
        return None, numbers[0]
    if len(numbers) == 2 and ratio and 0 < numbers[0] <= numbers[1]:
        return numbers[0], numbers[1]
    wanted = (
        "a ratio of at least 1, or a lower and an upper one with a decimal point in each, such as 0.5_2.0"
        if ratio
        else "one positive number for a k2 or k3 rule"
    )
    raise ValueError(
        f"{CORRECTION}.{key} has {'null' if threshold is None else threshold}, and needs {wanted}."
    )
