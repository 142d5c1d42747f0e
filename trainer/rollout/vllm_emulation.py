"""Rank 0 of a tensor-parallel vLLM engine, alone. It holds and computes its true slice of the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.platforms import current_platform


class MirrorCommunicator(CudaCommunicator):  # type: ignore[misc]
    """Collectives that take every peer to hold this rank's values, and allocate what the real ones do.

    vLLM captures CUDA graphs only with a ``CudaCommunicator``, so this is one, without any of its backends.
    """

    ca_comm = fi_pcie_ipc_ar_comm = None  # which the capture asks for

    def __init__(self, **arguments: Any) -> None:
        DeviceCommunicatorBase.__init__(self, **arguments)

    def all_reduce(self, input_: Tensor) -> Tensor:
        return input_.clone()

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return torch.cat(input_.expand(self.world_size, *input_.shape).contiguous().unbind(), dim)

    def destroy(self) -> None:
        pass


@contextmanager
def mirrored_peers() -> Iterator[None]:
    """An engine that is started in this block waits for no other rank."""
    communicator = f"{__name__}.{MirrorCommunicator.__name__}"
    with (
        patch.object(type(current_platform), "get_device_communicator_cls", lambda _: communicator),
        # The queue would wait for its readers. Only executors with worker processes use it.
        patch.object(MessageQueue, "create_from_process_group", lambda *_, **__: None),
    ):
        yield
