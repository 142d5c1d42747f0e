"""Why each change is there, where the seconds that its row saves do not say so."""

from tuner.records import Measured, StudyRecord
from tuner.report.comparison import Change, Comparison, Group, memory_effect
from tuner.report.words import number

#: A smaller fall in a phase's required memory is no reason for a change.
_NOTABLE_GIB = 0.5


def reason(study: StudyRecord, comparison: Comparison, group: Group, change: Change) -> str:
    """The note under a change. It is empty only if the row's own figure shows the change's gain."""
    if change.required:
        runs = comparison.before or (study.result and study.result.verdict == "baseline_unsafe")
        return "Lets the job fit in the worst case." if runs else "Lets the job run."
    if change.alone is not None and change.alone > 0:
        return f"By itself it saved {number(change.alone, 's')} in short trials."
    shown_by_row = comparison.before and len(group.changes) == 1 and (group.saved or 0) > 0
    if not shown_by_row and (estimate := _estimate(study, change)):
        return estimate
    if group.saved is None:
        return "Its gain is not confirmed."
    if group.saved <= 0:
        return _memory_freed(study, comparison, change) or (
            "No gain was measured. It is here because it was part of the fastest trial."
        )
    if _effects(study, change) == {-1} and any(1 in _effects(study, other) for other in group.changes):
        return "Uses less memory, which makes room for the rest of this row."
    if change.alone is not None:
        return "By itself it saved no time in short trials. The gain is that of the whole row."
    return ""


def _estimate(study: StudyRecord, change: Change) -> str:
    """What the search's models say that a change does by itself."""
    reasons = study.result.reasons if study.result else {}
    predicted = [reasons[key] for key in change.settings if key in reasons]
    if (saved := max((reason.saved_seconds or 0.0 for reason in predicted), default=0.0)) > 0:
        return f"By itself it saves an estimated {number(saved, 's')}."
    if any(reason.required for reason in predicted):
        return "Makes room for the other changes, which would not fit without it, by estimate."
    return ""


def _effects(study: StudyRecord, change: Change) -> set[int]:
    return {memory_effect(study, key, after) for key, (_, after) in change.settings.items()} - {0}


def _memory_freed(study: StudyRecord, comparison: Comparison, change: Change) -> str:
    """A sentence on the memory that a change frees in its phases, if it was measured to free any."""

    def most(side: Measured | None) -> float:
        phases = side.phases if side else {}
        return max((phases[name].need_gib or 0.0 for name in change.phases if name in phases), default=0.0)

    before, after = most(comparison.before), most(comparison.after)
    if -1 not in _effects(study, change) or not 0 < after < before - _NOTABLE_GIB:
        return ""
    return f"Saves memory, not time: its phases need {number(after, 'GiB')} in place of {number(before)}."
