"""Models of how an engine schedules its requests. They count its steps, and know nothing of seconds."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trainer.config.keys import ENGINE_ARGUMENTS
from trainer.config.roles import engine_spec
from trainer.config.schema import Config

BLOCK_TOKENS = 16  # a paged cache is handed out, and shared, in whole blocks
Floats = NDArray[np.float64]


class RequestSize(NamedTuple):
    """One request as the scheduler comes to see it. Requests of one ``group`` have the same prompt."""

    group: int
    prompt: int
    response: int


@dataclass(frozen=True)
class SchedulerLimits:
    """The settings that decide which requests run in each step."""

    paged: bool  # continuous batching on a paged cache, as in vLLM; otherwise one padded batch after another
    max_sequences: int
    max_batched_tokens: int
    cache_tokens: int | None  # None if the cache grows as it needs to
    burst: int = 1
    shares_prefixes: bool = False

    @classmethod
    def of(cls, config: Config, cache_tokens: int | None) -> Self:
        rollout, spec = config.actor_rollout_ref.rollout, engine_spec(config)
        if not spec.preallocates:
            return cls(False, rollout.max_num_seqs, rollout.max_num_batched_tokens, None)
        own = config.value(ENGINE_ARGUMENTS[rollout.name])  # the engine's own arguments win
        most, batched = (
            own[key] if isinstance(own.get(key), int) else getattr(rollout, key)
            for key in ("max_num_seqs", "max_num_batched_tokens")
        )
        burst = rollout.decode_burst if "decode_burst" in spec.keys else 1
        return cls(True, most, max(batched, most), cache_tokens, burst, rollout.enable_prefix_caching)


@dataclass(frozen=True)
class Schedule:
    """What an engine did. Each array has one entry for each run of steps over the same sequences."""

    steps: Floats
    running: Floats
    context: Floats  # the tokens whose keys and values those steps read, summed over the steps
    prefill: Floats  # the tokens of prompts, and of preempted sequences, that were computed
    waiting: Floats
    cached: Floats  # the tokens in the cache at the end
    requests: int
    preemptions: int = 0

    @classmethod
    def of(cls, runs: Sequence[Sequence[float]], requests: int, preemptions: int = 0) -> Self:
        steps, running, context, prefill, waiting, cached = np.array(runs, dtype=float).reshape(-1, 6).T
        return cls(steps, running, context, prefill, waiting, cached, requests, preemptions)

    @classmethod
    def joined(cls, schedules: Sequence[Self]) -> Self:
        """The schedules, one after another."""
        runs = [
            np.stack([s.steps, s.running, s.context, s.prefill, s.waiting, s.cached], 1) for s in schedules
        ]
        requests, preemptions = sum(s.requests for s in schedules), sum(s.preemptions for s in schedules)
        return cls.of(np.concatenate(runs), requests, preemptions)  # type: ignore[arg-type]


def replay(requests: Sequence[RequestSize], limits: SchedulerLimits) -> Schedule:
    """Schedule the requests as the engine would, which learns a response's length only when it ends."""
    return _PagedScheduler(requests, limits).run() if limits.paged else _padded_batches(requests, limits)


def _padded_batches(requests: Sequence[RequestSize], limits: SchedulerLimits) -> Schedule:
    """Batches of similar prompts, padded to the longest. A sequence leaves its batch when it ends."""
    ordered, runs = sorted(requests, key=lambda request: request.prompt), []
    for start in range(0, len(ordered), limits.max_sequences):
        batch = ordered[start : start + limits.max_sequences]
        padded, waiting = batch[-1].prompt, len(ordered) - start - len(batch)
        chunks = math.ceil(padded / max(1, limits.max_batched_tokens // len(batch)))
        runs.append((chunks, len(batch), 0.0, len(batch) * padded, waiting, len(batch) * padded))
        done = 1  # the prefill yields the first token
        for ended, length in enumerate(sorted(request.response for request in batch)):
            if length > done:
                steps, running = length - done, len(batch) - ended
                context = steps * running * (padded + (done + length - 1) / 2)
                runs.append((steps, running, context, 0, waiting, running * (padded + length - 1)))
                done = length
    return Schedule.of(runs, len(requests))


class _PagedScheduler:
    """vLLM's policy: admit in order while there is room, and preempt the newest sequence when there is none.

    It jumps from one event to the next, so its cost grows with the requests and not with their lengths.
    """

    def __init__(self, requests: Sequence[RequestSize], limits: SchedulerLimits) -> None:
        self._requests, self._limits = requests, limits
        self._capacity = math.inf if limits.cache_tokens is None else limits.cache_tokens
        self._reserve = limits.burst + BLOCK_TOKENS // 2  # a burst's tokens, and half a block that is empty
        self._waiting = deque(range(len(requests)))
        self._running: dict[int, int] = {}  # each one's step of its first token, in the order of admission
        self._ends: list[tuple[int, int]] = []  # a heap of the steps at which they end
        self._sharers: dict[int, int] = {}  # how many running sequences have each group's prompt
        self._preempted: dict[int, tuple[int, float]] = {}  # tokens generated, and ``_written`` at the time
        self._now = self._preemptions = self._owed = 0
        self._used = self._context = self._written = 0.0

    def run(self) -> Schedule:
        runs = []
        while self._running or self._waiting:
            preempted = self._make_room()
            prefill = self._prefill(admit=not preempted)
            running, steps = len(self._running), self._steps_to_next_event()
            context = steps * (self._context + running * (steps - 1) / 2)
            self._now += steps
            self._used += running * steps
            self._written += running * steps
            self._context += running * steps
            runs.append(
                (steps, running, context, prefill, len(self._waiting), min(self._used, self._capacity))
            )
            while self._ends and self._ends[0][0] <= self._now:
                end, index = heapq.heappop(self._ends)
                if self._running.get(index) == end - self._requests[index].response:  # and not put off since
                    self._release(index)
        return Schedule.of(runs, len(self._requests), self._preemptions)

    def _make_room(self) -> bool:
        """Preempt sequences until the others can take their next burst, and say whether any had to go."""
        before = self._preemptions
        while self._used > self._capacity and len(self._running) > 1:
            index = next(reversed(self._running))
            self._preempted[index] = self._release(index), self._written
            self._waiting.appendleft(index)
            self._preemptions, self._owed = self._preemptions + 1, 0
        return self._preemptions > before

    def _prefill(self, *, admit: bool) -> int:
        """Fill a step's tokens with prompts, and return how many. The rest of the last prompt is owed."""
        budget = max(1, self._limits.max_batched_tokens - len(self._running))
        while admit and self._owed < budget and self._can_admit():
            self._owed += self._admit(self._waiting.popleft())
        tokens = min(self._owed, budget)
        self._owed -= tokens
        if self._owed:  # the newest sequence samples nothing in this step
            index = next(reversed(self._running))
            self._running[index] += 1
            heapq.heappush(self._ends, (self._running[index] + self._requests[index].response, index))
            self._used, self._context = self._used - 1, self._context - 1
        return tokens

    def _steps_to_next_event(self) -> int:
        """Whole bursts until a sequence ends or the cache is full. A step with half a prompt runs alone."""
        if self._owed:
            return 1
        burst = self._limits.burst
        if self._can_admit():
            return burst
        bursts = math.ceil((self._ends[0][0] - self._now) / burst)
        if self._capacity < math.inf and len(self._running) > 1:
            bursts = min(bursts, int((self._capacity - self._used) / (burst * len(self._running))) + 1)
        return burst * max(1, bursts)

    def _can_admit(self) -> bool:
        if not self._waiting or len(self._running) >= self._limits.max_sequences:
            return False
        index = self._waiting[0]
        request, (generated, _) = self._requests[index], self._preempted.get(index, (0, 0))
        shared = self._shareable(request) if self._sharers.get(request.group) else 0
        return (
            not self._running
            or self._used + request.prompt - shared + generated + self._reserve <= self._capacity
        )

    def _admit(self, index: int) -> int:
        """Start a sequence, and return the tokens that must be computed for it."""
        request, (generated, written) = self._requests[index], self._preempted.get(index, (0, -math.inf))
        sharers = self._sharers.get(request.group, 0)
        new = request.prompt + generated - (self._shareable(request) if sharers else 0)
        # The blocks of a preempted sequence can be found again until others have overwritten them.
        computed = max(1, int(min(new, self._written - written))) if self._limits.shares_prefixes else new
        self._sharers[request.group] = sharers + 1
        self._running[index] = self._now - generated
        heapq.heappush(self._ends, (self._now - generated + request.response, index))
        self._used += new + self._reserve
        self._written += computed
        self._context += request.prompt + generated
        return computed

    def _release(self, index: int) -> int:
        """Free a sequence's cache, and return how many tokens it has generated."""
        request, generated = self._requests[index], self._now - self._running.pop(index)
        self._sharers[request.group] -= 1
        kept = self._shareable(request) if self._sharers[request.group] else 0
        self._used -= request.prompt + generated + self._reserve - kept
        self._context -= request.prompt + generated
        return generated

    def _shareable(self, request: RequestSize) -> int:
        """The whole blocks of a prompt, without its last token, which every sequence must compute."""
        return (request.prompt - 1) // BLOCK_TOKENS * BLOCK_TOKENS * self._limits.shares_prefixes
