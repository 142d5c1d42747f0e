"""Record what the models say about the knobs that a search changed, and about those that it left alone."""

import math
from collections.abc import Iterator

from tuner.records import ChangeReason, Knobs, Skipped, Stop, UntriedKnob
from tuner.search.optimizer import LEAST_GAIN, Optimizer
from tuner.search.selection import Selection
from tuner.space.knobs import KNOBS


def reason_for(selection: Selection, best: Knobs, key: str) -> ChangeReason:
    """What would happen if this knob alone went back to the user's value."""
    models, undone = selection.models, best | {key: selection.space.own[key]}
    if models.priors.problems(undone) or models.seconds(undone) == math.inf:
        return ChangeReason(required=True)
    needs = models.needs(best)
    saved_gib = max(gib - needs[phase] for phase, gib in models.needs(undone).items())
    # An untried config gets a safety margin, which says nothing about a knob that saves no memory.
    judge = selection.optimizer if saved_gib > 0 else Optimizer(models, caution=0)
    return ChangeReason(
        required=not judge.fits(undone) and judge.fits(best),
        saved_seconds=models.seconds(undone) - models.seconds(best),
        saved_gib=saved_gib,
    )


def untried_knobs(selection: Selection, best: Knobs, stopped: Stop) -> Iterator[UntriedKnob]:
    """Each knob that no trial has changed, with the reason."""
    space = selection.space
    for key, choice in space.definition.choices.items():
        if key not in space.values and choice != "keep" and (why := space.ranges.no_effect(KNOBS[key])):
            yield UntriedKnob(key=key, reason="not_applicable", detail=why)
    for key in space.values:
        if all(trial.knobs[key] == space.own[key] for trial in selection.seen.trials):
            yield _untried(selection, best, key, stopped)


def _untried(selection: Selection, best: Knobs, key: str, stopped: Stop) -> UntriedKnob:
    models, least = selection.models, LEAST_GAIN * selection.optimizer.step
    if not selection.space.active(key, best):
        return UntriedKnob(key=key, reason="inactive")
    others = [
        knobs for knobs in selection.optimizer.neighbours(key, best) if not models.priors.problems(knobs)
    ]
    faster = [knobs for knobs in others if models.seconds(knobs) < models.seconds(best) - least]
    if not faster:
        return UntriedKnob(key=key, reason="no_gain")
    knobs = min(faster, key=selection.optimizer.score)
    reason: Skipped = "small_gain" if stopped in ("converged", "exhausted") else "stopped"
    return UntriedKnob(
        key=key,
        reason=reason if selection.optimizer.fits(knobs) else "no_room",
        value=knobs[key],
        saved_seconds=models.seconds(best) - models.seconds(knobs),
        need_gib=max(models.needs(knobs).values()),
    )
