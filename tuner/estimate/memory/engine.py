"""What the rollout engine holds while it takes weights, while it generates, and asleep. In bytes."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

from trainer.config.keys import ENGINE_ARGUMENTS
from trainer.config.roles import engine_ranks, engine_spec, round_size
from trainer.config.schema import Config
from trainer.pretrained.adapter import MERGED_AT_ONCE
from trainer.rollout.settings import temperature_of
from trainer.units import GIB
from tuner.estimate.memory.layout import FP32, Layout
from tuner.estimate.memory.passes import Moment

#: Bytes for each logit in a sampler without fused kernels: itself, and four tensors in fp32.
SAMPLING = 2 + 4 * FP32
#: What top-k or top-p adds: sorted values and int64 ranks, each with the sort's spare buffer.
SORTING = 2 * (FP32 + 8)
BLOCK_TOKENS = 16  # an engine hands out its cache in blocks, and keeps one back


class EngineMemory:
    """The memory of one rank's rollout engine, and the size of its KV cache."""

    def __init__(self, config: Config, actor: Layout, gpu_gib: float) -> None:
        self._config, self._actor, self._gpu = config, actor, gpu_gib * GIB
        self._rollout = rollout = config.actor_rollout_ref.rollout
        self._spec = engine_spec(config)
        self._ranks = ranks = engine_ranks(config)
        shape = actor.shape
        self._weights = actor.width * actor.parameters / ranks
        if self.claims_gpu_fraction:
            self._weights += self._spec.kept_logit_bytes * rollout.max_num_seqs * shape.vocab
        self._token = shape.kv_bytes_per_token(actor.width, ranks)
        requests = max(config.data.train_batch_size, round_size(config)) * rollout.n
        self.sequences = min(rollout.max_num_seqs, math.ceil(requests * ranks / config.world_size))

    @property
    def claims_gpu_fraction(self) -> bool:
        """Whether the cache is sized by ``gpu_memory_utilization``, not by what is generated."""
        return self._spec.preallocates and self._actor.on_gpu

    @property
    def asleep(self) -> float:
        """What the engine keeps while the other phases run."""
        if self.claims_gpu_fraction:
            return self._spec.buffer_bytes + self._graphs
        return self._weights + self._cache if self._spec.preallocates else 0.0  # it cannot sleep on a CPU

    @property
    def cache_tokens(self) -> int:
        return max(0, int(self._cache / self._token))

    def problem(self) -> str | None:
        """Why the engine could not start, if its cache would not hold one full sequence."""
        longest = self._config.max_sequence_length
        if not self.claims_gpu_fraction or self.cache_tokens >= longest + 2 * BLOCK_TOKENS:
            return None
        fraction = self._rollout.gpu_memory_utilization
        required = fraction * self._gpu - self._cache + self._token * (longest + 2 * BLOCK_TOKENS)
        return (
            f"actor_rollout_ref.rollout.gpu_memory_utilization={fraction:g} gives {self._spec.title} "
            f"{fraction * self._gpu / GIB:.1f} GiB, and it needs an estimated {required / GIB:.1f} for "
            f"its weights, its working memory and one sequence of {longest} tokens."
        )

    def loading(self) -> Moment:
        """The peak while the engine takes the actor's weights."""
        woken = self._weights if self.claims_gpu_fraction or not self._spec.preallocates else 0.0
        limit = self._rollout.checkpoint_engine.update_weights_bucket_megabytes << 20
        copies = self._spec.copies_of_a_tensor * self._actor.width * self._actor.shape.embedding_parameters
        if self.claims_gpu_fraction and not self._actor.shape.fast:
            # Reloading collects a module's weights, such as all experts, and builds its shard anew.
            layer = self._actor.width * self._actor.shape.layer_parameters
            copies += layer + layer // self._ranks
        gathered = _gathering(self._actor, limit) + _merging(self._actor) + copies
        return Moment("the weight sync", gathered=gathered, engine=woken)

    def generating(self) -> Moment:
        """The peak while the engine generates."""
        config, rollout, shape = self._config, self._rollout, self._actor.shape
        cuts = rollout.do_sample and (rollout.top_k > 0 or rollout.top_p < 1)
        if self.claims_gpu_fraction:
            # Validation can reach the engine's limits even where a training batch cannot.
            work = self._working_at_limits(copies_logits=cuts or temperature_of(rollout) != 1)
            return Moment("generation", activations=work, engine=self._weights + max(0.0, self._cache))
        tokens = min(rollout.max_num_batched_tokens, self.sequences * config.data.max_prompt_length)
        work = self._working(tokens, self.sequences, SAMPLING + SORTING * cuts)
        if self._spec.preallocates:  # on a CPU it never sleeps, so there is nothing to wake
            return Moment("generation", activations=work)
        # transformers copies one layer's keys and values for every query head.
        work += self._cache / shape.layers * shape.heads / shape.kv_heads
        return Moment("generation", activations=work, engine=self._weights + self._cache)

    @property
    def _graphs(self) -> float:
        if self._rollout.enforce_eager:
            return 0.0
        logits = self._rollout.max_num_seqs * self._actor.shape.vocab
        return self._spec.graph_bytes + self._spec.graph_logit_bytes * logits

    @property
    def _cache(self) -> float:
        """The engine's fraction of the GPU, less its weights and what any profiling run needed."""
        rollout = self._rollout
        if not self.claims_gpu_fraction:
            return self.sequences * self._config.max_sequence_length * self._token
        if fixed := self._argument(self._spec.cache_bytes_argument):
            return float(fixed)
        cache = rollout.gpu_memory_utilization * self._gpu - self._weights
        if self._spec.profiles_memory:
            cache -= self._working_at_limits(copies_logits=False) + self._graphs
        return min(cache, (self._argument(self._spec.cache_tokens_argument) or math.inf) * self._token)

    def _argument(self, name: str | None) -> int | None:
        """The number that the job passes to the engine under this name."""
        value = self._config.value(ENGINE_ARGUMENTS[self._rollout.name]).get(name) if name else None
        return value if isinstance(value, int) else None

    def _working_at_limits(self, *, copies_logits: bool) -> float:
        per_logit = self._actor.width + max(self._spec.sampled_logit_bytes, FP32 * copies_logits)
        return self._working(self._rollout.max_num_batched_tokens, self._rollout.max_num_seqs, per_logit)

    def _working(self, tokens: int, sequences: int, per_logit: int) -> float:
        """One step of the engine: an MLP over its tokens, then a token sampled for each sequence."""
        shape, width = self._actor.shape, self._actor.width
        mlp = width * tokens * (4 * shape.hidden + 3 * shape.intermediate / self._ranks)
        return max(mlp, width * tokens * shape.hidden + sequences * shape.vocab * per_logit)


def _merging(actor: Layout) -> int:
    """Merging an adapter copies one weight, and rounding takes fp32 values and noise for some rows."""
    size = actor.lora.largest if actor.lora else 0
    return actor.width * size + 2 * FP32 * min(size, MERGED_AT_ONCE) * (actor.width < FP32)


@lru_cache(maxsize=1024)
def _gathering(actor: Layout, limit: int) -> float:
    """The most that the weight sync holds: a bucket, and the tensor that the engine took last."""
    peak = taken = 0.0
    for bucket in _buckets(actor, limit):
        whole = sum(bucket)
        buffers = whole * (1 + (actor.shards > 1) / actor.shards)
        if actor.fsdp.offload_policy and actor.on_gpu:
            buffers += max(bucket) * actor.stored_width / actor.width / actor.shards
        if actor.shards == 1 or len(bucket) == 1:  # its tensors are views, which keep all of it
            peak, taken = max(peak, buffers + taken), whole
        else:
            peak, taken = max(peak, buffers + max(map(sum, pairwise([taken, *bucket])))), bucket[-1]
    # Stacked experts are copied apart, into the layout of the model's files.
    stacks = [math.prod(size) for _, size in actor.shape.tensors() if len(size) > 2]
    return peak + actor.width * max(stacks, default=0)


def _buckets(actor: Layout, limit: int) -> Iterator[list[int]]:
    """The bytes of the tensors in each bucket."""
    bucket: list[int] = []
    for _, dimensions in actor.shape.tensors():
        size = actor.width * math.prod(dimensions)
        if bucket and sum(bucket) + size > limit:
            yield bucket
            bucket = []
        bucket.append(size)
    yield bucket
