"""A micro-batch as one row of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.batching.batch import Batch, Ints, Trajectory
from trainer.batching.segments import Segments, upload

#: Rows of a batch that are packed together: one, or several that share their prompt.
Unit = Sequence[int]


@dataclass(frozen=True)
class Pack:
    """The tensors of one micro-batch on the device, with its sequences end to end."""

    tokens: Tensor
    positions: Tensor
    predictors: Tensor  # the tokens whose outputs are wanted
    labels: Tensor  # the response token that each predicts
    cells: Tensor  # where each result belongs in a flattened column; one past its end for a filler
    segments: Segments


def unit_tokens(rows: Sequence[Trajectory]) -> int:
    """The tokens that go through the model. A response's last predicts nothing, so it stays out."""
    return len(rows[0].prompt) + sum(len(row.response) - 1 for row in rows)


class _Builder:
    def __init__(self) -> None:
        self.tokens: list[Ints] = []
        self.positions: list[Ints] = []
        self.keys: list[Ints] = []
        self.outputs: list[Ints] = [np.empty((3, 0), dtype=np.int64)]
        self.length = 0

    def segment(self, tokens: Ints, prefix: Ints | None = None) -> Ints:
        """Add tokens that see each other and the tokens at ``prefix``. Returns the places of all those."""
        own = np.arange(self.length, self.length + len(tokens))
        places = own if prefix is None else np.concatenate((prefix, own))
        if len(tokens):
            self.tokens.append(tokens)
            self.positions.append(np.arange(len(places) - len(tokens), len(places)))
            self.keys.append(places)
            self.length += len(tokens)
        return places

    def unit(self, batch: Batch, unit: Unit, width: int, padded_to: int) -> None:
        """Add one row, or several rows after a single copy of the prompt that they share."""
        prompt = batch.rows[unit[0]].prompt
        shared = self.segment(prompt) if len(unit) > 1 else None
        for index in unit:
            response = batch.rows[index].response
            if shared is None:
                padding = np.zeros(max(0, padded_to - len(prompt) - len(response) + 1), dtype=np.int64)
                places = self.segment(np.concatenate((prompt, response[:-1], padding)))
            else:
                places = self.segment(response[:-1], shared)
            predictors = places[len(prompt) - 1 :][: len(response)]
            self.outputs.append(np.stack((predictors, response, index * width + np.arange(len(response)))))


def pack(
    batch: Batch,
    units: Sequence[Unit],
    device: torch.device,
    *,
    padded: bool = False,
    part: int = 0,
    parts: int = 1,
) -> Pack:
    """Pack ``units``, and keep slice ``part`` of ``parts`` equal ones, as Ulysses needs.

    Every rank must run every layer, so an empty pack gets a filler token and a filler output.
    """
    builder, width = _Builder(), batch.width
    longest = max((unit_tokens([batch.rows[unit[0]]]) for unit in units), default=0) if padded else 0
    for unit in units:
        builder.unit(batch, unit, width, longest)
    builder.segment(np.zeros(-builder.length % parts if builder.length else parts, dtype=np.int64))

    size = builder.length // parts
    inputs = np.stack((np.concatenate(builder.tokens), np.concatenate(builder.positions)))
    inputs = inputs[:, part * size : (part + 1) * size]
    outputs = np.concatenate(builder.outputs, axis=1)
    outputs = outputs[:, outputs[0] // size == part]
    outputs[0] -= part * size
    if not outputs.size:
        outputs = np.array([[0], [0], [len(batch.rows) * width]])

    keys = np.concatenate(builder.keys)
    key_index = torch.from_numpy(keys) if len(keys) > builder.length else None
    lengths = [len(each) for each in builder.tokens], [len(each) for each in builder.keys]
    tokens, positions = upload(torch.from_numpy(np.ascontiguousarray(inputs)), device)
    predictors, labels, cells = upload(torch.from_numpy(np.ascontiguousarray(outputs)), device)
    return Pack(tokens, positions, predictors, labels, cells, Segments.of(*lengths, key_index, device))
