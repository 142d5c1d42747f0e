"""A policy loss can take a mean over each sequence."""

import torch

from trainer.algorithms.aggregation import CountedTokens, MiniBatchSize
from trainer.parallel.ulysses import sequence_sum


def test_each_token_gets_the_mean_of_its_own_sequence():
    values, rows = torch.tensor([1.0, 10.0, 3.0, 20.0, 60.0]), torch.tensor([0, 2, 0, 2, 2])
    counted = CountedTokens(
        torch.ones(5), MiniBatchSize(5, 3, 1), lambda each: sequence_sum(each, rows, 3, None)
    )
    assert counted.sequence_mean(values).tolist() == [2, 30, 2, 30, 30]
