"""What one rank keeps in host memory, in bytes."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from trainer.specs.families import Dimensions, Shape
from tuner.estimate.memory.activations import block_memory
from tuner.estimate.memory.layout import FP32, Layout
from tuner.estimate.memory.micro_batch import MicroBatch


def offloaded(layout: Layout) -> float:
    """A model's lasting copies. Offload pins exact sizes, and keeps them while the model is on the GPU."""
    if not layout.fsdp.offload_policy:
        return layout.offloads_weights * layout.weight_bytes + layout.offloads_state * layout.optimizer_bytes
    weights = _total(_pinned_shards(layout, layout.stored_width)) if layout.on_gpu else layout.weight_bytes
    adapter = FP32 * layout.adapter_parameters / layout.shards * layout.on_gpu
    return weights + adapter + layout.optimizer_bytes


def pinned_pool(updates: Iterable[tuple[Layout, MicroBatch]]) -> int:
    """Offloaded gradients and activations. torch keeps freed blocks, and the updates reuse each other's."""
    pool: Counter[int] = Counter()
    for layout, batch in updates:
        blocks: Counter[int] = Counter()
        if layout.fsdp.offload_policy and layout.lora:
            each = FP32 * layout.lora.parameters // (2 * layout.lora.modules * layout.shards)
            blocks[_rounded(each)] = 2 * layout.lora.modules
        elif layout.fsdp.offload_policy:
            blocks = _pinned_shards(layout, FP32)
        if layout.offloads_activations:
            block = block_memory(layout, batch)
            for index in range(layout.shape.layers - 1):
                blocks.update(map(_rounded, block.saved(index)))
        pool |= blocks
    return _total(pool)


def _pinned_shards(layout: Layout, width: int) -> Counter[int]:
    """The blocks that hold a shard of each matrix. Vectors are too small to count."""
    blocks: Counter[int] = Counter()
    for (rows, *others), count in _matrices(layout.shape).items():
        blocks[_rounded(width * math.ceil(rows / layout.shards) * math.prod(others))] += count
    if not layout.head_chunk and not layout.shape.tied:  # a scalar head takes the second table's place
        blocks[_rounded(width * math.ceil(layout.shape.vocab / layout.shards) * layout.shape.hidden)] -= 1
    return blocks


@lru_cache(maxsize=64)
def _matrices(shape: Shape) -> Counter[Dimensions]:
    return Counter(size for _, size in shape.tensors() if len(size) > 1)


def _rounded(size: int) -> int:
    """torch's pool of pinned memory hands out powers of two."""
    return 1 << (size - 1).bit_length()


def _total(blocks: Counter[int]) -> int:
    return sum(size * count for size, count in blocks.items())
