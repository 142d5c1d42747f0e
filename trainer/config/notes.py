"""What to tell the user about keys that do not do what they seem to."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trainer.config.algorithm import CUSTOM_ESTIMATOR, CUSTOM_LOSS, FILTER
from trainer.config.correction import CORRECTION
from trainer.config.defaults import FOLLOWS
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, SCORER, lineage
from trainer.config.reward_managers import OVERLONG
from trainer.config.reward_rules import length_penalty, unused_reward_keys
from trainer.config.roles import STORAGE_KEYS, engine_spec, estimator_spec, loss_spec, roles
from trainer.config.rules import ROLE_SECTIONS
from trainer.config.schema import Config
from trainer.config.values import shown
from trainer.config.verl.spellings import GLOBAL_SIZES
from trainer.config.verl.verdicts import judged_as
from trainer.specs.algorithms import ESTIMATORS, POLICY_LOSSES
from trainer.specs.engines import ENGINES
from trainer.specs.phases import BATCHING_KEYS

_TRAINING_ONLY = (
    "optimizer_offload",
    "accumulate_on_host",
    "backward_prefetch",
    "use_no_sync_for_gradient_accumulation",
)
_TOKENIZER = ("tokenizer_path", "custom_chat_template", "trust_remote_code")
_NEW_ADAPTER = ("lora_alpha", "target_modules", "exclude_modules")
_MOST_LISTED = 25  # a whole verl config has hundreds


def no_effect(config: Config, chosen: Collection[str], ignored: Collection[str]) -> list[str]:
    """One summary of the ``ignored`` keys, and of the ``chosen`` ones that this job does not use."""
    groups = {"not needed by this trainer": list(dict.fromkeys(judged_as(key) or key for key in ignored))}
    left = set(chosen)
    for reason, entries in _unused(config):
        for entry in entries:
            if keys := sorted(key for key in left if entry in lineage(key)):
                groups.setdefault(reason, []).append(keys[0] if len(keys) == 1 else f"{entry}.*")
                left.difference_update(keys)
    lines = [f"  {reason}: {_listed(keys)}" for reason, keys in groups.items() if keys]
    return ["\n".join(["These keys have no effect here:", *lines])] if lines else []


def surprises(config: Config, values: Mapping[str, Any], from_file: Collection[str]) -> Iterator[str]:
    """Notes on keys whose effect is not what the user probably expects."""
    for key in GLOBAL_SIZES:
        if key in values and values.get(f"{key}_per_gpu") is not None:
            yield f"{key} has no effect beside {key}_per_gpu."
        elif key in values:
            yield f"{key}={values[key]} counts all GPUs, so each takes {config.value(f'{key}_per_gpu')}."
    for follower, leader in FOLLOWS.items():
        overridden = leader in values and leader not in from_file and follower in from_file
        used = "critic" in roles(config) or not follower.startswith("critic.")
        if overridden and used and config.value(follower) != config.value(leader):
            yield f"{follower} stays {shown(config.value(follower))}, as the file sets it."
    folder, names = config.trainer.default_local_dir, {"trainer.project_name", "trainer.experiment_name"}
    renamed = (names & values.keys()).difference(from_file)
    if renamed and "trainer.default_local_dir" in from_file:
        yield f"trainer.default_local_dir stays {folder}, as the file sets it. A new run needs its own."
    if (estimator := estimator_spec(config)).compares_responses and config.actor_rollout_ref.rollout.n == 1:
        name = estimator.algorithm
        yield f"{name} compares the responses to a prompt, and {ROLLOUT}.n=1 gives it only one."
    if config.algorithm.filter_groups.enable and config.actor_rollout_ref.rollout.n == 1:
        yield f"{FILTER} keeps every group, because {ROLLOUT}.n=1 gives each only one response."
    if config.reward.reward_model.enable and config.reward.custom_reward_function.path:
        yield (
            "The reward model scores the training responses, and your reward function only validates. "
            f"To train on the function, as verl 0.9.1 would, set {SCORER}.enable=false."
        )
    validation = config.actor_rollout_ref.rollout.val_kwargs
    if validation.n > 1 and not (validation.do_sample and validation.temperature):
        yield (
            f"Validation is greedy, so the {validation.n} responses to a prompt are alike. To sample them, "
            f"set {ROLLOUT}.val_kwargs.temperature above 0, and do_sample=true beside it."
        )
    actor = config.actor_rollout_ref.actor
    stated = f"{ACTOR}.loss_agg_mode" in values and "format_version" not in values
    if stated and loss_spec(config).averages_sequences and actor.loss_agg_mode != "seq-mean-token-mean":
        yield (
            f"The loss {actor.policy_loss.loss_mode} is always seq-mean-token-mean, so "
            f"{ACTOR}.loss_agg_mode={actor.loss_agg_mode} applies only to the KL and entropy terms."
        )


def _listed(keys: list[str]) -> str:
    more = len(keys) - _MOST_LISTED
    return ", ".join(keys[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _unused(config: Config) -> Iterator[tuple[str, list[str]]]:
    """The keys and sections that this job's other settings leave unused, by reason."""
    built, shared, algorithm = roles(config), config.actor_rollout_ref, config.algorithm
    estimator, engine = estimator_spec(config), engine_spec(config)
    if "critic" in built:
        yield "the critic reads the actor's tokens", [f"critic.model.{name}" for name in _TOKENIZER]
    else:
        yield f"{estimator.algorithm} has no critic", ["critic"]
    yield from _unused_by_algorithm(config)
    yield from unused_reward_keys(config)
    yield from _unused_by_lora(config)
    if not shared.rollout.val_kwargs.do_sample and shared.rollout.val_kwargs.temperature:
        keys = [f"{ROLLOUT}.val_kwargs.{name}" for name in ("temperature", "top_k", "top_p")]
        yield "val_kwargs.do_sample is off, so validation is greedy", keys
    if "ref" not in built:
        yield "without a KL term there is no reference model", [REF]
    if "reward_model" not in built:
        yield f"{SCORER}.enable is off", [f"{SCORER}.{name}" for name in _scorer_settings(config)]
    frozen = (f"{REF}.fsdp_config", f"{SCORER}.fsdp_config")
    yield "the model is not trained", [f"{section}.{name}" for section in frozen for name in _TRAINING_ONLY]
    if not algorithm.use_kl_in_reward:
        yield "algorithm.use_kl_in_reward is off", ["algorithm.kl_ctrl", "algorithm.kl_penalty"]
    elif algorithm.kl_ctrl.type == "fixed":
        yield "the KL's weight is fixed", ["algorithm.kl_ctrl.horizon", "algorithm.kl_ctrl.target_kl"]
    if not shared.actor.use_kl_loss:
        yield f"{ACTOR}.use_kl_loss is off", [f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type"]
    if shared.actor.clip_ratio not in (shared.actor.clip_ratio_low, shared.actor.clip_ratio_high):
        yield "clip_ratio_low and clip_ratio_high are set", [f"{ACTOR}.clip_ratio"]
    for model in (MODEL, "critic.model"):
        if not config.value(f"{model}.enable_gradient_checkpointing"):
            yield "gradient checkpointing is off", [f"{model}.gradient_checkpointing_share"]
    for _, fsdp in ROLE_SECTIONS.values():
        if config.value(f"{fsdp}.offload_policy"):
            yield (
                "offload_policy keeps it on the host",
                [f"{fsdp}.param_offload", f"{fsdp}.optimizer_offload"],
            )
        else:
            yield "offload_policy is off", [f"{fsdp}.accumulate_on_host"]
    if config.trainer.resume_mode != "resume_path" and config.trainer.resume_from_path:
        yield "trainer.resume_mode is not resume_path", ["trainer.resume_from_path"]
    if not config.trainer.prometheus.enable:
        yield "trainer.prometheus.enable is off", ["trainer.prometheus.host", "trainer.prometheus.port"]
    for other_engine in ENGINES.values():
        keys = [f"{ROLLOUT}.{name}" for name in other_engine.keys if name not in engine.keys]
        yield f"only for {other_engine.title}", keys
    if config.trainer.device == "cpu" and config.trainer.mixed_precision != "fp32":
        yield "CPUs compute in fp32", ["trainer.mixed_precision"]
    in_use = {config.value(limit) for dynamic, limit, _ in BATCHING_KEYS.values() if config.value(dynamic)}
    for dynamic, limit, size in BATCHING_KEYS.values():
        if config.value(dynamic) and config.value(size):
            yield "the pass batches dynamically", [size]
        elif not config.value(dynamic) and not (limit in FOLLOWS.values() and config.value(limit) in in_use):
            yield "the pass has a fixed micro-batch size", [limit]


def _unused_by_algorithm(config: Config) -> Iterator[tuple[str, list[str]]]:
    """The keys of other estimators and losses, and of the corrections and filters that are off."""
    estimator, loss, correction = (
        estimator_spec(config),
        loss_spec(config),
        config.algorithm.rollout_correction,
    )
    if not estimator.file:  # the user's own function may read any key
        yield "the estimator is a built-in one", [CUSTOM_ESTIMATOR]
        yield from _only_for({spec.algorithm: spec.keys for spec in ESTIMATORS.values()}, estimator.keys)
    if estimator.reward_keys and not estimator.file:
        penalties = {
            "algorithm.use_kl_in_reward": config.algorithm.use_kl_in_reward,
            OVERLONG: length_penalty(config),
        }
        reason = f"the advantages read only {estimator.reward_keys}, and no penalty"
        yield reason, [key for key, penalty in penalties.items() if penalty]
    if not loss.file:
        yield "the loss is a built-in one", [CUSTOM_LOSS]
        others = {key for spec in POLICY_LOSSES.values() for key in spec.keys}.difference(loss.keys)
        yield "the job's policy loss does not read it", sorted(others)
    if not config.algorithm.filter_groups.enable:
        keys = [f"{FILTER}.metric", f"{FILTER}.max_num_gen_batches", "data.gen_batch_size"]
        yield f"{FILTER}.enable is off", keys
    if correction.rollout_is is None:
        yield (
            "rollout_is is off",
            [f"{CORRECTION}.rollout_is_{name}" for name in ("threshold", "batch_normalize")],
        )
    elif not correction.weighs:
        yield "in bypass mode, ppo_clip only logs the weights", [f"{CORRECTION}.rollout_is"]
    if correction.rollout_rs is None:
        yield (
            "rollout_rs is off",
            [f"{CORRECTION}.rollout_rs_{name}" for name in ("threshold", "threshold_lower")],
        )
    if not correction.bypass_mode:
        yield "bypass_mode is off", [f"{CORRECTION}.loss_type"]


def _unused_by_lora(config: Config) -> Iterator[tuple[str, list[str]]]:
    for section in (MODEL, "critic.model"):
        model, keys = config.value(section), [f"{section}.{name}" for name in _NEW_ADAPTER]
        if model.lora_adapter_path:
            yield "the adapter at lora_adapter_path has its own settings", [f"{section}.lora_rank", *keys]
        elif not model.lora_rank:
            yield "lora_rank is 0", keys
    if not config.actor_rollout_ref.model.uses_lora:
        yield "the actor has no LoRA adapter", ["trainer.save_merged_model"]
    elif "ref" in roles(config):
        keys = [f"{REF}.fsdp_config.{name}" for name in STORAGE_KEYS]
        yield "under LoRA the reference model uses the actor's weights", keys


def _only_for(
    readers: Mapping[str, tuple[str, ...]], used: tuple[str, ...]
) -> Iterator[tuple[str, list[str]]]:
    for key in dict.fromkeys(key for keys in readers.values() for key in keys if key not in used):
        yield f"only for {' or '.join(name for name, keys in readers.items() if key in keys)}", [key]


def _scorer_settings(config: Config) -> list[str]:
    return [name for name, _ in config.reward.reward_model if name != "enable"]
