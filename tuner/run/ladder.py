"""The next, leaner settings after a phase has run out of memory. No rung changes the maths."""

from collections.abc import Iterator
from typing import Any

from trainer.config.keys import MODEL, ROLLOUT
from trainer.config.roles import BATCHING_KEYS, PHASE_ROLE, UPDATES, RoleName, phases, roles
from trainer.config.rules import ROLE_SECTIONS
from trainer.config.schema import Config
from trainer.telemetry.events import SHARE_TAKEN, SHARE_TOO_SMALL

Changes = dict[str, Any]

_ENGINE_PHASES = ("gen", "update_weights", "testing")
_SHARE = f"{ROLLOUT}.gpu_memory_utilization"
_SHARE_STEP, _LEAST_SHARE, _MOST_SHARE = 0.1, 0.3, 0.9


def step_down(config: Config, phase: str, message: str) -> Changes | None:
    """The keys to change, or None if nothing is left to give."""
    for rung in _rungs(config, phase, message.lower()):
        if changes := {key: value for key, value in rung.items() if config.value(key) != value}:
            return changes
    return None


def _rungs(config: Config, phase: str, message: str) -> Iterator[Changes]:
    share = config.value(_SHARE)
    if any(sign in message for sign in SHARE_TOO_SMALL):
        yield {_SHARE: max(share, min(round(share + _SHARE_STEP, 2), _MOST_SHARE))}
        return
    if phase in _ENGINE_PHASES or "gpu_memory_utilization" in message or SHARE_TAKEN in message:
        yield _smaller_engine(config, phase)
    role = PHASE_ROLE.get(phase)
    if phase in BATCHING_KEYS and phase in phases(config) and role in roles(config):
        yield _smaller_micro_batches(config, phase)
    model = "critic.model" if role == "critic" else MODEL
    if phase in UPDATES:
        yield {f"{model}.enable_gradient_checkpointing": True, f"{model}.gradient_checkpointing_share": 1.0}
    yield _park(config, [name for name in roles(config) if name != role or phase in _ENGINE_PHASES])
    if phase in UPDATES:
        yield {f"{model}.enable_activation_offload": True}
    for name in [role] if role in roles(config) else roles(config):
        yield {f"{ROLE_SECTIONS[name][1]}.offload_policy": True}


def _smaller_engine(config: Config, phase: str) -> Changes:
    """The transformers engine has no share: its memory follows the sequences that it runs at once."""
    rollout = config.actor_rollout_ref.rollout
    if rollout.name == "vllm":
        share = rollout.gpu_memory_utilization
        return {_SHARE: min(share, max(round(share - _SHARE_STEP, 2), _LEAST_SHARE))}
    if phase == "update_weights":
        return {}
    on_a_rank = _divide_up(config.data.train_batch_size * rollout.n, config.world_size)
    return {f"{ROLLOUT}.max_num_seqs": _divide_up(min(rollout.max_num_seqs, on_a_rank), 2)}


def _smaller_micro_batches(config: Config, phase: str) -> Changes:
    """Half of what a micro-batch could hold, which may be far less than its limit, down to one sequence."""
    dynamic, limit, size = BATCHING_KEYS[phase]
    role = roles(config)[PHASE_ROLE[phase]]
    prompts = role.learner.ppo_mini_batch_size if role.learner and phase in UPDATES else None
    sequences = (prompts or config.data.train_batch_size) * config.actor_rollout_ref.rollout.n
    on_a_rank = _divide_up(sequences * role.ulysses, config.world_size)
    if not config.value(dynamic):
        return {size: _divide_up(min(config.value(size), on_a_rank), 2)}
    scorer_length = config.reward.reward_model.max_length if phase == "reward" else None
    one_sequence = _divide_up(scorer_length or config.max_sequence_length, role.ulysses)
    if on_a_rank == 1:
        return {}
    return {limit: max(one_sequence, min(config.value(limit), on_a_rank * one_sequence) // 2)}


def _park(config: Config, names: list[RoleName]) -> Changes:
    """Keep these models on the host while they are not needed."""
    changes: Changes = {}
    for role in (roles(config)[name] for name in names):
        if not role.fsdp.offload_policy:
            keys = ("param_offload", "optimizer_offload") if role.learner else ("param_offload",)
            changes |= {f"{ROLE_SECTIONS[role.name][1]}.{key}": True for key in keys}
    return changes


def _divide_up(total: int, parts: int) -> int:
    return -(-total // parts)
