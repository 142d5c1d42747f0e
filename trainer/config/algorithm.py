"""The config keys that decide the advantages and the actor's loss."""

from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from trainer.config.correction import RolloutCorrection
from trainer.config.section import Fraction, Section, Text, setting
from trainer.specs.algorithms import CUSTOM, ESTIMATORS, POLICY_LOSSES, Need

if TYPE_CHECKING:
    EstimatorName = str
    PolicyLossName = str
else:  # a type checker cannot follow a Literal that is built from a registry
    EstimatorName, PolicyLossName = (Literal[(*registry, CUSTOM)] for registry in (ESTIMATORS, POLICY_LOSSES))

FILTER = "algorithm.filter_groups"
CUSTOM_ESTIMATOR = "algorithm.custom_estimator"
LOSS_MODE = "actor_rollout_ref.actor.policy_loss.loss_mode"
CUSTOM_LOSS = "actor_rollout_ref.actor.policy_loss.custom_loss"

KlEstimator = Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "kl+", "k1+", "low_var_kl+", "k3+"]


class CustomLoss(Section):
    """The user's own policy loss."""

    path: Text | None = setting(None, "A Python file that holds the loss, for loss_mode=custom.")
    name: Text = setting("policy_loss", "The function's name in that file.")
    depends_on_micro_batch: bool = setting(
        False, "The loss mixes a micro-batch's sequences, so the search must keep your micro-batches."
    )


class PolicyLossChoice(Section):
    """Which of the registered policy losses the actor minimises."""

    loss_mode: PolicyLossName = setting("vanilla", "The policy loss; vanilla is PPO's clipped surrogate.")
    clip_cov_ratio: float = setting(0.0002, "The fraction of tokens that clip_cov leaves out.", gt=0, le=1)
    clip_cov_lb: float = setting(1.0, "clip_cov picks among tokens whose covariance is above this.")
    clip_cov_ub: float = setting(5.0, "clip_cov picks among tokens whose covariance is below this.")
    kl_cov_ratio: float = setting(0.0002, "The fraction of tokens that kl_cov penalises.", gt=0, le=1)
    ppo_kl_coef: NonNegativeFloat = setting(0.1, "The weight of kl_cov's penalty.")
    custom_loss: CustomLoss = CustomLoss()


class ActorLoss(Section):
    """The keys under ``actor_rollout_ref.actor`` that define its loss."""

    clip_ratio: NonNegativeFloat = setting(0.2, "PPO's clip range.")
    clip_ratio_low: NonNegativeFloat = setting(0.2, "The clip range below 1.")
    clip_ratio_high: NonNegativeFloat = setting(0.2, "The clip range above 1.")
    clip_ratio_c: float = setting(3.0, "The dual clip's bound on the ratio, for negative advantages.", gt=1)
    tau_pos: PositiveFloat = setting(1.0, "The temperature of sapo's gate for positive advantages.")
    tau_neg: PositiveFloat = setting(1.05, "The temperature of sapo's gate for negative advantages.")
    entropy_coeff: float = setting(0.0, "The weight of the entropy bonus.")
    use_kl_loss: bool = setting(False, "Add the KL divergence from the reference model to the loss.")
    kl_loss_coef: NonNegativeFloat = setting(0.001, "The weight of the KL in the loss.")
    kl_loss_type: KlEstimator = setting("low_var_kl", "The estimator of the KL in the loss.")
    policy_loss: PolicyLossChoice = PolicyLossChoice()


class KlControl(Section):
    """The weight of the KL penalty in the reward."""

    type: Literal["fixed", "adaptive"] = setting(
        "fixed", "Keep kl_coef fixed, or steer it towards target_kl."
    )
    kl_coef: NonNegativeFloat = setting(0.001, "The weight of the KL in the reward.")
    horizon: PositiveInt = setting(10000, "The number of sequences over which the adaptive weight adjusts.")
    target_kl: PositiveFloat = setting(0.1, "The KL that the adaptive weight aims for.")


class FilterGroups(Section):
    """DAPO's dynamic sampling."""

    enable: bool = setting(
        False, "Generate until the batch is full of groups whose responses differ in metric."
    )
    metric: Text | None = setting(
        "reward", "reward, or a value that the reward function returns, such as acc."
    )
    max_num_gen_batches: int = setting(
        0, "The most rounds of generation in a step. With 0, only a long run of filtered groups stops it."
    )


class CustomEstimator(Section):
    """The user's own advantage estimator."""

    path: Text | None = setting(None, "A Python file that holds the estimator, for adv_estimator=custom.")
    name: Text = setting("estimate_advantages", "The function's name in that file.")
    needs: tuple[Need, ...] = setting((), "What the estimator needs beside the rewards.")
    reward_keys: tuple[Text, ...] = setting((), "The reward function's values that the estimator reads.")


class Algorithm(Section):
    """How rewards become advantages."""

    adv_estimator: EstimatorName = setting("gae", "The advantage estimator. Only gae needs a critic.")
    gamma: Fraction = setting(1.0, "The discount of GAE and REINFORCE++.")
    lam: Fraction = setting(1.0, "GAE's lambda.")
    norm_adv_by_std_in_grpo: bool = setting(True, "Divide a group's advantages by their standard deviation.")
    use_kl_in_reward: bool = setting(
        False, "Subtract the KL divergence from the reference model from the reward."
    )
    kl_penalty: KlEstimator = setting("kl", "The estimator of the KL in the reward.")
    gdpo_reward_keys: tuple[Text, ...] = setting(
        (), "The reward function's values that gdpo normalises apart."
    )
    gdpo_reward_weights: tuple[float, ...] = setting((), "The weight of each of those; empty for equal ones.")
    kl_ctrl: KlControl = KlControl()
    filter_groups: FilterGroups = FilterGroups()
    rollout_correction: RolloutCorrection = RolloutCorrection()
    custom_estimator: CustomEstimator = CustomEstimator()
