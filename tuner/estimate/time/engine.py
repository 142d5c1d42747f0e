"""What a rollout engine's steps cost: estimated from published rates, or fitted to short timings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainer.config.roles import engine_ranks, engine_spec
from trainer.config.schema import Config
from trainer.parallel.traffic import Collective, Traffic
from trainer.specs.families import Shape
from tuner.estimate.memory.layout import FP32, compute_width
from tuner.estimate.time.communication import traffic_seconds
from tuner.estimate.time.passes import LAYER_OPERATIONS
from tuner.estimate.time.probes import Probes
from tuner.estimate.time.rates import KERNEL, PYTHON_CALL, Rates
from tuner.estimate.time.results import UNIT_COSTS, EngineSpeed
from tuner.estimate.time.scheduler import Floats, Schedule, SchedulerLimits
from tuner.estimate.time.work import Work

#: The batch sizes at which a decode step is estimated. It is linear between them, and beyond the last.
BATCH_SIZES = (1, 4, 16, 64, 128, 256, 512, 1024, 2048)
#: The host's work in calls of Python: for one call of the scheduler, and for taking one request.
SCHEDULER_CALLS, REQUEST_CALLS = 100, 10


def run_seconds(schedule: Schedule, speed: EngineSpeed) -> Floats:
    """The time of each run of steps in the schedule. Taking the requests counts for the first."""
    seconds = schedule.steps * _step_seconds(speed, schedule.running)
    seconds += schedule.context * speed.context + schedule.prefill * speed.prefill
    seconds += (schedule.prefill > 0) * speed.admission
    seconds[:1] += schedule.requests * speed.request
    return seconds


def schedule_seconds(schedule: Schedule, speed: EngineSpeed) -> float:
    return float(run_seconds(schedule, speed).sum())


def fitted_speed(probes: Probes, limits: SchedulerLimits, seconds: Sequence[float]) -> EngineSpeed:
    """The speed that best explains how long the timed probes took, with no cost below zero.

    A larger batch never steps faster, so the unknowns are what each batch size adds to the one before.
    """
    sizes, times = probes.sizes, np.array(seconds)
    units = [_speed(sizes, row) for row in np.eye(len(sizes) + len(UNIT_COSTS))]
    counts = np.array([[schedule_seconds(each, unit) for unit in units] for each in probes.schedules(limits)])
    # One equation for each fresh probe, and one for the difference between the two continued ones.
    equations = np.eye(len(times))[:-1]
    equations[-1, -2:] = -1, 1
    equations /= (np.abs(equations) @ times)[:, None]  # noise is in proportion to the time
    counts, wanted = equations @ counts, equations @ times
    scale = np.maximum(counts.max(axis=0), np.finfo(float).tiny)
    costs, used = np.zeros(len(units)), np.ones(len(units), dtype=bool)
    while True:
        costs[used] = np.linalg.lstsq((counts / scale)[:, used], wanted)[0]
        if costs.min() >= 0:
            return _speed(sizes, costs / scale)
        worst = costs.argmin()
        costs[worst], used[worst] = 0.0, False


def transferred(prior: EngineSpeed, timed: EngineSpeed, its_prior: EngineSpeed) -> EngineSpeed:
    """Correct an engine's estimated speed by as much as the estimate missed another engine's timed speed."""
    largest = timed.sequences[-1]
    sizes = np.array([*timed.sequences, *(size for size in prior.sequences if size > largest)])
    known = np.minimum(sizes, largest)
    steps = _step_seconds(prior, sizes) * _step_seconds(timed, known) / _step_seconds(its_prior, known)
    costs = {
        name: getattr(prior, name) * getattr(timed, name) / getattr(its_prior, name) for name in UNIT_COSTS
    }
    return EngineSpeed(sequences=tuple(sizes.tolist()), steps=tuple(steps.tolist()), **costs)


def summed(first: EngineSpeed, *others: EngineSpeed) -> EngineSpeed:
    """The speed of doing the work of each in turn, at the first one's batch sizes."""
    steps = np.sum([_step_seconds(speed, np.array(first.sequences)) for speed in (first, *others)], axis=0)
    costs = {name: sum(getattr(speed, name) for speed in (first, *others)) for name in UNIT_COSTS}
    return EngineSpeed(sequences=first.sequences, steps=tuple(steps.tolist()), **costs)


def _speed(sizes: Sequence[int], costs: Floats) -> EngineSpeed:
    steps, others = (
        costs[: len(sizes)].cumsum(),
        dict(zip(UNIT_COSTS, costs[len(sizes) :].tolist(), strict=True)),
    )
    return EngineSpeed(sequences=tuple(sizes), steps=tuple(steps.tolist()), **others)


def _step_seconds(speed: EngineSpeed, sequences: Floats) -> Floats:
    sizes, steps = speed.sequences, speed.steps
    slope = (steps[-1] - steps[-2]) / (sizes[-1] - sizes[-2]) if len(sizes) > 1 else 0.0
    return np.interp(sequences, sizes, steps) + slope * np.maximum(0, sequences - sizes[-1])


@dataclass(frozen=True)
class EngineWork:
    """Counts the work of one rank of an engine."""

    config: Config
    shape: Shape
    rates: Rates

    def work(self, schedule: Schedule) -> Work:
        shape, steps = self.shape, float(schedule.steps.sum())
        decoded, prefilled = float(schedule.steps @ schedule.running), float(schedule.prefill.sum())
        flop = decoded * shape.flops_per_token() + prefilled * shape.flops_per_token(language_head=False)
        read = schedule.steps @ np.interp(schedule.running, BATCH_SIZES, self._weight_bytes)
        read += decoded * self._logit_bytes + schedule.context.sum() * self._token_bytes
        traffic = tuple(self._traffic(steps, decoded + prefilled, decoded))
        return Work(flop / self._ranks, float(read), steps, traffic=traffic)

    @cached_property
    def parts(self) -> dict[str, EngineSpeed]:
        """The estimated speed, divided among the parts of a phase's time."""
        shape, rates, sizes = self.shape, self.rates, np.array(BATCH_SIZES)
        per_flop = 1 / (rates.flops * self._ranks)
        weights = self._weight_bytes / rates.memory
        memory = weights + sizes * self._logit_bytes / rates.memory
        # A product reads its weights while it multiplies, so only what takes longer than that adds time.
        compute = np.maximum(0.0, sizes * shape.flops_per_token() * per_flop - weights * self._on_gpu)
        prefill = shape.flops_per_token(language_head=False) * per_flop
        return {
            "compute": _estimate(compute, prefill=prefill),
            "memory": _estimate(memory, context=self._token_bytes / rates.memory),
            "overhead": self._overhead(compute + memory),
            "communication": self._communication(),
        }

    def speed(self) -> EngineSpeed:
        return summed(*self.parts.values())

    @cached_property
    def _ranks(self) -> int:
        return engine_ranks(self.config)

    @property
    def _on_gpu(self) -> bool:
        return self.config.trainer.device == "cuda"

    @cached_property
    def _weight_bytes(self) -> Floats:
        """What a step reads at each batch size. More tokens reach more experts."""
        read = [self.shape.active_parameters(tokens=size) for size in BATCH_SIZES]
        return np.array(read, dtype=float) * compute_width(self.config) / self._ranks

    @property
    def _logit_bytes(self) -> float:
        """Every rank samples from all the logits, which it writes, copies to fp32 and reads twice."""
        return self.shape.vocab * (2 * compute_width(self.config) + 3 * FP32)

    @property
    def _token_bytes(self) -> int:
        return self.shape.kv_bytes_per_token(compute_width(self.config), self._ranks)

    def _overhead(self, device: Floats) -> EngineSpeed:
        """The device idles while the scheduler runs, and without CUDA graphs while Python catches up."""
        operations, sizes = self.shape.layers * LAYER_OPERATIONS, np.array(BATCH_SIZES)
        burst = SchedulerLimits.of(self.config, None).burst
        graphs = (
            engine_spec(self.config).preallocates and not self.config.actor_rollout_ref.rollout.enforce_eager
        )
        python = 0.0 if graphs and self._on_gpu else operations * PYTHON_CALL
        scheduler = (SCHEDULER_CALLS + sizes) * PYTHON_CALL / burst
        steps = operations * KERNEL + scheduler + np.maximum(0.0, python - device * self._on_gpu)
        # A step with a prompt in it has no graph.
        return _estimate(steps, request=REQUEST_CALLS * PYTHON_CALL, admission=operations * PYTHON_CALL)

    def _communication(self) -> EngineSpeed:
        def seconds(steps: float, tokens: float, sampled: float) -> float:
            return traffic_seconds(self._traffic(steps, tokens, sampled), self.config, self.rates)

        steps = seconds(1, 0, 0) + np.array(BATCH_SIZES) * seconds(0, 1, 1)
        return _estimate(steps, prefill=seconds(0, 1, 0))

    def _traffic(self, steps: float, tokens: float, sampled: float) -> Iterator[Traffic]:
        """Tensor parallelism sums the embedding, each attention and each MLP, and gathers the logits."""
        if self._ranks > 1:
            shape, width, sums = self.shape, compute_width(self.config), 2 * self.shape.layers + 1
            summed, gathered = sums * tokens * shape.hidden * width, sampled * shape.vocab * width
            yield Traffic(Collective("engine", "all_reduce", self._ranks), round(sums * steps), round(summed))
            yield Traffic(Collective("engine", "all_gather", self._ranks), round(steps), round(gathered))


def _estimate(steps: Floats, **costs: float) -> EngineSpeed:
    return EngineSpeed(
        sequences=BATCH_SIZES, steps=tuple(steps.tolist()), **dict.fromkeys(UNIT_COSTS, 0.0) | costs
    )
