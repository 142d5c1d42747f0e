"""Timing a rank's engine for a few seconds, in place of generating a whole step."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

import numpy as np
import torch

from trainer.batching.batch import Batch, Ints
from trainer.config.rehearsal import Lengths
from trainer.rollout.engine import GenerationRequest
from trainer.rollout.generation import BatchRequest
from trainer.rollout.synthetic import SyntheticRollouts
from trainer.runtime.rank import Rank
from tuner.estimate.time.engine import EngineWork, fitted_speed, schedule_seconds
from tuner.estimate.time.generation import Replayer
from tuner.estimate.time.probes import Probe, Probes, fullest_probes
from tuner.estimate.time.rates import Rates
from tuner.estimate.time.results import EngineSpeed
from tuner.estimate.time.scheduler import SchedulerLimits, replay

#: Of each round, a trial replays this many engines, those that look slowest, and this many requests of each.
REPLAYED_ENGINES, REPLAYED_REQUESTS = 8, 4096
#: The probes are timed again, up to this many times in all, until they have taken this long.
MOST_REPEATS, ENOUGH_SECONDS = 5, 3.0


@dataclass(frozen=True)
class MadeUpRollouts(SyntheticRollouts):
    """Gives a step random responses of the forced lengths, and leaves the engine alone."""

    def generate(self, asked: BatchRequest) -> Batch:
        return self.made_up(asked)


class EngineTimer:
    """Times the engine for a step of these lengths. The engine has its weights, and all ranks take part."""

    def __init__(self, rank: Rank, lengths: Lengths, rates: Rates) -> None:
        self._rank, self._config, self.lengths = rank, rank.config, lengths
        self.work = EngineWork(rank.config, rank.inputs.sources["actor"].shape, rates)
        # All ranks must run the same probes, so they go by the smallest cache.
        smallest = -int(rank.world.max(torch.tensor([-(rank.engine.recorder.cache_tokens or 0)])))
        self.limits = SchedulerLimits.of(rank.config, smallest or None)
        self.replayer = Replayer(lengths, REPLAYED_ENGINES, REPLAYED_REQUESTS)
        self.schedule = self.replayer.schedule(rank.config, self.limits, self.work.speed())
        self._tokens = np.random.default_rng(0)  # the same on all ranks of an engine

    @cached_property
    def probes(self) -> Probes:
        return Probes.of(self.schedule, self.limits, self._config.max_sequence_length)

    @cached_property
    def fullest(self) -> Sequence[Probe]:
        return fullest_probes(self.schedule.requests, self.limits, self._config.max_sequence_length)

    def cheaper_than_the_step(self, probes: Sequence[Probe]) -> bool:
        """Whether these probes are estimated to take less than generating the whole step."""
        speed = self.work.speed()
        probing = sum(schedule_seconds(replay(probe, self.limits), speed) for probe in probes)
        return self._rank.world.any(probing < schedule_seconds(self.schedule, speed))

    def wake(self) -> float:
        """Make the engine claim its cache, and return how long that took."""
        smallest = self.probes.prefills[0]
        first = self.run(smallest)
        return max(0.0, first - self.run(smallest))

    def measure(self) -> EngineSpeed:
        """Fit the engine's speed to the probes' median times. Every rank gets the same result."""
        seconds = self._median_seconds(self.probes.fresh)
        first, _ = continued = self.probes.continued
        prompts = self._new_prompts(first)
        if self.limits.shares_prefixes:  # the timed runs then have no prefill
            self.run(first, prompts)
        seconds += self._median_seconds(continued, prompts, least_repeats=2 if self.limits.paged else 1)
        return fitted_speed(self.probes, self.limits, seconds)

    def run(self, probe: Probe, prompts: list[Ints] | None = None) -> float:
        """Generate after these prompts, or else after new ones. Returns the slowest rank's time."""
        rank, rollout = self._rank, self._config.actor_rollout_ref.rollout
        requests = [
            GenerationRequest(prompt, size.response, frozenset(), seed)
            for seed, (size, prompt) in enumerate(
                zip(probe, prompts or self._new_prompts(probe), strict=True)
            )
        ]
        start = time.perf_counter()
        rank.engine.generate(requests, rollout, rollout, rank.meter.heartbeat)
        rank.world.synchronize()
        return float(rank.world.max(torch.tensor([time.perf_counter() - start], dtype=torch.float64)))

    def _new_prompts(self, probe: Probe) -> list[Ints]:
        """Random prompts, which no prefix cache knows."""
        return [self._tokens.integers(self.work.shape.vocab, size=size.prompt) for size in probe]

    def _median_seconds(
        self, probes: Sequence[Probe], prompts: list[Ints] | None = None, least_repeats: int = 1
    ) -> list[float]:
        """Each probe's median time. Of two times it is the lower, since a busy host only ever adds to one."""
        repeats: list[list[float]] = []
        while len(repeats) < MOST_REPEATS and (
            len(repeats) < least_repeats or np.sum(repeats) < ENOUGH_SECONDS
        ):
            repeats.append([self.run(probe, prompts) for probe in probes])
        return [median_low(times) for times in zip(*repeats, strict=True)]
