"""What the finals show, in figures and in words."""

import math
import statistics

from tuner.records import FinalRecord, Measured, Result, StudyRecord, Verdict
from tuner.search.proposer import highest
from tuner.trials.protocol import PhaseResult

#: No gain is claimed below this, however well a few repeats happen to agree.
LEAST_SPREAD = 0.01
#: Student's t for 95% on both sides, from these degrees of freedom up.
_STUDENT = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 6: 2.45, 8: 2.31, 12: 2.18, 20: 2.09, 60: 2.0}


class Match:
    """Two configs' whole steps, side by side.

    Generation is by far the noisiest phase. Where it is ``pooled``, because both engines do the same work,
    every step counts it at one median: its noise can then neither hide a gain nor pass for one.
    """

    def __init__(self, new: FinalRecord, old: FinalRecord, *, pooled: bool) -> None:
        self.new, self.old, self.pooled = new, old, pooled
        level_error = 0.0
        if pooled:
            times = [repeat.phases["gen"].seconds for repeat in (*new.repeats, *old.repeats)]
            self.new, self.old = (_levelled(final, statistics.median(times)) for final in (new, old))
            # An error in that median moves both steps, and so their ratio a little.
            lever = 1 / self.new.seconds - 1 / self.old.seconds
            level_error = lever * statistics.stdev(times) / math.sqrt(len(times))
        samples = [[math.log(repeat.seconds) for repeat in final.repeats] for final in (self.new, self.old)]
        freedom = sum(len(sample) - 1 for sample in samples)
        variance = sum(statistics.pvariance(sample) * len(sample) for sample in samples) / freedom
        error = math.sqrt(variance * sum(1 / len(sample) for sample in samples) + level_error**2)
        student = _STUDENT[max(degrees for degrees in _STUDENT if degrees <= freedom)]
        #: How many times faster ``new`` is, by medians, and how far below that its 95% interval ends.
        self.gain = self.old.seconds / self.new.seconds
        self.spread = self.gain * max(LEAST_SPREAD, 1 - math.exp(-student * error))

    @property
    def won(self) -> bool:
        return self.gain - self.spread > 1


def result_of(study: StudyRecord, chosen: int, verdict: Verdict, match: Match | None) -> Result:
    """``match`` is the best finalist's against the baseline."""
    finals = {final.trial: final for final in study.finals if final.status == "ok" and final.repeats}
    if match:
        finals |= {final.trial: final for final in (match.new, match.old)}
    best, knobs = _measured(study, chosen, finals.get(chosen)), study.trials[chosen].knobs
    return Result(
        verdict=verdict,
        knobs=knobs,
        changed={key: value for key, value in knobs.items() if value != study.job.value(key)},
        best=best,
        baseline=None if verdict == "no_baseline" else _measured(study, 0, finals.get(0)),
        gain=match.gain if match else None,
        spread=match.spread if match else None,
        pooled_generation=match is not None and match.pooled,
        predicted_step_seconds=best.step_seconds,
        predicted_peak_gib={name: phase.peak_gib for name, phase in best.phases.items()},
        worst_case_need_gib=next(check.need_gib for check in study.checks if check.trial == chosen),
    )


def in_words(study: StudyRecord, result: Result) -> str:
    speed = f"{result.best.throughput:,.0f} tokens/s a GPU, {result.best.step_seconds:.3g} s a step"
    gain = "" if result.gain is None else f"{result.gain:.2f}× ± {result.spread:.2f}"
    if result.verdict == "faster":
        return f"The tuned settings run at {gain} the speed of yours: {speed}."
    if result.verdict == "keep":
        others = "no trial came close to them"
        if study.failed_late:
            others = "the best alternatives failed the worst-case check or the finals"
        elif len(study.trials) == 1:
            others = "no others were tried (raise --trials or --budget)"
        why = f"the best alternative ran at {gain} their speed" if gain else others
        return f"Keep your settings: {why}. They give {speed}."
    if result.verdict == "baseline_unsafe":
        return (
            "Your settings run, but do not fit in the worst case with the headroom withheld. "
            f"The tuned ones do{f', at {gain} the speed of yours' if gain else ''}: {speed}."
        )
    failure = next((final for final in study.finals if final.trial == 0), study.trials[0])
    return (
        f"Your settings do not run ({failure.status} in {failure.failed_phase}), so the gain has no "
        f"baseline. The tuned ones give {speed}."
    )


def _levelled(final: FinalRecord, generation_seconds: float) -> FinalRecord:
    levelled = final.model_copy(deep=True)
    for repeat in levelled.repeats:
        repeat.seconds += generation_seconds - repeat.phases["gen"].seconds
        repeat.phases["gen"].seconds = generation_seconds
    return levelled


def _measured(study: StudyRecord, number: int, final: FinalRecord | None) -> Measured:
    trial = study.trials[number]
    seconds, phases = trial.step_seconds or math.inf, trial.phases
    if final:
        seconds = final.seconds
        phases = {name: _typical([r.phases[name] for r in final.repeats]) for name in final.repeats[0].phases}
    return Measured(
        trial=number,
        step_seconds=seconds,
        throughput=study.method.tokens / seconds / study.job.world_size,
        phases=phases,
        repeats=len(final.repeats) if final else 0,
        peak_gib=highest([phase.peak_gib for phase in phases.values()]),
        need_gib=highest([phase.need_gib for phase in phases.values()]),
        wait_share=sum(phase.wait_seconds for phase in phases.values()) / seconds,
    )


def _typical(results: list[PhaseResult]) -> PhaseResult:
    """The median of each time, and the highest of each memory figure."""
    times = ("seconds", "offload_seconds", "wait_seconds")
    sizes = ("peak_gib", "need_gib", "allocated_gib", "reserved_gib", "host_gib", "retries")
    medians = {name: statistics.median(getattr(result, name) for result in results) for name in times}
    peaks = {name: highest([getattr(result, name) for result in results]) for name in sizes}
    return results[0].model_copy(update=medians | peaks)
