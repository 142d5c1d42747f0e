"""Bringing a phase's model to the GPU, and sending it back, under offload between phases."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from trainer.config.roles import following_role
from trainer.config.schema import Config
from trainer.runtime.role import Role
from trainer.specs.phases import PHASES, RoleName
from trainer.telemetry.meter import Meter

#: A critic is larger than an actor of the same shape by its value head, which is far less than this factor.
_SAME_SIZE = 1.001


@contextmanager
def resident(phase: str, config: Config, roles: Mapping[RoleName, Role], meter: Meter) -> Iterator[None]:
    """Hold the phase's model on the GPU for the block, and meanwhile move the other phases' models.

    The next phase's weights arrive, and the last update's optimizer state leaves if it has not yet.
    """
    spec = PHASES[phase]
    role, following = (
        roles.get(name) if name else None for name in (spec.role, following_role(config, phase))
    )
    if role and role.offloads_weights:
        with meter.moving():
            role.weights.wait()
    _exchange_optimizer_states(role if spec.trains else None, roles.values(), meter)
    if following and config.trainer.offload_prefetch and not spec.wakes_engine:
        following.weights.fetch()  # never beside the engine, whose cache wants all the room there is
    yield
    if role and (role.offloads_weights or role.offloads_state):
        with meter.moving():
            if spec.trains:
                role.state.fetch()  # completes the exchange, if no micro-batch has run
            keep_state = spec.trains and following is not None and _makes_way(role, following)
            keep_weights = following is not None and role.weights is following.weights
            role.offload(keep_weights=keep_weights, keep_state=keep_state)


def _exchange_optimizer_states(trained: Role | None, roles: Iterable[Role], meter: Meter) -> None:
    """Start the trained model's optimizer state on its way in, and send any other to the host.

    An update needs its state only at its first optimizer step. So the last update's state can leave during
    the first forward pass, from the memory that this update's state then arrives in.
    """
    for other in roles:
        if other is trained or not other.offloads_state or other.state.offloaded:
            continue
        if trained and _makes_way(other, trained):
            trained.state.follow(other.state)
            return
        with meter.moving():
            other.state.offload()
    if trained:
        trained.state.fetch()


def _makes_way(leaving: Role, arriving: Role) -> bool:
    """Whether one model's optimizer state fits in the memory that the other's has yet to take."""
    return arriving.state.offloaded and leaving.state.nbytes <= _SAME_SIZE * arriving.state.nbytes
