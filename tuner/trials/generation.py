"""The ways in which a worker runs ``gen``: timed in short probes, at its fullest, or for the real lengths."""

import time
from dataclasses import replace

import torch

from trainer.config.keys import ROLLOUT
from trainer.config.rehearsal import Lengths
from trainer.config.roles import engine_spec
from trainer.rollout.synthetic import SyntheticRollouts
from trainer.runtime.rank import Rank
from trainer.specs.phases import Phase
from trainer.step import Step
from trainer.telemetry.meter import Cost
from tuner.estimate.time.engine import schedule_seconds
from tuner.estimate.time.rates import Rates
from tuner.estimate.time.results import EngineSpeed
from tuner.estimate.time.scheduler import replay
from tuner.trials.engine_timer import EngineTimer, MadeUpRollouts
from tuner.trials.limited_rollout import LimitedEngine
from tuner.trials.projection import Projection, result_of
from tuner.trials.protocol import PhaseResult


class GenerationTrials:
    """Runs a rank's ``gen`` phases, and remembers the speed of each engine that it has timed."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._speeds: dict[tuple[object, ...], EngineSpeed] = {}

    def whole(self, step: Step, timer: EngineTimer, projection: Projection) -> PhaseResult:
        """Generate all of the step's responses."""
        cost = step.run_phase(Phase.GEN)
        result = result_of(cost)
        projection.of_whole_generation(result, timer, cost.communication)
        return result

    def modelled(
        self, step: Step, timer: EngineTimer, projection: Projection, *, afresh: bool
    ) -> PhaseResult:
        """Time the engine and replay the step, unless that takes longer than the step itself.

        An engine that has been timed before only shows its memory, unless it is to be timed ``afresh``.
        """
        if not timer.cheaper_than_the_step(timer.probes.timed):
            return self.whole(step, timer, projection)
        rank = self._rank
        settings = [rank.config.value(f"{ROLLOUT}.{key}") for key in engine_spec(rank.config).keys]
        key = repr(settings), timer.probes
        with rank.meter.phase(Phase.GEN) as probing:
            waking = timer.wake()
            for probe in timer.probes.prefills[1:]:  # the first run of a shape may compile kernels
                timer.run(probe)
            if afresh or key not in self._speeds:
                self._speeds[key] = timer.measure()
        result = result_of(_finish_without_engine(step), probing)
        result.seconds += waking
        projection.of_timed_engine(result, timer, self._speeds[key], probing.communication)
        result.share = probing.seconds / result.seconds
        return result

    def fullest(self, step: Step, timer: EngineTimer) -> PhaseResult:
        """Take all the memory that generation can. An engine whose cache grows must generate everything."""
        if not (timer.limits.paged and timer.cheaper_than_the_step(timer.fullest)):
            return result_of(step.run_phase(Phase.GEN))
        with self._rank.meter.phase(Phase.GEN) as probing:
            for probe in timer.fullest:
                timer.run(probe)
        result = result_of(_finish_without_engine(step), probing)
        result.seconds, result.share = result.seconds + probing.seconds, 0.0
        return result

    def real_lengths(self, step: Step, rates: Rates, seconds: float | None) -> tuple[Lengths, str]:
        """The lengths of one real batch, and a sentence on what the time limit left out, if anything."""
        rank, start = self._rank, time.perf_counter()
        prompts = tuple(step.rollouts.prompt_lengths(step.prompts).tolist())
        rounds = Lengths.typical(rank.config, prompts).rounds
        worst = Lengths(prompts=prompts, responses=Lengths.maximum(rank.config).responses, rounds=rounds)
        timer = EngineTimer(rank, worst, rates)
        if seconds is not None and timer.cheaper_than_the_step(timer.probes.timed):
            with rank.meter.phase(Phase.GEN):
                timer.wake()
                speed = timer.measure()
                # All ranks of an engine must plan the same requests, so they go by one clock.
                left = seconds - float(rank.world.max(torch.tensor([time.perf_counter() - start])))
                if rank.world.any(schedule_seconds(timer.schedule, speed) > left):
                    responses, note = self._limited_rollout(step, timer, speed, left)
                    limited = worst.model_copy(update={"responses": responses})
                    return limited, note and f"To stay within {seconds:g} s, {note}."
        step.run_phase(Phase.GEN)
        step.run_phase(Phase.REWARD)
        prompts = tuple(step.rollouts.prompt_lengths(step.prompts).tolist())  # dynamic sampling chooses them
        responses = tuple(step.batch.response_lengths.tolist())
        return Lengths(prompts=prompts, responses=responses, rounds=step.rounds), ""

    def _limited_rollout(
        self, step: Step, timer: EngineTimer, speed: EngineSpeed, seconds: float
    ) -> tuple[tuple[int, ...], str]:
        rank = self._rank
        engine = LimitedEngine(
            rank.engine,
            rank.world,
            seconds,
            lambda sizes: schedule_seconds(replay(sizes, timer.limits), speed),
        )
        batch = replace(step.rollouts, engine=engine).generate(step.request)
        engine.sleep()
        cuts = {
            f"about {engine.borrowed:.0%} of the responses took the length of another": engine.borrowed,
            f"about {engine.unfinished:.0%} were unfinished, and count at the limit": engine.unfinished,
            "the rounds of dynamic sampling were assumed": rank.config.algorithm.filter_groups.enable,
        }
        return tuple(batch.response_lengths.tolist()), "; ".join(cut for cut, made in cuts.items() if made)


def _finish_without_engine(step: Step) -> Cost:
    """Do the rest of the phase on random responses: put the engine to sleep, and start the scoring."""
    assert isinstance(step.rollouts, SyntheticRollouts), "a trial's lengths are forced"
    step.rollouts = MadeUpRollouts(**vars(step.rollouts))
    return step.run_phase(Phase.GEN)
