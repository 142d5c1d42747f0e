"""Learning the lengths of a model's real responses in a limited time."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trainer.config.schema import Rollout, Sampling
from trainer.parallel.world import World
from trainer.rollout.engine import Engine, GenerationRequest, Response
from tuner.estimate.time.scheduler import RequestSize

STAGES = 4


class LimitedEngine(Engine):
    """Generates in stages, each of which continues as many unfinished responses as it has time for.

    A response that is dropped takes the length of one that went on, both chosen at random, so the lengths
    keep their distribution. If not even one can go on, those that are left count at their limit.
    ``seconds_of`` says how long the real engine takes for requests of given sizes.
    """

    def __init__(
        self, engine: Engine, world: World, seconds: float, seconds_of: Callable[[list[RequestSize]], float]
    ) -> None:
        self._engine, self._world, self._seconds, self._seconds_of = engine, world, seconds, seconds_of
        self.ranks = engine.ranks
        #: The fractions of this engine's responses whose lengths are another's, and that count at the limit.
        self.borrowed = self.unfinished = 0.0

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._engine.load(weights)

    def sleep(self) -> None:
        self._engine.sleep()

    def generate(
        self,
        requests: Sequence[GenerationRequest],
        sampling: Sampling,
        settings: Rollout,
        heartbeat: Callable[[], None],
    ) -> list[Response]:
        """Responses of the right lengths. Their tokens mean nothing."""
        start, limit = time.perf_counter(), max((request.max_tokens for request in requests), default=0)
        texts, lengths = [request.prompt for request in requests], np.full(len(requests), limit)
        going, done = np.random.default_rng(0).permutation(len(requests)).tolist(), 0
        donors: dict[int, int] = {}
        for stage in range(STAGES):
            # All ranks of an engine must choose the same requests, so they go by one clock.
            left = self._seconds - float(self._world.max(torch.tensor([time.perf_counter() - start])))
            tokens = math.ceil(limit * (stage + 1) / STAGES) - done
            sizes = [RequestSize(index, len(texts[index]), tokens) for index in going]
            if not (kept := going[: self._affordable(sizes, left, STAGES - stage) if tokens else 0]):
                continue
            donors |= {index: kept[at % len(kept)] for at, index in enumerate(going[len(kept) :])}
            asked = [
                replace(requests[i], prompt=texts[i], max_tokens=tokens, seed=requests[i].seed ^ stage)
                for i in kept
            ]
            going = []
            for index, response in zip(
                kept, self._engine.generate(asked, sampling, settings, heartbeat), strict=True
            ):
                if response.tokens[-1] in requests[index].stop_tokens:
                    lengths[index] = done + len(response.tokens)
                else:
                    texts[index] = np.concatenate([texts[index], response.tokens])
                    going.append(index)
            done += tokens
        unfinished = np.isin(np.arange(len(requests)), going if done < limit else [])
        for index, donor in reversed(donors.items()):  # a donor may itself have been dropped later
            lengths[index], unfinished[index] = lengths[donor], unfinished[donor]
        self.borrowed, self.unfinished = (
            count / max(1, len(requests)) for count in (len(donors), unfinished.sum())
        )
        return [Response(np.zeros(length, np.int64), np.zeros(length, np.float32)) for length in lengths]

    def _affordable(self, sizes: list[RequestSize], left: float, stages: int) -> int:
        """How many requests fit in a stage's share of the time left, or cost little more than one alone."""
        if not sizes or (alone := self._seconds_of(sizes[:1])) > left:
            return 0
        allowed = min(left, max(left / stages, 1.25 * alone))
        return bisect_right(
            range(1, len(sizes) + 1), allowed, key=lambda count: self._seconds_of(sizes[:count])
        )
