"""FSDP2's collectives, through its hooks: logged on real ranks, and mirrored under emulation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from trainer.config.schema import Fsdp
from trainer.parallel.emulation import mirror_all_gather, mirror_reduce_scatter
from trainer.parallel.traffic import Collective, CollectiveKind, Direction, Period
from trainer.parallel.world import World

#: The methods of FSDP2's parameter group in which compute waits for a collective. They have no public hook.
_WAITING_METHODS = ("wait_for_unshard", "post_backward", "finalize_backward")


@dataclass
class _Hook:
    """The form in which FSDP2 takes a custom collective."""

    run: Callable[..., None]
    allocate: Callable[..., Tensor]

    def __call__(self, **arguments: Any) -> None:
        self.run(**arguments)


class UnitCollectives:
    """The all-gather, the reduce-scatter and the all-reduce of one FSDP2 unit."""

    def __init__(self, unit: FSDPModule, mesh: DeviceMesh, world: World, *, root: bool) -> None:
        self._log, self._root = world.collectives, root
        self._shards, self._replicas = mesh.size(-1), mesh.size() // mesh.size(-1)
        self._gather: Callable[..., Any] = mirror_all_gather if world.emulated else DefaultAllGather()
        self._scatter: Callable[..., Any] = (
            mirror_reduce_scatter if world.emulated else DefaultReduceScatter()
        )
        #: The settings and the kind of the pass that is running.
        self.settings, self.training = Fsdp(), False
        self._gradient_ready: Any = None
        unit.set_custom_all_gather(cast(Any, _Hook(self._all_gather, _allocate)))
        unit.set_custom_reduce_scatter(cast(Any, _Hook(self._reduce_scatter, self._allocate_gradient)))
        if self._replicas > 1:
            unit.set_all_reduce_hook(self._all_reduced)
        if self._log.timed and (group := unit._get_fsdp_state()._fsdp_param_group):
            for name in _WAITING_METHODS:
                setattr(group, name, self._log.pause()(getattr(group, name)))

    def _all_gather(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        start, settings = self._log.now(), self.settings
        self._gather(output_tensor, input_tensor, group)
        # The host runs ahead of the GPU, so in forward it asks for the next layer early with no prefetch too.
        # In backward that request would queue behind the reduce-scatter, which waits for the layer.
        overlaps: Direction | None = "forward"
        if torch._C._current_graph_task_id() != -1:
            overlaps = "backward" if settings.backward_prefetch else None
        repeats = settings.reshard_after_forward and (self.training or not self._root)
        self._log.ran_since(start, self._collective("all_gather", overlaps, repeats), output_tensor.nbytes)

    def _allocate_gradient(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._shards == 1:  # there is no reduce-scatter, and the last of these comes right before the sum
            self._gradient_ready = self._log.now()
        return _allocate(size, dtype=dtype, device=device)

    def _reduce_scatter(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, **_: Any
    ) -> None:
        start, repeats = self._log.now(), not self.settings.use_no_sync_for_gradient_accumulation
        self._scatter(output_tensor, input_tensor, group, op)
        collective = self._collective("reduce_scatter", "backward", repeats)
        self._log.ran_since(start, collective, input_tensor.nbytes)
        if self._replicas > 1:
            self._gradient_ready = self._log.now()

    def _all_reduced(self, gradient: Tensor) -> None:
        """FSDP2 calls this after it has summed the replicas' gradients, on the stream that did."""
        settings = self.settings
        on_host = settings.offload_policy and settings.accumulate_on_host
        repeats = on_host and not settings.use_no_sync_for_gradient_accumulation
        collective = self._collective("all_reduce", "backward", repeats)
        self._log.ran_since(self._gradient_ready, collective, gradient.nbytes)

    def _collective(self, kind: CollectiveKind, overlaps: Direction | None, repeats: bool) -> Collective:
        """The root's collectives come before and after all of a micro-batch's work, so nothing hides them."""
        ranks, stride = (self._replicas, self._shards) if kind == "all_reduce" else (self._shards, 1)
        period: Period = "micro_batch" if repeats else "mini_batch"
        return Collective("fsdp", kind, ranks, stride, None if self._root else overlaps, period)


def _allocate(size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(*size, dtype=dtype, device=device)
