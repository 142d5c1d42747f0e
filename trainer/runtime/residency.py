"""Bringing a phase's model to the GPU, and sending it back, under offload between phases."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trainer.config.roles import following_role
from trainer.config.schema import Config
from trainer.runtime.role import Role
from trainer.specs.phases import PHASES, RoleName
from trainer.telemetry.meter import Meter


@contextmanager
def resident(phase: str, config: Config, roles: Mapping[RoleName, Role], meter: Meter) -> Iterator[None]:
    """Hold the phase's model on the GPU for the block, and meanwhile fetch the next phase's."""
    spec = PHASES[phase]
    role, following = (
        roles.get(name) if name else None for name in (spec.role, following_role(config, phase))
    )
    if role and role.offloads_weights:
        with meter.moving():
            role.weights.wait()
    if role and spec.trains:
        role.state.fetch()  # arrives during the first mini-batch
    if following and config.trainer.offload_prefetch and not spec.wakes_engine:
        following.weights.fetch()  # never beside the engine, whose cache wants all the room there is
    yield
    if role and (role.offloads_weights or role.offloads_state):
        with meter.moving():
            role.offload(keep_weights=role is following)
