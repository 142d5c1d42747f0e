"""From what a rank measured to a phase's result: scaled to the whole batch, and with its communication."""

from collections.abc import Sequence

from trainer.config.schema import Config
from trainer.parallel.traffic import Communication, Traffic
from trainer.specs.phases import BATCHING_KEYS, PHASE_ROLE
from trainer.telemetry.meter import Cost
from tuner.estimate.time.communication import communication_time, traffic_seconds
from tuner.estimate.time.engine import schedule_seconds, summed
from tuner.estimate.time.model import TimeModel
from tuner.estimate.time.results import CommunicationTime, EngineSpeed
from tuner.trials.engine_timer import EngineTimer
from tuner.trials.partial_pass import PartialPass
from tuner.trials.protocol import PhaseResult

MEMORY = ("peak_gib", "need_gib", "allocated_gib", "reserved_gib", "retries", "host_gib")


def result_of(cost: Cost, *earlier: Cost | None) -> PhaseResult:
    """The cost as it was measured, with the memory of what ran ``earlier`` for it, if that is more."""
    result = PhaseResult(
        seconds=cost.seconds, offload_seconds=cost.offload_seconds, wait_seconds=cost.wait_seconds
    )
    for name in MEMORY:
        known = [value for each in (cost, *earlier) if each and (value := getattr(each, name)) is not None]
        setattr(result, name, max(known, default=None))
    return result


class Projection:
    """Completes the results of one config. Under emulation it adds what the absent ranks would cost."""

    def __init__(self, config: Config, model: TimeModel, *, emulated: bool) -> None:
        self._config, self._model, self._emulated = config, model, emulated

    def of_phase(self, result: PhaseResult, phase: str, ran: Communication, part: PartialPass | None) -> None:
        """Scale a phase from the ``part`` that ran. A collective is scaled by what it is repeated for."""
        whole = part.whole_traffic(ran.traffic) if part else ran.traffic
        if part:
            exposed = (ran.seconds or 0.0) - (ran.hidden_seconds or 0.0)
            computing = part.projected_seconds(max(0.0, result.seconds - result.offload_seconds - exposed))
            result.seconds = computing + result.offload_seconds + exposed * self._growth(ran.traffic, whole)
            result.wait_seconds = min(result.seconds, result.wait_seconds / part.fraction_run)
            result.share, result.gave_up = part.fraction_run, part.gave_up
        if not self._emulated:
            result.communication = self._measured(ran, whole)
            return
        cover = None
        if phase in BATCHING_KEYS and PHASE_ROLE[phase] in self._model.shapes:
            cover = self._model.pass_work(self._config, phase).cover(result.seconds - result.offload_seconds)
        projected = communication_time(whole, self._config, self._model.rates, cover)
        result.communication = projected.model_copy(update={"basis": "projected"})
        result.seconds += projected.exposed_seconds

    def of_timed_engine(
        self, result: PhaseResult, timer: EngineTimer, speed: EngineSpeed, probing: Communication
    ) -> None:
        """Add the replayed generation to a result that holds the rest of the phase."""
        if self._emulated:
            speed = summed(speed, timer.work.parts["communication"])
        self._replay(result, timer, speed)
        assert result.generation is not None
        schedule = timer.replayer.schedule(self._config, timer.limits, speed)
        result.seconds += result.generation.seconds
        if self._emulated:
            own = timer.replayer.first_engine(self._config, timer.limits)
            result.wait_seconds += max(0.0, result.generation.seconds - schedule_seconds(own, speed))
            seconds = schedule_seconds(schedule, timer.work.parts["communication"])
            result.communication = CommunicationTime(seconds=seconds, hidden_seconds=0.0, basis="projected")
        else:
            result.communication = self._measured(probing, timer.work.work(schedule).traffic)

    def of_whole_generation(self, result: PhaseResult, timer: EngineTimer, ran: Communication) -> None:
        """Complete a generation that really ran. An emulated rank would also wait for the slowest engine."""
        self.of_phase(result, "gen", ran, None)
        estimate = timer.work.speed()
        own = timer.replayer.first_engine(self._config, timer.limits) if self._emulated else timer.schedule
        speed = estimate.scaled(result.seconds / schedule_seconds(own, estimate))
        self._replay(result, timer, speed)
        waiting = max(0.0, schedule_seconds(timer.schedule, speed) - result.seconds) * self._emulated
        result.seconds, result.wait_seconds = result.seconds + waiting, result.wait_seconds + waiting

    def _replay(self, result: PhaseResult, timer: EngineTimer, speed: EngineSpeed) -> None:
        generation = timer.replayer.generation(self._config, timer.limits, speed)
        result.generation = generation.model_copy(update={"basis": "modelled", "speed": speed})

    def _measured(self, ran: Communication, whole: Sequence[Traffic]) -> CommunicationTime | None:
        if self._config.world_size == 1 or ran.seconds is None:
            return None
        growth = self._growth(ran.traffic, whole)
        hidden = (ran.hidden_seconds or 0.0) * growth
        return CommunicationTime(seconds=ran.seconds * growth, hidden_seconds=hidden, basis="measured")

    def _growth(self, ran: Sequence[Traffic], whole: Sequence[Traffic]) -> float:
        """How many times as long the whole phase's collectives take as those that ran."""
        part, total = (traffic_seconds(each, self._config, self._model.rates) for each in (ran, whole))
        return total / part if part else 1.0
