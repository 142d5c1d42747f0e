"""What a phase moves to and from the host under offload between phases, as ``resident`` does it."""

from collections.abc import Callable
from dataclasses import replace

from trainer.config.roles import roles
from trainer.config.schema import Config
from trainer.specs.phases import ENGINE_PHASES, PHASE_ROLE, UPDATES, Phase, RoleName
from tuner.estimate.memory.layout import FP32, Layout
from tuner.estimate.time.rates import Rates
from tuner.estimate.time.work import PhaseTime


def with_offload(
    time: PhaseTime,
    config: Config,
    phase: str,
    order: list[str],
    layouts: dict[RoleName, Layout],
    rates: Rates,
    forward_seconds: Callable[[RoleName], float],
) -> PhaseTime:
    """Add the phase's moves to its time. ``order`` lists the step's phases that generate or run a model.

    ``forward_seconds`` is the least that a model takes for the batch, during which the next one can arrive.
    """
    built = roles(config)
    held_by = {each: built[PHASE_ROLE[each]].held_by for each in order if each in PHASE_ROLE}
    name, at = held_by[phase], order.index(phase)
    layout, before, after = layouts[name], order[at - 1], order[(at + 1) % len(order)]
    changed = FP32 * layout.trained_parameters / layout.shards  # the host keeps its copy of frozen weights
    #: Each move's bytes, and the seconds of other work that it runs beside.
    arriving: list[tuple[float, float]] = []
    leaving: list[tuple[float, float]] = []
    if layout.offloads_weights and held_by.get(before) != name:
        prefetched = config.trainer.offload_prefetch and before not in ENGINE_PHASES
        earlier = forward_seconds(PHASE_ROLE[before]) * (3 if before in UPDATES else 1) if prefetched else 0.0
        arriving.append((layout.weight_bytes, earlier))
    if layout.offloads_weights and phase == Phase.UPDATE_WEIGHTS:  # while the engine reads them
        leaving.append((changed, time.seconds))
    elif layout.offloads_weights and phase in UPDATES and held_by.get(after) != name:
        leaving.append((changed, 0.0))
    if layout.offloads_state and phase in UPDATES:
        learner = config.actor_rollout_ref.actor if name == "actor" else config.critic
        steps = learner.ppo_epochs * config.data.train_batch_size / learner.ppo_mini_batch_size
        arriving.append((layout.optimizer_bytes, time.seconds / steps))
        if phase == Phase.UPDATE_ACTOR or not _makes_way(layouts):
            leaving.append((layout.optimizer_bytes, 0.0))
        if phase == Phase.UPDATE_ACTOR and _makes_way(layouts):  # during the first forward pass
            leaving.append((layouts["critic"].optimizer_bytes, time.seconds / time.work.micro_batches / 3))
    work = replace(
        time.work,
        to_host_bytes=time.work.to_host_bytes + sum(size for size, _ in leaving),
        from_host_bytes=time.work.from_host_bytes + sum(size for size, _ in arriving),
    )
    # A move on a CPU is a copy by the same cores, so nothing hides it.
    waited = sum(max(0.0, size / rates.host - beside * layout.on_gpu) for size, beside in arriving + leaving)
    return PhaseTime.of(work, rates, time.communication, **time.parts | {"offload": waited})


def _makes_way(layouts: dict[RoleName, Layout]) -> bool:
    """Whether the critic's optimizer state leaves from the memory that the actor's then arrives in."""
    actor, critic = layouts["actor"], layouts.get("critic")
    if not (critic and critic.offloads_state and actor.offloads_state):
        return False
    return critic.optimizer_bytes <= actor.optimizer_bytes
