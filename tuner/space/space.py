"""A search space resolved for one job: what each knob may be, and which phase depends on which."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.config.roles import phases
from trainer.config.rules import problems, shape_problems
from trainer.config.schema import Config
from trainer.config.verl.differences import why_left_out
from trainer.errors import InputError
from tuner.space.declaration import Knob, Knobs, Value
from tuner.space.definition import Choice, Definition, Range
from tuner.space.knobs import GRIDS, KEYS, KNOBS
from tuner.space.ranges import Ranges

#: The knobs that a phase's result depends on, with their values.
Inputs = tuple[tuple[str, Value], ...]


class Space:
    """The values that a search may give each knob of one job.

    They are computed from the definition, unless a resumed study passes the ``stored`` ones.
    """

    def __init__(
        self, definition: Definition, ranges: Ranges, stored: Mapping[str, Sequence[Value]] | None = None
    ) -> None:
        self.definition, self.ranges, self.job = definition, ranges, ranges.job
        self.phases = phases(self.job)
        self.notes: list[str] = []
        self._yours = {key: self.job.value(key) for key in KNOBS}
        self.values: dict[str, tuple[Any, ...]] = {key: tuple(grid) for key, grid in (stored or {}).items()}
        if stored is None:
            self._resolve()
        self._limits = [key for key in self.values if KNOBS[key].kind == "limit"]
        #: The user's own settings.
        self.own: Knobs = {key: self._yours[key] for key in self.values}
        #: The settings in the space that are nearest to those.
        self.start = self.canonical(self.own)
        if outside := [
            f"{key}={value}"
            for key, value in self.own.items()
            if value != self.start[key] and self.active(key, self.own)
        ]:
            self.notes.append(
                f"Your settings lie outside the space ({', '.join(outside)}). They are still the baseline, "
                "and are kept if nothing in the space is faster."
            )
        self._depends = {
            phase: [KNOBS[key] for key in self.values if phase in (KNOBS[key].phases or self.phases)]
            for phase in self.phases
        }

    def config(self, knobs: Knobs) -> Config:
        """The whole job with these knobs."""
        return self.job.with_values(knobs)

    def problems(self, knobs: Knobs) -> list[str]:
        """Why the job could not run with these knobs. Empty if it can."""
        config = self.config(knobs)
        return problems(config) + shape_problems(config, self.ranges.shapes)

    def owned(self, phase: str) -> list[str]:
        """The searched keys that this phase chooses."""
        return [key for key in self.values if KNOBS[key].owner == phase and KNOBS[key].phases]

    def active(self, key: str, knobs: Knobs) -> bool:
        """Whether the other knobs leave this one any effect."""
        return KNOBS[key].active(knobs, self._yours)

    def inputs(self, phase: str, knobs: Knobs) -> Inputs:
        """The knobs that decide a phase's result. A phase is measured only once for equal inputs."""
        return tuple(
            (knob.key, self._effective(knob, knobs))
            for knob in self._depends[phase]
            if self.active(knob.key, knobs)
        )

    def canonical(self, knobs: Knobs) -> Knobs:
        """The nearest setting in the space, with the user's value for each knob that has no effect."""
        inside = {key: _nearest(values, knobs[key]) for key, values in self.values.items()}
        for key in self._limits:  # a limit that is below one sequence needs enough ranks to split it over
            least = self.ranges.longest(KNOBS[key].role) / self._parallel(KNOBS[key], inside)
            if inside[key] < least:
                inside[key] = min((each for each in self.values[key] if each >= least), default=inside[key])
        for key in inside:  # a switch comes before the knobs that it enables
            if not self.active(key, inside):
                inside[key] = self._yours[key]
        return inside

    def phases_of(self, key: str) -> list[str]:
        """The phases of this job whose time or memory a searched key changes."""
        return [phase for phase in self.phases if KNOBS[key] in self._depends[phase]]

    def _effective(self, knob: Knob, knobs: Knobs) -> Value:
        """The knob's value, or the smallest one that does the same."""
        value, grid = knobs[knob.key], GRIDS[knob.key]
        if not grid.same_when_saturated or value is None:
            return value
        return min(value, grid.saturation(self.ranges, knob, self._parallel(knob, knobs)))

    def _parallel(self, knob: Knob, knobs: Knobs) -> int:
        """How many ranks work together on this knob's sequences."""
        return int(knobs.get(knob.group_key) or self._yours[knob.group_key])

    def _resolve(self) -> None:
        # A grid reaches as far as the largest group lets it, so the groups' sizes come first.
        choices, for_verl = self.definition.choices, self.definition.settings.tune_for == "verl"
        for key in sorted(KNOBS, key=lambda key: key != KNOBS[key].group_key):
            knob, choice = KNOBS[key], choices.get(key, "keep")
            if choice == "keep":
                continue
            if knob.changes_gradient(self.job):
                self.notes.append(f"{key} keeps your value: your loss depends on the micro-batch.")
            elif reason := self.ranges.no_effect(knob) or (for_verl and why_left_out(self.job, key)):
                self._note_kept(key, reason)
            elif (values := self._grid(knob, choice)) != (self._yours[key],):
                self.values[key] = values
        for key in list(self.values):
            switch, state = KNOBS[key].only_if or (None, None)
            if switch and state not in self.values.get(switch, (self._yours[switch],)):
                del self.values[key]
                self._note_kept(key, f"it needs {switch}={state}")
        for (phase, kind), key in KEYS.items():
            if kind == "dynamic" and False in self.values.get(key, ()):
                self._require_size(KNOBS[KEYS[phase, "size"]])

    def _note_kept(self, key: str, reason: str) -> None:
        if self.definition.choices[key] != "auto" and key not in self.definition.implied:
            self.notes.append(f"{key} keeps your value: {reason}.")

    def _require_size(self, knob: Knob) -> None:
        if knob.key not in self.values and self._yours[knob.key] is None:
            self.values[knob.key] = self._grid(knob, "auto")

    def _grid(self, knob: Knob, choice: Choice) -> tuple[Any, ...]:
        """The values that the choice allows, with the user's own, and only one of those that act alike."""
        grid, group = GRIDS[knob.key], knob.group_key
        parallel = max(self.values.get(group, (self._yours[group],)))
        yours, top = self._yours[knob.key], grid.saturation(self.ranges, knob, parallel)
        values: set[Any] = set(
            choice if isinstance(choice, tuple) else grid.values(self.ranges, knob, parallel)
        )
        if not isinstance(choice, tuple) and yours is not None:
            values.add(yours)
        if isinstance(choice, Range):
            ends = {end for end in (choice.low, choice.high) if end is not None}
            low = min(values | ends) if choice.low is None else choice.low
            high = max(values | ends) if choice.high is None else choice.high
            values = {value for value in values | ends if low <= value <= high}
        if grid.same_when_saturated and (alike := sorted(value for value in values if value >= top)):
            values = values - set(alike) | {yours if yours in alike else alike[0]}
        return self._runnable(knob, sorted(values), parallel)

    def _runnable(self, knob: Knob, values: list[Any], parallel: int) -> tuple[Any, ...]:
        kept, rule = GRIDS[knob.key].runnable(self.ranges, knob, parallel, values)
        if not kept:
            raise InputError(f"The space {self.definition.name}: no value of {knob.key} can {rule}.")
        if dropped := [value for value in values if value not in kept]:
            self.notes.append(f"{knob.key} leaves out {dropped}, which cannot {rule}.")
        return tuple(kept)


def _nearest(values: Sequence[Any], value: Value) -> Any:
    return value if value in values else min(values, key=lambda other: abs(other - (value or 0)))
