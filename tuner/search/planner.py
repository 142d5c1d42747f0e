"""Whole configs, put together from a layout and a setting for each phase."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from trainer.specs.phases import Phase
from tuner.records import Knobs
from tuner.search import layouts
from tuner.search.costs import Costs
from tuner.search.observations import TIE, Observations
from tuner.search.settings import WORTH_A_TRIAL, Chooser
from tuner.space.space import Inputs
from tuner.trials.protocol import PhaseResult

#: How many layouts a search opens by itself once something fits. Each costs a whole step.
MAX_LAYOUTS = 4


@dataclass(frozen=True)
class Combination:
    """A config whose every phase is measured and fits."""

    knobs: Knobs
    phases: dict[str, PhaseResult]

    @property
    def seconds(self) -> float:
        return sum(result.seconds for result in self.phases.values())

    @property
    def need_gib(self) -> float:
        return max(result.need_gib or 0.0 for result in self.phases.values())


class Planner:
    """Builds the configs that are worth a trial, and finds the best one that is measured."""

    def __init__(self, observations: Observations, costs: Costs) -> None:
        self.observations, self.costs, self.space = observations, costs, observations.space
        self.chooser = Chooser(observations, costs)
        #: A phase comes after those that choose knobs for it.
        self.order = sorted(self.space.phases, key=lambda phase: phase not in (Phase.GEN, Phase.UPDATE_ACTOR))

    @cached_property
    def layouts(self) -> list[Knobs]:
        return layouts.every_layout(self.space, self.costs)

    def measured(self, knobs: Knobs) -> Combination | None:
        """The config's results, if every one of its phases is measured and fits."""
        known = {phase: self.observations.known(phase, knobs) for phase in self.space.phases}
        phases = {phase: result for phase, result in known.items() if result}
        return Combination(knobs, phases) if len(phases) == len(known) else None

    def incumbent(self) -> Combination | None:
        """Each phase's best setting, under the layout where they add up to the least."""
        found = [combined for knobs in self._seen_layouts() if (combined := self._combine(knobs))]
        fastest = min((combined.seconds for combined in found), default=0.0)
        ties = [combined for combined in found if combined.seconds <= fastest * (1 + TIE)]
        return min(ties, key=lambda combined: combined.need_gib, default=None)

    def mixes(self) -> Iterator[Knobs]:
        """Every config of the space whose phases are all measured already."""
        for knobs in self._seen_layouts():
            for parts in product(*(self._measured_settings(phase, knobs) for phase in self.order)):
                mix = self.runnable(knobs | {key: value for part in parts for key, value in part})
                if mix is not None and self.measured(mix):
                    yield mix

    def plan(self, knobs: Knobs, *, keep: bool = False) -> Knobs | None:
        """Under this layout, each phase's most promising setting. None if the layout cannot fit."""
        knobs = self.space.canonical(knobs)
        if not all(
            self.observations.allows(p, knobs) for p in (Phase.ADV, Phase.REWARD) if not self.space.owned(p)
        ):
            return None
        for phase in self.order:
            if (chosen := self.chooser.choose(phase, knobs, keep=keep)) is None:
                return None
            knobs = chosen
        return self.runnable(knobs)

    def runnable(self, knobs: Knobs) -> Knobs | None:
        """The nearest config of the space, or None if it breaks a rule or overfills the host."""
        knobs = self.space.canonical(knobs)
        return knobs if self.observations.host_allows(knobs) and not self.space.problems(knobs) else None

    def untested(self, knobs: Knobs | None) -> bool:
        """Whether a trial of this config would measure anything new."""
        return knobs is not None and not all(self.observations.tested(p, knobs) for p in self.space.phases)

    def first_fit(self, *, keep: bool) -> Knobs | None:
        """The user's layout if anything fits under it, and otherwise the one that moves least."""
        start = self.space.start
        starts = (start | layout for layout in [{}, *self.layouts])
        plans = (self.plan(knobs, keep=keep) for knobs in starts if self._has_room(knobs))
        return next((plan for plan in plans if plan is not None), None)

    def closest(self) -> tuple[float, Knobs]:
        """The config that needs the least memory, and its predicted GiB."""
        lean = [self.leanest(self.space.start | layout) for layout in self.layouts]
        runnable = [knobs for knobs in lean if self.runnable(knobs) is not None] or lean
        needs = [(max(self.observations.predict(knobs).values()), knobs) for knobs in runnable]
        return min(needs, key=lambda pair: pair[0])

    def leanest(self, knobs: Knobs) -> Knobs:
        """Under this layout, the setting of each phase that needs the least memory."""
        for phase in self.order:
            if self.space.owned(phase):
                knobs = self.chooser.leanest(phase, knobs)
        return self.space.canonical(knobs)

    def promising(self, incumbent: Combination) -> Knobs | None:
        """What should gain the most over the incumbent, if anything should."""
        here = self.plan(incumbent.knobs)
        # A probe is expected to lose a little, which must not flatter the other layouts.
        target = min(incumbent.seconds, self._expected_seconds(here or incumbent.knobs, incumbent))
        others = self._seen_layouts()
        may_open = len(others) < MAX_LAYOUTS
        if may_open:
            others += [incumbent.knobs | self.layouts[0], *layouts.neighbours(self.space, incumbent.knobs)]
        plans = [(self._expected_seconds(plan, incumbent), plan) for plan in self._plans(others, incumbent)]
        if better := [(s, plan) for s, plan in plans if s < target * (1 - self._worth(plan, incumbent))]:
            bound = min(seconds for seconds, _ in better) * (1 + TIE)
            return min((plan for seconds, plan in better if seconds <= bound), key=self.costs.moved_gib)
        if self.untested(here):
            return here
        return self._hybrid_sharding(incumbent) if may_open else None

    def _worth(self, knobs: Knobs, incumbent: Combination) -> float:
        """The fraction of a step that a new layout must promise; more if it also needs a new engine."""
        return WORTH_A_TRIAL * (2 if self.space.restarts(knobs, incumbent.knobs) else 1)

    def _plans(self, starts: Iterable[Knobs], incumbent: Combination) -> list[Knobs]:
        by_layout = {self.space.layout(self.space.canonical(knobs)): knobs for knobs in starts}
        by_layout.pop(self.space.layout(incumbent.knobs), None)
        plans = (self.plan(knobs) for knobs in by_layout.values() if self._has_room(knobs))
        return [plan for plan in plans if plan is not None and self.untested(plan)]

    def _hybrid_sharding(self, incumbent: Combination) -> Knobs | None:
        smaller = next(layouts.smaller_shard_groups(self.space, incumbent.knobs), None)
        if smaller is None or self.observations.tested(Phase.ADV, smaller):
            return None
        return self.plan(smaller, keep=True)

    def _has_room(self, knobs: Knobs) -> bool:
        """Whether the layout's leanest config may fit. If not, its other settings need no look."""
        needs = self.observations.predict(self.leanest(knobs))
        return max(needs.values()) <= self.observations.limits.usable_gib or self.observations.tested(
            Phase.ADV, knobs
        )

    def _seen_layouts(self) -> list[Knobs]:
        seen = (self.space.canonical(knobs) for knobs in self.observations.settings(Phase.ADV))
        return list({self.space.layout(knobs): knobs for knobs in seen}.values())

    def _measured_settings(self, phase: str, knobs: Knobs) -> list[Inputs]:
        owned, layout = self.space.owned(phase), self.space.layout(knobs)
        alike = (seen for seen in self.observations.settings(phase) if self.space.layout(seen) == layout)
        usable = (
            seen for seen in alike if self.observations.known(phase, seen) and self.space.holds(phase, seen)
        )
        return list(dict.fromkeys(tuple((key, seen[key]) for key in owned) for seen in usable))

    def _combine(self, knobs: Knobs) -> Combination | None:
        for phase in self.order:
            if (best := self.observations.best(phase, knobs)) is None:
                return None
            knobs = best
        return self.measured(self.space.canonical(knobs))

    def _expected_seconds(self, knobs: Knobs, incumbent: Combination) -> float:
        """Scale each phase from its best result under this layout, or else from the incumbent's."""
        total, moves_timed = 0.0, False
        for phase in self.space.phases:
            anchor = self.observations.best(phase, knobs)
            result = None if anchor is None else self.observations.known(phase, anchor)
            if anchor is None or result is None:
                anchor, result = incumbent.knobs, incumbent.phases[phase]
            ratio = self.costs.relative(phase, knobs) / self.costs.relative(phase, anchor)
            total += (result.seconds - result.offload_seconds) * (ratio if math.isfinite(ratio) else 1.0)
            if self.space.layout(anchor) == self.space.layout(knobs):
                total, moves_timed = total + result.offload_seconds, True
        return total if moves_timed else total + self.costs.move_seconds(knobs)
