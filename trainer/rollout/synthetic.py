"""Rollouts for trials and rehearsals, with forced lengths, and random tokens where real ones are lacking."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trainer.batching.batch import Batch, Ints
from trainer.config.rehearsal import Lengths
from trainer.data.preparation import Prompt
from trainer.rollout.engine import GenerationRequest, Response
from trainer.rollout.generation import BatchRequest, Rollouts

_PROMPT_STREAM, _RESPONSE_STREAM = 0, 1


@dataclass(frozen=True)
class SyntheticRollouts(Rollouts):
    """Does the work of real rollouts at given lengths, and makes up what emulated ranks would have sent."""

    vocab: int
    has_tokenizer: bool  # without one, the prompts' tokens mean nothing
    forced: Lengths | None = None

    @property
    def fixed_rounds(self) -> int | None:
        return self.forced.rounds_in(self.config) if self.forced else None

    def made_up(self, asked: BatchRequest) -> Batch:
        """A batch of the forced lengths with random responses, made without the engine."""
        lengths = self._response_lengths(asked, np.arange(0), [])
        return self._batch(asked, self._owners(asked, lengths), lengths, {})

    def prompt_lengths(self, prompts: Sequence[Prompt], first: int = 0) -> Ints:
        if self.forced is None:
            return super().prompt_lengths(prompts)
        return np.take(self.forced.prompts, first + np.arange(len(prompts)), mode="wrap")

    def request(self, asked: BatchRequest, id: int) -> GenerationRequest:
        request = super().request(asked, id)
        if self.forced is None:
            return request
        return replace(request, max_tokens=self._forced_response(asked, id), stop_tokens=frozenset())

    def _forced_response(self, asked: BatchRequest, id: int) -> int:
        """Later rounds repeat the batch's lengths. A greedy response takes that of its group's first."""
        assert self.forced is not None
        prompts, (place, response) = len(self.forced.prompts), divmod(id, asked.sampling.n)
        group = len(self.forced.responses) // prompts
        return self.forced.responses[(asked.first + place) % prompts * group + response]

    def _prompt(self, asked: BatchRequest, id: int) -> Ints:
        real, place = super()._prompt(asked, id), asked.first + id // asked.sampling.n
        length = self.forced.prompts[place % len(self.forced.prompts)] if self.forced else len(real)
        if length == len(real) and self.has_tokenizer:
            return real
        # Repeating the text to fill the length would flatter the prefix cache.
        return self._random_tokens(asked, _PROMPT_STREAM, place, length)

    def _response_lengths(self, asked: BatchRequest, ids: Ints, responses: list[Response]) -> Ints:
        if self.forced is None:
            return super()._response_lengths(asked, ids, responses)
        return np.array([self._forced_response(asked, id) for id in range(asked.count)])

    def _batch(
        self, asked: BatchRequest, owners: Ints, lengths: Ints, responses: dict[int, Response]
    ) -> Batch:
        complete = dict(responses)
        for id in np.flatnonzero(owners == self.world.rank).tolist():
            if id not in complete:
                tokens = self._random_tokens(asked, _RESPONSE_STREAM, id, int(lengths[id]))
                complete[id] = Response(tokens, np.full(len(tokens), np.nan, dtype=np.float32))
        return super()._batch(asked, owners, lengths, complete)

    def _random_tokens(self, asked: BatchRequest, stream: int, index: int, length: int) -> Ints:
        seed = zlib.crc32(self._stream(asked).encode())
        return np.random.default_rng([seed, stream, index]).integers(self.vocab, size=length)
