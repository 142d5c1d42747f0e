"""The combinations of estimator, loss, rollout correction and dynamic sampling that cannot work."""

import math
from collections.abc import Iterator

from trainer.config.algorithm import CUSTOM_ESTIMATOR, CUSTOM_LOSS, FILTER, LOSS_MODE
from trainer.config.correction import CORRECTION
from trainer.config.keys import ACTOR, ROLLOUT, SCORER
from trainer.config.roles import estimator_spec, reward_keys
from trainer.config.schema import Config
from trainer.specs.algorithms import CUSTOM


def algorithm_problems(config: Config) -> list[str]:
    """Each problem as a sentence that names its keys."""
    return [*_estimator(config), *_loss(config), *_correction(config), *_dynamic_sampling(config)]


def _estimator(config: Config) -> Iterator[str]:
    algorithm, spec = config.algorithm, estimator_spec(config)
    chosen = f"algorithm.adv_estimator={algorithm.adv_estimator}"
    yield from _custom_file(config, "algorithm.adv_estimator", CUSTOM_ESTIMATOR)
    if config.actor_rollout_ref.rollout.n < spec.fewest_responses:
        yield f"{chosen} needs {ROLLOUT}.n of at least {spec.fewest_responses}."
    if "greedy_rollout" in spec.needs and not config.actor_rollout_ref.rollout.do_sample:
        yield f"{chosen} compares sampled responses with a greedy one, so it needs {ROLLOUT}.do_sample=true."
    if algorithm.rollout_correction.bypass_mode and {"old_log_probs", "sum_pi_squared"} & set(spec.needs):
        yield f"{chosen} needs the pass for the old log-probs, which {CORRECTION}.bypass_mode=true skips."
    names, weights = reward_keys(config), algorithm.gdpo_reward_weights
    if spec.reward_keys and not names:
        yield f"{chosen} needs {spec.reward_keys}: the names of values that the reward function returns."
    if names and config.reward.reward_model.enable:
        yield f"{chosen} reads the reward function's values, which {SCORER}.enable=true replaces."
    if names and weights and "algorithm.gdpo_reward_weights" in spec.keys and len(weights) != len(names):
        yield f"algorithm.gdpo_reward_weights needs one weight for each of {spec.reward_keys}."


def _loss(config: Config) -> Iterator[str]:
    loss = config.actor_rollout_ref.actor.policy_loss
    yield from _custom_file(config, LOSS_MODE, CUSTOM_LOSS)
    if loss.loss_mode == "clip_cov" and loss.clip_cov_lb >= loss.clip_cov_ub:
        yield f"{ACTOR}.policy_loss.clip_cov_lb must be below {ACTOR}.policy_loss.clip_cov_ub."
    if config.algorithm.rollout_correction.reinforces and loss.loss_mode != "vanilla":
        yield f"{CORRECTION}.loss_type=reinforce and {LOSS_MODE}={loss.loss_mode} are two losses. Keep one."


def _custom_file(config: Config, choice: str, section: str) -> Iterator[str]:
    chosen, path = config.value(choice) == CUSTOM, config.value(f"{section}.path")
    if chosen and not path:
        yield f"{choice}={CUSTOM} needs {section}.path."
    if path and not chosen:
        yield f"{section}.path needs {choice}={CUSTOM}, and that is {config.value(choice)}."


def _correction(config: Config) -> Iterator[str]:
    correction = config.algorithm.rollout_correction
    if correction.enabled and not config.actor_rollout_ref.rollout.calculate_log_probs:
        yield f"{CORRECTION} needs the engine's log-probs: set {ROLLOUT}.calculate_log_probs=true."
    for read in [correction.rejection_rules, *([correction.weight_bounds] if correction.rollout_is else [])]:
        try:
            read()
        except ValueError as error:
            yield str(error)


def _dynamic_sampling(config: Config) -> Iterator[str]:
    groups, batch, size = (
        config.algorithm.filter_groups,
        config.data.train_batch_size,
        config.data.gen_batch_size,
    )
    if not groups.enable:
        if size not in (None, batch):
            yield (
                f"data.gen_batch_size={size} must equal data.train_batch_size={batch}, "
                f"unless {FILTER}.enable=true."
            )
        return
    if groups.metric is None:
        yield f"{FILTER}.enable=true needs {FILTER}.metric, such as acc or reward."
    if groups.metric == "seq_final_reward" and config.algorithm.use_kl_in_reward:
        yield (
            f"{FILTER}.metric=seq_final_reward includes the penalty of algorithm.use_kl_in_reward, which is "
            "not known between rounds of generation. Use reward."
        )
    if config.reward.reward_model.enable:
        yield (
            f"{FILTER}.enable=true needs scores while the engine is awake, and a reward model "
            f"({SCORER}.enable) runs only once it sleeps."
        )
    if size and 0 < groups.max_num_gen_batches < math.ceil(batch / size):
        yield (
            f"{FILTER}.max_num_gen_batches={groups.max_num_gen_batches} rounds of data.gen_batch_size={size} "
            f"prompts cannot fill data.train_batch_size={batch}."
        )
