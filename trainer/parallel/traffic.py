"""What a phase sent between GPUs, and how long that took. Imports no GPU library."""

from dataclasses import dataclass, field
from typing import Literal

Source = Literal["fsdp", "ulysses", "engine", "weight_sync"]
CollectiveKind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all"]
Direction = Literal["forward", "backward"]
Period = Literal["micro_batch", "mini_batch", "phase"]


@dataclass(frozen=True)
class Collective:
    """One sort of exchange between the GPUs of a group."""

    source: Source
    kind: CollectiveKind
    ranks: int
    #: The distance between the group's ranks. It stays in one node if ``ranks * stride`` GPUs do.
    stride: int = 1
    #: The pass whose compute can run meanwhile. None if compute has to wait for it.
    overlaps: Direction | None = None
    #: What it is repeated for. A forward pass counts as one mini-batch.
    per: Period = "phase"


@dataclass
class Traffic:
    """All of this rank's calls of one collective in a phase."""

    collective: Collective
    calls: int = 0
    #: Summed over the calls: the whole tensor, after an all-gather and before a reduce-scatter.
    bytes: int = 0

    @property
    def sent_bytes(self) -> float:
        """What each rank sends over its link, as nccl-tests counts it for the bus bandwidth."""
        ranks, rounds = self.collective.ranks, 2 if self.collective.kind == "all_reduce" else 1
        return rounds * self.bytes * (ranks - 1) / ranks


@dataclass
class Communication:
    """A phase's collectives on this rank. Emulation counts them, and leaves their times None."""

    traffic: list[Traffic] = field(default_factory=list)
    #: How long at least one collective was running.
    seconds: float | None = None
    #: The part of ``seconds`` in which this rank computed too.
    hidden_seconds: float | None = None
