"""What the declaration of a knob consists of. The declarations themselves are in ``knobs.py``."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, Any, Literal

from trainer.config.keys import ACTOR, MODEL, ROLLOUT
from trainer.config.roles import engine_spec, loss_spec
from trainer.config.rules import ROLE_SECTIONS
from trainer.config.schema import Config
from trainer.specs.phases import BATCHING_KEYS, Phase, RoleName

if TYPE_CHECKING:
    from tuner.space.grids import Grid

Value = bool | int | float | None
#: Full config keys and their values.
Knobs = dict[str, Value]
#: The keys that decide which tokens share a micro-batch of the actor's update.
_MICRO_BATCH_KEYS = (
    *BATCHING_KEYS[Phase.UPDATE_ACTOR],
    *(f"{ACTOR}.ulysses_sequence_parallel_size", f"{MODEL}.use_remove_padding", f"{MODEL}.share_prompts"),
    "trainer.balance_batch",
)


class Slowdown(IntEnum):
    """What saving memory with a knob costs in speed, from least to most.

    This is the one order of "use less memory": ``tuner plan`` and the step-down after an OOM take the cheap
    savings first, and the search gives the costly ones up first.
    """

    NONE = auto()
    SMALLER_CACHE = auto()
    SMALLER_MICRO_BATCHES = auto()
    MORE_REDUCTIONS = auto()
    MORE_GATHERS = auto()
    WIDER_SHARDING = auto()
    FROZEN_MODEL_OFFLOAD = auto()
    RECOMPUTATION = auto()
    OFFLOAD = auto()
    WAITING_FOR_WEIGHTS = auto()
    SMALLER_HEAD_CHUNKS = auto()
    UNDERUSED_GPU = auto()
    SPLIT_ENGINE = auto()
    WAITING_IN_BACKWARD = auto()
    ACTIVATION_OFFLOAD = auto()
    SPLIT_SEQUENCES = auto()
    TRAINING_FROM_THE_HOST = auto()
    ACCUMULATING_ON_THE_HOST = auto()


class Requires(Enum):
    """What a job must have for a knob to be worth searching."""

    GPU = auto()
    PREALLOCATING_ENGINE = auto()  # on a GPU, and it must obey the key
    NETWORK = auto()  # several ranks, real or emulated, since the knob mainly trades communication


#: Whether a larger value, or a switch that is on, takes more memory or less.
MORE: Literal[1] = 1
LESS: Literal[-1] = -1


@dataclass(frozen=True)
class Memory:
    """A knob's effect on GPU memory, and how to save memory with it."""

    direction: Literal[1, -1]  # MORE or LESS
    #: None if it is never changed just to save memory.
    slowdown: Slowdown | None = None
    #: The values that save memory, mildest first. A switch needs none: it has only one.
    steps: Callable[[Config, "Knob"], Iterable[Value]] | None = None
    #: A size below this leaves the GPU underused, which costs more than ``slowdown``.
    ample: float = 0
    #: Whether a run takes this saving after an OOM. It has few restarts, so small savings say False.
    #: True takes the first of ``steps``. A function gives a larger step, or None, for the phase that failed.
    after_oom: bool | Callable[[Config, "Knob", str], Value] = True
    #: Whether it saves memory only in the phases that do not run its model.
    while_idle: bool = False


@dataclass(frozen=True)
class Knob:
    """A config key that changes speed and memory, and never the gradient."""

    key: str
    kind: str  # a short name that the same knob has in every role and phase
    role: RoleName
    owner: str  # the phase that chooses it; for a layout knob, the role
    phases: tuple[str, ...] | None  # those that it changes; None for a layout knob, which changes all
    grid: "Grid | None"  # None if it is not searched, and only the plan or the step-down may change it
    memory: Memory | None  # None if neither direction reliably saves memory
    requires: tuple[Requires, ...] = ()
    only_if: tuple[str, bool] | None = None  # the switch under which it does anything
    only_with: tuple[str, ...] = ()  # switches of which it needs one to be on

    def active(self, knobs: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
        """Whether it does anything under these knobs, with ``others`` for the keys that they lack."""
        if self.only_if:
            switch, state = self.only_if
            return bool(knobs.get(switch, others[switch]) == state)
        return not self.only_with or any(knobs.get(switch, others[switch]) for switch in self.only_with)

    def changes_gradient(self, config: Config) -> bool:
        """Whether this job's loss makes it no knob at all, so that it must keep the user's value."""
        return self.key in _MICRO_BATCH_KEYS and loss_spec(config).depends_on_micro_batch

    def replaces_engine(self, config: Config) -> bool:
        """Whether a change takes a new engine. The engine's spec says which keys do."""
        spec = engine_spec(config)
        return self.key.removeprefix(f"{ROLLOUT}.") in (*spec.rebuild_keys, *spec.restart_keys)

    @property
    def group_key(self) -> str:
        """The key that says how many ranks work together on this knob's sequences."""
        if self.owner == Phase.GEN:
            return f"{ROLLOUT}.tensor_model_parallel_size"
        return f"{ROLE_SECTIONS[self.role][0]}.ulysses_sequence_parallel_size"

    def leaner_values(self, config: Config) -> list[Any]:
        """The values that take less memory than the config's, mildest first."""
        if self.memory is None or self.memory.slowdown is None:
            return []
        values = self.memory.steps(config, self) if self.memory.steps else [self.memory.direction == LESS]
        return [value for value in values if value != config.value(self.key)]
