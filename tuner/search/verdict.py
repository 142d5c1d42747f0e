"""Compute the gain and its uncertainty from the confirmation runs, and build the result."""

import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtrit

from trainer.specs.phases import Phase
from tuner.control import computing_seconds, has_busy_step, machine_drift, voids_gain, without_gain
from tuner.records import ConfirmationRecord, Measured, Result, StudyRecord, Verdict, highest
from tuner.trials.protocol import PhaseResult

#: No gain is claimed below this, however well a few repeats happen to agree.
LEAST_SPREAD = 0.01
#: A difference of so many spreads is clear, and a spread of this fraction of the speed ratio is precise.
_CLEAR_SPREADS, _PRECISE_SPREAD = 3, 0.05
#: After a step on a busy machine, a spread of over this fraction of the gain calls for new steps.
_WIDE_SPREAD = 0.2
#: The relative error of modelled generation. Every repeat has the same one, so their scatter omits it.
_GENERATION_ERROR = 0.05


class Match:
    """A comparison of two configs' confirmation runs: the gain of ``new`` over ``old``, and its noise.

    The ``pooled`` phases do the same work under both configs, so every step counts each of them at its median
    over all steps. Their noise can then neither hide a gain nor pass for one. They also show whether the
    machine's speed changed. ``open_ended`` says that the number of steps depended on their times.
    """

    def __init__(
        self,
        new: ConfirmationRecord,
        old: ConfirmationRecord,
        *,
        pooled: Sequence[str],
        open_ended: bool = False,
    ) -> None:
        self.new, self.old, self.pooled = new, old, pooled
        self.drift, self._busy, level_error = 1.0, False, 0.0
        if pooled:
            repeats = [*new.repeats, *old.repeats]
            self.drift, self._busy = machine_drift(new, old, pooled), has_busy_step(repeats, pooled)
            levels = {p: statistics.median(computing_seconds(r, p) for r in repeats) for p in pooled}
            times = [sum(computing_seconds(repeat, phase) for phase in pooled) for repeat in repeats]
            self.new, self.old = (_levelled(record, levels) for record in (new, old))
            # An error in those medians moves both steps, and so their ratio a little.
            lever = 1 / self.new.seconds - 1 / self.old.seconds
            level_error = lever * statistics.stdev(times) / math.sqrt(len(times))
        samples = [[math.log(repeat.seconds) for repeat in record.repeats] for record in (self.new, self.old)]
        freedom = sum(len(sample) - 1 for sample in samples)
        variance = sum(statistics.pvariance(sample) * len(sample) for sample in samples) / freedom
        error = math.sqrt(variance * sum(1 / len(sample) for sample in samples) + level_error**2)
        # Student's t for a two-sided 95% interval. Stopping once the times agree calls for a larger one.
        student = float(stdtrit(freedom, 0.99 if open_ended else 0.975))
        #: How many times faster ``new`` is, by medians, and how far below that its 95% interval ends.
        self.gain = self.old.seconds / self.new.seconds
        margin = student * error + abs(math.log(self.drift))
        if Phase.GEN not in pooled and (step := new.repeats[0]).part < 1:
            margin += _GENERATION_ERROR * step.phases[Phase.GEN].seconds / step.seconds
        self.spread = self.gain * max(LEAST_SPREAD, 1 - math.exp(-margin))

    @property
    def void(self) -> bool:
        """Whether the machine's speed changed so much that these steps show no gain and no loss."""
        return voids_gain(self.drift, self.gain)

    @property
    def won(self) -> bool:
        """Whether ``new`` is faster by more than the noise."""
        return self.gain - self.spread > 1 and not self.void

    @property
    def clear(self) -> bool:
        """Whether the difference is so far beyond the noise that looking at it early cannot mislead."""
        return abs(self.gain - 1) >= _CLEAR_SPREADS * self.spread

    @property
    def precise(self) -> bool:
        return self.spread <= _PRECISE_SPREAD * self.gain

    @property
    def disturbed(self) -> bool:
        """Whether steps on a steady machine could give another answer."""
        return self.void or (self._busy and (not self.won or self.spread > _WIDE_SPREAD * self.gain))


def result_of(study: StudyRecord, chosen: int, verdict: Verdict, match: Match | None) -> Result:
    """Build the study's result for the chosen trial. ``match`` compares the best candidate with trial 0."""
    confirmations = {number: record for number, record in study.confirmations.items() if record.repeats}
    if match and not match.void:
        confirmations |= {record.trial: record for record in (match.new, match.old)}
    best, knobs = _measured(study, chosen, confirmations.get(chosen)), study.trials[chosen].knobs
    check = next(check for check in study.checks if check.trial == chosen)
    parts = [repeat.part for record in confirmations.values() for repeat in record.repeats]
    result = Result(
        verdict=verdict,
        knobs=knobs,
        changed={key: value for key, value in knobs.items() if value != study.job.value(key)},
        best=best,
        baseline=None if verdict == "no_baseline" else _measured(study, 0, confirmations.get(0)),
        gain=match.gain if match else None,
        spread=match.spread if match else None,
        pooled_generation=match is not None and not match.void and Phase.GEN in match.pooled,
        predicted_step_seconds=best.step_seconds,
        predicted_peak_gib={name: phase.peak_gib for name, phase in best.phases.items()},
        worst_case_need_gib=check.need_gib,
        host_need_gib=highest(
            phase.node_host_gib for each in (check, best) for phase in each.phases.values()
        ),
        confirmed_fraction=min(parts, default=1.0),
    )
    return without_gain(result, match.drift) if match and match.void else result


def _levelled(record: ConfirmationRecord, levels: dict[str, float]) -> ConfirmationRecord:
    """Return a copy in which each of these phases took the given time in every step."""
    levelled = record.model_copy(deep=True)
    for repeat in levelled.repeats:
        for phase, seconds in levels.items():
            shift = seconds - computing_seconds(repeat, phase)
            repeat.seconds += shift
            repeat.phases[phase].seconds += shift
    return levelled


def _measured(study: StudyRecord, number: int, record: ConfirmationRecord | None) -> Measured:
    """Summarise a config from its confirmation runs, or from its trial if it has none."""
    trial = study.trials[number]
    seconds, phases = trial.step_seconds or math.inf, trial.phases
    if record:
        seconds = record.seconds
        phases = {
            name: _typical([r.phases[name] for r in record.repeats], phases.get(name))
            for name in record.repeats[0].phases
        }
    return Measured(
        trial=number,
        step_seconds=seconds,
        throughput=study.method.tokens / seconds / study.job.world_size,
        phases=phases,
        repeats=len(record.repeats) if record else 0,
        peak_gib=highest([phase.peak_gib for phase in phases.values()]),
        need_gib=highest([phase.need_gib for phase in phases.values()]),
        wait_share=sum(phase.wait_seconds for phase in phases.values()) / seconds,
    )


def _typical(results: list[PhaseResult], trial: PhaseResult | None) -> PhaseResult:
    """The step of median time with each time's median, the highest memory, and the trial's generation."""
    middle = sorted(results, key=lambda result: result.seconds)[len(results) // 2]
    fields: dict[str, object] = {"generation": middle.generation or (trial and trial.generation)}
    for name in PhaseResult.model_fields:
        if name.endswith(("seconds", "_gib", "retries")):
            figures = [getattr(result, name) for result in results]
            fields[name] = statistics.median(figures) if name.endswith("seconds") else highest(figures)
    return middle.model_copy(update=fields)
