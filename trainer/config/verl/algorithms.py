"""What verl 0.9.1 needs to run a job's algorithm and rewards, and what of them it cannot run."""

import math
from collections.abc import Iterator
from typing import Any

from trainer.config.algorithm import CUSTOM_ESTIMATOR, CUSTOM_LOSS, FILTER, LOSS_MODE
from trainer.config.correction import CORRECTION, REJECTION_RULES
from trainer.config.keys import ACTOR, MODEL, ROLLOUT
from trainer.config.reward_managers import MANAGER, MANAGER_SETTINGS
from trainer.config.reward_rules import length_penalty, manager_spec
from trainer.config.roles import engine_spec, estimator_spec, loss_spec, reward_keys, roles
from trainer.config.schema import Config

Change = tuple[str, dict[str, Any]]  # a fact about verl, and the values that it calls for

#: verl works these losses out per micro-batch, and this trainer per mini-batch.
_PER_MICRO_BATCH = ("geo_mean", "clip_cov", "kl_cov")


def own_code(config: Config) -> Iterator[str]:
    """The user's files that no release of verl can load."""
    for spec, key in ((estimator_spec(config), CUSTOM_ESTIMATOR), (loss_spec(config), CUSTOM_LOSS)):
        if spec.file:
            yield f"{key}.path={spec.file}: verl cannot load this file."


def beyond_verl(config: Config) -> Iterator[str]:
    """Each setting with which verl 0.9.1 could not train the same thing."""
    correction, loss = config.algorithm.rollout_correction, config.value(LOSS_MODE)
    yield from own_code(config)
    if manager_spec(config).whole_batch:
        yield f"{MANAGER}=batch: verl no longer calls a reward function with a whole batch."
    if (veto := correction.rollout_token_veto_threshold) is not None:
        yield f"{CORRECTION}.rollout_token_veto_threshold={veto}: verl no longer has the veto."
    if correction.bypass_mode and loss != "vanilla":
        yield f"{LOSS_MODE}={loss}: under {CORRECTION}.bypass_mode, verl has only PPO's loss and REINFORCE."
    if config.algorithm.filter_groups.enable and (setting := _needs_older_trainer(config)):
        yield f"{FILTER}.enable=true with {setting}: neither of verl's two trainers has both."
    if config.trainer.mixed_precision == "fp32":
        yield "trainer.mixed_precision=fp32: verl's attention kernels compute only in half precision."
    if (critic := roles(config).get("critic")) and critic.model.uses_lora:
        key = f"critic.model.{'lora_adapter_path' if critic.model.lora_adapter_path else 'lora_rank'}"
        yield f"{key}={config.value(key)}: verl adds an adapter only to a model with a language head."
    engine = engine_spec(config)
    for key in (f"{ROLLOUT}.{name}" for name in engine.lacking_in_verl):
        if config.value(key):
            yield f"{key}=true: verl does not pass it to {engine.title}."


def switches(config: Config) -> Iterator[Change]:
    """The keys that have no effect here, and that verl needs for this job."""
    if setting := _needs_older_trainer(config):
        yield f"Only verl's older trainer has all of {setting}", {"trainer.use_v1": False}
    if "sum_pi_squared" in estimator_spec(config).needs:
        yield "verl computes the baseline's input only if asked", {f"{ACTOR}.calculate_sum_pi_squared": True}


def algorithm_changes(config: Config) -> Iterator[Change]:
    """Other values of the schema's keys, with which verl does what this trainer does with the job's."""
    correction, groups = config.algorithm.rollout_correction, config.algorithm.filter_groups
    if penalty := length_penalty(config):
        yield (
            "verl's length penalty has no default limit",
            {f"{MANAGER_SETTINGS}.max_resp_len": penalty.limit},
        )
    if config.reward.reward_manager.name in ("prime", "batch"):
        yield "verl no longer has this reward manager, and stops when a call fails", {MANAGER: "naive"}
    if config.reward.reward_model.enable:
        fact = "verl would train on the reward function in place of the reward model"
        yield fact, {"reward.custom_reward_function.path": None}
    if "sum_pi_squared" in estimator_spec(config).needs:
        yield "verl's fused kernels cannot serve this estimator", {f"{MODEL}.use_fused_kernels": False}
    if groups.metric in ("seq_reward", "seq_final_reward"):
        yield "verl now calls this metric reward", {f"{FILTER}.metric": "reward"}
    names = [name.strip() for name in (correction.rollout_rs or "").split(",") if name]
    if not set(names) <= set(REJECTION_RULES):
        rules = correction.rejection_rules()
        thresholds = (
            f"{math.exp(rule.low):.12f}_{math.exp(rule.high):.12f}"
            if rule.divergence == "k1"
            else str(rule.high)
            for rule in rules
        )
        yield (
            "verl's rules of rejection have new names, and now bound the inverse ratio",
            {
                f"{CORRECTION}.rollout_rs": ",".join(f"{rule.scope}_{rule.divergence}" for rule in rules),
                f"{CORRECTION}.rollout_rs_threshold": ",".join(thresholds),
                f"{CORRECTION}.rollout_rs_threshold_lower": None,
            },
        )


def algorithm_risks(config: Config) -> Iterator[str]:
    """Where verl will train differently, whatever it is given."""
    correction, loss = config.algorithm.rollout_correction, config.value(LOSS_MODE)
    per_micro_batch = "so there the micro-batch settings change the gradient. Here they do not."
    if loss in _PER_MICRO_BATCH:
        yield f"verl computes {LOSS_MODE}={loss} per micro-batch, {per_micro_batch}"
    if correction.reinforces and correction.weighs and correction.rollout_is_batch_normalize:
        yield f"In bypass mode, verl normalises the weights per micro-batch, {per_micro_batch}"
    if config.algorithm.filter_groups.enable:
        yield (
            f"verl replaces filtered groups one at a time, so it ignores data.gen_batch_size and "
            f"{FILTER}.max_num_gen_batches."
        )


def _needs_older_trainer(config: Config) -> str | None:
    """The setting that verl's default trainer would fail on, or only partly obey."""
    if {"greedy_rollout", "sum_pi_squared"} & set(estimator_spec(config).needs) or reward_keys(config):
        return f"algorithm.adv_estimator={config.algorithm.adv_estimator}"
    return f"{CORRECTION}.bypass_mode=true" if config.algorithm.rollout_correction.bypass_mode else None
