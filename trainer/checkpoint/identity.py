"""What a checkpoint records about the experiment that it belongs to."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.checkpoint.resuming import DATA_KEY
from trainer.checkpoint.reward_code import code_digest, imported_digests
from trainer.config.algorithm import CUSTOM_ESTIMATOR, CUSTOM_LOSS, FILTER
from trainer.config.correction import CORRECTION
from trainer.config.keys import ACTOR, REWARD_ARGUMENTS, ROLLOUT
from trainer.config.rehearsal import Rehearsal
from trainer.config.reward_managers import MANAGER_SETTINGS, OVERLONG
from trainer.config.reward_rules import length_penalty
from trainer.config.roles import estimator_spec, loss_spec, roles, round_size
from trainer.config.rules import model_section
from trainer.config.schema import Config, Optim
from trainer.config.secrets import public_arguments
from trainer.pretrained.adapter import Adapter, adapter_of
from trainer.runtime.inputs import Inputs
from trainer.specs.algorithms import ESTIMATORS, POLICY_LOSSES
from trainer.specs.formats import stored_shape

_ALWAYS = (
    *(f"algorithm.{name}" for name in ("adv_estimator", "gamma", "lam", "norm_adv_by_std_in_grpo")),
    *(f"algorithm.{name}" for name in ("use_kl_in_reward", "kl_penalty", "kl_ctrl.type")),
    *(f"{ACTOR}.{name}" for name in ("clip_ratio", "clip_ratio_low", "clip_ratio_high", "clip_ratio_c")),
    *(f"{ACTOR}.{name}" for name in ("use_kl_loss", "entropy_coeff", "policy_loss.loss_mode")),
    *(f"{CORRECTION}.{name}" for name in ("rollout_is", "rollout_rs", "rollout_token_veto_threshold")),
    *(f"{CORRECTION}.bypass_mode", f"{FILTER}.enable"),
    *(f"{ROLLOUT}.{name}" for name in ("n", "seed", "do_sample", "temperature", "top_k", "top_p")),
    *(f"data.{name}" for name in ("train_batch_size", "shuffle", "seed")),
    *("reward.reward_model.enable", "trainer.seed", "trainer.experiment_name"),
)
_OF_EACH_LEARNER = (
    *(f"optim.{name}" for name in Optim.model_fields),
    *("ppo_mini_batch_size", "ppo_epochs", "shuffle", "data_loader_seed"),
    *("loss_agg_mode", "loss_scale_factor"),
)
_FUNCTION = "reward.custom_reward_function"


def identity(config: Config, rehearsal: Rehearsal, inputs: Inputs) -> dict[str, Any]:
    """The settings that a resumed run must share. Models, data and code count by their content.

    The keys are part of the checkpoint's format.
    """
    fields = {key: config.value(key) for key in _settings_in_use(config)}
    fields[DATA_KEY] = inputs.prompts.fingerprint
    for name, source in inputs.sources.items():
        fields[f"{name}.weights"] = source.files.fingerprint() if source.files else "random"
        fields |= {f"{name}.shape.{key}": value for key, value in stored_shape(source.shape).items()}
        if (role := roles(config)[name]).learner:
            adapter = _adapter(adapter_of(role.model, source.shape))
            fields |= {f"{model_section(name)}.{key}": value for key, value in adapter.items()}
    if not config.reward.reward_model.enable:  # beside a reward model, the function only validates
        fields |= _reward_function(config) | _length_penalty(config)
    if config.algorithm.filter_groups.enable:
        fields["data.gen_batch_size"] = round_size(config)
    for section, spec in ((CUSTOM_ESTIMATOR, estimator_spec(config)), (CUSTOM_LOSS, loss_spec(config))):
        if spec.file:
            fields |= _code(section, spec.file, spec.function)
    fields["rehearsal.emulate_or_lengths"] = rehearsal.emulate or rehearsal.lengths is not None
    return json.loads(json.dumps(fields))  # in the types that a stored one has


def _settings_in_use(config: Config) -> Iterator[str]:
    yield from _ALWAYS
    yield from _algorithm_settings(config)
    yield from (f"{ACTOR}.{name}" for name in _OF_EACH_LEARNER)
    if "critic" in roles(config):
        yield from (f"critic.{name}" for name in (*_OF_EACH_LEARNER, "cliprange_value"))
    if config.actor_rollout_ref.actor.use_kl_loss:
        yield from (f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type")
    if config.algorithm.use_kl_in_reward:
        yield "algorithm.kl_ctrl.kl_coef"
        if config.algorithm.kl_ctrl.type == "adaptive":
            yield from ("algorithm.kl_ctrl.horizon", "algorithm.kl_ctrl.target_kl")


def _algorithm_settings(config: Config) -> Iterator[str]:
    """The keys that only some estimators, losses, corrections and filters read."""
    estimator, loss, correction = (
        estimator_spec(config),
        loss_spec(config),
        config.algorithm.rollout_correction,
    )
    # The user's own function may read any other's keys.
    for spec in (estimator, *(ESTIMATORS.values() if estimator.file else ())):
        yield from spec.keys
    for other in (loss, *(POLICY_LOSSES.values() if loss.file else ())):
        yield from other.keys
    if config.algorithm.filter_groups.enable:
        yield f"{FILTER}.metric"
    if correction.weighs:
        yield from (f"{CORRECTION}.rollout_is_threshold", f"{CORRECTION}.rollout_is_batch_normalize")
    if correction.rollout_rs:
        yield from (f"{CORRECTION}.rollout_rs_threshold", f"{CORRECTION}.rollout_rs_threshold_lower")
    if correction.bypass_mode:
        yield f"{CORRECTION}.loss_type"


def _adapter(adapter: Adapter | None) -> dict[str, Any]:
    """An adapter's settings, wherever they were stated, and a checksum of its starting weights."""
    if adapter is None:
        return {"lora_rank": 0, "lora_adapter_path": None}
    names = zlib.crc32(" ".join(sorted(adapter.modules)).encode())
    start = None
    if adapter.weights:
        with adapter.weights.open("rb") as stream:
            start = hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    return {
        "lora_rank": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_rank_stabilized": adapter.rank_stabilized,
        "target_modules": f"{len(adapter.modules)} modules ({names:08x})",
        "lora_adapter_path": start,
    }


def _code(section: str, path: str, function: str) -> dict[str, Any]:
    file = Path(path).expanduser()
    return {
        f"{section}.content": code_digest(file),
        f"{section}.imports": imported_digests(file),
        f"{section}.name": function,
    }


def _length_penalty(config: Config) -> dict[str, Any]:
    if (penalty := length_penalty(config)) is None:
        return {f"{OVERLONG}.enable": False}
    return {
        f"{OVERLONG}.enable": True,
        f"{OVERLONG}.len": penalty.buffer,
        f"{OVERLONG}.penalty_factor": penalty.factor,
        f"{MANAGER_SETTINGS}.max_resp_len": penalty.limit,
    }


def _reward_function(config: Config) -> dict[str, Any]:
    function = config.reward.custom_reward_function
    if not function.path:
        return {f"{_FUNCTION}.content": "built-in"}
    arguments = {
        key.removeprefix(f"{REWARD_ARGUMENTS}."): json.dumps(value, default=str, ensure_ascii=False)
        for key, value in public_arguments(config).items()
        if key.startswith(f"{REWARD_ARGUMENTS}.") and value is not None
    }
    return _code(_FUNCTION, function.path, function.name) | {REWARD_ARGUMENTS: arguments}
