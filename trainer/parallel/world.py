"""This process among its peers: its device, its groups, and small exchanges between hosts."""

import os
import pickle
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer.parallel.collective_log import CollectiveLog
from trainer.system.network import route_to

T = TypeVar("T")


class World:
    """This rank's view of all the job's ranks, with the collectives that a step needs."""

    emulated = False

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.device = device
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        #: Carries tensors that live on the host.
        self.host_group = dist.new_group(backend="gloo", timeout=timeout)
        #: Running total of the time spent in this class's exchanges.
        self.waited = 0.0
        #: The collectives between devices. Those who start one add it.
        self.collectives = CollectiveLog(device, timed=not self.emulated)
        self._meshes: dict[tuple[int, ...], DeviceMesh] = {}

    def mesh(self, inner: int, *, with_outer: bool = False) -> DeviceMesh:
        """Groups of ``inner`` neighbouring ranks, along the last dimension. All ranks must ask together.

        A single group has no outer dimension, unless ``with_outer`` asks for one.
        """
        shape = (self.size // inner, inner) if with_outer or inner < self.size else (inner,)
        if shape not in self._meshes:
            names = ("outer", "inner")[-len(shape) :]
            self._meshes[shape] = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        return self._meshes[shape]

    def group(self, inner: int) -> dist.ProcessGroup:
        return self.mesh(inner).get_group("inner")

    def neighbours(self, inner: int) -> range:
        """The ranks of ``group(inner)``."""
        first = self.rank - self.rank % inner
        return range(first, first + inner)

    def sum(self, values: Tensor) -> Tensor:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Tensor) -> Tensor:
        return self._reduce(values, dist.ReduceOp.MAX)

    def any(self, flag: bool) -> bool:
        return bool(self.max(torch.tensor([int(flag)])))

    def barrier(self) -> None:
        self.any(False)

    def assemble(self, places: NDArray[np.int64], values: Tensor, count: int) -> Tensor:
        """A vector of ``count`` numbers, of which each rank knows those at its own ``places``."""
        whole = values.new_zeros(count)
        whole[places] = values
        return self.sum(whole)

    def exchange(self, outgoing: Mapping[int, T]) -> dict[int, T]:
        """Send an object to each of some ranks. Returns those sent here, by sender."""
        if self.size == 1:
            return dict(outgoing)
        parcels = [pickle.dumps(outgoing[rank]) if rank in outgoing else b"" for rank in range(self.size)]
        sent_sizes = [len(parcel) for parcel in parcels]
        sent = torch.from_numpy(np.frombuffer(b"".join(parcels), dtype=np.uint8).copy())
        sizes = torch.empty(self.size, dtype=torch.int64)
        with self._waiting():
            dist.all_to_all_single(sizes, torch.tensor(sent_sizes), group=self.host_group)
            received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
            dist.all_to_all_single(received, sent, sizes.tolist(), sent_sizes, group=self.host_group)
        pieces = enumerate(received.split(sizes.tolist()))
        return {rank: pickle.loads(piece.numpy().tobytes()) for rank, piece in pieces if len(piece)}

    def from_first(self, make: Callable[[], T]) -> T:
        """What ``make`` returns on rank 0, on every rank."""
        return self.exchange(dict.fromkeys(range(self.size), make()) if self.rank == 0 else {})[0]

    def all_gather(self, shard: Tensor, group: dist.ProcessGroup) -> Tensor:
        """Every rank's flat ``shard``, a row each."""
        whole = shard.new_empty(group.size() * len(shard))
        # Renamed after torch 2.11.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(whole, shard, group=group)
        return whole.view(group.size(), -1)

    def all_to_all(self, pieces: Tensor, group: dist.ProcessGroup) -> Tensor:
        """Row ``i`` goes to rank ``i`` of the group, and comes back as what that rank sent here."""
        received = torch.empty_like(pieces)
        dist.all_to_all_single(received, pieces, group=group)
        return received

    def merge(self, parts: Tensor, group: dist.ProcessGroup) -> None:
        """Fill in the cells of a matrix that other ranks of the group computed, and that are zero here."""
        dist.all_reduce(parts, group=group)

    def synchronize(self) -> None:
        """Wait for this rank's own device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _reduce(self, values: Tensor, op: "dist.ReduceOp.RedOpType") -> Tensor:
        if self.size == 1 or self.emulated:
            return values
        values = values.clone()
        with self._waiting():
            dist.all_reduce(values, op, group=self.host_group)
        return values

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.waited += time.perf_counter() - start


def start_process_group(device: torch.device, timeout: timedelta, nodes: int = 1) -> None:
    """Meet the other ranks: through a launcher's file, at ``MASTER_ADDR``, or not at all."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store: dist.Store | None = None
    if file := os.environ.get("TRAINER_STORE"):
        store = dist.FileStore(file, size)
    elif size == 1:
        store = dist.HashStore()
    elif nodes > 1:
        store = dist.PrefixStore("trainer", next(dist.rendezvous("env://", rank, size, timeout=timeout))[0])
        _choose_interface(store, on_master=rank < size // nodes, last=rank == size - 1)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _choose_interface(store: dist.Store, *, on_master: bool, last: bool) -> None:
    """Point gloo and vLLM at the interface that routes to the master, unless the user has chosen one.

    gloo would go by the host's name, which Debian resolves to a loopback address. For the same reason, the
    master's own ranks take the route to the last rank. NCCL avoids loopback by itself.
    """
    address, interface = route_to(store.get("last").decode() if on_master else os.environ["MASTER_ADDR"])
    if last:
        store.set("last", address)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("VLLM_HOST_IP", address)
