"""The registries of advantage estimators and policy losses.

An entry names its function as ``module:name``, so that a job can be checked and planned without torch.
"""

from dataclasses import dataclass
from typing import Literal

#: The name under which a job selects the estimator or the loss in a file of its own.
CUSTOM = "custom"
#: What an estimator may need beside the rewards: a critic's values, the score of a greedy response to each
#: prompt, or a column that the actor's forward pass must write before the advantages.
Need = Literal["critic", "greedy_rollout", "old_log_probs", "sum_pi_squared"]

_ADVANTAGES, _LOSSES = "trainer.algorithms.advantages", "trainer.algorithms.losses"
_ACTOR = "actor_rollout_ref.actor"
_CLIPS = (f"{_ACTOR}.clip_ratio", f"{_ACTOR}.clip_ratio_low", f"{_ACTOR}.clip_ratio_high")
_BY_STD = "algorithm.norm_adv_by_std_in_grpo"


@dataclass(frozen=True)
class EstimatorSpec:
    """An advantage estimator. Its function takes an ``EstimatorInputs`` and returns new columns by name."""

    function: str
    algorithm: str  # the usual name of training with it
    needs: tuple[Need, ...] = ()
    compares_responses: bool = False  # it learns little unless ``rollout.n`` is above 1
    fewest_responses: int = 1  # it is undefined for a smaller ``rollout.n``
    keys: tuple[str, ...] = ()  # the config keys that it reads
    #: The config key that lists which of the reward function's extra values it reads.
    reward_keys: str | None = None
    file: str | None = None  # the user's file that holds the function, which is then a plain name

    @property
    def needs_critic(self) -> bool:
        return "critic" in self.needs


@dataclass(frozen=True)
class PolicyLossSpec:
    """A policy loss. Its function takes a ``PolicyInputs`` and returns a ``PolicyLoss``, token by token."""

    function: str
    keys: tuple[str, ...] = ()  # the config keys that it reads
    #: Whether a response whose advantages are all zero adds nothing to the gradient, and may be skipped.
    needs_advantage: bool = False
    #: Whether it is a mean over sequences whatever ``loss_agg_mode`` says.
    averages_sequences: bool = False
    #: Whether rollout correction weighs a sequence by the geometric mean of its tokens' weights.
    geometric_weights: bool = False
    #: A function that picks tokens from the whole mini-batch, which then gets a forward pass first.
    selection: str | None = None
    #: Whether its gradient changes with the cut into micro-batches, so that no search may change that cut.
    depends_on_micro_batch: bool = False
    file: str | None = None  # the user's file that holds the function, which is then a plain name


_GRPO = EstimatorSpec(f"{_ADVANTAGES}:estimate_grpo", "GRPO", compares_responses=True, keys=(_BY_STD,))
_RLOO = EstimatorSpec(f"{_ADVANTAGES}:estimate_rloo", "RLOO", compares_responses=True)

#: By the value of ``algorithm.adv_estimator``.
ESTIMATORS = {
    "gae": EstimatorSpec(
        f"{_ADVANTAGES}:estimate_gae", "PPO", needs=("critic",), keys=("algorithm.gamma", "algorithm.lam")
    ),
    "grpo": _GRPO,
    "grpo_vectorized": _GRPO,
    "rloo": _RLOO,
    "rloo_vectorized": _RLOO,
    "remax": EstimatorSpec(f"{_ADVANTAGES}:estimate_remax", "ReMax", needs=("greedy_rollout",)),
    "reinforce_plus_plus": EstimatorSpec(
        f"{_ADVANTAGES}:estimate_reinforce_plus_plus", "REINFORCE++", keys=("algorithm.gamma",)
    ),
    "reinforce_plus_plus_baseline": EstimatorSpec(
        f"{_ADVANTAGES}:estimate_reinforce_plus_plus_baseline",
        "REINFORCE++-baseline",
        compares_responses=True,
    ),
    "opo": EstimatorSpec(f"{_ADVANTAGES}:estimate_opo", "OPO", compares_responses=True),
    "gpg": EstimatorSpec(f"{_ADVANTAGES}:estimate_gpg", "GPG", compares_responses=True),
    "grpo_passk": EstimatorSpec(
        f"{_ADVANTAGES}:estimate_grpo_passk",
        "Pass@k GRPO",
        compares_responses=True,
        fewest_responses=2,
        keys=(_BY_STD,),
    ),
    "gdpo": EstimatorSpec(
        f"{_ADVANTAGES}:estimate_gdpo",
        "GDPO",
        compares_responses=True,
        keys=(_BY_STD, "algorithm.gdpo_reward_keys", "algorithm.gdpo_reward_weights"),
        reward_keys="algorithm.gdpo_reward_keys",
    ),
    "optimal_token_baseline": EstimatorSpec(
        f"{_ADVANTAGES}:estimate_optimal_token_baseline",
        "OTB",
        needs=("old_log_probs", "sum_pi_squared"),
        compares_responses=True,
    ),
}

#: By the value of ``actor_rollout_ref.actor.policy_loss.loss_mode``.
POLICY_LOSSES = {
    "vanilla": PolicyLossSpec(
        f"{_LOSSES}:ppo_loss", keys=(*_CLIPS, f"{_ACTOR}.clip_ratio_c"), needs_advantage=True
    ),
    "gspo": PolicyLossSpec(f"{_LOSSES}:gspo_loss", keys=_CLIPS, needs_advantage=True),
    "cispo": PolicyLossSpec(f"{_LOSSES}:cispo_loss", keys=_CLIPS, needs_advantage=True),
    "sapo": PolicyLossSpec(
        f"{_LOSSES}:sapo_loss",
        keys=(f"{_ACTOR}.tau_pos", f"{_ACTOR}.tau_neg"),
        needs_advantage=True,
        averages_sequences=True,
    ),
    "geo_mean": PolicyLossSpec(
        f"{_LOSSES}:geo_mean_loss",
        keys=_CLIPS,
        needs_advantage=True,
        averages_sequences=True,
        geometric_weights=True,
    ),
    "gpg": PolicyLossSpec(f"{_LOSSES}:reinforce_loss", needs_advantage=True),
    "clip_cov": PolicyLossSpec(
        f"{_LOSSES}:clip_cov_loss",
        keys=(*_CLIPS, *(f"{_ACTOR}.policy_loss.clip_cov_{name}" for name in ("ratio", "lb", "ub"))),
        selection="trainer.algorithms.selection:select_clip_cov",
    ),
    "kl_cov": PolicyLossSpec(
        f"{_LOSSES}:kl_cov_loss",
        keys=(f"{_ACTOR}.policy_loss.kl_cov_ratio", f"{_ACTOR}.policy_loss.ppo_kl_coef"),
        selection="trainer.algorithms.selection:select_kl_cov",
    ),
}
