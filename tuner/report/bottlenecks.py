"""What limits each phase of the best config, and how far the phase is from that limit."""

from dataclasses import dataclass

from trainer.specs.phases import Phase
from tuner.estimate.time.results import GenerationReplay
from tuner.estimate.time.work import PhaseTime
from tuner.report.forecast import Forecast
from tuner.report.words import PHASE_MEANINGS, number, whole_percent
from tuner.trials.protocol import PhaseResult

COMPUTE, BANDWIDTH, COMMUNICATION = "compute", "memory bandwidth", "communication"
OVERHEAD, TRANSFERS = "overhead on the host", "transfers to the host"
KV_CACHE, MAX_SEQUENCES, SLOWEST = "the KV cache", "max_num_seqs", "the slowest responses"
REWARD_FUNCTION, OTHER_RANKS, CPU = "the reward function", "other ranks", "the CPU"

#: An engine's setting limits generation if lifting it would save this fraction of the time.
_COSTLY_SETTING = 0.1
#: The slowest responses limit generation if the longest one alone takes this fraction of the time.
_LONG_TAIL = 0.7
#: Where a phase's counted work explains less of its time than this, the GPU mostly waits.
_LEAST_EXPLAINED = 1 / 3
_LIMIT_OF_PART = {
    "compute": COMPUTE,
    "memory": BANDWIDTH,
    "overhead": OVERHEAD,
    "streaming": TRANSFERS,
}


@dataclass(frozen=True)
class Bottleneck:
    """One phase, and what limits it."""

    phase: str
    seconds: float
    share: float  # of the step
    limit: str | None  # None if the study does not show it
    evidence: str  # a sentence with the figure that names the limit, if that is not ``least_seconds``
    least_seconds: float | None  # its counted work at the GPU's published peak rates

    @property
    def reached(self) -> float | None:
        """The fraction of its highest possible speed at which the phase runs."""
        return self.least_seconds / self.seconds if self.least_seconds and self.seconds else None


def bottlenecks(forecast: Forecast) -> list[Bottleneck]:
    """Every phase of the best config, the largest first."""
    found = []
    for name, phase in forecast.best.phases.items():
        modelled = forecast.modelled.get(name)
        least = modelled.limit[1] if modelled and forecast.rates.known else None
        if least and least > phase.seconds:  # nothing beats the peak rates, so the count is wrong
            least = None
        limit, evidence = _limit(forecast, name, phase, modelled)
        share = phase.seconds / forecast.best.step_seconds
        found.append(Bottleneck(name, phase.seconds, share, limit, evidence, least or None))
    return sorted(found, key=lambda bottleneck: -bottleneck.seconds)


def describe_largest(largest: Bottleneck) -> tuple[str, str]:
    """A sentence that names the largest phase and its limit, and the figures behind that."""
    meaning = f" ({PHASE_MEANINGS[largest.phase]})" if largest.phase in PHASE_MEANINGS else ""
    claim = f"The largest phase is {largest.phase}{meaning}, with {whole_percent(largest.share)} of the step."
    figures = largest.evidence
    if largest.least_seconds:
        least, took = number(largest.least_seconds, "s"), number(largest.seconds, "s")
        figures += f" At the GPU's peak rates its work would take {least}, and it takes {took}."
    return claim + (f" It is limited by {largest.limit}." if largest.limit else ""), figures.strip()


def _limit(
    forecast: Forecast, name: str, phase: PhaseResult, modelled: PhaseTime | None
) -> tuple[str | None, str]:
    """What a phase spends most of its time on. Measured waits come before the model's account of the rest."""
    if name == Phase.ADV:
        return OVERHEAD, ""
    if name == Phase.REWARD and not forecast.config.reward.reward_model.enable:
        return REWARD_FUNCTION, "That is the wait for scores after the forward passes have ended."
    if phase.generation and (found := _engine_limit(phase.generation)):
        return found
    exposed = phase.communication.exposed_seconds if phase.communication else 0.0
    waits = {TRANSFERS: phase.offload_seconds, COMMUNICATION: exposed, OTHER_RANKS: phase.wait_seconds}
    spent = _divided(forecast, phase.seconds - sum(waits.values()), modelled)
    for wait, seconds in waits.items():
        spent[wait] = spent.get(wait, 0.0) + seconds
    limit = max(spent, key=spent.__getitem__)
    return limit or None, f"It waits {number(waits[limit], 's')} for {limit}." if waits.get(limit) else ""


def _divided(forecast: Forecast, seconds: float, modelled: PhaseTime | None) -> dict[str, float]:
    """Divide measured seconds among the limits, in the model's proportions. An empty name is not known."""
    if forecast.config.trainer.device == "cpu":  # whose rates the model only guesses
        return {CPU: seconds}
    if modelled is None:
        return {"": seconds}
    parts = {limit: modelled.parts[part] for part, limit in _LIMIT_OF_PART.items()}
    explained = sum(parts.values())
    if forecast.rates.known and explained < _LEAST_EXPLAINED * seconds:
        return {OVERHEAD: seconds}
    return {limit: seconds * part / explained for limit, part in parts.items()}


def _engine_limit(generation: GenerationReplay) -> tuple[str, str] | None:
    """The limit of a generation that its scheduler holds up, with the figure that shows it."""
    seconds, limit, lifted = min(
        (generation.unlimited_cache_seconds, KV_CACHE, "a cache that never fills"),
        (generation.unlimited_sequences_seconds, MAX_SEQUENCES, "no limit on running sequences"),
    )
    whole = number(generation.seconds, "s")
    if seconds < (1 - _COSTLY_SETTING) * generation.seconds:
        return limit, f"With {lifted}, generation would take {number(seconds, 's')} in place of {whole}."
    if generation.slowest_response_seconds > _LONG_TAIL * generation.seconds:
        alone = number(generation.slowest_response_seconds, "s")
        return SLOWEST, f"The longest response alone takes {alone} of generation's {whole}."
    return None
