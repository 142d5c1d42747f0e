"""Timing a rank's engine for a few seconds, in place of generating a whole step."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from trainer.batching.batch import Batch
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
        repeats: list[list[float]] = []
        while len(repeats) < MOST_REPEATS and np.sum(repeats) < ENOUGH_SECONDS:
            repeats.append([self.run(probe) for probe in self.probes.timed])
        schedules = [replay(probe, self.limits) for probe in self.probes.timed]
        return fitted_speed(self.probes.sizes, list(zip(schedules, np.median(repeats, axis=0), strict=True)))

    def run(self, probe: Probe) -> float:
        """Generate after new random prompts, which no prefix cache knows. Returns the slowest rank's time."""
        rank, rollout, vocab = self._rank, self._config.actor_rollout_ref.rollout, self.work.shape.vocab
        requests = [
            GenerationRequest(
                self._tokens.integers(vocab, size=size.prompt), size.response, frozenset(), seed
            )
            for seed, size in enumerate(probe)
        ]
        start = time.perf_counter()
        rank.engine.generate(requests, rollout, rollout, rank.meter.heartbeat)
        rank.world.synchronize()
        return float(rank.world.max(torch.tensor([time.perf_counter() - start], dtype=torch.float64)))
