"""From a batch's prompts to each rank's part of the finished sequences."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trainer.batching.batch import Batch, Ints, Trajectory
from trainer.batching.placement import place
from trainer.config.schema import Config, Sampling
from trainer.data.preparation import Prompt
from trainer.parallel.world import World
from trainer.rollout.engine import Engine, GenerationRequest, Response


@dataclass(frozen=True)
class BatchRequest:
    """A whole batch to generate. Every rank holds the same one."""

    prompts: Sequence[Prompt]
    sampling: Sampling
    #: Names this batch among all of the run's, such as ``step 3``. It seeds the sampling.
    key: str
    #: Ranks get even token counts within each run of this many prompts.
    balance_window: int
    #: How many prompts were generated under the same key before these, in earlier rounds.
    first: int = 0

    @property
    def count(self) -> int:
        return len(self.prompts) * self.sampling.n


@dataclass(frozen=True)
class Rollouts:
    """Generates batches on an engine that is awake. Every rank must make the same calls."""

    config: Config
    engine: Engine
    world: World
    stop_tokens: frozenset[int]
    heartbeat: Callable[[], None]

    def generate(self, asked: BatchRequest) -> Batch:
        """Generate the responses, send each to the rank that will train on it, and return this rank's."""
        ids, responses = self._run_engine(asked)
        lengths = self._response_lengths(asked, ids, responses)
        return self.distribute(asked, lengths, dict(zip(ids.tolist(), responses, strict=True)))

    def distribute(self, asked: BatchRequest, lengths: Ints, held: Mapping[int, Response]) -> Batch:
        """Send the responses that this rank holds, by id, to the ranks that will train on them."""
        owners = self._owners(asked, lengths)
        outgoing: defaultdict[int, dict[int, Response]] = defaultdict(dict)
        for id, response in held.items():
            outgoing[int(owners[id])][id] = response
        arrived = {id: each for sent in self.world.exchange(outgoing).values() for id, each in sent.items()}
        return self._batch(asked, owners, lengths, arrived)

    @property
    def fixed_rounds(self) -> int | None:
        """How many rounds dynamic sampling must run whatever the scores are, if the lengths are forced."""
        return None

    def prompt_lengths(self, prompts: Sequence[Prompt], first: int = 0) -> Ints:
        """The tokens in each prompt. ``first`` is the request's."""
        return np.array([len(prompt.tokens) for prompt in prompts])

    def request(self, asked: BatchRequest, id: int) -> GenerationRequest:
        """The request for the sequence with this place in the whole batch."""
        stop = frozenset() if self.config.actor_rollout_ref.rollout.ignore_eos else self.stop_tokens
        # A hash, because some generators keep only the low 32 bits of a seed. vLLM takes 63 bits at most.
        place = asked.first * asked.sampling.n + id
        digest = hashlib.blake2b(f"{self._stream(asked)} {place}".encode(), digest_size=8).digest()
        prompt, limit = self._prompt(asked, id), self.config.data.max_response_length
        return GenerationRequest(prompt, limit, stop, seed=int.from_bytes(digest) >> 1)

    def _stream(self, asked: BatchRequest) -> str:
        return f"{self.config.trainer.seed} {self.config.actor_rollout_ref.rollout.seed} {asked.key}"

    def _prompt(self, asked: BatchRequest, id: int) -> Ints:
        return np.array(asked.prompts[id // asked.sampling.n].tokens, dtype=np.int64)

    def _run_engine(self, asked: BatchRequest) -> tuple[Ints, list[Response]]:
        """The ids and the responses that this rank takes from its engine."""
        world, engine, rollout = self.world, self.engine, self.config.actor_rollout_ref.rollout
        # Response lengths are not known yet, so engines get even numbers of requests.
        prompts, alike = (
            self.prompt_lengths(asked.prompts, asked.first),
            np.full(asked.count, self.config.data.max_response_length),
        )
        engine_of = place(
            prompts, alike, world.size // engine.ranks, balance_window=len(prompts), together=True
        )
        ids = np.flatnonzero(engine_of == world.rank // engine.ranks)
        requests = [self.request(asked, int(id)) for id in ids]
        responses = engine.generate(requests, asked.sampling, rollout, self.heartbeat)
        own = slice(world.rank % engine.ranks, None, engine.ranks)  # an engine's ranks all have its responses
        return ids[own], responses[own]

    def _response_lengths(self, asked: BatchRequest, ids: Ints, responses: list[Response]) -> Ints:
        own = torch.tensor([len(response.tokens) for response in responses], dtype=torch.int64)
        return self.world.assemble(ids, own, asked.count).numpy()

    def _owners(self, asked: BatchRequest, lengths: Ints) -> Ints:
        if not self.config.trainer.balance_batch:
            lengths = np.full_like(lengths, self.config.data.max_response_length)
        model = self.config.actor_rollout_ref.model
        prompts, together = (
            self.prompt_lengths(asked.prompts, asked.first),
            model.share_prompts and model.use_remove_padding,
        )
        return place(
            prompts, lengths, self.world.size, balance_window=asked.balance_window, together=together
        )

    def _batch(
        self, asked: BatchRequest, owners: Ints, lengths: Ints, responses: dict[int, Response]
    ) -> Batch:
        ids = np.flatnonzero(owners == self.world.rank).tolist()
        rows, log_probs = [], torch.zeros(len(ids), int(lengths.max()))
        for index, id in enumerate(ids):
            rows.append(Trajectory(id, self._prompt(asked, id), responses[id].tokens))
            log_probs[index, : len(responses[id].tokens)] = torch.from_numpy(responses[id].log_probs)
        return Batch(rows, asked.sampling.n, lengths, {"rollout_log_probs": log_probs})
