"""The knobs that the search left alone: why, and whether a longer search could help."""

from dataclasses import dataclass

from tuner.records import StudyRecord, UntriedKnob, Value
from tuner.report.words import number, setting
from tuner.space.knobs import GRIDS, KNOBS
from tuner.space.ranges import Ranges


@dataclass(frozen=True)
class UntriedRow:
    """Knobs that were left alone for the same reason."""

    keys: list[str]
    why: str
    longer_search: str  # whether one could help


def untried_rows(study: StudyRecord, ranges: Ranges | None) -> list[UntriedRow]:
    """One row for each reason, the largest predicted savings first. ``ranges`` says which knobs a job has."""
    if study.search is None:
        return []
    rows: dict[str, UntriedRow] = {}
    ranked = sorted(
        study.search.untried, key=lambda k: (-(k.saved_seconds or 0.0), k.reason == "not_applicable")
    )
    for knob in ranked:
        why, helps = _why(study, knob), {"stopped": "Yes", "small_gain": "Hardly"}.get(knob.reason, "No")
        rows.setdefault(why, UntriedRow([], why, helps)).keys.append(knob.key)
    found, listed = list(rows.values()), {knob.key for knob in ranked}
    if keys := [key for key in outside_space(study, ranges) if key not in listed]:
        found.append(UntriedRow(keys, f"Not in the space {study.space.name}.", "Only in a wider space"))
    return found


def outside_space(study: StudyRecord, ranges: Ranges | None) -> dict[str, list[Value]]:
    """The knobs that apply to this job and that its space leaves out, with the other values they may take."""
    if ranges is None:
        return {}
    left_out = [key for key in KNOBS if key not in study.space.values and not ranges.no_effect(KNOBS[key])]
    others = {key: _other_values(ranges, key) for key in left_out}
    return {key: values for key, values in others.items() if values}


def _other_values(ranges: Ranges, key: str) -> list[Value]:
    """The values of a knob's grid that differ from the job's. All past its saturation count as one."""
    own, top = ranges.job.value(key), GRIDS[key].saturation(ranges, KNOBS[key], 1)
    return [value for value in GRIDS[key].values(ranges, KNOBS[key], 1) if value != (own and min(own, top))]


def _why(study: StudyRecord, knob: UntriedKnob) -> str:
    saving = f"{setting(knob.value)} would save an estimated {number(knob.saved_seconds, 's')} per step"
    usable = study.hardware.usable_gib
    lack = "it would not fit"
    if knob.need_gib and usable and knob.need_gib > usable:
        lack = f"it needs {number(knob.need_gib, 'GiB')} of the usable {number(usable)}"
    return {
        "not_applicable": f"Not searched, because {knob.detail}.",
        "inactive": "No effect under the best config's other settings.",
        "no_room": f"The value {saving}, but {lack}.",
        "no_gain": "No other value is predicted to be faster.",
        "small_gain": f"The value {saving}, which was not worth a trial.",
        "stopped": f"The value {saving}, but the search ended first.",
    }[knob.reason]
