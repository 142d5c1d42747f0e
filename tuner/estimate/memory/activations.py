"""The tensors that one micro-batch makes in a decoder block and in the head, in bytes."""

import math

from trainer.specs.surveyed import CAPPED_QUERIES, Footprint, Precision, SurveyedShape
from tuner.estimate.memory.layout import FP32, Layout
from tuner.estimate.memory.micro_batch import MicroBatch

INDEX = 8


class BlockMemory:
    """One block on one micro-batch. The last block runs its MLP on the output tokens alone."""

    def __init__(self, layout: Layout, batch: MicroBatch, *, last: bool = False) -> None:
        shape, width = layout.shape, layout.width
        self._layout, self._batch, self._last = layout, batch, last
        kept = batch.outputs if last else batch.tokens
        copies = layout.ulysses // math.gcd(shape.kv_heads, layout.ulysses)
        self.input = width * batch.tokens * shape.hidden
        self.output = width * kept * shape.hidden
        self._query = width * batch.tokens * shape.heads * shape.head_dim
        self._key = width * batch.tokens * shape.kv_heads * shape.head_dim
        self._attended_key = width * batch.keys * shape.kv_heads * shape.head_dim * copies
        self._mixed = width * kept * shape.heads * shape.head_dim
        self._inner = width * kept * shape.intermediate
        self._flash = layout.on_gpu and width < FP32

    def saved(self, index: int) -> list[int]:
        """Each tensor that the block at ``index`` keeps for its backward pass."""
        whole = self._layout.checkpointed
        if whole is not None and index < whole:
            return [self.input]
        return [*self._attention(cheap=whole is not None), *self._mlp(cheap=whole is not None)]

    def inference(self) -> int:
        """The most that is alive at once in a forward pass that saves nothing."""
        fused = self._layout.fused_ops
        residuals = self.input + self.output * (2 if self._last else 1)
        mlp = residuals + (3 * self._inner + self.output if fused else 4 * self._inner)
        attention = self.input + (3 if fused else 4) * self._query + 2 * self._key + 2 * self._attended_key
        return max(mlp, attention + self._scores())

    def backward(self, index: int) -> list[tuple[int, int]]:
        """Its fullest moments in backward: the activations, and the weights with gradients by then."""
        layout, shape = self._layout, self._layout.shape
        cheap = layout.checkpointed is not None and index >= layout.checkpointed
        matrix = shape.hidden * shape.intermediate
        attention = sum(self._attention(cheap)) + self.output
        if not cheap and layout.checkpointed is not None and not layout.fused_ops and layout.width < FP32:
            attention += self.input  # the checkpoint holds it, beside the norm's fp32 copy
        mlp = sum(self._mlp(cheap))
        # Liger writes SwiGLU's gradients over its inputs; plain autograd makes a tensor for each.
        swiglu = 1 if layout.fused_ops else 4 if cheap else 2
        norm = sum(self._norm(self.output, cheap=False)) + self.output
        # Flash attention sums the queries' gradient in fp32, and has keys' and values' for every query head.
        every_head = self._query * self._batch.keys // self._batch.tokens
        kernel = 2 * self._query + 2 * every_head if self._flash else self._query
        return [
            (attention + mlp + swiglu * self._inner, matrix),
            (attention + norm + self._inner + 2 * self.output, 3 * matrix),
            (attention + 2 * self._query + 2 * self._attended_key + kernel, 3 * matrix),
            (3 * self.input, shape.layer_parameters),
        ]

    def _norm(self, size: int, cheap: bool) -> list[int]:
        """What a norm saves: its input. Unfused, that is in fp32, with the result if it is trained."""
        if cheap or self._layout.fused_ops:
            return [size]
        return [size * FP32 // self._layout.width] + [size] * self._layout.trains_base

    def _attention(self, cheap: bool) -> list[int]:
        layout = self._layout
        saved = self._norm(self.input, cheap) + [self.input] * (not cheap)
        if layout.shape.qk_norm:
            saved += self._norm(self._query, cheap=False) + self._norm(self._key, cheap=False)
        saved += [self._query, self._attended_key, self._attended_key, self._query]
        saved.append(FP32 * self._batch.tokens * layout.shape.heads)
        if self._last or layout.ulysses > 1 or not self._flash:  # the output projection reads a copy
            saved.append(self._mixed)
        return [*saved, scores] if (scores := self._scores()) else saved

    def _scores(self) -> int:
        """Without flash attention, what grows with the square of a sequence's length."""
        shape, batch = self._layout.shape, self._batch
        if self._flash:
            return 0
        if self._layout.on_gpu and shape.kv_heads < shape.heads:  # only SDPA's plain path takes these in fp32
            return FP32 * batch.tokens * batch.longest * shape.heads + 2 * self._query
        masked = batch.outputs * self._layout.ulysses if batch.keys > batch.tokens else 0
        return FP32 * masked * batch.longest

    def _mlp(self, cheap: bool) -> list[int]:
        inner = 2 if cheap else 3 if self._layout.fused_ops else 4
        saved = self._norm(self.output, cheap) + [self.output] * (not cheap) + [self._inner] * inner
        return saved if cheap else saved + self._reduced()

    def _reduced(self) -> list[int]:
        """What the layer's LoRA modules save: each one's input, reduced to the adapter's rank."""
        if not (lora := self._layout.lora):
            return []
        each = self._layout.width * self._batch.tokens * lora.rank
        return [each] * math.ceil(lora.modules / self._layout.shape.layers)


class SurveyedBlockMemory:
    """A layer of transformers' own model on one micro-batch, scaled from what its survey measured.

    Where layers differ, the peaks are those of the largest, and what is saved is their mean.
    """

    def __init__(self, layout: Layout, shape: SurveyedShape, batch: MicroBatch) -> None:
        self._layout, self._shape, self._tokens = layout, shape, batch.tokens
        self.input = self.output = layout.width * batch.tokens * shape.hidden
        precision: Precision = "fp32" if layout.width == FP32 else "fused" if layout.fused_ops else "bf16"
        self._kinds = [kind.activations[precision] for kind in shape.kinds]
        self._pairs, self._adjustment = batch.tokens * batch.longest, 0
        if shape.attention == "packed":
            flash = layout.on_gpu and layout.width < FP32 and not shape.attention_capped
            # The survey ran on the host, where the output projection reads a copy.
            copy = batch.tokens * shape.heads * (flash and layout.ulysses == 1)
            keys = batch.keys * (layout.ulysses // math.gcd(shape.kv_heads, layout.ulysses)) - batch.tokens
            self._adjustment = layout.width * shape.head_dim * (2 * keys * shape.kv_heads - copy)
            self._pairs = (
                shape.attention_capped * min(CAPPED_QUERIES, batch.longest) * batch.longest // layout.ulysses
            )

    def saved(self, index: int) -> list[int]:
        if index < (self._layout.checkpointed or 0):
            return [self.input]
        sizes = [self._bytes(kind.saved) for kind in self._kinds]
        return [sum(sizes[kind] for kind in self._shape.order) // self._shape.layers]

    def inference(self) -> int:
        return self.input + max(self._bytes(kind.inference) for kind in self._kinds)  # with the embeddings

    def backward(self, index: int) -> list[tuple[int, int]]:
        layout = self._layout
        # The checkpoint holds the input, beside an unfused norm's fp32 copy.
        held = self.input * (
            index < (layout.checkpointed or 0) and not layout.fused_ops and layout.width < FP32
        )
        peaks = [
            (held + self._bytes(peak), weights) for kind in self._kinds for peak, weights in kind.backward
        ]
        return [*peaks, (3 * self.input, self._shape.layer_parameters)]

    def _bytes(self, footprint: Footprint) -> int:
        return footprint[0] * self._tokens + footprint[1] * self._pairs + self._adjustment


def block_memory(
    layout: Layout, batch: MicroBatch, *, last: bool = False
) -> BlockMemory | SurveyedBlockMemory:
    """One layer of this model on this micro-batch."""
    if isinstance(layout.shape, SurveyedShape):
        return SurveyedBlockMemory(layout, layout.shape, batch)
    return BlockMemory(layout, batch, last=last)


def inputs(layout: Layout, batch: MicroBatch) -> int:
    """What lives through a whole pass: token ids, rotary angles and the batch's columns."""
    angles = 2 * layout.width * layout.shape.head_dim
    return (
        batch.tokens * (2 * INDEX + angles) + batch.outputs * 3 * INDEX + layout.columns * FP32 * batch.cells
    )


def logits(layout: Layout, batch: MicroBatch, *, backward: bool) -> int:
    """The head's work on one chunk. A scalar head only widens the hidden states."""
    widened = FP32 * (layout.width < FP32)
    if not layout.head_chunk:
        return batch.outputs * layout.shape.hidden * (widened + backward * widened)
    # Unfused: an fp32 copy, its exponential, and in backward the gradient narrowed again.
    plain = widened + FP32 + (layout.width if backward and widened else 0)
    per_logit = layout.width + (0 if layout.fused_head else plain)
    if backward and isinstance(layout.shape, SurveyedShape) and layout.shape.logit_cap:
        per_logit += layout.width
    return min(layout.head_chunk, batch.outputs) * layout.shape.vocab * per_logit
