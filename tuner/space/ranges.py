"""The sizes of one job that limit what its knobs can usefully be."""

import math
from dataclasses import dataclass
from functools import cached_property

from trainer.config.keys import ROLLOUT
from trainer.config.roles import STORAGE_KEYS, RoleConfig, engine_spec, phases, roles, round_size
from trainer.config.rules import longest_sequence
from trainer.config.schema import Config
from trainer.specs.families import Shape
from trainer.specs.phases import UPDATES, Phase, RoleName
from tuner.space.declaration import Knob, Requires

_ROLE_NAMES = {"ref": "reference model", "reward_model": "reward model"}


@dataclass(frozen=True)
class Ranges:
    """A job with its models' shapes: all that the automatic grids are computed from."""

    job: Config
    shapes: dict[RoleName, Shape]
    emulated: bool = False

    @cached_property
    def roles(self) -> dict[RoleName, RoleConfig]:
        return roles(self.job)

    def no_effect(self, knob: Knob) -> str | None:
        """Why the knob is not worth searching for this job, or None if it is."""
        engine = engine_spec(self.job)
        if knob.role not in self.roles:
            return f"the job has no {_ROLE_NAMES.get(knob.role, knob.role)}"
        if knob.kind in STORAGE_KEYS and self.roles[knob.role].held_by != knob.role:
            return "under LoRA the reference model uses the actor's weights"
        if reason := self.shapes[knob.role].lacks(knob.key.rpartition(".")[2]):
            return reason
        if knob.phases and knob.owner not in phases(self.job):
            return f"the job's step has no {knob.owner} phase"
        if self.job.trainer.device == "cpu" and {Requires.GPU, Requires.PREALLOCATING_ENGINE} & {
            *knob.requires
        }:
            return "it has no effect on CPU"
        obeyed = knob.key.removeprefix(f"{ROLLOUT}.") in engine.keys
        if Requires.PREALLOCATING_ENGINE in knob.requires and not (engine.preallocates and obeyed):
            return f"it is not searched with the {engine.title} engine"
        if Requires.NETWORK in knob.requires and self.job.world_size == 1:
            return "it only changes communication, and the job has one rank"
        if knob.kind == "tensor_model_parallel_size" and self.emulated and not engine.emulates_slice:
            return f"--emulate cannot split the {engine.title} engine"
        return None

    def sequences(self, phase: str, role: RoleName, ulysses: int = 1) -> int:
        """How many sequences a rank, or its Ulysses group, cuts into micro-batches at a time."""
        return sequences_per_group(self.job, phase, self.roles[role], ulysses)

    def longest(self, role: RoleName) -> int:
        """The most tokens that this role's model sees in one sequence."""
        return longest_sequence(self.job, role)[0]


def sequences_per_group(config: Config, phase: str, role: RoleConfig, ranks: int) -> int:
    """The sequences that a group of so many ranks has at a time: of a mini-batch, or of the whole batch."""
    learner = role.learner if phase in UPDATES else None
    prompts = learner.ppo_mini_batch_size if learner else config.data.train_batch_size
    if phase == Phase.GEN:
        prompts = round_size(config)
    return math.ceil(prompts * config.actor_rollout_ref.rollout.n * ranks / config.world_size)
