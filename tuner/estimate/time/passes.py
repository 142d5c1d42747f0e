"""The work of running a model over the batch, forward only or as an update."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from trainer.config.roles import RoleConfig, previews_mini_batches
from trainer.config.schema import Config
from trainer.parallel.traffic import Collective, CollectiveKind, Direction, Period, Traffic
from trainer.pretrained.adapter import AdapterSize
from trainer.specs.phases import UPDATES, Phase
from tuner.estimate.memory.layout import FP32, Layout
from tuner.estimate.time.communication import Cover, communication_time
from tuner.estimate.time.rates import KERNEL, PYTHON_CALL, Rates
from tuner.estimate.time.tokens import PassSize
from tuner.estimate.time.work import PhaseTime, Work

#: Operations in a layer's forward pass: seven projections, two norms, rotary, attention, SwiGLU and two sums.
LAYER_OPERATIONS = 14
#: What FSDP2 adds for each layer and direction: a cast, a copy in and a copy out for each of its tensors.
SHARDING_OPERATIONS = 3 * 9
#: What a LoRA module adds: two thin products and a scaling.
ADAPTER_OPERATIONS = 3
#: For a chunk of logits: the product, the softmax, the gather and the entropy.
CHUNK_OPERATIONS = 4
#: The calls of PyTorch that the trainer makes for each of those, with the views and hooks around it.
CALLS_PER_OPERATION = 5
#: Numbers in fp32 that AdamW reads and writes for each weight, with the gradient's norm.
OPTIMIZER_ACCESSES = 8
#: How many more times unfused kernels read and write the same activations, in fp32 and op by op.
UNFUSED = 3


@dataclass(frozen=True)
class PassWork:
    """Counts one pass on one rank."""

    config: Config
    phase: str
    role: RoleConfig
    layout: Layout
    size: PassSize

    def time(self, rates: Rates) -> PhaseTime:
        """The pass's estimated time, without moving its model between phases."""
        to_host, from_host = self._streamed_bytes()
        work = Work(
            self._flop(),
            self._memory_bytes(),
            self.size.micro_batches,
            to_host,
            from_host,
            tuple(self._traffic()),
        )
        device = work.flop / rates.flops + work.memory_bytes / rates.memory
        # The host runs ahead of a GPU, so its Python costs time only in micro-batches too small to hide it.
        python = self._host_seconds - device * self.layout.on_gpu
        overhead = self._operations * KERNEL + max(0.0, python)
        communication = communication_time(work.traffic, self.config, rates, self.cover(device + overhead))
        streaming = self._streaming_seconds(rates, device)
        return PhaseTime.of(work, rates, communication, overhead=overhead, streaming=streaming)

    def cover(self, seconds: float) -> Cover:
        """Divide the pass's compute time between its directions."""
        forward = seconds * self._forwards / self._runs
        # With no prefetch, a layer is asked for early only as far as the host is ahead of the GPU.
        behind = 0 if self.role.fsdp.forward_prefetch else self._host_seconds / self._runs
        directions: dict[Direction, float] = {
            "forward": max(0.0, forward - behind),
            "backward": seconds - forward,
        }
        return Cover(directions, self.size.micro_batches, self.size.mini_batches, self.layout.shape.layers)

    @cached_property
    def _updates(self) -> bool:
        return self.phase in UPDATES

    @cached_property
    def _trained(self) -> float:
        """The weights that get a gradient in this pass."""
        return self.layout.trained_parameters * self._updates

    @cached_property
    def _forwards(self) -> int:
        return 1 + (self.phase == Phase.UPDATE_ACTOR and previews_mini_batches(self.config))

    @cached_property
    def _recomputed(self) -> float:
        """The fraction of the layers that the backward pass runs forward again."""
        return (self.layout.checkpointed or 0) / self.layout.shape.layers * self._updates

    @cached_property
    def _backward(self) -> float:
        """The backward pass's products in forward passes: one for the inputs, one for trained weights."""
        return self._updates + min(1.0, self._trained / self.layout.parameters)

    @cached_property
    def _runs(self) -> float:
        return self._forwards + self._recomputed + self._backward

    @cached_property
    def _adapter(self) -> AdapterSize | None:
        """The LoRA adapter that this pass runs. The reference model's pass has it switched off."""
        return self.layout.lora if self.layout.trained else None

    @cached_property
    def _adapter_runs(self) -> float:
        """How often the adapter goes over its modules' inputs and outputs. A backward pass does so twice."""
        return self._forwards + self._recomputed + 2 * self._updates

    @cached_property
    def _chunks(self) -> float:
        chunk, size = self.layout.head_chunk, self.size
        return size.micro_batches * math.ceil(size.outputs / size.micro_batches / chunk) if chunk else 0.0

    @cached_property
    def _operations(self) -> float:
        layer = LAYER_OPERATIONS * self._runs + SHARDING_OPERATIONS * (self._forwards + self._updates)
        if self._adapter:
            layer += (
                ADAPTER_OPERATIONS * self._adapter.modules / self.layout.shape.layers * self._adapter_runs
            )
        head = CHUNK_OPERATIONS * self._chunks * (self._forwards + 2 * self._updates)
        return self.size.micro_batches * self.layout.shape.layers * layer + head

    @cached_property
    def _host_seconds(self) -> float:
        """How long the host takes to start all the pass's operations."""
        return self._operations * CALLS_PER_OPERATION * PYTHON_CALL

    @cached_property
    def _gathers(self) -> dict[Direction, float]:
        """How often the whole model is gathered."""
        if not self.role.fsdp.reshard_after_forward:
            return {"forward": self.size.mini_batches * self._forwards}
        count = self.size.micro_batches
        return {"forward": count * self._forwards, "backward": count * self._updates}

    @cached_property
    def _reductions(self) -> float:
        deferred = self.role.fsdp.use_no_sync_for_gradient_accumulation
        return self.size.mini_batches if deferred else self.size.micro_batches

    @cached_property
    def _deliveries(self) -> float:
        """How often a finished gradient is summed over the replicas, and under offload goes to the host."""
        fsdp = self.role.fsdp
        return self._reductions if fsdp.offload_policy and fsdp.accumulate_on_host else self.size.mini_batches

    def _flop(self) -> float:
        shape, size = self.layout.shape, self.size
        per_token = shape.flops_per_token(language_head=False)
        # In our last layer, a token that predicts nothing only supplies its query, key and value.
        projections = 2 * shape.hidden * (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        skipped = max(0.0, size.tokens - size.outputs) * (per_token / shape.layers - projections) * shape.fast
        # Recomputation stops before a layer's last product, whose result the backward pass does not need.
        spared = self._recomputed * size.tokens * shape.layers * 2 * shape.hidden * shape.intermediate
        layers = (size.tokens * per_token - skipped) * self._runs - spared
        # Attention's backward pass computes its scores again, beside four products for the gradients.
        attention = size.attention_flop * (self._forwards + self._recomputed + 2.5 * self._updates)
        # The head keeps no logits, so its backward pass computes them again.
        head = (
            2 * size.outputs * shape.embedding_parameters * (self._forwards + self._updates + self._backward)
        )
        return layers + attention + head * (self.layout.head_chunk > 0)

    def _memory_bytes(self) -> float:
        layout, size, width = self.layout, self.size, self.layout.width
        tokens = size.tokens / size.micro_batches
        weights = width * layout.shape.active_parameters(False, tokens) * size.micro_batches * self._runs
        # A gather casts the shard and copies the result out. A reduction copies in, in fp32, and adds up.
        gather = layout.weight_bytes + 2 * width * layout.parameters
        gradients = self._trained * (
            size.micro_batches * (width + FP32)
            + self._reductions * FP32 * (1 + 3 / layout.shards)
            + (size.micro_batches - self._reductions) * FP32
        )
        cheap = (layout.checkpointed is not None) * (self._updates - self._recomputed) / 2
        activations = (
            2 * self._activation_bytes() * (self._runs + cheap) * (1 if layout.fused_ops else UNFUSED)
        )
        if self._adapter:  # its products are so thin that reading and writing bounds them
            activations += size.tokens * width * self._adapter.widths * self._adapter_runs
        moved = sum(self._gathers.values()) * gather + gradients + self._swapped_bytes() * 4
        return weights + activations + moved + self._head_bytes() + self._optimizer_bytes(on_host=False)

    def _activation_bytes(self) -> float:
        """What the layers' operations put out in one forward pass."""
        shape = self.layout.shape
        numbers = (
            4 * shape.hidden + 2 * (shape.heads + shape.kv_heads) * shape.head_dim + 3 * shape.intermediate
        )
        return self.size.tokens * shape.layers * numbers * self.layout.width

    def _head_bytes(self) -> float:
        """Each chunk reads the table, and adds to its gradient. The logits are written and read."""
        layout, shape = self.layout, self.layout.shape
        table = layout.width * (self._forwards + self._updates) + 2 * FP32 * (self._backward - self._updates)
        logits = (
            2 * layout.width * (self._forwards + 2 * self._updates) * (1 if layout.fused_head else UNFUSED)
        )
        return self._chunks * shape.embedding_parameters * table + bool(self._chunks) * (
            self.size.outputs * shape.vocab * logits
        )

    def _optimizer_bytes(self, *, on_host: bool) -> float:
        here = on_host == (self.role.fsdp.offload_policy and self.layout.on_gpu)
        return here * self.size.mini_batches * OPTIMIZER_ACCESSES * FP32 * self._trained / self.layout.shards

    def _swapped_bytes(self) -> float:
        """Ulysses swaps queries, keys, values and attention's output, and their gradients."""
        shape, ranks = self.layout.shape, self.layout.ulysses
        heads = 2 * (shape.heads + math.lcm(shape.kv_heads, ranks))
        swaps = (self._forwards + self._recomputed + self._updates) * (ranks > 1)
        return swaps * self.size.tokens * shape.layers * heads * shape.head_dim * self.layout.width

    def _offloaded_activations(self) -> float:
        layout, shape = self.layout, self.layout.shape
        if not (layout.offloads_activations and self._updates):
            return 0.0
        inputs = self.size.tokens * shape.layers * shape.hidden * layout.width
        return self._recomputed * inputs + (1 - self._recomputed) * self._activation_bytes()

    def _streamed_bytes(self) -> tuple[float, float]:
        """The bytes that go to the host and come from it within the pass."""
        activations, layout = self._offloaded_activations(), self.layout
        if not (self.role.fsdp.offload_policy and layout.on_gpu):
            return activations, activations
        gradients = self._deliveries * FP32 * self._trained / layout.shards
        return activations + gradients, activations + sum(self._gathers.values()) * layout.weight_bytes

    def _streaming_seconds(self, rates: Rates, device: float) -> float:
        """Activations travel beside the next layer's compute. The rest of what is streamed holds it up."""
        activations, layers = self._offloaded_activations(), self.layout.shape.layers
        hidden = min(activations / rates.host, device / self._runs) * (1 - 1 / layers)
        # No data sheet states how fast the host's cores step the optimizer, so the link's rate stands in.
        return (sum(self._streamed_bytes()) + self._optimizer_bytes(on_host=True)) / rates.host - 2 * hidden

    def _traffic(self) -> Iterator[Traffic]:
        layout, fsdp, size = self.layout, self.role.fsdp, self.size
        units = layout.shape.layers + 2

        def sharded(kind: CollectiveKind, overlaps: Direction | None, times: float, whole: float) -> Traffic:
            ranks, stride = (layout.replicas, layout.shards) if kind == "all_reduce" else (layout.shards, 1)
            per: Period = "micro_batch" if times >= size.micro_batches else "mini_batch"
            collective = Collective("fsdp", kind, ranks, stride, overlaps, per)
            return Traffic(collective, round(times * units), round(times * whole))

        for direction, times in self._gathers.items() if layout.shards > 1 else ():
            overlaps = None if direction == "backward" and not fsdp.backward_prefetch else direction
            if times:
                yield sharded("all_gather", overlaps, times, layout.width * layout.parameters)
        if self._trained and layout.shards > 1:
            yield sharded("reduce_scatter", "backward", self._reductions, FP32 * self._trained)
        if self._trained and layout.replicas > 1:
            yield sharded("all_reduce", "backward", self._deliveries, FP32 * self._trained / layout.shards)
        if swapped := self._swapped_bytes():
            calls = (
                4
                * layout.shape.layers
                * size.micro_batches
                * (self._forwards + self._recomputed + self._updates)
            )
            collective = Collective("ulysses", "all_to_all", layout.ulysses, per="micro_batch")
            yield Traffic(collective, round(calls), round(swapped))
