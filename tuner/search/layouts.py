"""The settings that decide what is resident in every phase: offload, sharding and sequence parallelism."""

from collections.abc import Iterator

from trainer.specs.phases import RoleName
from tuner.records import Knobs
from tuner.search.costs import Costs
from tuner.search.settings import merged
from tuner.space.knobs import KNOBS
from tuner.space.space import Space

#: The kinds of layout knob that are combined by a rule below. Any other takes each of its values.
_COMBINED_KINDS = ("param_offload", "optimizer_offload", "offload_policy", "packing", "fsdp_size", "ulysses")


def every_layout(space: Space, costs: Costs) -> list[Knobs]:
    """Each choice of offload under each grouping of ranks, those that move the fewest bytes first."""
    offloads = merged(*(_offloads(space, role) for role in space.ranges.roles))
    packed = merged(*(space.options(role, "packing")[-1:] for role in space.ranges.roles))
    groupings = [{}, *_together(space, "fsdp_size"), *_together(space, "ulysses")]
    unique = {}
    for layout in merged(packed, groupings, offloads, *_independent(space)):
        unique[space.layout(space.canonical(space.start | layout))] = space.start | layout
    keys = [key for key in space.values if KNOBS[key].phases is None]
    return [{key: knobs[key] for key in keys} for knobs in sorted(unique.values(), key=costs.moved_gib)]


def neighbours(space: Space, knobs: Knobs) -> Iterator[Knobs]:
    """The layouts that differ in one independent knob, or in one role's offload, packing or Ulysses size."""
    yield from (knobs | change for options in _independent(space) for change in options)
    for role in space.ranges.roles:
        changes = [*_offloads(space, role), *space.options(role, "packing"), *space.options(role, "ulysses")]
        yield from (knobs | change for change in changes if change)


def smaller_shard_groups(space: Space, knobs: Knobs) -> Iterator[Knobs]:
    """Hybrid sharding, in ever smaller groups. Only a trial can say what it saves."""
    world = space.job.world_size
    present = space.get(knobs, "actor", "fsdp_size")
    for change in reversed(_together(space, "fsdp_size")):
        size = next(iter(change.values())) or 0
        if 0 < size < (present if present > 0 else world) and size <= space.job.trainer.n_gpus_per_node:
            yield knobs | change


def _independent(space: Space) -> list[list[Knobs]]:
    """The settings of each searched layout knob that no rule ties to another."""
    knobs = [KNOBS[key] for key in space.values if KNOBS[key].phases is None]
    return [space.options(knob.owner, knob.kind) for knob in knobs if knob.kind not in _COMBINED_KINDS]


def _offloads(space: Space, role: RoleName) -> list[Knobs]:
    """Each way to offload one model. Under ``offload_policy`` the other two switches have no effect."""
    offload = merged(space.options(role, "param_offload"), space.options(role, "optimizer_offload"))
    return [
        policy | offloaded
        for policy in space.options(role, "offload_policy")
        for offloaded in ([{}] if space.get(policy, role, "offload_policy") else offload)
    ]


def _together(space: Space, kind: str) -> list[Knobs]:
    """Each size of a group, smallest first, for all the roles that may take it."""
    by_size: dict[float, Knobs] = {}
    for role in space.ranges.roles:
        for option in filter(None, space.options(role, kind)):
            by_size.setdefault(space.get(option, role, kind), {}).update(option)
    return [by_size[size] for size in sorted(by_size)]
