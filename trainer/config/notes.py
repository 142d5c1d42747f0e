"""What to tell the user about keys that do not do what they seem to."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trainer.config.defaults import FOLLOWS
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, SCORER, lineage
from trainer.config.roles import BATCHING_KEYS, roles
from trainer.config.rules import ROLE_SECTIONS
from trainer.config.schema import Config
from trainer.config.spellings import GLOBAL_SIZES
from trainer.config.values import shown
from trainer.config.verdicts import judged_as

_VLLM_ONLY = (
    *("gpu_memory_utilization", "enforce_eager", "enable_prefix_caching", "calculate_log_probs"),
    *("tensor_model_parallel_size", "engine_kwargs"),
)
_TRAINING_ONLY = ("optimizer_offload", "backward_prefetch", "use_no_sync_for_gradient_accumulation")
_TOKENIZER = ("tokenizer_path", "custom_chat_template", "trust_remote_code")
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
    if config.algorithm.adv_estimator == "grpo" and config.actor_rollout_ref.rollout.n == 1:
        yield f"GRPO compares the responses to a prompt, and {ROLLOUT}.n=1 gives it only one."


def _listed(keys: list[str]) -> str:
    more = len(keys) - _MOST_LISTED
    return ", ".join(keys[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _unused(config: Config) -> Iterator[tuple[str, list[str]]]:
    """The keys and sections that this job's other settings leave unused, by reason."""
    built, shared, algorithm = roles(config), config.actor_rollout_ref, config.algorithm
    if "critic" in built:
        yield "only for GRPO", ["algorithm.norm_adv_by_std_in_grpo"]
        yield "the critic reads the actor's tokens", [f"critic.model.{name}" for name in _TOKENIZER]
    else:
        yield "GRPO has no critic", ["critic", "algorithm.gamma", "algorithm.lam"]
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
    if config.trainer.resume_mode != "resume_path" and config.trainer.resume_from_path:
        yield "trainer.resume_mode is not resume_path", ["trainer.resume_from_path"]
    if not config.trainer.prometheus.enable:
        yield "trainer.prometheus.enable is off", ["trainer.prometheus.host", "trainer.prometheus.port"]
    if shared.rollout.name != "vllm":
        yield "only for vLLM", [f"{ROLLOUT}.{name}" for name in _VLLM_ONLY]
    if config.trainer.device == "cpu" and config.trainer.mixed_precision != "fp32":
        yield "CPUs compute in fp32", ["trainer.mixed_precision"]
    in_use = {config.value(limit) for dynamic, limit, _ in BATCHING_KEYS.values() if config.value(dynamic)}
    for dynamic, limit, size in BATCHING_KEYS.values():
        if config.value(dynamic) and config.value(size):
            yield "the pass batches dynamically", [size]
        elif not config.value(dynamic) and not (limit in FOLLOWS.values() and config.value(limit) in in_use):
            yield "the pass has a fixed micro-batch size", [limit]


def _scorer_settings(config: Config) -> list[str]:
    return [name for name, _ in config.reward.reward_model if name != "enable"]
