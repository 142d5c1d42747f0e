"""The memory that each phase of a job needs on one rank, in the worst case, without running it."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainer.config.roles import engine_spec, following_role, phases, roles
from trainer.config.schema import Config
from trainer.pretrained.fast_paths import as_run
from trainer.specs.families import Shape
from trainer.specs.phases import BATCHING_KEYS, ENGINE_PHASES, PHASE_ROLE, UPDATES, Phase, RoleName
from trainer.units import GIB
from tuner.estimate.memory import host, passes
from tuner.estimate.memory.allowances import CPU_PROCESS, CUDA_RUNTIME, GPU_PROCESS
from tuner.estimate.memory.engine import EngineMemory
from tuner.estimate.memory.layout import Layout
from tuner.estimate.memory.micro_batch import fullest
from tuner.estimate.memory.passes import Moment

#: Rank 0 collects this much of the actor for each file that it saves.
SAVED_FILE = 2 * GIB


@dataclass(frozen=True)
class PhaseMemory:
    """What one rank holds at a phase's peak."""

    parts: dict[str, float]  # in GiB
    moment: str  # when in the phase the peak comes

    @property
    def need_gib(self) -> float:
        return sum(self.parts.values())


class MemoryModel:
    """Predicts a trial's ``need_gib``: allocated memory plus what is not torch's; on CPU, resident size."""

    def __init__(self, shapes: dict[RoleName, Shape], gpu_gib: float) -> None:
        self.shapes, self.gpu_gib = shapes, gpu_gib
        self._known_residents: dict[tuple[object, ...], dict[str, set[RoleName]]] = {}

    def phases(self, config: Config) -> dict[str, PhaseMemory]:
        """The estimate for each phase of the job's step."""
        job = _Job(config, self.shapes, self.gpu_gib)
        residents = self._residents(job).items()
        return {name: job.memory(name, held) for name, held in residents}

    def phase(self, config: Config, name: str) -> PhaseMemory:
        """The estimate for one phase of the job's step."""
        job = _Job(config, self.shapes, self.gpu_gib)
        return job.memory(name, self._residents(job)[name])

    def host_gib(self, config: Config) -> float:
        """The host memory that the ranks of one node need together."""
        ranks = config.trainer.n_gpus_per_node
        if config.trainer.device == "cpu":
            return ranks * max(phase.need_gib for phase in self.phases(config).values())
        job = _Job(config, self.shapes, self.gpu_gib)
        actor = job.layouts["actor"]
        return (ranks * job.on_host() + min(SAVED_FILE, actor.width * actor.parameters)) / GIB

    def engine_problem(self, config: Config) -> str | None:
        """Why vLLM could not start with its ``gpu_memory_utilization``, if so."""
        return _Job(config, self.shapes, self.gpu_gib).engine.problem()

    def kv_tokens(self, config: Config) -> int:
        """The tokens that one engine's cache holds."""
        return _Job(config, self.shapes, self.gpu_gib).engine.cache_tokens

    def _residents(self, job: "_Job") -> dict[str, set[RoleName]]:
        """The models on the GPU in each phase. It is cached, because most of a search's configs agree."""
        key = (job.order, tuple(job.roles), tuple(job.stored), job.config.trainer.offload_prefetch)
        if key not in self._known_residents:
            self._known_residents[key] = dict(job.residents())
        return self._known_residents[key]


class _Job:
    """One config, with the sizes that all its phases' estimates start from."""

    def __init__(self, config: Config, shapes: dict[RoleName, Shape], gpu_gib: float) -> None:
        self.config, self.order = config, phases(config)
        self.roles = {name: as_run(role, shapes[name]) for name, role in roles(config).items()}
        self.layouts = {name: Layout.of(config, role, shapes[name]) for name, role in self.roles.items()}
        #: The models that have weights of their own.
        self.stored = {name: each for name, each in self.layouts.items() if self.roles[name].held_by == name}
        self.engine = EngineMemory(config, self.layouts["actor"], gpu_gib)
        self.on_gpu = config.trainer.device == "cuda"

    def residents(self) -> Iterator[tuple[str, set[RoleName]]]:
        """Each phase, with the models that would be fetched for it if they were offloaded."""
        kept: set[RoleName] = set()
        for phase in self.order:
            running = self._role(phase), following_role(self.config, phase)
            role, following = (self.roles[name].held_by if name else None for name in running)
            if role:
                kept.add(role)
            if following and self.config.trainer.offload_prefetch and phase not in ENGINE_PHASES:
                kept.add(following)
            yield phase, set(kept)
            if role and role != following:
                kept.remove(role)

    def memory(self, phase: str, held: set[RoleName]) -> PhaseMemory:
        """What the rank holds at the phase's peak."""
        peak = max(self._moments(phase), key=lambda moment: moment.total)
        updated = self._role(phase) if phase in UPDATES else None
        weights = optimizer = 0.0
        for name, layout in self.stored.items():
            if not layout.fsdp.offload_policy:
                weights += layout.weight_bytes * (name in held or not layout.offloads_weights)
                optimizer += layout.optimizer_bytes * (name == updated or not layout.offloads_state)
        parts = {
            "weights": weights,
            "optimizer": optimizer,
            "gradients": peak.gradients,
            "gathered": peak.gathered,
            "activations": peak.activations,
            "head": peak.head,
            "engine": peak.engine + self.engine.asleep,
            "runtime": CUDA_RUNTIME if self.on_gpu else self._process(),
        }
        if not self.on_gpu:  # the host's memory is the rank's own
            parts["offloaded"] = sum(map(host.offloaded, self.stored.values()))
        return PhaseMemory({name: size / GIB for name, size in parts.items()}, peak.name)

    def on_host(self) -> float:
        """The bytes of host memory that one rank needs if it computes on a GPU."""
        updates = [(phase, name) for phase in UPDATES if (name := self._role(phase))]
        pool = host.pinned_pool(
            (self.layouts[name], batch)
            for phase, name in updates
            for batch in fullest(self.config, phase, self.roles[name])
        )
        return self._process() + sum(map(host.offloaded, self.stored.values())) + pool

    def _process(self) -> float:
        return (GPU_PROCESS if self.on_gpu else CPU_PROCESS) + engine_spec(self.config).host_bytes

    def _role(self, phase: str) -> RoleName | None:
        name = PHASE_ROLE.get(phase)
        return name if name in self.roles else None

    def _moments(self, phase: str) -> tuple[Moment, ...]:
        if phase == Phase.UPDATE_WEIGHTS:
            return (self.engine.loading(),)
        if phase == Phase.GEN:
            return (self.engine.generating(),)
        if phase in BATCHING_KEYS and (name := self._role(phase)):
            return tuple(
                moment
                for batch in fullest(self.config, phase, self.roles[name])
                for moment in passes.moments(self.layouts[name], batch, update=phase in UPDATES)
            )
        return (Moment("throughout"),)
