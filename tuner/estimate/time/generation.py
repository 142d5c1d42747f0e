"""A step's generation: which requests each engine gets, and the replay of the slowest engine."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

import numpy as np

from trainer.batching.placement import place
from trainer.config.rehearsal import Lengths
from trainer.config.roles import engine_ranks, estimator_spec, round_size
from trainer.config.schema import Config
from tuner.estimate.time.engine import run_seconds, schedule_seconds
from tuner.estimate.time.results import EngineSpeed, EngineState, GenerationReplay
from tuner.estimate.time.sampling import sampled_replay
from tuner.estimate.time.scheduler import RequestSize, Schedule, SchedulerLimits, replay

TIMELINE_POINTS = 64


@dataclass(frozen=True)
class Round:
    """One call of every engine: a run of the batch's prompts, with ``n`` responses to each."""

    first: int
    prompts: int
    n: int
    engines: int


def rounds_of(config: Config, lengths: Lengths) -> list[Round]:
    """The step's rounds of sampling, and then ReMax's greedy round."""
    batch, n = config.data.train_batch_size, config.actor_rollout_ref.rollout.n
    engines = config.world_size // engine_ranks(config)
    size = round_size(config) if config.algorithm.filter_groups.enable else batch
    sampled = [Round(index * size % batch, size, n, engines) for index in range(lengths.rounds_in(config))]
    return sampled + [Round(0, batch, 1, engines)] * ("greedy_rollout" in estimator_spec(config).needs)


class Deal:
    """A round's requests, as ``Rollouts`` deals them to the engines without the responses' lengths."""

    def __init__(self, lengths: Lengths, each: Round) -> None:
        chosen = (each.first + np.arange(each.prompts)) % len(lengths.prompts)
        prompts = np.array(lengths.prompts)[chosen]
        responses = np.array(lengths.responses).reshape(len(lengths.prompts), -1)[chosen, : each.n].ravel()
        alike = np.full_like(responses, responses.max())
        self._owners = owners = place(
            prompts, alike, each.engines, balance_window=each.prompts, together=True
        )
        groups = np.arange(len(responses)) // each.n
        self._sizes = np.stack([groups, prompts[groups], responses], 1)
        longest = np.zeros(each.engines)
        np.maximum.at(longest, owners, responses)
        sums = (responses, responses * (prompts[groups] + responses / 2), prompts[groups] / each.n)
        #: For each engine: its longest response, its decoded tokens, the tokens that they read, its prompts.
        self._loads = np.stack([longest, *(np.bincount(owners, part, each.engines) for part in sums)], 1)
        self.requests = cache(self._requests_of)

    def slowest_first(self, speed: EngineSpeed) -> list[int]:
        """The engines, from the one that would take longest if no request had to wait."""
        per_sequence = (speed.steps[-1] - speed.steps[0]) / speed.sequences[-1]
        seconds = self._loads @ (speed.steps[0], per_sequence, speed.context, speed.prefill)
        order: list[int] = np.argsort(-seconds, kind="stable").tolist()
        return order

    def _requests_of(self, engine: int) -> list[RequestSize]:
        return [RequestSize(*size) for size in self._sizes[self._owners == engine].tolist()]


class Replayer:
    """Replays generations of one batch's lengths, and keeps the schedules that it has worked out.

    Of each round it replays the ``engines`` that look slowest, so its cost does not grow with their number.
    Of an engine with many more than ``requests``, it replays a sample.
    """

    def __init__(self, lengths: Lengths, engines: int = 2, requests: int = 256) -> None:
        self._lengths, self._engines, self._requests = lengths, engines, requests
        self._dealt, self._replay = (
            cache(partial(Deal, lengths)),
            lru_cache(maxsize=1024)(self._replay_engine),
        )

    def schedule(self, config: Config, limits: SchedulerLimits, speed: EngineSpeed) -> Schedule:
        """The step's rounds in turn. All engines wait for the slowest at the end of each."""
        slowest = []
        for each in rounds_of(config, self._lengths):
            suspects = self._dealt(each).slowest_first(speed)[: self._engines]
            replayed = (self._of_engine(each, engine, limits) for engine in suspects)
            slowest.append(max(replayed, key=lambda schedule: schedule_seconds(schedule, speed)))
        return Schedule.joined(slowest)

    def first_engine(self, config: Config, limits: SchedulerLimits) -> Schedule:
        """The schedule of the engine that an emulated job runs."""
        return Schedule.joined(
            [self._of_engine(each, 0, limits) for each in rounds_of(config, self._lengths)]
        )

    def generation(self, config: Config, limits: SchedulerLimits, speed: EngineSpeed) -> GenerationReplay:
        """The replay as a study stores it, with what each of the engine's limits costs."""
        schedule = self.schedule(config, limits, speed)
        longest = RequestSize(0, max(self._lengths.prompts), max(self._lengths.responses))

        def seconds_with(**lifted: int | None) -> float:
            return schedule_seconds(self.schedule(config, replace(limits, **lifted), speed), speed)  # type: ignore[arg-type]

        return GenerationReplay(
            seconds=schedule_seconds(schedule, speed),
            basis="estimated",
            sequences=schedule.requests,
            cache_tokens=limits.cache_tokens,
            preemptions=schedule.preemptions,
            timeline=_timeline(schedule, speed),
            unlimited_cache_seconds=seconds_with(cache_tokens=None),
            unlimited_sequences_seconds=seconds_with(max_sequences=schedule.requests),
            slowest_response_seconds=schedule_seconds(replay([longest], limits), speed),
        )

    def _of_engine(self, each: Round, engine: int, limits: SchedulerLimits) -> Schedule:
        """Limits that the requests cannot reach are dropped first, so that settings share their replays."""
        requests = self._dealt(each).requests(engine)
        limits = replace(limits, max_sequences=min(limits.max_sequences, max(1, len(requests))))
        roomy = self._replay(each, engine, replace(limits, cache_tokens=None))
        if limits.cache_tokens is None or roomy.cached.max(initial=0) <= limits.cache_tokens:
            return roomy
        return self._replay(each, engine, limits)

    def _replay_engine(self, each: Round, engine: int, limits: SchedulerLimits) -> Schedule:
        return sampled_replay(self._dealt(each).requests(engine), limits, self._requests)


def _timeline(schedule: Schedule, speed: EngineSpeed) -> list[EngineState]:
    """The engine's state at even intervals. A run's cache grows up to what it holds at its end."""
    seconds = run_seconds(schedule, speed)
    ends = seconds.cumsum()
    moments = np.linspace(0, ends[-1], TIMELINE_POINTS)
    runs = np.minimum(np.searchsorted(ends, moments), len(ends) - 1)
    to_come = (
        (ends[runs] - moments) / np.maximum(seconds[runs], 1e-12) * (schedule.steps * schedule.running)[runs]
    )
    states = zip(
        moments, schedule.running[runs], schedule.waiting[runs], schedule.cached[runs] - to_come, strict=True
    )
    return [
        EngineState(round(float(at), 4), int(on), int(off), max(0, int(held))) for at, on, off, held in states
    ]
