"""What the rollout engine holds while it takes weights, while it generates, and asleep. In bytes."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from trainer.config.schema import Config
from trainer.units import GIB
from tuner.estimate.allowances import CUDA_GRAPHS, ENGINE_BUFFERS
from tuner.estimate.layout import FP32, Layout
from tuner.estimate.passes import Moment

#: Bytes for each logit while sampling: itself, and in fp32 a copy, log-probs, probabilities and noise.
SAMPLING = 2 + 4 * FP32
#: What top-k or top-p adds: sorted values and int64 ranks, each with the sort's spare buffer.
SORTING = 2 * (FP32 + 8)
BLOCK_TOKENS = 16  # vLLM hands out its cache in blocks, and keeps one back


class Engine:
    def __init__(self, config: Config, actor: Layout, card_gib: float) -> None:
        self._config, self._actor, self._card = config, actor, card_gib * GIB
        self._rollout = rollout = config.actor_rollout_ref.rollout
        self._is_vllm = rollout.name == "vllm"
        self._ranks = ranks = rollout.tensor_model_parallel_size if self._is_vllm else 1
        shape = actor.shape
        self._weights = actor.width * actor.parameters / ranks
        self._token = 2 * actor.width * shape.layers * math.ceil(shape.kv_heads / ranks) * shape.head_dim
        requests = config.data.train_batch_size * rollout.n
        self.sequences = min(rollout.max_num_seqs, math.ceil(requests * ranks / config.world_size))

    @property
    def has_share(self) -> bool:
        """Whether the cache is sized by ``gpu_memory_utilization``, not by what is generated."""
        return self._is_vllm and self._actor.on_gpu

    @property
    def asleep(self) -> float:
        if self.has_share:
            return ENGINE_BUFFERS + self._graphs
        return self._weights + self._cache if self._is_vllm else 0.0  # vLLM cannot sleep on a CPU

    @property
    def cache_tokens(self) -> int:
        return max(0, int(self._cache / self._token))

    def problem(self) -> str | None:
        longest = self._config.max_sequence_length
        if not self.has_share or self.cache_tokens >= longest + 2 * BLOCK_TOKENS:
            return None
        share = self._rollout.gpu_memory_utilization
        need = share * self._card - self._cache + self._token * (longest + 2 * BLOCK_TOKENS)
        return (
            f"actor_rollout_ref.rollout.gpu_memory_utilization={share:g} gives vLLM "
            f"{share * self._card / GIB:.1f} GiB, and it needs an estimated {need / GIB:.1f} for "
            f"its weights, its working memory and one sequence of {longest} tokens."
        )

    def loading(self) -> Moment:
        woken = self._weights if self.has_share or not self._is_vllm else 0.0
        limit = self._rollout.checkpoint_engine.update_weights_bucket_megabytes << 20
        return Moment("the weight sync", gathered=_gathering(self._actor, limit), engine=woken)

    def generating(self) -> Moment:
        config, rollout, shape = self._config, self._rollout, self._actor.shape
        tokens = min(rollout.max_num_batched_tokens, self.sequences * config.data.max_prompt_length)
        cuts = rollout.do_sample and (rollout.top_k > 0 or rollout.top_p < 1)
        work = self._working(tokens, self.sequences, SAMPLING + SORTING * cuts)
        if not self._is_vllm:  # transformers copies one layer's keys and values for every query head
            work += self._cache / shape.layers * shape.heads / shape.kv_heads
        woken = self._weights + max(0.0, self._cache) if self.has_share or not self._is_vllm else 0.0
        return Moment("generation", activations=work, engine=woken)

    @property
    def _graphs(self) -> float:
        return 0.0 if self._rollout.enforce_eager else CUDA_GRAPHS

    @property
    def _cache(self) -> float:
        """vLLM gives the cache its share of the card, less what a trial run at its limits needed."""
        rollout = self._rollout
        if not self.has_share:
            return self.sequences * self._config.max_sequence_length * self._token
        if isinstance(fixed := rollout.engine_kwargs.vllm.get("kv_cache_memory_bytes"), int) and fixed:
            return float(fixed)
        profiled = self._working(rollout.max_num_batched_tokens, rollout.max_num_seqs, SAMPLING + SORTING)
        return rollout.gpu_memory_utilization * self._card - self._weights - profiled - self._graphs

    def _working(self, tokens: int, sequences: int, per_logit: int) -> float:
        """One step of the engine: an MLP over its tokens, then a token sampled for each sequence."""
        shape, width = self._actor.shape, self._actor.width
        mlp = width * tokens * (4 * shape.hidden + 3 * shape.intermediate / self._ranks)
        return max(mlp, width * tokens * shape.hidden + sequences * shape.vocab * per_logit)


@lru_cache(maxsize=1024)
def _gathering(actor: Layout, limit: int) -> float:
    """The most that the weight sync holds: a bucket, and the tensor that the engine took last."""
    peak = taken = 0.0
    for bucket in _buckets(actor, limit):
        whole = sum(bucket)
        buffers = whole * (1 + (actor.shards > 1) / actor.shards)
        if actor.fsdp.offload_policy and actor.on_gpu:
            buffers += max(bucket) * FP32 / actor.width / actor.shards
        if actor.shards == 1 or len(bucket) == 1:  # its tensors are views, which keep all of it
            peak, taken = max(peak, buffers + taken), whole
        else:
            peak, taken = max(peak, buffers + max(map(sum, pairwise([taken, *bucket])))), bucket[-1]
    return peak


def _buckets(actor: Layout, limit: int) -> Iterator[list[int]]:
    """The sizes of the tensors in each bucket, biases aside."""
    shape = actor.shape
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    layer = [1, queries, keys, keys, queries, 1, *[shape.intermediate] * 3]
    bucket: list[int] = []
    for rows in [shape.vocab, *layer * shape.layers, 1, *[shape.vocab] * actor.own_head]:
        size = actor.width * rows * shape.hidden
        if bucket and sum(bucket) + size > limit:
            yield bucket
            bucket = []
        bucket.append(size)
    yield bucket
