"""Shut a vLLM engine down so that the same process can build another.

Dropping an engine is not enough. vLLM 0.26 then never shuts it down, and the pools of its sleep mode keep
the weights. vLLM's own shutdown also destroys the default process group, which is the trainer's.
"""

from typing import Any
from unittest.mock import patch

import torch
from vllm import LLM
from vllm.distributed import parallel_state
from vllm.platforms import current_platform

#: The memory pools of earlier engines. They were asleep, so these hold only addresses and no GPU memory.
_retired_pools: list[Any] = []


def shut_down(llm: LLM) -> None:
    """Shut a sleeping engine down, and keep the process groups. Its memory is free once it is collected."""
    if current_platform.is_cuda():
        _retire_pools()
        # torch cannot capture into a pool whose graphs are all gone, so the next engine gets a new one.
        type(current_platform)._global_graph_pool = None
        torch._C._cuda_clearCublasWorkspaces()  # each capture's stream has one
    with patch("vllm.v1.engine.core.cleanup_dist_env_and_memory"):
        llm.llm_engine.engine_core.shutdown()


def drop_other_groups(ranks: int) -> None:
    """Destroy an earlier engine's process groups, unless the next has as many ranks and can use them."""
    if parallel_state.model_parallel_is_initialized() and parallel_state.get_tp_group().world_size != ranks:
        parallel_state.destroy_model_parallel()


def _retire_pools() -> None:
    """Make vLLM's allocator forget its pools. To free them would unmap their memory a second time."""
    from vllm.device_allocator.cumem import CuMemAllocator

    allocator = CuMemAllocator.get_instance()
    _retired_pools.extend(allocator.allocator_and_pools.values())
    allocator.allocator_and_pools.clear()
    allocator.pointer_to_data.clear()
