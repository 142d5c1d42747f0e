"""Which rank takes which sequences. Every rank works out the same answer from the lengths alone."""

import heapq
import math

import numpy as np
from numpy.typing import NDArray

from trainer.config.schema import Learner

Ints = NDArray[np.int64]  # as in ``batch``, which imports torch; the time model places sequences without it


def place(
    prompt_lengths: Ints, response_lengths: Ints, ranks: int, *, balance_window: int, together: bool
) -> Ints:
    """The rank of each sequence, with tokens even across ranks in every ``balance_window`` of prompts.

    With ``together``, a prompt's responses stay on one rank and the prompt counts once, unless there
    are too few prompts to even the ranks out that way.
    """
    n = len(response_lengths) // len(prompt_lengths)
    pieces = min(n, math.ceil(2 * ranks / balance_window) if ranks > 1 else 1) if together else n
    prompt_of, response_of = np.divmod(np.arange(len(response_lengths)), n)
    piece_of = prompt_of * pieces + response_of * pieces // n
    tokens = np.bincount(piece_of, response_lengths).astype(np.int64) + np.repeat(prompt_lengths, pieces)
    largest_first = np.lexsort((-tokens, np.arange(len(tokens)) // (balance_window * pieces)))

    # A rank is one number in the heap, ``load * ranks + rank``, which is quicker to compare than a pair.
    heap = list(range(ranks))
    taken = [heapq.heapreplace(heap, heap[0] + size * ranks) for size in tokens[largest_first].tolist()]
    owners = np.empty_like(tokens)
    owners[largest_first] = np.array(taken) % ranks
    return owners[piece_of]


def mini_batches(learner: Learner, prompts: int, n: int, step: int) -> list[Ints]:
    """The sequence ids of each mini-batch, over all epochs. Neither the ranks nor the knobs matter."""
    result = []
    for epoch in range(learner.ppo_epochs):
        source = np.random.default_rng([learner.data_loader_seed, step, epoch])
        order = source.permutation(prompts) if learner.shuffle else np.arange(prompts)
        for start in range(0, prompts, learner.ppo_mini_batch_size):
            chosen = np.sort(order[start : start + learner.ppo_mini_batch_size])
            result.append((chosen[:, None] * n + np.arange(n)).ravel())
    return result
