"""The time that each phase of a job's step takes on one rank, without running it."""

import copy
from dataclasses import dataclass
from operator import eq

from trainer.config.rehearsal import Lengths
from trainer.config.roles import batching, engine_ranks, estimator_spec, phases, roles
from trainer.config.rules import longest_sequence
from trainer.config.schema import Config
from trainer.parallel.traffic import Collective, Traffic
from trainer.pretrained.fast_paths import as_run
from trainer.specs.families import Shape
from trainer.specs.phases import PHASE_ROLE, Phase, RoleName
from tuner.estimate.memory.engine import EngineMemory
from tuner.estimate.memory.layout import Layout, compute_width
from tuner.estimate.time.communication import communication_time
from tuner.estimate.time.engine import EngineWork, schedule_seconds, transferred
from tuner.estimate.time.generation import Replayer
from tuner.estimate.time.offload import with_offload
from tuner.estimate.time.passes import PassWork
from tuner.estimate.time.rates import PYTHON_CALL, Rates
from tuner.estimate.time.results import EngineSpeed, GenerationReplay
from tuner.estimate.time.scheduler import SchedulerLimits
from tuner.estimate.time.tokens import TokenCounter
from tuner.estimate.time.work import NEVER, PhaseTime, Work, estimated

#: Bytes that are read and written for each weight to widen it, add an adapter, round it and narrow it again.
MERGING_BYTES = 6 + 8 + 12 + 8 + 6


@dataclass(frozen=True)
class _Timing:
    """What a trial found of one engine."""

    speed: EngineSpeed
    estimate: EngineSpeed
    more_cache_bytes: float  # than the memory model gave it


class TimeModel:
    """Estimates phases from their counted work at peak rates, and generation from any engine's timings."""

    def __init__(self, shapes: dict[RoleName, Shape], lengths: Lengths, rates: Rates, gpu_gib: float) -> None:
        self.shapes, self.lengths, self.rates, self.gpu_gib = shapes, lengths, rates, gpu_gib
        self._counter, self._replayer = TokenCounter(lengths), Replayer(lengths)
        self._timings: dict[tuple[object, ...], _Timing] = {}

    def phase(self, config: Config, phase: str) -> PhaseTime:
        """The estimate for one phase. Its seconds are infinite if one sequence cannot run."""
        if phase == Phase.GEN:
            return self._gen(config)
        built = roles(config)
        if PHASE_ROLE.get(phase) not in built:  # the advantages, or a reward function, which is unknown
            return PhaseTime.of(Work(), self.rates, estimated())
        layouts = {name: Layout.of(config, role, self.shapes[name]) for name, role in built.items()}
        role = built[PHASE_ROLE[phase]]
        if phase == Phase.UPDATE_WEIGHTS:
            time = self._weight_sync(config, layouts["actor"])
        elif (cap := batching(config, phase).max_tokens) and (
            cap * role.ulysses < longest_sequence(config, role.name)[0]
        ):
            return NEVER
        else:
            time = self.pass_work(config, phase).time(self.rates)

        def forward_seconds(name: RoleName) -> float:
            tokens = self._counter.fewest_tokens(config, built[name])
            return tokens * self.shapes[name].flops_per_token(language_head=False) / self.rates.flops

        order = [name for name in phases(config) if name == Phase.GEN or PHASE_ROLE.get(name) in built]
        return with_offload(time, config, phase, order, layouts, self.rates, forward_seconds)

    def phases(self, config: Config) -> dict[str, PhaseTime]:
        return {phase: self.phase(config, phase) for phase in phases(config)}

    def step_seconds(self, config: Config) -> float:
        return sum(phase.seconds for phase in self.phases(config).values())

    def pass_work(self, config: Config, phase: str) -> PassWork:
        """The counts of a phase that runs a model over the batch."""
        role = as_run(roles(config)[PHASE_ROLE[phase]], self.shapes[PHASE_ROLE[phase]])
        shape = self.shapes[role.name]
        size = self._counter.size(config, phase, role, shape)
        if phase == Phase.REWARD and "greedy_rollout" in estimator_spec(config).needs:
            size = size.times(1 + 1 / config.actor_rollout_ref.rollout.n)
        return PassWork(config, phase, role, Layout.of(config, role, shape), size)

    def generation(self, config: Config) -> GenerationReplay:
        """The replay of the step's slowest engine."""
        engine = EngineWork(config, self.shapes["actor"], self.rates)
        generation = self._replayer.generation(config, self._limits(config), self._speed(engine))
        return generation.model_copy(update={"basis": "modelled"}) if self._timings else generation

    def unobserved(self) -> "TimeModel":
        """A model that has seen no trial, and shares this one's replays."""
        model = copy.copy(self)
        model._timings = {}
        return model

    def observe(self, config: Config, generation: GenerationReplay | None) -> None:
        """Take a trial's timings of its engine, and the true size of its cache, for later estimates."""
        if generation and generation.speed:
            estimate = EngineWork(config, self.shapes["actor"], self.rates).speed()
            more = (
                0 if generation.cache_tokens is None else generation.cache_tokens - self._cache_tokens(config)
            )
            timing = _Timing(generation.speed, estimate, more * self._token_bytes(config))
            self._timings[_speed_settings(config)] = timing

    def _gen(self, config: Config) -> PhaseTime:
        limits = self._limits(config)
        if limits.cache_tokens is not None and limits.cache_tokens < config.max_sequence_length:
            return NEVER
        engine = EngineWork(config, self.shapes["actor"], self.rates)
        speed = self._speed(engine)
        schedule = self._replayer.schedule(config, limits, speed)
        parts = {name: schedule_seconds(schedule, part) for name, part in engine.parts.items()}
        scale = schedule_seconds(schedule, speed) / sum(parts.values())
        parts = {name: seconds * scale for name, seconds in parts.items()}
        return PhaseTime.of(engine.work(schedule), self.rates, estimated(parts["communication"]), **parts)

    def _weight_sync(self, config: Config, actor: Layout) -> PhaseTime:
        """Cast the shards, gather them a bucket at a time, and copy each tensor into the engine."""
        whole, tensors = actor.width * actor.parameters, 12 * actor.shape.layers
        bucket = config.actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes << 20
        gather = Traffic(Collective("weight_sync", "all_gather", actor.shards), whole // bucket + 1, whole)
        streamed = actor.weight_bytes * (actor.fsdp.offload_policy and actor.on_gpu)
        merging = MERGING_BYTES * actor.lora.weights if actor.lora else 0
        work = Work(
            memory_bytes=actor.weight_bytes + merging + 2 * whole * (1 + 1 / engine_ranks(config)),
            from_host_bytes=streamed,
            traffic=(gather,) * (actor.shards > 1),
        )
        communication = communication_time(work.traffic, config, self.rates)
        overhead, streaming = 3 * tensors * PYTHON_CALL, streamed / self.rates.host
        return PhaseTime.of(work, self.rates, communication, overhead=overhead, streaming=streaming)

    def _nearest_timing(self, config: Config) -> _Timing | None:
        """The timed engine that agrees on the settings that matter most."""
        own = _speed_settings(config)
        nearest = max(self._timings, key=lambda other: list(map(eq, own, other)), default=None)
        return self._timings[nearest] if nearest else None

    def _speed(self, engine: EngineWork) -> EngineSpeed:
        timing = self._nearest_timing(engine.config)
        return transferred(engine.speed(), timing.speed, timing.estimate) if timing else engine.speed()

    def _limits(self, config: Config) -> SchedulerLimits:
        timing = self._nearest_timing(config)
        more = round(timing.more_cache_bytes / self._token_bytes(config)) if timing else 0
        return SchedulerLimits.of(config, self._cache_tokens(config) + more)

    def _cache_tokens(self, config: Config) -> int:
        actor = Layout.of(config, roles(config)["actor"], self.shapes["actor"])
        return EngineMemory(config, actor, self.gpu_gib).cache_tokens

    def _token_bytes(self, config: Config) -> int:
        return self.shapes["actor"].kv_bytes_per_token(compute_width(config), engine_ranks(config))


def _speed_settings(config: Config) -> tuple[object, ...]:
    """An engine's settings, from the one that changes the time of its steps most."""
    rollout = config.actor_rollout_ref.rollout
    sizes = rollout.max_num_seqs, rollout.max_num_batched_tokens, rollout.gpu_memory_utilization
    return engine_ranks(config), rollout.enforce_eager, rollout.decode_burst, *sizes
