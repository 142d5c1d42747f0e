"""All that one rank keeps from step to step."""

import gc
import logging
from collections.abc import Iterator
from pkgutil import resolve_name

import torch
from torch import Tensor

from trainer.algorithms.kl import KlController
from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import engine_spec, roles
from trainer.config.schema import Config
from trainer.models.lora import merged
from trainer.models.ops import has_fast_kernels
from trainer.parallel.sharding import whole_tensors
from trainer.parallel.world import World
from trainer.rewards.function import RewardProcess
from trainer.rollout.engine import Engine
from trainer.rollout.settings import engine_settings
from trainer.runtime.inputs import Inputs
from trainer.runtime.role import Role
from trainer.runtime.startup import compute_dtype
from trainer.specs.phases import RoleName
from trainer.telemetry.events import Events
from trainer.telemetry.meter import Meter

log = logging.getLogger(__name__)


class Rank:
    """One process of a job: its models, its rollout engine, its reward process and its meter."""

    def __init__(
        self, config: Config, rehearsal: Rehearsal, inputs: Inputs, world: World, events: Events
    ) -> None:
        self.config, self.rehearsal, self.inputs, self.world = config, rehearsal, inputs, world
        self.dtype = compute_dtype(config)
        self.meter = Meter(world, events, rehearsal.gpu_memory_gib)
        self.reward_process = RewardProcess(config)
        self.kl = KlController(config.algorithm.kl_ctrl)
        #: Prompts that dynamic sampling has drawn so far, and then filtered out or had no room for.
        self.untrained_prompts = 0
        wants_liger = self.meter.gpu and config.actor_rollout_ref.model.use_liger
        if wants_liger and not has_fast_kernels(world.device, "liger_kernel"):
            log.warning("Norm, rotary and SwiGLU run unfused: fusing needs liger-kernel and Ampere or newer.")
        self.roles: dict[RoleName, Role] = {}
        self.engine = self._start_engine()
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Take other speed knobs. A model that must be sharded anew is loaded anew.

        Under a new engine all models are. The engine's ``process_settings`` must stay the same.
        """
        new_engine = engine_settings(config) != engine_settings(self.config)
        self.config, wanted = config, roles(config)
        if new_engine:
            self._replace_engine()
        kept = {name: role for name, role in self.roles.items() if role.accepts(wanted[name])}
        kept = {name: role for name, role in kept.items() if wanted[name].held_by in kept}
        if len(kept) < len(self.roles):
            self.roles = kept
            gc.collect()  # FSDP2's hooks form cycles
        for name, role in self.roles.items():  # what leaves the GPU goes before anything arrives
            role.configure(wanted[name])
        for name, settings in wanted.items():
            if name not in self.roles and settings.held_by != name:
                self.roles[name] = self.roles[settings.held_by].without_adapter(settings)
            elif name not in self.roles:
                source, seed = self.inputs.sources[name], config.trainer.seed
                self.roles[name] = Role(settings, source, self.world, self.dtype, seed, self.meter.heartbeat)
        for role in self.roles.values():
            role.restore()

    def actor_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole actor in the compute precision, a tensor at a time, with any adapter merged in."""
        megabytes = self.config.actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes
        actor = self.roles["actor"]
        actor.weights.wait()
        if actor.offloads_weights:  # not before the engine reads, since waking it waits for every copy
            actor.weights.write_back()
        whole = whole_tensors(actor.model, self.world, self.dtype, megabytes << 20)
        yield from actor.source.to_stored(actor.model, merged(whole, actor.low_ranks))

    @property
    def steps_per_epoch(self) -> int:
        return len(self.inputs.prompts.train) // self.config.data.train_batch_size

    @property
    def total_steps(self) -> int:
        settings = self.config.trainer
        return settings.total_training_steps or settings.total_epochs * self.steps_per_epoch

    def close(self) -> None:
        self.reward_process.close()
        self.meter.sampler.close()

    def _replace_engine(self) -> None:
        self.engine.close()
        self.roles = {}
        del self.engine
        gc.collect()
        self.engine = self._start_engine()

    def _start_engine(self) -> Engine:
        """Call it before any model is on the GPU, because an engine sizes its cache by what is free."""
        adapter: type[Engine] = resolve_name(engine_spec(self.config).adapter)
        threads = torch.get_num_threads()
        gpu_fraction = self.meter.gpu.target_fraction if self.meter.gpu else 1
        with self.meter.starting_engine():
            engine = adapter(self.config, self.inputs.sources["actor"], self.world, self.dtype, gpu_fraction)
        torch.set_num_threads(threads)  # vLLM lowers it
        self.meter.sampler.include(engine.processes)
        return engine
