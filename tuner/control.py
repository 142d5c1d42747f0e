"""Detect a change in the machine's speed during the confirmation runs, with unchanged phases as a control.

Such a phase does the same work under two configs. If it ran faster under one of them, the machine did, and
the difference between the two steps is no gain.
"""

import math
import statistics
from collections.abc import Sequence

from trainer.specs.phases import PHASE_ROLE, Phase
from tuner.records import ConfirmationRecord, Repeat, Result, StudyRecord
from tuner.space.knobs import KNOBS

#: However well a few repeats agree, a phase's time is uncertain by this fraction and by these seconds.
_LEAST_NOISE, _JITTER_SECONDS = 0.01, 0.002
#: A phase under this fraction of a step is mostly overhead, which can differ between configs by this much.
_SHORT_PHASE, _SHORT_PHASE_BIAS = 0.03, 0.25
#: A drift voids a gain if it is over this fraction of a step, and over this fraction of the gain itself.
_HARMLESS_DRIFT, _HARMLESS_PART_OF_GAIN = 0.02, 0.2
#: A step in which every unchanged phase took this many times its best time ran on a busy machine.
_BUSY = 1.2
#: A shorter phase can finish within one turn on a core, however busy the machine is.
_TIME_SLICE_SECONDS = 0.01


def acts_on(study: StudyRecord, key: str) -> list[str]:
    """The phases whose time a knob changes. For a layout knob, those are the phases of its own model."""
    knob, names = KNOBS.get(key), study.space.phases.get(key, [])
    if knob and knob.phases is None:
        return [name for name in names if PHASE_ROLE.get(name) == knob.role]
    return names


def unchanged_phases(study: StudyRecord, new: int, old: int, *, same_generation: bool) -> list[str]:
    """The phases that do the same work under the settings of two trials."""
    first, second = study.trials[new], study.trials[old]
    differing = [key for key, value in first.knobs.items() if value != second.knobs[key]]
    changed = {phase for key in differing for phase in acts_on(study, key)}
    return [name for name in first.phases if (same_generation if name == Phase.GEN else name not in changed)]


def computing_seconds(repeat: Repeat, phase: str) -> float:
    """A phase's time without its waits for offload, which other models' settings change."""
    return repeat.phases[phase].seconds - repeat.phases[phase].offload_seconds


def machine_drift(new: ConfirmationRecord, old: ConfirmationRecord, unchanged: Sequence[str]) -> float:
    """How many times faster the machine ran during ``new``'s steps. It is 1 unless that is beyond the noise.

    Each phase gives the ratio of its medians, and is weighted by the inverse of its variance. So a noisy
    generation or a phase of milliseconds counts for little beside a steady forward pass.
    """
    ratios, weights, errors = [], [], []
    for phase in _controls(unchanged):
        sides = [[computing_seconds(repeat, phase) for repeat in record.repeats] for record in (new, old)]
        if (shortest := min(map(min, sides))) <= 0:
            continue
        noise = _LEAST_NOISE**2 + (_JITTER_SECONDS / shortest) ** 2
        variances = [(statistics.variance(map(math.log, side)) + noise) / len(side) for side in sides]
        ratios.append(math.log(statistics.median(sides[1]) / statistics.median(sides[0])))
        weights.append(1 / sum(variances))
        bias = _SHORT_PHASE_BIAS if shortest < _SHORT_PHASE * new.seconds else 0.0
        errors.append(weights[-1] * math.sqrt(sum(variances) + bias**2))
    if not ratios:
        return 1.0
    drift, error = statistics.fmean(ratios, weights), math.hypot(*errors) / sum(weights)
    return math.exp(drift) if abs(drift) > 2 * error else 1.0


def has_busy_step(repeats: Sequence[Repeat], unchanged: Sequence[str]) -> bool:
    """Whether a step was slow in all the unchanged phases at once, which can hide a gain in the spread."""
    best = {phase: min(computing_seconds(r, phase) for r in repeats) for phase in _controls(unchanged)}
    best = {phase: seconds for phase, seconds in best.items() if seconds >= _TIME_SLICE_SECONDS}
    return bool(best) and any(
        all(computing_seconds(repeat, phase) > _BUSY * seconds for phase, seconds in best.items())
        for repeat in repeats
    )


def _controls(unchanged: Sequence[str]) -> list[str]:
    """The phases that can serve as a control. The reward cannot: it may wait on other machines."""
    return [phase for phase in unchanged if phase != Phase.REWARD]


def voids_gain(drift: float, gain: float) -> bool:
    """Whether the machine's drift is too large a part of a gain for the gain to be stated."""
    return abs(math.log(drift)) > max(_HARMLESS_DRIFT, _HARMLESS_PART_OF_GAIN * abs(math.log(gain)))


def without_gain(result: Result, drift: float) -> Result:
    """The result with no figure that compares it with the user's settings."""
    return result.model_copy(update={"machine_drift": drift, "baseline": None, "gain": None, "spread": None})


def controlled_result(study: StudyRecord) -> Result | None:
    """The stored result, without its gain if the stored confirmation runs do not bear that out."""
    result = study.result
    if result is None or result.gain is None or result.best.trial == 0:
        return result
    new, old = study.confirmations[result.best.trial], study.confirmations[0]
    unchanged = unchanged_phases(study, new.trial, 0, same_generation=result.pooled_generation)
    drift = machine_drift(new, old, [name for name in unchanged if name in new.repeats[0].phases])
    return without_gain(result, drift) if voids_gain(drift, result.gain) else result


def describe_drift(drift: float) -> str:
    """Why a gain is not confirmed, for the terminal and the report."""
    return (
        "The machine's speed changed during the confirmation runs: phases with no changed setting differed "
        f"by {max(drift, 1 / drift) - 1:.0%}. Run the same command on a quiet machine to measure again."
    )
