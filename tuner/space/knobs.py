"""Every knob, declared once: its key, its phases, its grid and its effect on memory.

The search, ``tuner plan``, the step-down after an OOM and the export to verl all read these declarations.
Whether a change takes a new engine follows from the engine's spec: see ``Knob.replaces_engine``.
"""

import math
from collections.abc import Iterator
from functools import partial

from trainer.config.keys import MODEL, ROLLOUT
from trainer.config.roles import STORAGE_KEYS, phases, roles
from trainer.config.rules import ROLE_SECTIONS
from trainer.config.schema import Config
from trainer.specs.phases import BATCHING_KEYS, ENGINE_PHASES, PHASE_ROLE, Phase, RoleName
from tuner.space import grids, savings
from tuner.space.declaration import LESS, MORE, Knob, Memory, Requires, Slowdown
from tuner.space.grids import SWITCH, Grid, Listed

#: The phase that chooses a knob which all of a role's passes have in common.
MAIN_PHASE: dict[RoleName, str] = {
    "actor": Phase.UPDATE_ACTOR,
    "critic": Phase.UPDATE_CRITIC,
    "ref": Phase.REF,
    "reward_model": Phase.REWARD,
}
#: The roles that are trained, with the config section of each one's model.
LEARNERS: dict[RoleName, str] = {"actor": MODEL, "critic": "critic.model"}

_GPU, _NETWORK = (Requires.GPU,), (Requires.NETWORK,)


def _batching(phase: str) -> Iterator[Knob]:
    """The knobs that cut one pass into micro-batches."""
    dynamic, limit, size = BATCHING_KEYS[phase]
    knob = partial(Knob, role=PHASE_ROLE[phase], owner=phase, phases=(phase,))
    smaller = partial(Memory, MORE, Slowdown.SMALLER_MICRO_BATCHES)
    yield knob(dynamic, "dynamic", grid=SWITCH, memory=Memory(LESS))
    yield knob(
        limit,
        "limit",
        grid=grids.TokenLimit(),
        memory=smaller(savings.fewer_tokens, savings.AMPLE_TOKENS, after_oom=savings.half_the_tokens),
        only_if=(dynamic, True),
    )
    yield knob(
        size,
        "size",
        grid=grids.MicroBatchSize(),
        memory=smaller(
            savings.fewer_sequences, savings.AMPLE_SEQUENCES, after_oom=savings.half_the_sequences
        ),
        only_if=(dynamic, False),
    )


def _update(role: RoleName) -> Iterator[Knob]:
    """The knobs that change only a learner's update."""
    model, fsdp, phase = LEARNERS[role], ROLE_SECTIONS[role][1], MAIN_PHASE[role]
    knob = partial(Knob, role=role, owner=phase, phases=(phase,))
    checkpointing = f"{model}.enable_gradient_checkpointing"
    yield knob(checkpointing, "checkpointing", grid=SWITCH, memory=Memory(LESS, Slowdown.RECOMPUTATION))
    yield knob(
        f"{model}.gradient_checkpointing_share",
        "share",
        grid=grids.LayerFraction(),
        memory=Memory(
            LESS, Slowdown.RECOMPUTATION, savings.rising(0.25, 0.5, 0.75, 1.0), after_oom=lambda *_: 1.0
        ),
        only_if=(checkpointing, True),
    )
    yield knob(
        f"{model}.enable_activation_offload",
        "activation_offload",
        grid=SWITCH,
        memory=Memory(LESS, Slowdown.ACTIVATION_OFFLOAD),
        requires=_GPU,
    )
    yield knob(
        f"{fsdp}.accumulate_on_host",
        "accumulate_on_host",
        grid=None,
        memory=Memory(LESS, Slowdown.ACCUMULATING_ON_THE_HOST),
        requires=_GPU,
        only_if=(f"{fsdp}.offload_policy", True),
    )
    for kind, memory in {
        "backward_prefetch": Memory(MORE, Slowdown.WAITING_IN_BACKWARD, after_oom=False),
        "use_no_sync_for_gradient_accumulation": Memory(MORE, Slowdown.MORE_REDUCTIONS, after_oom=False),
    }.items():
        yield knob(f"{fsdp}.{kind}", kind, grid=SWITCH, memory=memory, requires=_NETWORK)


def _learner_layout(role: RoleName) -> Iterator[Knob]:
    """The layout knobs that only a learner has."""
    model, fsdp = LEARNERS[role], ROLE_SECTIONS[role][1]
    knob = partial(Knob, role=role, owner=role, phases=None)
    yield knob(
        f"{fsdp}.optimizer_offload",
        "optimizer_offload",
        grid=SWITCH,
        memory=Memory(LESS, Slowdown.OFFLOAD, while_idle=True),
        requires=_GPU,
        only_if=(f"{fsdp}.offload_policy", False),
    )
    yield knob(f"{model}.use_remove_padding", "packing", grid=Listed(True), memory=Memory(LESS))
    for kind in ("use_liger", "use_fused_kernels"):  # these are faster too, so there is nothing to search
        yield knob(f"{model}.{kind}", kind, grid=None, memory=Memory(LESS, Slowdown.NONE, after_oom=False))


def _layout(role: RoleName) -> Iterator[Knob]:
    """The layout knobs of every model: where its weights are, and which ranks split its work."""
    section, fsdp = ROLE_SECTIONS[role]
    knob = partial(Knob, role=role, owner=role, phases=None)
    yield knob(
        f"{fsdp}.param_offload",
        "param_offload",
        grid=SWITCH,
        memory=Memory(LESS, Slowdown.OFFLOAD, while_idle=True),
        requires=_GPU,
        only_if=(f"{fsdp}.offload_policy", False),
    )
    yield knob(
        f"{fsdp}.offload_policy",
        "offload_policy",
        grid=SWITCH,
        memory=Memory(LESS, Slowdown.TRAINING_FROM_THE_HOST),
        requires=_GPU,
    )
    yield knob(
        f"{fsdp}.fsdp_size",
        "fsdp_size",
        grid=grids.ShardGroupSize(),
        memory=Memory(LESS, Slowdown.WIDER_SHARDING, lambda *_: [-1], after_oom=False),
        requires=_NETWORK,
    )
    yield knob(
        f"{section}.ulysses_sequence_parallel_size",
        "ulysses",
        grid=grids.GroupSize(),
        memory=Memory(LESS, Slowdown.SPLIT_SEQUENCES, savings.larger_groups, after_oom=False),
        requires=_NETWORK,
    )


def _passes(role: RoleName) -> Iterator[Knob]:
    """The knobs that change every pass of one model."""
    section, fsdp = ROLE_SECTIONS[role]
    passes = tuple(phase for phase in BATCHING_KEYS if PHASE_ROLE[phase] == role)
    knob = partial(Knob, role=role, owner=MAIN_PHASE[role], phases=passes)
    yield knob(
        f"{fsdp}.reshard_after_forward",
        "reshard_after_forward",
        grid=SWITCH if role in LEARNERS else None,
        memory=Memory(LESS, Slowdown.MORE_GATHERS, after_oom=False),
        requires=_NETWORK,
    )
    yield knob(
        f"{fsdp}.forward_prefetch",
        "forward_prefetch",
        grid=SWITCH,
        memory=Memory(MORE, Slowdown.MORE_GATHERS, after_oom=False),
        requires=_NETWORK,
    )
    if role in ("actor", "ref"):
        yield knob(
            f"{section}.entropy_from_logits_chunk_size",
            "chunk",
            grid=grids.HeadChunk(),
            memory=Memory(MORE, Slowdown.SMALLER_HEAD_CHUNKS, savings.halving(256), after_oom=False),
        )


def _step() -> Iterator[Knob]:
    """The knobs of the step as a whole, which count as part of the actor's layout."""
    knob = partial(Knob, role="actor", owner="actor", phases=None)
    yield knob(
        "trainer.offload_prefetch",
        "offload_prefetch",
        grid=SWITCH,
        memory=Memory(MORE, Slowdown.WAITING_FOR_WEIGHTS, after_oom=False),
        requires=_GPU,
        only_with=tuple(f"{fsdp}.param_offload" for _, fsdp in ROLE_SECTIONS.values()),
    )


def _engine() -> Iterator[Knob]:
    """The knobs of the rollout engine and of the weight sync."""

    def knob(name: str, *, grid: Grid | None, memory: Memory | None, requires: tuple[Requires, ...]) -> Knob:
        return Knob(f"{ROLLOUT}.{name}", name, "actor", Phase.GEN, ENGINE_PHASES, grid, memory, requires)

    smaller = partial(Memory, MORE, Slowdown.SMALLER_CACHE)
    engine = (Requires.PREALLOCATING_ENGINE,)
    yield knob(
        "checkpoint_engine.update_weights_bucket_megabytes",
        grid=None,
        memory=Memory(MORE, Slowdown.UNDERUSED_GPU, savings.halving(128), after_oom=False),
        requires=_GPU,
    )
    yield knob(
        "gpu_memory_utilization",
        grid=Listed(*savings.UTILIZATIONS[1:-1]),
        memory=smaller(
            savings.lower_utilizations, savings.AMPLE_UTILIZATION, after_oom=savings.much_lower_utilization
        ),
        requires=engine,
    )
    yield knob(
        "max_num_seqs",
        grid=grids.EngineSequences(),
        memory=smaller(savings.fewer_generated, ample=math.inf, after_oom=savings.half_the_generated),
        requires=engine,
    )
    tokens = Listed(2048, 4096, 8192, 16384)
    yield knob("max_num_batched_tokens", grid=tokens, memory=Memory(MORE), requires=engine)
    yield knob("decode_burst", grid=Listed(4, 8, 16, 32, 64), memory=None, requires=engine)
    # The memory that CUDA graphs do not take goes to the cache.
    yield knob("enforce_eager", grid=SWITCH, memory=None, requires=engine)
    yield knob(
        "tensor_model_parallel_size",
        grid=grids.TensorParallelSize(),
        memory=Memory(LESS, Slowdown.SPLIT_ENGINE, savings.larger_engines, after_oom=False),
        requires=(*engine, *_NETWORK),
    )


#: Every declaration. A switch comes before the knobs that it enables.
DECLARED = (
    *(knob for phase in BATCHING_KEYS for knob in _batching(phase)),
    *(knob for role in LEARNERS for knob in (*_update(role), *_learner_layout(role))),
    *(knob for role in ROLE_SECTIONS for knob in (*_layout(role), *_passes(role))),
    *_step(),
    *_engine(),
)
#: The knobs that a search may change, and their grids, by key.
KNOBS = {knob.key: knob for knob in DECLARED if knob.grid}
GRIDS = {knob.key: knob.grid for knob in DECLARED if knob.grid}
#: Each of those knobs' keys, by its owner and kind.
KEYS = {(knob.owner, knob.kind): key for key, knob in KNOBS.items()}


def memory_savers(config: Config) -> list[tuple[Knob, Memory, Slowdown]]:
    """The knobs of this job that can save memory, from the one that costs the least speed to the most."""
    built, order = roles(config), phases(config)
    found = [
        (knob, knob.memory, knob.memory.slowdown)
        for knob in DECLARED
        if knob.memory and knob.memory.slowdown and not knob.changes_gradient(config)
        if knob.role in built and (knob.phases is None or knob.owner in order)
        if knob.kind not in STORAGE_KEYS or built[knob.role].held_by == knob.role
    ]
    return sorted(found, key=lambda saver: saver[2])
