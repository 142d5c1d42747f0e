"""A phase's counted work on one rank, and the time that it takes."""

import math
from dataclasses import dataclass
from typing import Self

from trainer.parallel.traffic import Traffic
from tuner.estimate.time.rates import Rates
from tuner.estimate.time.results import CommunicationTime

#: What a phase's time consists of. The last three count only what is not hidden behind compute.
PARTS = (
    "compute",  # matrix products and attention
    "memory",  # reading and writing the device's memory
    "overhead",  # starting kernels, and the host's Python
    "offload",  # moving a model to and from the host between phases
    "streaming",  # using the host within a pass, under offload_policy and activation offload
    "communication",
)


@dataclass(frozen=True)
class Work:
    """What one rank does in one phase of a step."""

    flop: float = 0.0
    memory_bytes: float = 0.0
    micro_batches: float = 0.0  # in generation, the engine's steps
    to_host_bytes: float = 0.0
    from_host_bytes: float = 0.0
    traffic: tuple[Traffic, ...] = ()

    @property
    def collectives(self) -> dict[str, float]:
        """The bytes that the rank sends in each kind of collective."""
        sent: dict[str, float] = {}
        for each in self.traffic:
            sent[each.collective.kind] = sent.get(each.collective.kind, 0.0) + each.sent_bytes
        return sent


@dataclass(frozen=True)
class PhaseTime:
    """One phase's work and its estimated seconds."""

    work: Work
    parts: dict[str, float]  # the seconds of each of ``PARTS``
    #: For each resource, the seconds that the work would take if nothing else held it up.
    limits: dict[str, float]
    communication: CommunicationTime

    @classmethod
    def of(cls, work: Work, rates: Rates, communication: CommunicationTime, /, **parts: float) -> Self:
        """Price the work at peak rates. ``parts`` gives the seconds that do not follow from it alone."""
        limits = {
            "compute": work.flop / rates.flops,
            "memory_bandwidth": work.memory_bytes / rates.memory,
            "host": max(work.to_host_bytes, work.from_host_bytes) / rates.host,
            "communication": communication.seconds,
        }
        counted = {
            "compute": limits["compute"],
            "memory": limits["memory_bandwidth"],
            "communication": communication.exposed_seconds,
        }
        return cls(work, dict.fromkeys(PARTS, 0.0) | counted | parts, limits, communication)

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def limit(self) -> tuple[str, float]:
        """The resource that the phase asks most of, and the least time that it allows."""
        return max(self.limits.items(), key=lambda item: item[1])


def estimated(seconds: float = 0.0, hidden_seconds: float = 0.0) -> CommunicationTime:
    return CommunicationTime(seconds=seconds, hidden_seconds=hidden_seconds, basis="estimated")


#: The time of a phase that cannot run.
NEVER = PhaseTime(
    Work(), dict.fromkeys(PARTS, 0.0) | {"compute": math.inf}, {"compute": math.inf}, estimated()
)
