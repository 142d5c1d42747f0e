"""The phases of a step: each one's model, its batching keys, and what it reads and writes."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, NamedTuple

RoleName = Literal["actor", "critic", "ref", "reward_model"]


class Phase(StrEnum):
    """A phase's name, which is verl's. It equals the text that studies and metrics store."""

    UPDATE_WEIGHTS = "update_weights"
    GEN = "gen"
    OLD_LOG_PROB = "old_log_prob"
    REF = "ref"
    VALUES = "values"
    REWARD = "reward"
    ADV = "adv"
    UPDATE_CRITIC = "update_critic"
    UPDATE_ACTOR = "update_actor"
    # These happen outside a step, and have no spec.
    START = "start"
    TESTING = "testing"
    SAVE_CHECKPOINT = "save_checkpoint"

    def __repr__(self) -> str:
        return repr(self.value)


class BatchingKeys(NamedTuple):
    """The config keys that decide how a pass is cut into micro-batches."""

    dynamic: str  # whether it is cut by tokens
    token_limit: str
    size: str  # the sequences in a micro-batch otherwise


@dataclass(frozen=True)
class PhaseSpec:
    """What one phase of a step needs and produces."""

    #: The model whose weights must be on the GPU. ``reward`` has its model only if the job enables one.
    role: RoleName | None = None
    batching: BatchingKeys | None = None  # set if the phase runs its model over the batch
    trains: bool = False
    wakes_engine: bool = False
    #: Per-token columns of the batch. ``trainer.config.roles`` says which of them a job has.
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()


def _keys(section: str, *names: str) -> BatchingKeys:
    return BatchingKeys(*(f"{section}.{name}" for name in names))


_LOG_PROB = (
    "log_prob_use_dynamic_bsz",
    "log_prob_max_token_len_per_gpu",
    "log_prob_micro_batch_size_per_gpu",
)
_UPDATE = ("use_dynamic_bsz", "ppo_max_token_len_per_gpu", "ppo_micro_batch_size_per_gpu")
_FORWARD_LIMIT = "forward_max_token_len_per_gpu"

#: In the order in which they run. ``trainer.config.roles.phases`` says which of them a job has.
PHASES: dict[str, PhaseSpec] = {
    Phase.UPDATE_WEIGHTS: PhaseSpec("actor", wakes_engine=True),
    Phase.GEN: PhaseSpec(wakes_engine=True, writes=("rollout_log_probs",)),
    Phase.OLD_LOG_PROB: PhaseSpec(
        "actor",
        _keys("actor_rollout_ref.rollout", *_LOG_PROB),
        writes=("old_log_probs", "entropy", "sum_pi_squared"),
    ),
    Phase.REF: PhaseSpec("ref", _keys("actor_rollout_ref.ref", *_LOG_PROB), writes=("ref_log_probs",)),
    Phase.VALUES: PhaseSpec(
        "critic",
        _keys("critic", "forward_use_dynamic_bsz", _FORWARD_LIMIT, "forward_micro_batch_size_per_gpu"),
        writes=("values",),
    ),
    Phase.REWARD: PhaseSpec(
        "reward_model",
        _keys("reward.reward_model", "use_dynamic_bsz", _FORWARD_LIMIT, "micro_batch_size_per_gpu"),
    ),
    Phase.ADV: PhaseSpec(
        reads=("rollout_log_probs", "old_log_probs", "sum_pi_squared", "ref_log_probs", "values"),
        writes=("rewards", "rollout_is_weights", "response_mask", "advantages", "returns"),
    ),
    Phase.UPDATE_CRITIC: PhaseSpec(
        "critic", _keys("critic", *_UPDATE), trains=True, reads=("values", "returns", "response_mask")
    ),
    Phase.UPDATE_ACTOR: PhaseSpec(
        "actor",
        _keys("actor_rollout_ref.actor", *_UPDATE),
        trains=True,
        reads=(
            *("advantages", "old_log_probs", "ref_log_probs"),
            *("rollout_log_probs", "rollout_is_weights", "response_mask"),
        ),
    ),
}

PHASE_ROLE = {phase: spec.role for phase, spec in PHASES.items() if spec.role}
BATCHING_KEYS = {phase: spec.batching for phase, spec in PHASES.items() if spec.batching}
UPDATES = tuple(phase for phase, spec in PHASES.items() if spec.trains)
ENGINE_PHASES = tuple(phase for phase, spec in PHASES.items() if spec.wakes_engine)
