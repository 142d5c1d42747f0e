"""Finding how to run a model, by comparing our passes with its plain forward pass in fp32."""

import copy
import logging
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from trainer.batching.batch import Batch, Trajectory
from trainer.batching.packing import pack
from trainer.batching.segments import Segments
from trainer.errors import InputError
from trainer.models.attention import attend
from trainer.models.decoder import Execution
from trainer.models.ops import PlainOps
from trainer.models.stock.attention import PACKED
from trainer.models.stock.fusing import fusable_classes
from trainer.models.stock.model import StockModel
from trainer.models.stock.plain import Parts, body_of, plain_model, tensor_sizes
from trainer.models.stock.stand_ins import CheapProducts, with_stand_ins
from trainer.specs.families import HeadKind
from trainer.specs.surveyed import AttentionKind

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
#: Windows, chunks and Llama 4's spans of equal temperature are cut to this size, so that the short sequences
#: of the comparison cross their edges.
SHORT_WINDOW = 8
#: Some families vary their layers in ways that no tensor shows, such as every fourth having no positions.
FEWEST_LAYERS = 4
#: Of the largest distance between the plain log-probs and their mean. Rounding stays far below it.
TOLERANCE = 2e-4


@dataclass(frozen=True)
class Recipe:
    """How to run a model so that it gives its plain log-probs."""

    attention: AttentionKind
    logit_scale: float
    logit_cap: float | None
    fusable: tuple[str, ...]

    def stand_in(self, config: PreTrainedConfig, dtype: torch.dtype, head: HeadKind) -> StockModel:
        plain = _miniature(config, self.attention, dtype)
        return StockModel(
            plain, head, logit_scale=self.logit_scale, logit_cap=self.logit_cap, fusable=self.fusable
        )


def _miniature(config: PreTrainedConfig, attention: str, dtype: torch.dtype) -> Any:
    """The model with stand-in weights and short windows, up to the first layer of its last kind."""
    config = copy.deepcopy(config)
    for name, value in config.to_dict().items():
        if name.endswith(("window", "window_size", "chunk_size", "floor_scale")) and type(value) is int:
            setattr(config, name, min(value, SHORT_WINDOW))
    model = plain_model(config, attention, dtype)
    layers = model.get_submodule(Parts.of(model).stack)
    types = getattr(config, "layer_types", None) or [None] * len(layers)
    kinds = [(tensor_sizes(layer), kind) for layer, kind in zip(layers, types, strict=False)]
    del layers[max(FEWEST_LAYERS, 1 + max(map(kinds.index, kinds))) :]
    return with_stand_ins(model)


@torch.no_grad()
def find_recipe(config: PreTrainedConfig) -> Recipe:
    """The fastest way that gives the plain log-probs. Raises ``InputError`` if none does."""
    plain = _miniature(config, "eager", torch.float32)
    parts = Parts.of(plain)
    batch = _sequences(plain.get_submodule(parts.embedding).num_embeddings)
    with CheapProducts():
        expected = torch.cat([_plain_log_probs(plain, row) for row in batch.rows])
        others = (*_logit_transform(plain, parts), fusable_classes(plain))
    for attention in get_args(AttentionKind):
        recipe = Recipe(attention, *others)
        try:
            found = _our_log_probs(recipe.stand_in(config, torch.float32, "language"), batch, attention)
        except Exception:  # the model's code does not expect this attention
            if attention == "eager":
                raise
            log.debug("%s attention fails.", attention, exc_info=True)
            continue
        gap, spread = (found - expected).abs().max(), (expected - expected.mean()).abs().max()
        log.debug("%s attention is %g off, in a spread of %g.", attention, gap, spread)
        if gap <= TOLERANCE * spread + 1e-5:
            return recipe
    raise InputError(
        "its log-probs in a padded batch differ from those of its plain forward pass, so it is not causal, "
        "or its head is more than a linear layer with a scale and a soft cap"
    )


def _sequences(vocab: int) -> Batch:
    """Two responses to one prompt, and a third to another."""
    draw = np.random.default_rng(0).integers
    shared, own, *responses = (draw(min(4, vocab - 1), vocab, size) for size in (6, 3, 15, 7, 9))
    rows = [Trajectory(id, prompt, responses[id]) for id, prompt in enumerate((shared, shared, own))]
    return Batch(rows, 1, np.array([len(each) for each in responses]))


def _plain_log_probs(plain: Any, row: Trajectory) -> Tensor:
    tokens = torch.from_numpy(np.concatenate((row.prompt, row.response)))
    logits = plain(input_ids=tokens[None], use_cache=False).logits[0, len(row.prompt) - 1 : -1]
    return logits.float().log_softmax(dim=-1).gather(1, tokens[len(row.prompt) :, None]).squeeze(1)


def _our_log_probs(model: StockModel, batch: Batch, attention: AttentionKind) -> Tensor:
    """Packed, two of the rows share their prompt. Only a model that mixes tokens in attention alone, and
    reads their positions from its input, gets that right. The same allows Ulysses.
    """
    packs = attention == PACKED
    packed = pack(batch, [[0, 1], [2]] if packs else [[0], [1], [2]], CPU, padded=not packs)
    with CheapProducts():
        return model(
            packed, Execution(PlainOps(), _attend_in_short_windows, (), False, 64, False), None, 1.0
        )[0]


def _attend_in_short_windows(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    if (segments.options.window or 0) > SHORT_WINDOW:
        raise NotImplementedError("The sequences are too short to show what kind of window this is.")
    return attend(q, k, v, segments)


def _logit_transform(plain: Any, parts: Parts) -> tuple[float, float | None]:
    """The scale and the soft cap of the logits, from what the model makes of a small logit and a huge one."""
    small, huge, norms = 1e-3, 1e12, []

    def replace_logits(module: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        norms.append(inputs[0].norm())
        return torch.full_like(logits, small).index_fill_(-1, torch.tensor([1]), huge)

    with (
        body_of(plain, parts.stack).register_forward_hook(lambda _, __, out: norms.append(out[0].norm())),
        plain.get_submodule(parts.head).register_forward_hook(replace_logits),
    ):
        of_small, of_huge = plain(input_ids=torch.tensor([[1]]), use_cache=False).logits[0, 0, :2].tolist()
    scale = of_small / small
    capped = of_huge < scale * huge / 2
    scale *= float(norms[-1] / norms[0])  # some models scale the hidden states instead
    return float(f"{scale:.6g}"), float(f"{of_huge:.6g}") if capped else None
