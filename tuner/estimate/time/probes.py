"""The short generations from which an engine's speed is fitted, and those that fill its memory."""

import math
from dataclasses import dataclass, replace
from typing import Self

from tuner.estimate.time.scheduler import BLOCK_TOKENS, RequestSize, Schedule, SchedulerLimits, replay

#: A few requests that an engine generates together, each with a prompt of its own.
Probe = tuple[RequestSize, ...]

DECODE_STEPS = 64  # of a probe, or two bursts if that is more
#: The probe of long contexts decodes for longer, since most of a step's time is scaled up from it.
LONG_DECODE_STEPS = 192
SHORT_PROMPT = 8
#: The most tokens of long prompts whose prefill is timed.
PREFILL_TOKENS = 32768
#: The most tokens that the probe of long contexts caches. Attention reads a small cache more slowly,
#: so it should be as full as in a real step. Without prefix caching, every run must compute them again.
CONTEXT_TOKENS, UNCACHED_CONTEXT_TOKENS = 262144, 65536


@dataclass(frozen=True)
class Probes:
    """Generations that span the batch sizes and context lengths of a step's schedule."""

    sizes: tuple[int, ...]  # the batch sizes at which a decode step is timed
    decoding: tuple[Probe, ...]
    #: One token from each request, which shows what is not decoding: the smallest, widest and longest batch.
    prefills: tuple[Probe, Probe, Probe]
    #: The same long prompts, for one token and for many. They differ only by decode steps at long contexts.
    continued: tuple[Probe, Probe]

    @classmethod
    def of(cls, schedule: Schedule, limits: SchedulerLimits, longest: int) -> Self:
        """``longest`` is the most tokens that the engine allows in one sequence."""
        steps = min(max(DECODE_STEPS, 2 * limits.burst), max(1, longest // 2))
        short = min(SHORT_PROMPT, longest - steps)
        room = limits.cache_tokens or math.inf
        top = int(max(1, min(schedule.running.max(), room / (short + steps + _slack(limits)))))
        sizes = sorted({top, math.ceil(top / 2), *(4**power for power in range(8) if 2 * 4**power < top)})
        # A context of the usual length, and as many sequences of it as the step ever has at once.
        usual = schedule.context.sum() / (schedule.steps @ schedule.running)
        long_steps = max(steps, min(LONG_DECODE_STEPS, longest // 4))
        long = int(max(short, min(usual - long_steps / 2, longest - long_steps - limits.burst)))
        most = CONTEXT_TOKENS if limits.shares_prefixes else UNCACHED_CONTEXT_TOKENS
        tokens = min(most, room, (schedule.context / schedule.steps).max())
        count = int(max(1, min(top, tokens / (long + long_steps + _slack(limits)))))
        prefilled = min(count, math.ceil(PREFILL_TOKENS / long))
        return cls(
            sizes=tuple(sizes),
            decoding=tuple(_alike(size, short, steps) for size in sizes),
            prefills=(_alike(1, short, 1), _alike(top, short, 1), _alike(prefilled, long, 1)),
            continued=(_alike(count, long, 1), _alike(count, long, long_steps)),
        )

    @property
    def fresh(self) -> tuple[Probe, ...]:
        """The probes that get new prompts in every run."""
        return *self.prefills, *self.decoding

    @property
    def timed(self) -> tuple[Probe, ...]:
        return *self.fresh, *self.continued

    def schedules(self, limits: SchedulerLimits) -> list[Schedule]:
        """The schedule of each timed probe. Prompts that the prefix cache holds all start in one step."""
        at_once = replace(limits, max_batched_tokens=2 * CONTEXT_TOKENS) if limits.shares_prefixes else limits
        return [replay(probe, limits) for probe in self.fresh] + [replay(p, at_once) for p in self.continued]


def fullest_probes(sequences: int, limits: SchedulerLimits, longest: int) -> tuple[Probe, Probe]:
    """The steps in which a paged engine needs most memory: all its sequences, then also all its tokens.

    Its cache is claimed beforehand, so nothing else in a longer generation takes more.
    """
    sequences = min(sequences, limits.max_sequences)
    steps = min(2 * limits.burst + _admitting_steps(sequences, limits), max(1, longest // 2))
    short = min(SHORT_PROMPT, longest - steps)
    long = min(sequences, math.ceil(limits.max_batched_tokens / (longest - steps)) + 1)
    mixed = (*_alike(sequences - long, short, steps), *_alike(long, longest - steps, steps, first=sequences))
    return _alike(sequences, short, steps), mixed


def _admitting_steps(sequences: int, limits: SchedulerLimits) -> int:
    """The steps until so many short prompts all run. Those that run take a token of each step's budget."""
    steps = prefilled = 0
    while (running := prefilled // SHORT_PROMPT) < sequences:
        steps, prefilled = steps + 1, prefilled + max(1, limits.max_batched_tokens - running)
    return steps


def _alike(count: int, prompt: int, response: int, first: int = 0) -> Probe:
    """Every other prompt is a token shorter, since a batch with no padding can take a faster path."""
    return tuple(RequestSize(first + at, max(1, prompt - at % 2), response) for at in range(count))


def _slack(limits: SchedulerLimits) -> int:
    """What a sequence may hold in a paged cache beyond its tokens."""
    return 2 * limits.burst + BLOCK_TOKENS
