"""What verl 0.9.1 does with the schema's keys, and the settings that mean the same there as here."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from trainer.config.algorithm import CUSTOM_ESTIMATOR, CUSTOM_LOSS
from trainer.config.correction import CORRECTION
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, SCORER, lineage
from trainer.config.roles import engine_spec, roles
from trainer.config.rules import ROLE_SECTIONS
from trainer.config.schema import Config
from trainer.config.verl.algorithms import Change, algorithm_changes
from trainer.specs.families import Shape
from trainer.specs.phases import BATCHING_KEYS, PHASE_ROLE, Phase, RoleName
from trainer.specs.surveyed import SurveyedShape

_OUR_NAMES = (
    *("gradient_checkpointing_share", "share_prompts", "forward_use_dynamic_bsz"),
    *("backward_prefetch", "accumulate_on_host"),
)
_OUR_KEYS = (
    *("format_version", "reward.timeout", "trainer.mixed_precision", "trainer.seed", "trainer.alerts"),
    *("trainer.offload_prefetch", "trainer.max_skipped_updates", "trainer.max_oom_restarts"),
    f"{ROLLOUT}.decode_burst",
    *("trainer.prometheus", "trainer.recovery_save_minutes", "reward.max_concurrent_calls"),
    "trainer.save_merged_model",
    *(f"{CORRECTION}.rollout_rs_threshold_lower", f"{CORRECTION}.rollout_token_veto_threshold"),
    *(CUSTOM_ESTIMATOR, CUSTOM_LOSS),
)
_CHUNK_SIZE = f"{ACTOR}.entropy_from_logits_chunk_size"
_CRITIC_BATCHING = "verl batches both of the critic's passes by one token limit, the update's"
_REF_OFFLOAD = "verl always offloads the reference model"
_REF_UNDER_LORA = "under LoRA, verl runs the reference model's pass as it does that for the old log-probs"
#: Keys that verl has, but that do not do there what they do here.
_UNUSABLE = {
    # The patch replaces the model's forward pass with one that needs a language-model head.
    "critic.model.use_fused_kernels": "verl's fused kernels break its critic, which has no logits to fuse",
    "critic.ppo_micro_batch_size_per_gpu": _CRITIC_BATCHING,
    "critic.forward_micro_batch_size_per_gpu": _CRITIC_BATCHING,
    "critic.forward_max_token_len_per_gpu": _CRITIC_BATCHING,
    f"{REF}.fsdp_config.param_offload": _REF_OFFLOAD,
    f"{REF}.fsdp_config.offload_policy": _REF_OFFLOAD,
    f"{REF}.entropy_from_logits_chunk_size": "verl computes no entropy for the reference model",
    "trainer.balance_batch": "verl always balances the batch",
    "actor_rollout_ref.nccl_timeout": "verl does not read this key",
}


def in_verl(key: str) -> bool:
    """Whether verl 0.9.1 has this key of the schema."""
    if SCORER in lineage(key):  # verl serves its reward model from vLLM, with other knobs
        return key in (f"{SCORER}.enable", f"{SCORER}.model_path")
    return key.rpartition(".")[2] not in _OUR_NAMES and not set(lineage(key)) & set(_OUR_KEYS)


def why_left_out(config: Config, key: str) -> str | None:
    """Why this key cannot be exported for this job, or None if verl obeys it."""
    if not in_verl(key):
        return "verl lacks these keys"
    if key == _CHUNK_SIZE and config.actor_rollout_ref.model.use_fused_kernels:
        return "verl's fused kernels have a chunk size of their own"
    if key.removeprefix(f"{ROLLOUT}.") in (engine := engine_spec(config)).ignored_in_verl:
        return f"verl does not pass them to {engine.title}"
    # verl still checks that the reference model has a micro-batch size.
    if (
        config.actor_rollout_ref.model.uses_lora
        and REF in lineage(key)
        and key != BATCHING_KEYS[Phase.REF][2]
    ):
        return _REF_UNDER_LORA
    return _UNUSABLE.get(key)


def micro_batch_tokens(config: Config, phase: str) -> int:
    """The most tokens that the pass's limit or micro-batch size allows on a GPU."""
    dynamic, limit, size = (config.value(key) for key in BATCHING_KEYS[phase])
    return int(limit if dynamic else size * config.max_sequence_length)


def as_in_verl(config: Config) -> tuple[Config, list[Change]]:
    """The nearest config that verl runs as it is written, and the changes that lead to it."""
    return _applied(config, (algorithm_changes, _batching, _sampling, _entropy_chunks))


def for_models(config: Config, shapes: Mapping[RoleName, Shape]) -> tuple[Config, list[Change]]:
    """The config without the kernels that would give wrong results for these models in verl."""
    return _applied(config, [partial(_fused_head, shapes["actor"])])


def without_fast_paths(config: Config, shapes: Mapping[RoleName, Shape]) -> tuple[Config, list[Change]]:
    """The config with which this trainer works most nearly as verl would. It trains the same thing."""
    return _applied(
        config, (partial(_fused_head, shapes["actor"]), _batching, _fast_paths, _following_passes)
    )


def _applied(
    config: Config, rules: Iterable[Callable[[Config], Iterable[Change]]]
) -> tuple[Config, list[Change]]:
    changes = []
    for rule in rules:
        for fact, values in rule(config):
            if values := {key: value for key, value in values.items() if value != config.value(key)}:
                config = config.with_values(values)
                changes.append((fact, values))
    return config, changes


def data_parallel_size(config: Config, phase: str) -> int:
    """How many parts verl splits the batch of this pass into."""
    return config.world_size // roles(config)[PHASE_ROLE[phase]].ulysses


def _fused_head(shape: Shape, config: Config) -> Iterator[Change]:
    """verl's fused head takes the hidden states of ``model``, and multiplies them by ``lm_head`` alone."""
    if isinstance(shape, SurveyedShape):
        plain = (shape.stack, shape.head, shape.logit_scale, shape.logit_cap) == (
            "model.layers",
            "lm_head",
            1,
            None,
        )
        if not plain:
            fact = f"verl's fused kernels do not compute the logits of a {shape.family} model"
            yield fact, {f"{MODEL}.use_fused_kernels": False}


def _fast_paths(config: Config) -> Iterator[Change]:
    built = roles(config)
    values: dict[str, Any] = {"trainer.offload_prefetch": False, "trainer.balance_batch": True}
    if "decode_burst" in engine_spec(config).keys:
        values[f"{ROLLOUT}.decode_burst"] = 1
    for name, model in (("actor", MODEL), ("critic", "critic.model")):
        if name in built:
            fsdp = ROLE_SECTIONS[name][1]
            values |= {f"{model}.share_prompts": False, f"{model}.gradient_checkpointing_share": 1.0}
            values |= {f"{fsdp}.backward_prefetch": True, f"{fsdp}.accumulate_on_host": True}
    yield "verl has none of this trainer's fast paths", values
    if "ref" in built and not config.actor_rollout_ref.model.uses_lora:
        yield _REF_OFFLOAD, {f"{REF}.fsdp_config.offload_policy": True}


def _following_passes(config: Config) -> Iterator[Change]:
    """The passes that verl batches by the keys of another."""
    for phase, leader, fact, applies in (
        (Phase.VALUES, Phase.UPDATE_CRITIC, _CRITIC_BATCHING, True),
        (Phase.REF, Phase.OLD_LOG_PROB, _REF_UNDER_LORA, config.actor_rollout_ref.model.uses_lora),
    ):
        if applies and PHASE_ROLE[phase] in roles(config):
            yield fact, dict(zip(BATCHING_KEYS[phase], map(config.value, BATCHING_KEYS[leader]), strict=True))


def _batching(config: Config) -> list[Change]:
    return _applied(config, (_critic_batching, _tied_batching, _dividing_sizes))[1]


def _critic_batching(config: Config) -> Iterator[Change]:
    if "critic" in roles(config):
        dynamic, limit, _ = BATCHING_KEYS[Phase.UPDATE_CRITIC]
        tokens = micro_batch_tokens(config, Phase.UPDATE_CRITIC)
        yield "verl ignores the critic's micro-batch size", {dynamic: True, limit: tokens}


def _tied_batching(config: Config) -> Iterator[Change]:
    fact = "verl batches the old log-probs as it does the update"
    dynamic, limit, size = BATCHING_KEYS[Phase.OLD_LOG_PROB]
    if config.actor_rollout_ref.actor.use_dynamic_bsz:
        yield fact, {dynamic: True, limit: micro_batch_tokens(config, Phase.OLD_LOG_PROB)}
        return
    yield fact, {dynamic: False, size: _sequences_that_fit(config, Phase.OLD_LOG_PROB)}
    if "ref" in roles(config):
        fact = "verl asks for the reference model's micro-batch size whenever the update has one"
        yield fact, {BATCHING_KEYS[Phase.REF][2]: _sequences_that_fit(config, Phase.REF)}


def _sequences_that_fit(config: Config, phase: str) -> int:
    return max(1, micro_batch_tokens(config, phase) // config.max_sequence_length)


def _dividing_sizes(config: Config) -> Iterator[Change]:
    """Lower each micro-batch size until it divides a rank's batch, as verl asserts."""
    built, responses = roles(config), config.actor_rollout_ref.rollout.n
    # verl pads the batch to a whole number of every model's mini-batches.
    multiple = math.lcm(*(role.learner.ppo_mini_batch_size for role in built.values() if role.learner))
    batch = math.ceil(config.data.train_batch_size / multiple) * multiple
    mini_batch = config.actor_rollout_ref.actor.ppo_mini_batch_size
    for phase, prompts in ((Phase.OLD_LOG_PROB, batch), (Phase.REF, batch), (Phase.UPDATE_ACTOR, mini_batch)):
        dynamic, _, size = BATCHING_KEYS[phase]
        if PHASE_ROLE[phase] in built and not config.value(dynamic):
            sequences = math.ceil(prompts * responses / data_parallel_size(config, phase))
            largest = min(config.value(size), sequences)
            divisor = next(number for number in range(largest, 0, -1) if sequences % number == 0)
            yield (
                f"verl needs a micro-batch size that divides a rank's {sequences} sequences",
                {size: divisor},
            )


def _sampling(config: Config) -> Iterator[Change]:
    rollout, fact = config.actor_rollout_ref.rollout, "verl ignores do_sample"
    if substitute := (engine := engine_spec(config)).verl_substitute:
        yield f"verl has no {engine.title} engine", {f"{ROLLOUT}.name": substitute}
    if not rollout.do_sample:  # verl also divides the logits of its training passes by this temperature
        yield fact, {f"{ROLLOUT}.top_k": 1, f"{ROLLOUT}.temperature": 1.0}
    if not rollout.val_kwargs.do_sample:
        yield fact, {f"{ROLLOUT}.val_kwargs.temperature": 0.0}


def _entropy_chunks(config: Config) -> Iterator[Change]:
    if not config.value(f"{MODEL}.use_fused_kernels"):
        fact = "verl reads the entropy's chunk size only with chunking on and entropy checkpointing off"
        yield (
            fact,
            {f"{ACTOR}.entropy_from_logits_with_chunking": True, f"{ACTOR}.entropy_checkpointing": False},
        )
