"""Sequences that share a row of tokens, or a prompt, cannot see each other."""

import numpy as np
import pytest
import torch

from tests.support.models import make_model
from trainer.batching.batch import Batch, Trajectory
from trainer.batching.packing import pack
from trainer.config.schema import Model
from trainer.models.attention import attend
from trainer.models.decoder import Decoder, Execution
from trainer.models.ops import PlainOps
from trainer.models.source import ModelSource

CPU = torch.device("cpu")
# Two prompts with two responses each. No token occurs twice, so an embedding's gradient says who was read.
SEQUENCES = [([1, 2, 3], [4, 5, 6]), ([1, 2, 3], [7, 8]), ([9, 10], [11]), ([9, 10], [12, 13, 14, 15])]
LAYOUTS = {
    "packed": ([[0], [1], [2], [3]], False),
    "shared prompts": ([[0, 1], [2, 3]], False),
    "padded": ([[0], [1], [2], [3]], True),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ModelSource.open(
        Model(path=str(make_model(tmp_path_factory.mktemp("model")))), random_weights=False
    )


@pytest.mark.parametrize("recompute", ["nothing", "cheap", "all"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_output_depends_on_exactly_the_tokens_before_it_in_its_own_sequence(source, layout, recompute):
    torch.manual_seed(0)
    critic = Decoder(source.shape, 1e-6, "value")
    rows = [
        Trajectory(id, np.array(prompt), np.array(response))
        for id, (prompt, response) in enumerate(SEQUENCES)
    ]
    batch = Batch(rows, 2, np.array([len(row.response) for row in rows]))
    units, padded = LAYOUTS[layout]
    packed = pack(batch, units, CPU, padded=padded)
    execution = Execution(PlainOps(), attend, (recompute,) * source.shape.layers, False, 0, False)
    (values,) = critic(packed, execution, source.rotary(CPU), 1.0)

    assert len(values) == batch.response_lengths.sum()
    for value, cell in zip(values, packed.cells.tolist(), strict=True):
        row, place = divmod(cell, batch.width)
        prompt, response = SEQUENCES[row]
        (gradient,) = torch.autograd.grad(value, critic.model.embed_tokens.weight, retain_graph=True)
        assert gradient.any(dim=1).nonzero().flatten().tolist() == prompt + response[:place]
