"""What a rollout engine did while it generated. Imports no GPU library."""

import time
from dataclasses import dataclass, field

MAX_SAMPLES = 256


@dataclass(frozen=True)
class EngineSample:
    """The engine's state at one moment."""

    seconds: float  # since the record began
    running: int  # sequences
    waiting: int
    cached_tokens: int  # that the running sequences hold in the KV cache, a shared prefix once
    preemptions: int  # so far


@dataclass
class EngineActivity:
    """One engine's record of a phase. Its peak and its count cover every step, and its samples some."""

    #: The size of the KV cache. None if the cache grows as needed.
    cache_tokens: int | None = None
    peak_cached_tokens: int = 0
    preemptions: int = 0
    samples: list[EngineSample] = field(default_factory=list)

    @property
    def peak_cache_use(self) -> float | None:
        """The largest fraction of the KV cache that was in use."""
        return self.peak_cached_tokens / self.cache_tokens if self.cache_tokens else None


class ActivityRecorder:
    """Collects an engine's reports, and thins them so that a long generation takes no more room."""

    def __init__(self) -> None:
        #: The size of the engine's KV cache, which the engine keeps up to date.
        self.cache_tokens: int | None = None
        self.restart()

    def restart(self) -> None:
        self._activity, self._start, self._interval = EngineActivity(), time.perf_counter(), 0.0

    def note(self, running: int, waiting: int, cached_tokens: int, preempted: int = 0) -> None:
        """Record a step of the engine. ``preempted`` counts the sequences preempted since the last one."""
        activity, samples, now = self._activity, self._activity.samples, time.perf_counter() - self._start
        activity.preemptions += preempted
        activity.peak_cached_tokens = max(activity.peak_cached_tokens, cached_tokens)
        if len(samples) > 1 and samples[-1].seconds - samples[-2].seconds < self._interval:
            samples.pop()  # it was kept only for being the latest
        if len(samples) == MAX_SAMPLES:
            del samples[1::2]
            self._interval = now / len(samples)
        samples.append(EngineSample(now, running, waiting, cached_tokens, activity.preemptions))

    def take(self) -> EngineActivity:
        """Return the record so far, and begin a new one."""
        activity, self._activity.cache_tokens = self._activity, self.cache_tokens
        self.restart()
        return activity
