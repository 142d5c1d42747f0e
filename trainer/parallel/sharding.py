"""FSDP2 over a decoder, and the way back from its shards to whole tensors."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from trainer.config.schema import Fsdp
from trainer.parallel.traffic import Collective
from trainer.parallel.unit_collectives import UnitCollectives
from trainer.parallel.world import World


def shard_count(settings: Fsdp, world: World) -> int:
    return settings.fsdp_size if 0 < settings.fsdp_size < world.size else world.size


def adds_up_on_gpu(settings: Fsdp) -> bool:
    """Whether offloaded gradients stay on the GPU until a mini-batch ends.

    FSDP2 can keep them there only on a mesh with replicas, and one replica is enough. On such a mesh it
    always holds them until the end of a backward pass.
    """
    return settings.offload_policy and not settings.accumulate_on_host


def shard(
    model: nn.Module, unit_names: Sequence[str], settings: Fsdp, world: World, dtype: torch.dtype
) -> list[FSDPModule]:
    """Shard a model on the meta device. Returns its units in the order that they run, the root first."""
    pinned = world.device.type == "cuda"
    options: dict[str, Any] = {
        "mesh": world.mesh(shard_count(settings, world), with_outer=adds_up_on_gpu(settings)),
        "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=pinned) if settings.offload_policy else OffloadPolicy(),
    }
    modules = [model.get_submodule(name) for name in unit_names]
    for module in modules:
        fully_shard(module, reshard_after_forward=True, **options)
    fully_shard(model, reshard_after_forward=False, **options)
    units = cast(list[FSDPModule], [model, *modules])
    for unit in units if world.size > 1 else ():
        cast(Any, unit).collectives = UnitCollectives(unit, options["mesh"], world, root=unit is units[0])
    return units


def schedule(units: list[FSDPModule], settings: Fsdp, *, training: bool) -> None:
    """Say when each unit is gathered and let go, in the pass to come."""
    for unit in units:
        if collectives := getattr(unit, "collectives", None):
            collectives.settings, collectives.training = settings, training
    for unit in units[1:]:
        needed_at_once = training and unit is units[-1]
        unit.set_reshard_after_forward(settings.reshard_after_forward and not needed_at_once, recurse=False)
        # FSDP2 prefetches in backward unless given a list, and a unit that prefetches itself does nothing.
        unit.set_modules_to_backward_prefetch([] if settings.backward_prefetch else [unit])
    for unit, following in pairwise(units):
        unit.set_modules_to_forward_prefetch([following] if settings.forward_prefetch else [])


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, as a view."""
    return cast(DTensor, tensor)._local_tensor.detach()


def rows_per_rank(tensor: Tensor) -> int:
    return math.ceil(len(tensor) / cast(DTensor, tensor).device_mesh.size(-1))


def first_row(tensor: Tensor) -> int:
    return min(len(tensor), cast(DTensor, tensor).device_mesh.get_local_rank("inner") * rows_per_rank(tensor))


def whole_tensors(
    model: nn.Module, world: World, dtype: torch.dtype, bucket_bytes: int
) -> Iterator[tuple[str, Tensor]]:
    """Every parameter in full on the device, gathered a bucket at a time. All ranks must iterate."""
    bucket: dict[str, Tensor] = {}
    filled = 0
    for name, parameter in model.named_parameters():
        size = parameter.numel() * dtype.itemsize
        if bucket and filled + size > bucket_bytes:
            yield from _gather(bucket, world, dtype)
            bucket, filled = {}, 0
        bucket[name] = parameter
        filled += size
    yield from _gather(bucket, world, dtype)


def _gather(bucket: dict[str, Tensor], world: World, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    sizes = [rows_per_rank(each) * each.shape[1:].numel() for each in bucket.values()]
    flat = torch.empty(sum(sizes), dtype=dtype, device=world.device)
    for place, parameter in zip(flat.split(sizes), bucket.values(), strict=True):
        rows = local(parameter).flatten().to(world.device, non_blocking=True)
        place[: len(rows)] = rows
    group = cast(DTensor, next(iter(bucket.values()))).device_mesh.get_group("inner")
    gathered = flat[None]
    if (ranks := group.size()) > 1:
        with world.collectives.blocking(Collective("weight_sync", "all_gather", ranks), ranks * flat.nbytes):
            gathered = world.all_gather(flat, group)
    for (name, parameter), pieces in zip(bucket.items(), gathered.split(sizes, dim=1), strict=True):
        yield name, pieces.flatten()[: parameter.numel()].view(parameter.shape)
