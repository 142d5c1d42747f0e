"""Measuring response lengths in a limited time, on an engine whose clock and responses are known."""

from types import SimpleNamespace

import numpy as np
import pytest

from trainer.config.rehearsal import LogNormal
from trainer.rollout.engine import GenerationRequest, Response
from tuner.trials import limited_rollout
from tuner.trials.limited_rollout import LimitedEngine

LIMIT, STOP = 8192, 0
LENGTHS = LogNormal(median=2800).draw(1024, LIMIT, "responses")


def seconds_of(sizes):
    return max(size.response for size in sizes) * (0.005 + 1e-4 * len(sizes))


class KnownEngine:
    """A prompt is its request's number. Every call takes as long as if no response had stopped."""

    ranks, clock = 1, 0.0

    def generate(self, requests, *_):
        self.clock += seconds_of([SimpleNamespace(response=request.max_tokens) for request in requests])
        return [Response(self._tokens(request), None) for request in requests]

    def _tokens(self, request):
        left = LENGTHS[request.prompt[0]] - (len(request.prompt) - 1)
        return np.array([1] * (left - 1) + [STOP])[: request.max_tokens]


def measured(seconds, monkeypatch):
    real = KnownEngine()
    monkeypatch.setattr(limited_rollout, "time", SimpleNamespace(perf_counter=lambda: real.clock))
    engine = LimitedEngine(real, SimpleNamespace(max=lambda values: values), seconds, seconds_of)
    requests = [GenerationRequest(np.array([at]), LIMIT, frozenset({STOP}), at) for at in range(len(LENGTHS))]
    lengths = [len(response.tokens) for response in engine.generate(requests, None, None, None)]
    assert real.clock <= seconds
    return lengths, engine


def test_with_time_enough_the_lengths_are_the_real_ones(monkeypatch):
    lengths, engine = measured(1000, monkeypatch)
    assert (tuple(lengths), engine.borrowed, engine.unfinished) == (LENGTHS, 0, 0)


def test_with_a_fifth_of_the_time_they_keep_their_distribution(monkeypatch):
    lengths, engine = measured(200, monkeypatch)
    assert (engine.borrowed > 0.7, engine.unfinished) == (True, 0)
    quantiles = [25, 50, 75, 90]
    assert np.percentile(lengths, quantiles) == pytest.approx(np.percentile(LENGTHS, quantiles), rel=0.15)


def test_responses_that_there_is_no_time_for_count_at_the_limit(monkeypatch):
    lengths, engine = measured(14, monkeypatch)
    assert 0 < engine.unfinished == lengths.count(LIMIT) / len(lengths) < 1
    assert max(length for length in lengths if length < LIMIT) <= LIMIT / 4
    assert measured(1, monkeypatch)[0] == [LIMIT] * len(LENGTHS)
