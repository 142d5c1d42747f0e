"""One of the job's models: its shards, its optimizer, and where they are just now."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from trainer.batching.batch import Batch
from trainer.batching.micro_batches import MicroBatchPlanner
from trainer.batching.packing import Pack
from trainer.config.roles import Batching, RoleConfig
from trainer.models import lora
from trainer.models.attention import attend
from trainer.models.building import build_model
from trainer.models.decoder import Execution, Recompute
from trainer.models.ops import LigerOps, PlainOps, has_fast_kernels
from trainer.models.source import ModelSource
from trainer.models.weights import fill
from trainer.parallel.optimizer import ShardedAdamW
from trainer.parallel.sharding import adds_up_on_gpu, local, shard, shard_count
from trainer.parallel.ulysses import Ulysses
from trainer.parallel.world import World
from trainer.pretrained.adapter import adapter_of
from trainer.pretrained.fast_paths import as_run
from trainer.runtime.offload import HostOffload
from trainer.specs.families import HeadKind

HEADS: dict[str, HeadKind] = {
    "actor": "language",
    "ref": "language",
    "critic": "value",
    "reward_model": "reward",
}


class Role:
    """The actor, the critic, the reference model or the reward model, sharded over the ranks."""

    def __init__(
        self,
        config: RoleConfig,
        source: ModelSource,
        world: World,
        dtype: torch.dtype,
        seed: int,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> None:
        self.source, self.world, self.heartbeat = source, world, heartbeat
        head = HEADS[config.name]
        self.model: nn.Module = build_model(source, head)
        self.adapter = adapter_of(config.model, source.shape)
        self._freeze(config, dtype)
        self.low_ranks = lora.attach(self.model, self.adapter) if self.adapter else {}
        self.units = shard(self.model, source.shape.units(head), config.fsdp, world, dtype)
        self.model.to_empty(device="cpu" if config.fsdp.offload_policy else world.device)
        fill(
            self.model,
            source.files,
            new_head=config.name == "critic",
            seed=seed,
            device=world.device,
            heartbeat=heartbeat,
            skip=lora.parameter_names(self.low_ranks),
        )
        if self.adapter:
            lora.start(self.low_ranks, lora.read_saved(self.adapter), seed)
        source.fill_buffers(self.model, dtype, world.device)
        self._rotary = source.rotary(world.device)

        replicas = world.size // shard_count(config.fsdp, world)
        self.optimizer = optimizer = ShardedAdamW(self.model, world, replicas) if config.learner else None
        parameters = sorted(self.model.parameters(), key=lambda parameter: parameter.requires_grad)
        frozen = sum(not parameter.requires_grad for parameter in parameters)
        self.weights = HostOffload(lambda: [local(each) for each in parameters], world.device, frozen)
        self.state = HostOffload(optimizer.local_state if optimizer else list, world.device)
        self.rounds = 0  # PPO steps that updated it, which is what the schedule counts
        self.skipped = 0  # updates in a row with a non-finite gradient
        self.configure(config)

    def _freeze(self, config: RoleConfig, dtype: torch.dtype) -> None:
        """Keep what is not trained in the compute precision. Under LoRA a critic still trains its head."""
        for name, parameter in self.model.named_parameters():
            if config.learner is None or (self.adapter and not name.startswith("score.")):
                parameter.requires_grad_(False).data = parameter.data.to(dtype)

    def without_adapter(self, config: RoleConfig) -> Self:
        """The reference model under LoRA: a role that runs this one's weights with the adapter off."""
        base = copy.copy(self)
        base.adapter, base.optimizer, base.state = None, None, HostOffload(list, self.world.device)
        base.configure(config)
        return base

    def accepts(self, config: RoleConfig) -> bool:
        """Whether ``configure`` can take these settings, or the model must be sharded anew."""
        now, then = self.config.fsdp, config.fsdp
        same_mesh = now.fsdp_size == then.fsdp_size and adds_up_on_gpu(now) == adds_up_on_gpu(then)
        return same_mesh and now.offload_policy == then.offload_policy

    def configure(self, config: RoleConfig) -> None:
        """Apply new speed settings that need no resharding."""
        self.config = config = as_run(config, self.source.shape)
        model, device = config.model, self.world.device
        self._execution = Execution(
            ops=LigerOps() if model.use_liger and has_fast_kernels(device, "liger_kernel") else PlainOps(),
            attend=Ulysses(self.world, config.ulysses, attend).attend if config.ulysses > 1 else attend,
            recompute=self._recompute(),
            offload_activations=model.enable_activation_offload,
            head_chunk=config.head_chunk,
            fused_head=model.use_fused_kernels and has_fast_kernels(device, "triton"),
        )
        self.offload()

    def _recompute(self) -> tuple[Recompute, ...]:
        model, layers = self.config.model, self.source.shape.layers
        if not model.enable_gradient_checkpointing:
            return tuple("nothing" for _ in range(layers))
        whole = math.ceil(model.gradient_checkpointing_share * layers - 1e-9)
        return tuple("all" if layer < whole else "cheap" for layer in range(layers))

    def __call__(self, pack: Pack, temperature: float, sum_pi_squared: bool = False) -> tuple[Tensor, ...]:
        execution = replace(self._execution, sum_pi_squared=sum_pi_squared)
        for low_rank in self.low_ranks.values():
            low_rank.enabled = self.adapter is not None
        return self.model(pack, execution, self._rotary, temperature)

    def planner(self, batch: Batch, batching: Batching) -> MicroBatchPlanner:
        model = self.config.model
        return MicroBatchPlanner(
            batch, batching, self.config.ulysses, not model.use_remove_padding, model.share_prompts
        )

    @property
    def offloads_weights(self) -> bool:
        return self.config.fsdp.param_offload and not self.config.fsdp.offload_policy

    @property
    def offloads_state(self) -> bool:
        return self.config.fsdp.optimizer_offload and not self.config.fsdp.offload_policy

    def offload(self, *, keep_weights: bool = False, keep_state: bool = False) -> None:
        """Send to the host what the settings keep there between phases."""
        if self.offloads_state and not keep_state:
            self.state.offload()
        if self.offloads_weights and not keep_weights:
            self.weights.offload()

    def restore(self) -> None:
        """Bring back for good what the settings no longer keep on the host."""
        if not self.offloads_state:
            self.state.release()
        if not self.offloads_weights:
            self.weights.release()
