"""The time of counted collectives on given links, and how much of it compute hides."""

from collections.abc import Iterable
from dataclasses import dataclass

from trainer.config.schema import Config
from trainer.parallel.traffic import Collective, Direction, Traffic
from tuner.estimate.time.rates import COLLECTIVE, Rates
from tuner.estimate.time.results import CommunicationTime
from tuner.estimate.time.work import estimated


@dataclass(frozen=True)
class Cover:
    """The compute of a pass, behind which its collectives can run."""

    seconds: dict[Direction, float]  # of the whole pass
    micro_batches: float
    mini_batches: float  # a forward pass counts as one
    layers: int


def link_speed(collective: Collective, config: Config, rates: Rates) -> float:
    """Bytes per second for each rank. A ring over nodes uses the network adapter of each of its ranks."""
    per_node = config.trainer.n_gpus_per_node
    if collective.ranks * collective.stride <= per_node:
        return rates.node_link
    together = per_node // collective.stride
    return min(rates.node_link, rates.network * together) if together > 1 else rates.network


def traffic_seconds(traffic: Iterable[Traffic], config: Config, rates: Rates) -> float:
    """The time of these collectives, one after another."""
    return sum(
        each.sent_bytes / link_speed(each.collective, config, rates) + each.calls * COLLECTIVE
        for each in traffic
        if each.collective.ranks > 1
    )


def communication_time(
    traffic: Iterable[Traffic], config: Config, rates: Rates, cover: Cover | None = None
) -> CommunicationTime:
    """Price a phase's collectives. On a CPU they take the cores that would compute, so none is hidden."""
    timed = [(each.collective, traffic_seconds([each], config, rates)) for each in traffic]
    hidden = 0.0
    for direction, compute in cover.seconds.items() if cover and config.trainer.device == "cuda" else ():
        assert cover is not None
        own = [(collective.per, seconds) for collective, seconds in timed if collective.overlaps == direction]
        repeated = sum(seconds for per, seconds in own if per == "micro_batch")
        once = sum(seconds for per, seconds in own if per != "micro_batch")
        # What happens once in a mini-batch has only one of its micro-batches to hide behind.
        spare = max(0.0, compute - repeated) * cover.mini_batches / cover.micro_batches
        # A layer's collective runs beside its neighbour's compute, and one layer has no such neighbour.
        hidden += (min(repeated, compute) + min(once, spare)) * (1 - 1 / cover.layers)
    return estimated(sum(seconds for _, seconds in timed), hidden)
