"""Replaying a part of a large engine's requests, so that an estimate's cost is bounded."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tuner.estimate.time.scheduler import RequestSize, Schedule, SchedulerLimits, replay

FEWEST_AT_ONCE = 8  # sequences of the greatest length, and prompts, that a smaller engine keeps
FEWEST_TURNS = 4  # times that a shortened queue still fills the engine


def sampled_replay(requests: Sequence[RequestSize], limits: SchedulerLimits, most: int) -> Schedule:
    """Replay about ``most`` of the requests on an engine that is as much smaller, and scale the result up.

    The sample has the longest response. The smaller engine still runs enough sequences to behave alike.
    """
    longest = max(requests, key=lambda request: request.response, default=RequestSize(0, 1, 1))
    groups = list(dict.fromkeys(request.group for request in requests))
    at_once = min(
        limits.max_sequences, (limits.cache_tokens or math.inf) / (longest.prompt + longest.response)
    )
    every = int(min(len(requests) / most, at_once / FEWEST_AT_ONCE, len(groups) / FEWEST_AT_ONCE))
    if every < 2:
        return _shortened_replay(requests, limits, most)
    every = 1 << every.bit_length() - 1  # so that most settings of an engine replay the same sample
    kept = set(groups[groups.index(longest.group) % every :: every])
    sample = [request for request in requests if request.group in kept]
    scale = sum(request.response for request in requests) / sum(request.response for request in sample)
    smaller = replace(
        limits,
        max_sequences=math.ceil(limits.max_sequences * len(sample) / len(requests)),
        max_batched_tokens=math.ceil(limits.max_batched_tokens / scale),
        cache_tokens=limits.cache_tokens and round(limits.cache_tokens / scale),
    )
    part = _shortened_replay(sample, smaller, most)
    counts = (scale * each for each in (part.running, part.context, part.prefill, part.waiting, part.cached))
    running, context, prefill, waiting, cached = counts
    preemptions = round(scale * part.preemptions)
    return Schedule(part.steps, running, context, prefill, waiting, cached, len(requests), preemptions)


def _shortened_replay(requests: Sequence[RequestSize], limits: SchedulerLimits, most: int) -> Schedule:
    """Replay only the end of a long queue, and repeat the steps in which requests waited for the rest."""
    tokens = [request.response for request in requests]
    at_once = min(limits.max_sequences, (limits.cache_tokens or math.inf) * len(tokens) / max(1, sum(tokens)))
    kept = max(2 * most, math.ceil(FEWEST_TURNS * at_once))
    if not limits.paged or len(requests) <= kept:
        return replay(requests, limits)
    part = replay(requests[-kept:], limits)
    queued = np.flatnonzero(part.waiting)
    decoded = part.steps * part.running
    factor = 1 + sum(tokens[:-kept]) / sum(tokens[-kept:]) * float(decoded.sum() / decoded[queued].sum())
    runs = np.concatenate([np.tile(queued, round(factor) - 1), np.arange(len(part.steps))])
    weight = np.where(part.waiting[runs] > 0, factor / round(factor), 1.0)
    steps, context, prefill = (weight * each[runs] for each in (part.steps, part.context, part.prefill))
    preemptions = round(factor * part.preemptions)
    states = part.waiting[runs], part.cached[runs]
    return Schedule(steps, part.running[runs], context, prefill, *states, len(requests), preemptions)
