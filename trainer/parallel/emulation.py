"""Rank 0 of N, alone. Shards and buffers have their true sizes, and every peer mirrors this rank.

Collectives write copies of real values: uninitialised memory gives NaN, and zeros run faster.
"""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from trainer.parallel.world import World

T = TypeVar("T")


class EmulatedWorld(World):
    """Rank 0 of a job, running alone. Its peers are taken to hold the same values as it does."""

    emulated = True

    def __init__(self, device: torch.device, timeout: timedelta, size: int) -> None:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the backend)

        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=size)
        _accommodate_vllm()
        super().__init__(device, timeout)

    def sum(self, values: Tensor) -> Tensor:
        return values * self.size

    def assemble(self, places: NDArray[np.int64], values: Tensor, count: int) -> Tensor:
        whole = torch.from_numpy(np.resize(values.numpy(), count))
        whole[places] = values
        return whole

    def exchange(self, outgoing: Mapping[int, T]) -> dict[int, T]:
        return dict(outgoing)

    def all_gather(self, shard: Tensor, group: dist.ProcessGroup) -> Tensor:
        return shard.repeat(group.size(), 1)

    def all_to_all(self, pieces: Tensor, group: dist.ProcessGroup) -> Tensor:
        return pieces.clone()

    def merge(self, parts: Tensor, group: dist.ProcessGroup) -> None:
        """What the peers would have computed is the mean of what this rank did, in each row."""
        mean = parts.sum(dim=1, keepdim=True) / parts.count_nonzero(dim=1)[:, None].clamp(min=1)
        parts += (parts == 0) * mean


def _accommodate_vllm() -> None:
    """vLLM asks for gloo groups of all ranks, and has each rank in turn broadcast an object."""
    new_group = dist.new_group
    sent: list[Any] = []

    def fake_group(ranks: Any = None, **options: Any) -> Any:
        options["backend"] = "fake"
        return new_group(ranks, **options)

    def mirror_objects(objects: list[Any], src: int = 0, **_: Any) -> None:
        # The fake backend would unpickle uninitialised memory, of an uninitialised size.
        if src == 0:
            sent[:] = objects
        objects[:] = sent

    dist.new_group, dist.broadcast_object_list = fake_group, mirror_objects  # type: ignore[assignment]


def mirror_all_gather(output: Tensor, shard: Tensor, group: dist.ProcessGroup) -> None:
    """FSDP2's all-gather under emulation: every peer's shard is a copy of this rank's."""
    # FSDP2 gathers in place, so the first row is the shard itself. One copy keeps the host's time flat.
    output.view(group.size(), -1)[1:] = shard


def mirror_reduce_scatter(output: Tensor, whole: Tensor, group: dist.ProcessGroup, op: Any) -> None:
    """FSDP2's reduce-scatter under emulation, which leaves this rank's own gradient."""
    output.copy_(whole.view(group.size(), -1)[0])
