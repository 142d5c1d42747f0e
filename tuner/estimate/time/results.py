"""What the models of time say about a phase, in the form that studies store."""

from typing import Literal, NamedTuple, Self

from pydantic import BaseModel

#: The fields of ``EngineSpeed`` beside its decode steps.
UNIT_COSTS = ("context", "prefill", "request", "admission")


class CommunicationTime(BaseModel):
    """The time of a phase's collectives on one rank.

    It is ``measured`` on real ranks, ``projected`` from counted bytes and a link speed beside measured
    compute, or ``estimated`` along with the rest of the phase.
    """

    seconds: float
    hidden_seconds: float  # of ``seconds``: while the GPU computed
    basis: Literal["measured", "projected", "estimated"]

    @property
    def exposed_seconds(self) -> float:
        """What communication adds to the phase's time."""
        return self.seconds - self.hidden_seconds


class EngineSpeed(BaseModel, frozen=True):
    """What an engine takes for each unit of its work, in seconds."""

    sequences: tuple[int, ...]  # batch sizes, rising
    steps: tuple[float, ...]  # a decode step at each of them, without reading the KV cache
    context: float  # reading one token's keys and values in a decode step
    prefill: float  # one token of a prompt
    request: float  # taking one request, and returning its response
    admission: float = 0.0  # what a step takes more for having any prompt in it

    def scaled(self, factor: float) -> Self:
        costs = {name: getattr(self, name) * factor for name in UNIT_COSTS}
        return type(self)(
            sequences=self.sequences, steps=tuple(step * factor for step in self.steps), **costs
        )


class EngineState(NamedTuple):
    """An engine at one moment of a generation."""

    seconds: float
    running: int  # sequences
    waiting: int
    cached_tokens: int


class GenerationReplay(BaseModel):
    """A step's generation on its slowest engine, as a model of the scheduler replays it.

    It is ``modelled`` from timings of the real engine, or ``estimated`` from published rates.
    """

    seconds: float  # without waking the engine, and putting it to sleep
    basis: Literal["modelled", "estimated"]
    sequences: int  # that this engine generates in a step
    cache_tokens: int | None  # None if the cache grows as it needs to
    preemptions: int
    timeline: list[EngineState]
    #: What ``seconds`` would be with one limit lifted, and for the longest response alone.
    unlimited_cache_seconds: float
    unlimited_sequences_seconds: float  # with no ``max_num_seqs``
    slowest_response_seconds: float
    speed: EngineSpeed | None = None  # the timings, if ``modelled``
