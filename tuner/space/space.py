"""A search space resolved for one job: what each knob may be, and which phase depends on which."""

from typing import Any

from trainer.config.roles import phases
from trainer.config.rules import problems, shape_problems
from trainer.config.schema import Config
from trainer.errors import InputError
from tuner.records import Knobs, SpaceRecord, Value
from tuner.space.definition import Choice, Definition, Range
from tuner.space.knobs import KEYS, KNOBS, Knob
from tuner.space.ranges import Ranges, group_key

#: The knobs that a phase's result depends on, with their values.
Inputs = tuple[tuple[str, Value], ...]


class Space:
    def __init__(self, definition: Definition, ranges: Ranges) -> None:
        self.definition, self.ranges, self.job = definition, ranges, ranges.job
        self.phases = phases(self.job)
        self.notes: list[str] = []
        self._yours = {key: self.job.value(key) for key in KNOBS}
        self.values: dict[str, tuple[Any, ...]] = {}
        self._resolve()
        #: The user's own settings.
        self.own: Knobs = {key: self._yours[key] for key in self.values}
        #: The same, moved as little as the space demands.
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
        return self.job.with_values(knobs)

    def problems(self, knobs: Knobs) -> list[str]:
        config = self.config(knobs)
        return problems(config) + shape_problems(config, self.ranges.shapes)

    def get(self, knobs: Knobs, owner: str, kind: str) -> Any:
        """A knob's value, searched or not. None if this phase or role has no such knob."""
        key = KEYS.get((owner, kind))
        return None if key is None else knobs.get(key, self._yours[key])

    def options(self, owner: str, kind: str) -> list[Knobs]:
        """Each setting of a knob, smallest first; a single empty one if it is not searched."""
        key = KEYS.get((owner, kind), "")
        return [{key: value} for value in self.values[key]] if key in self.values else [{}]

    def owned(self, phase: str) -> list[str]:
        """The searched keys that this phase chooses."""
        return [key for key in self.values if KNOBS[key].owner == phase and KNOBS[key].phases]

    def active(self, key: str, knobs: Knobs) -> bool:
        return KNOBS[key].active(knobs, self._yours)

    def inputs(self, phase: str, knobs: Knobs) -> Inputs:
        """Equal inputs give the same result, so it is measured once."""
        return tuple(
            (knob.key, self._effective(knob, knobs))
            for knob in self._depends[phase]
            if self.active(knob.key, knobs)
        )

    def layout(self, knobs: Knobs) -> Inputs:
        """The knobs that every phase depends on. They are all that ``adv`` does."""
        return self.inputs("adv", knobs)

    def canonical(self, knobs: Knobs) -> Knobs:
        """Inside the space, and with the user's value for each knob that does nothing under the rest."""
        inside = {key: self._nearest(key, knobs[key]) for key in self.values}
        for key in inside:  # a switch comes before the knobs that it enables
            if not self.active(key, inside):
                inside[key] = self._yours[key]
        return inside

    def holds(self, phase: str, knobs: Knobs) -> bool:
        """Whether the space allows what these knobs do in this phase."""
        return self.inputs(phase, knobs) == self.inputs(phase, self.canonical(knobs))

    def record(self) -> SpaceRecord:
        affected = {key: [p for p in self.phases if KNOBS[key] in self._depends[p]] for key in self.values}
        return SpaceRecord(
            name=self.definition.name,
            values={key: list(values) for key, values in self.values.items()},
            phases=affected,
            response_length=self.definition.settings.response_length,
        )

    def _effective(self, knob: Knob, knobs: Knobs) -> Value:
        value = knobs[knob.key]
        if knob.kind not in ("limit", "size", "chunk") or value is None:
            return value
        group = group_key(knob)
        return min(value, self.ranges.saturation(knob, int(knobs.get(group) or self._yours[group])))

    def _nearest(self, key: str, value: Value) -> Value:
        values = self.values[key]
        return value if value in values else min(values, key=lambda other: abs(other - (value or 0)))

    def _resolve(self) -> None:
        # A grid reaches as far as the largest group lets it, so the groups' sizes come first.
        choices = self.definition.choices
        for key in sorted(KNOBS, key=lambda key: key != group_key(KNOBS[key])):
            knob, choice = KNOBS[key], choices.get(key, "keep")
            if choice == "keep":
                continue
            if reason := self.ranges.no_effect(knob):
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
        group = group_key(knob)
        parallel = max(self.values.get(group, (self._yours[group],)))
        yours, top = self._yours[knob.key], self.ranges.saturation(knob, parallel)
        values: set[Any] = set(choice if isinstance(choice, tuple) else self.ranges.auto(knob, parallel))
        if not isinstance(choice, tuple) and yours is not None:
            values.add(yours)
        if isinstance(choice, Range):
            ends = {end for end in (choice.low, choice.high) if end is not None}
            low = min(values | ends) if choice.low is None else choice.low
            high = max(values | ends) if choice.high is None else choice.high
            values = {value for value in values | ends if low <= value <= high}
        if alike := sorted(value for value in values if value >= top):
            values = values - set(alike) | {yours if yours in alike else alike[0]}
        return self._runnable(knob, sorted(values), parallel)

    def _runnable(self, knob: Knob, values: list[Any], parallel: int) -> tuple[Any, ...]:
        kept, rule = values, ""
        if knob.kind == "limit":
            longest = self.ranges.longest(knob.owner)
            kept = [value for value in values if value * parallel >= longest]
            rule = f"hold one sequence of {longest} tokens"
        elif knob.kind in ("ulysses", "tensor_model_parallel_size", "fsdp_size"):
            possible: set[Any] = {*self.ranges.auto(knob), self._yours[knob.key]}
            if knob.kind == "fsdp_size":
                possible.add(self.job.world_size)
            kept = [value for value in values if value in possible]
            rule = f"split these GPUs and this model; {', '.join(map(str, sorted(possible)))} can"
        if not kept:
            raise InputError(f"The space {self.definition.name}: no value of {knob.key} can {rule}.")
        if dropped := [value for value in values if value not in kept]:
            self.notes.append(f"{knob.key} leaves out {dropped}, which cannot {rule}.")
        return tuple(kept)
