"""The moments at which a forward pass or an update can peak, and what each holds beside the shards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tuner.estimate.memory.activations import BlockMemory, SurveyedBlockMemory, block_memory, inputs, logits
from tuner.estimate.memory.layout import FP32, Layout
from tuner.estimate.memory.micro_batch import MicroBatch


@dataclass(frozen=True)
class Moment:
    """One point of a phase at which memory may peak, with the bytes that are held then."""

    name: str
    activations: float = 0.0  # all that grows with the tokens in a micro-batch
    gathered: float = 0.0  # whole weights, and the buffers that gather them
    gradients: float = 0.0  # sharded, whole, and the buffers that reduce them
    head: float = 0.0
    engine: float = 0.0

    @cached_property
    def total(self) -> float:
        return self.activations + self.gathered + self.gradients + self.head + self.engine


@lru_cache(maxsize=4096)
def moments(layout: Layout, batch: MicroBatch, *, update: bool) -> tuple[Moment, ...]:
    """The possible peaks of an update, or of a forward pass, over this micro-batch."""
    return tuple(_Update(layout, batch).moments() if update else _Forward(layout, batch).moments())


class _Pass:
    """The sizes that a forward pass and an update have in common."""

    def __init__(self, layout: Layout, batch: MicroBatch) -> None:
        self.layout, self.batch, self.width = layout, batch, layout.width
        self.layers = layout.shape.layers
        self.layer = layout.shape.layer_parameters + layout.adapter_parameters // self.layers
        self.table = layout.shape.embedding_parameters
        self.block, self.last = block_memory(layout, batch), block_memory(layout, batch, last=True)
        self.inputs = inputs(layout, batch)
        self.reshards = layout.fsdp.reshard_after_forward
        self.root = self.width * (self.table * layout.tied + layout.shape.other_parameters)

    def below(self, index: int) -> int:
        """The parameters of the layers before this one. ``layer`` is those of the largest."""
        return (
            sum(self.layout.shape.layer_sizes[:index]) + self.layout.adapter_parameters * index // self.layers
        )

    def buffer(self, parameters: int) -> int:
        """An all-gather's flat output, which is copied into the weights. One shard needs none."""
        return self.width * parameters * (self.layout.shards > 1)

    def gathering_table(self) -> float:
        """The most that gathering a table holds at once, the table included."""
        layout, whole = self.layout, self.width * self.table
        cast = whole / layout.shards * (layout.stored_width != self.width)
        uploaded = (
            layout.stored_width * self.table / layout.shards * (layout.fsdp.offload_policy and layout.on_gpu)
        )
        return max(whole + (self.buffer(self.table) or cast or uploaded), uploaded + cast)


class _Forward(_Pass):
    """A pass with no gradients. An FSDP unit's gather buffer lives until the next unit's is copied out."""

    def moments(self) -> Iterator[Moment]:
        yield from self.gathering()
        after_last = self.table * self.layout.own_head
        yield self._layer(self.layers - 1, self.last, after_last)
        if self.layers > 1:
            yield self._layer(self.layers - 2, self.block, self.layer)
        held = self._held(self.layers) + self.width * after_last
        buffer = self.buffer(after_last or self.layer)
        work = logits(self.layout, self.batch, backward=False)
        yield Moment("the head", self.inputs + self.last.output, held + buffer, head=work)

    def gathering(self) -> Iterator[Moment]:
        layout, hidden = self.layout, self.inputs + self.block.input
        layer = self.width * self.layer + self.buffer(self.layer)
        ahead = self.buffer(self.layer) * layout.fsdp.forward_prefetch
        yield Moment("gathering the embedding", self.inputs, self.gathering_table())
        yield Moment("the embedding", hidden, self.width * self.table + self.buffer(self.table) + ahead)
        yield Moment("gathering a layer", hidden, self._held(0) + self.buffer(self.table) + layer)
        yield Moment(
            "gathering a layer", hidden, self._held(self.layers - 1) + self.buffer(self.layer) + layer
        )
        if layout.own_head:
            whole = self._held(self.layers) + self.buffer(self.layer) + self.gathering_table()
            yield Moment("gathering the head", self.inputs + self.last.output, whole)

    def _layer(self, index: int, block: BlockMemory | SurveyedBlockMemory, following: int) -> Moment:
        buffers = self.buffer(self.layer) + self.buffer(following) * self.layout.fsdp.forward_prefetch
        whole = self._held(index) + self.width * self.layer + buffers
        if not self.reshards and self.batch.more_follow:  # later micro-batches find every unit whole
            whole = max(whole, self.width * self.layout.parameters)
        return Moment("a layer's forward", self.inputs + block.inference(), whole)

    def _held(self, layers: int) -> int:
        """What is still whole once the embedding and this many layers have run."""
        return self.root if self.reshards else self.width * (self.table + self.below(layers))


class _Update(_Pass):
    """The backward pass, which holds all that the forward pass did, and more."""

    def __init__(self, layout: Layout, batch: MicroBatch) -> None:
        super().__init__(layout, batch)
        self.head = self.table * layout.own_head
        # The weights of a layer, of a table and of the head that get gradients.
        self.layer_trained = self.layer if layout.trains_base else layout.adapter_parameters // self.layers
        self.table_trained, self.head_trained = (
            size * layout.trains_base for size in (self.table, self.head)
        )
        self.unsynced = layout.fsdp.use_no_sync_for_gradient_accumulation and batch.more_follow
        # Offloaded gradients wait on the GPU, unless they add up on the host and there are no replicas.
        waiting = layout.replicas > 1 or not layout.fsdp.accumulate_on_host
        self.keeps_shards = waiting or not (layout.fsdp.offload_policy and layout.on_gpu)
        self.whole = layout.checkpointed or 0
        self.each_saves = sum(self.block.saved(self.whole))

    def moments(self) -> Iterator[Moment]:
        yield from self._head()
        # Between these layers every term is linear in the layer's number.
        turning = {0, 1, self.whole - 1, self.whole, self.layers - 2, self.layers - 1}
        for index in sorted(turning & set(range(self.layers)), reverse=True):
            yield from self._layer(index)
        yield from self._embedding() if self.layout.trains_base else self._forward()

    def _forward(self) -> Iterator[Moment]:
        """With no gradients for the tables and matrices, the forward pass's gathering can be the peak."""
        saved = self._saved_below(self.layers - 1) - self.inputs
        for moment in _Forward(self.layout, self.batch).gathering():
            yield replace(moment, activations=moment.activations + saved, gradients=self._gradients(0))

    def _head(self) -> Iterator[Moment]:
        layout, last = self.layout, self.last
        table = self.width * self.table_trained * bool(layout.head_chunk)
        norm = last.output if layout.fused_ops else last.output * (layout.trains_base + FP32 // self.width)
        below = self.inputs if layout.offloads_activations else self._saved_below(self.layers - 1)
        saved = below + sum(last.saved(self.layers - 1)) + norm + last.output
        held = self._gathered(self.layers, 0) + self._prefetched(self.layer)
        work = logits(layout, self.batch, backward=True)
        whole = held + self.width * self.head
        yield Moment("the head's backward", saved + last.output, whole, self._gradients(0) + table, work)
        if self.head_trained:
            whole = held + self.width * self.head * self._stays_gathered
            gradients = self._reducing(0, self.table, self.table)
            yield Moment("reducing the head's gradient", saved, whole, gradients)

    def _layer(self, index: int) -> Iterator[Moment]:
        is_last = index == self.layers - 1
        block, tied = self.last if is_last else self.block, self.root * self.layout.trains_base
        done = self.head_trained + (self.layers - 1 - index) * self.layer_trained
        if self.layout.trains_base:  # the layers may differ in size
            done = self.head + self.below(self.layers) - self.below(index + 1)
        below = self._saved_below(index)
        # A tied table is gathered already, and its gradient from the head waits for the embedding's.
        ahead = self._prefetched(self.layer if index else self.table * (not self.layout.tied))
        held = self._gathered(index, ahead) + self.width * self.head * self._stays_gathered
        # The last reduction's fp32 input is freed only when the next one starts.
        waiting = self._gradients(done) + tied + FP32 * (self.head_trained if is_last else self.layer_trained)
        for activations, parameters in block.backward(index):
            whole = held + self.width * self.layer
            gradients = waiting + self.width * min(parameters, self.layer_trained)
            yield Moment("a layer's backward", below + activations, whole, gradients)
        gradients = self._reducing(done, self.layer_trained, 0) + tied
        whole = held + self.width * self.layer * self._stays_gathered
        yield Moment("reducing a layer's gradient", below + block.input, whole, gradients)

    def _embedding(self) -> Iterator[Moment]:
        layout, table = self.layout, self.width * self.table
        done = self.head + self.below(self.layers)
        others = self.width * done * self._stays_gathered
        gradients = self._gradients(done) + FP32 * self.layer
        if self.unsynced:  # an earlier micro-batch, which reduces nothing
            gradients = max(gradients, FP32 * layout.parameters)
        activations = self.inputs + self.block.input
        yield Moment("the embedding's backward", activations, others + table, gradients + table + self.root)
        if self.reshards and not layout.tied:
            yield Moment("gathering the embedding", activations, self.gathering_table(), gradients)
        reducing = self._reducing(done, self.table, self.table * (not layout.tied))
        whole = others + table * self._stays_gathered
        yield Moment("reducing the embedding's gradient", self.inputs, whole, reducing)

    @property
    def _stays_gathered(self) -> bool:
        """Without resharding, only a mini-batch's last backward pass lets the weights go."""
        return not self.reshards and self.batch.more_follow

    def _gathered(self, index: int, buffers: int) -> int:
        """Whole weights beside the head and the layer at ``index``, with these buffers."""
        if self.reshards:
            return self.root + buffers
        others = self.layers - (index < self.layers) if self._stays_gathered else index
        return self.width * (self.table + self.below(others))

    def _prefetched(self, parameters: int) -> int:
        return self.buffer(parameters) * (self.reshards and self.layout.fsdp.backward_prefetch)

    def _saved_below(self, index: int) -> int:
        """What the layers before this one have saved, and is on the device."""
        if self.layout.offloads_activations:  # only the next to run, which is on its way back
            return self.inputs + (sum(self.block.saved(index - 1)) if index else 0)
        whole = min(index, self.whole)
        return self.inputs + whole * self.block.input + (index - whole) * self.each_saves

    def _gradients(self, done: int) -> float:
        """The fp32 gradients that stay, once this pass has reduced those of ``done`` parameters."""
        layout = self.layout
        sharded = FP32 / layout.shards * self.keeps_shards
        if self.unsynced:
            return sharded * done + FP32 * (layout.trained_parameters - done)
        return sharded * (layout.trained_parameters if self.batch.more_follow else done)

    def _reducing(self, done: int, parameters: int, lingering: int) -> float:
        """All gradients while a unit's is copied to an fp32 buffer and reduced into a new shard.

        With several shards, FSDP2 holds on to the unit's last whole gradient, of ``lingering`` numbers.
        """
        shards, before = self.layout.shards, self._gradients(done) + FP32 * parameters
        if self.unsynced:  # the whole gradient is the accumulated one, which is counted already
            return before + FP32 * parameters / shards * (shards > 1 and lingering > 0)
        reduced = FP32 * parameters / shards + self.width * lingering * (shards > 1)
        return before + max(self.width * parameters, reduced)
