"""The tokens and micro-batches that a rank runs in a pass, from the distribution of the lengths alone."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from trainer.config.rehearsal import Lengths
from trainer.config.roles import RoleConfig, batching
from trainer.config.schema import Config
from trainer.specs.families import Shape
from trainer.specs.phases import UPDATES

#: So many prompts stand for a larger batch, which keeps an estimate's cost apart from the job's size.
SAMPLED_PROMPTS = 1024


@dataclass(frozen=True)
class PassSize:
    """What one rank runs in a pass over the batch, in all its epochs."""

    tokens: float  # with padding, and with a shared prompt once
    outputs: float  # of those: the tokens that go through the head
    attention_flop: float  # in one forward pass
    micro_batches: float
    mini_batches: int  # a forward pass counts as one

    def times(self, factor: float) -> Self:
        """The same pass over more sequences."""
        counts = self.tokens, self.outputs, self.attention_flop, self.micro_batches
        tokens, outputs, attention, micro_batches = (count * factor for count in counts)
        return type(self)(tokens, outputs, attention, micro_batches, self.mini_batches)


class TokenCounter:
    """Counts the passes over one batch. It keeps what it works out from the lengths."""

    def __init__(self, lengths: Lengths) -> None:
        prompts, n = np.array(lengths.prompts), len(lengths.responses) // len(lengths.prompts)
        responses = np.array(lengths.responses).reshape(-1, n)
        self._prompt, self._response = float(prompts.mean()), float(responses.mean())
        self._prompts = prompts[:SAMPLED_PROMPTS]
        self._groups = responses[:SAMPLED_PROMPTS].sum(axis=1)
        totals = np.sort((prompts[:, None] + responses).ravel())
        self._totals = totals[len(totals) // SAMPLED_PROMPTS // 2 :: max(1, len(totals) // SAMPLED_PROMPTS)]
        self._longest_of, self._pieces = cache(self._expected_longest), cache(self._pieces_under)
        self._attention = cache(self._mean_attention)

    def fewest_tokens(self, config: Config, role: RoleConfig) -> float:
        """What a rank runs in a pass of this model, however its micro-batches are cut."""
        n = config.actor_rollout_ref.rollout.n
        group = n * self._response + self._prompt * (1 if role.model.share_prompts else n)
        return group * config.data.train_batch_size / config.world_size

    def size(self, config: Config, phase: str, role: RoleConfig, shape: Shape) -> PassSize:
        """The pass as ``MicroBatchPlanner`` would cut it on an average rank."""
        batch, n = config.data.train_batch_size, config.actor_rollout_ref.rollout.n
        learner = role.learner if phase in UPDATES else None
        per_epoch = math.ceil(batch / learner.ppo_mini_batch_size) if learner else 1
        mini_batches = per_epoch * (learner.ppo_epochs if learner else 1)
        # A Ulysses group pools its rows, and each of its ranks takes a slice of every micro-batch.
        rows = batch * n / per_epoch * role.ulysses / config.world_size
        limit = batching(config, phase)
        size, cap = (limit.size or 0) * role.ulysses, (limit.max_tokens or 0) * role.ulysses
        length = self._row_tokens(config, role, rows, size, cap)
        count = math.ceil(rows / size) if size else min(math.ceil(rows), math.ceil(rows * length / cap))
        sequences = mini_batches * max(1.0, rows) / role.ulysses
        padding = 1.0 if role.model.use_remove_padding else length / (self._prompt + self._response)
        attention = sequences * self._attention(shape) * padding**2
        return PassSize(
            sequences * length, sequences * self._response, attention, count * mini_batches, mini_batches
        )

    def _row_tokens(self, config: Config, role: RoleConfig, rows: float, size: int, cap: int) -> float:
        """The tokens that a sequence costs on average. Its last token predicts nothing, and does not run."""
        whole, n = self._prompt + self._response - 1, config.actor_rollout_ref.rollout.n
        if not role.model.use_remove_padding:
            if size:
                return self._longest_of(min(size, math.ceil(rows))) - 1
            # Sorted by length, each micro-batch spans only its part of the lengths' range.
            return whole + (self._longest_of(math.ceil(rows)) - 1 - whole) / math.ceil(rows * whole / cap)
        if not role.model.share_prompts:
            return whole
        pieces = (n + size - math.gcd(n, size)) / size if size else self._pieces(cap)
        window = config.actor_rollout_ref.actor.ppo_mini_batch_size
        spread = math.ceil(2 * config.world_size / window) if config.world_size > 1 else 1  # as in ``place``
        return self._response - 1 + self._prompt * min(n, max(pieces, spread)) / n

    def _expected_longest(self, rows: int) -> float:
        """The mean length of the longest of so many sequences."""
        below = np.linspace(0, 1, len(self._totals) + 1) ** rows
        return float(self._totals @ np.diff(below))

    def _pieces_under(self, cap: int) -> float:
        """How often a prompt is computed, because its responses do not fit under one token limit."""
        return float(np.ceil(self._groups / np.maximum(1, cap - self._prompts)).mean())

    def _mean_attention(self, shape: Shape) -> float:
        return sum(map(shape.attention_flops, self._totals.tolist())) / len(self._totals)
