"""The memory that each phase of a job needs on one rank, in the worst case, without running it."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainer.config.roles import BATCHING_KEYS, PHASE_ROLE, UPDATES, RoleName, phases, roles
from trainer.config.schema import Config
from trainer.models.shape import Shape
from trainer.units import GIB
from tuner.estimate import host, passes
from tuner.estimate.allowances import CPU_PROCESS, CUDA_RUNTIME, ENGINE_PROCESS, GPU_PROCESS
from tuner.estimate.correction import Correction
from tuner.estimate.engine import Engine
from tuner.estimate.layout import Layout
from tuner.estimate.micro_batch import fullest
from tuner.estimate.passes import Moment

#: Rank 0 collects this much of the actor for each file that it saves.
SAVED_FILE = 2 * GIB


@dataclass(frozen=True)
class PhaseMemory:
    parts: dict[str, float]  # in GiB
    moment: str  # when in the phase the peak comes

    @property
    def need_gib(self) -> float:
        return sum(self.parts.values())


class MemoryModel:
    """Predicts a trial's ``need_gib``: allocated memory plus what is not torch's; on CPU, resident size."""

    def __init__(self, shapes: dict[RoleName, Shape], card_gib: float) -> None:
        self.shapes, self.card_gib = shapes, card_gib
        self._correction = Correction()

    def phases(self, config: Config) -> dict[str, PhaseMemory]:
        job = _Job(config, self.shapes, self.card_gib)
        return {name: job.memory(name, held, *self._correction.of(name)) for name, held in job.residents()}

    def host_gib(self, config: Config) -> float:
        """Summed over the ranks of a node."""
        ranks = config.trainer.n_gpus_per_node
        if config.trainer.device == "cpu":
            return ranks * max(phase.need_gib for phase in self.phases(config).values())
        job = _Job(config, self.shapes, self.card_gib)
        actor = job.layouts["actor"]
        return (ranks * job.on_host() + min(SAVED_FILE, actor.width * actor.parameters)) / GIB

    def engine_problem(self, config: Config) -> str | None:
        """Why vLLM could not start with its share of the card, if so."""
        return _Job(config, self.shapes, self.card_gib).engine.problem()

    def kv_tokens(self, config: Config) -> int:
        """The tokens that one engine's cache holds."""
        return _Job(config, self.shapes, self.card_gib).engine.cache_tokens

    def observe(self, config: Config, phase: str, need_gib: float) -> None:
        """Correct later predictions by a measurement. Phases outside the step teach nothing."""
        job = _Job(config, self.shapes, self.card_gib)
        if (held := dict(job.residents()).get(phase)) is not None:
            prior = job.memory(phase, held)
            self._correction.add(phase, prior.parts["activations"], prior.need_gib, need_gib)


class _Job:
    def __init__(self, config: Config, shapes: dict[RoleName, Shape], card_gib: float) -> None:
        self.config, self.roles, self.order = config, roles(config), phases(config)
        self.layouts = {name: Layout.of(config, role, shapes[name]) for name, role in self.roles.items()}
        self.engine = Engine(config, self.layouts["actor"], card_gib)
        self.on_gpu = config.trainer.device == "cuda"

    def residents(self) -> Iterator[tuple[str, set[RoleName]]]:
        """Each phase, with the models that would be fetched for it if they were parked."""
        kept: set[RoleName] = set()
        for at, phase in enumerate(self.order):
            later = (name for name in self.order[at + 1 :] + self.order if name == "gen" or self._role(name))
            role, following = self._role(phase), self._role(next(later))
            if role:
                kept.add(role)
            if following and self.config.trainer.offload_prefetch and phase not in ("update_weights", "gen"):
                kept.add(following)
            yield phase, set(kept)
            if role and role != following:
                kept.remove(role)

    def memory(self, phase: str, held: set[RoleName], offset: float = 0.0, scale: float = 0.0) -> PhaseMemory:
        peak = max(self._moments(phase), key=lambda moment: moment.total + scale * moment.activations)
        updated = self._role(phase) if phase in UPDATES else None
        weights = optimizer = 0.0
        for name, layout in self.layouts.items():
            if not layout.fsdp.offload_policy:
                weights += layout.weight_bytes * (name in held or not layout.parks_weights)
                optimizer += layout.optimizer_bytes * (name == updated or not layout.parks_state)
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
            parts["offloaded"] = sum(map(host.offloaded, self.layouts.values()))
        if offset or scale:
            parts["correction"] = offset * GIB + scale * peak.activations
        return PhaseMemory({name: size / GIB for name, size in parts.items()}, peak.name)

    def on_host(self) -> float:
        """Of one rank that computes on a GPU."""
        updates = [(phase, name) for phase in UPDATES if (name := self._role(phase))]
        pool = host.pinned_pool(
            (self.layouts[name], batch)
            for phase, name in updates
            for batch in fullest(self.config, phase, self.roles[name])
        )
        return self._process() + sum(map(host.offloaded, self.layouts.values())) + pool

    def _process(self) -> float:
        uses_vllm = self.config.actor_rollout_ref.rollout.name == "vllm"
        return (GPU_PROCESS if self.on_gpu else CPU_PROCESS) + ENGINE_PROCESS * uses_vllm

    def _role(self, phase: str) -> RoleName | None:
        name = PHASE_ROLE.get(phase)
        return name if name in self.roles else None

    def _moments(self, phase: str) -> tuple[Moment, ...]:
        if phase == "update_weights":
            return (self.engine.loading(),)
        if phase == "gen":
            return (self.engine.generating(),)
        if phase in BATCHING_KEYS and (name := self._role(phase)):
            return tuple(
                moment
                for batch in fullest(self.config, phase, self.roles[name])
                for moment in passes.moments(self.layouts[name], batch, update=phase in UPDATES)
            )
        return (Moment("throughout"),)
