"""Choosing one phase's setting, with everything else held."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import product

from trainer.specs.phases import BATCHING_KEYS, UPDATES, Phase
from tuner.records import Knobs
from tuner.search.costs import MODELLED_KINDS, Costs
from tuner.search.observations import TIE, Observations
from tuner.space.declaration import MORE, Knob, Requires, Value
from tuner.space.knobs import KNOBS

#: The least expected gain, as a fraction of a phase, that is worth a trial; and worth restarting the engine.
WORTH_A_TRIAL = 0.01
WORTH_A_RESTART = 0.05
#: A setting that is expected within this fraction of the best may well be the best.
CONTENDER = 0.04
#: How many promising settings of a phase may disappoint before the cost model is no longer followed.
MAX_MISSES = 2
#: The kinds of knob along which a series of settings runs. One of them is active in each phase.
_SERIES_KINDS = ("limit", "size", "gpu_memory_utilization")


def merged(*options: list[Knobs]) -> list[Knobs]:
    """Every way to take one setting from each list."""
    return [{key: value for part in parts for key, value in part.items()} for parts in product(*options)]


class Chooser:
    """Chooses the setting of one phase to try next, from the observations and the cost model."""

    def __init__(self, observations: Observations, costs: Costs) -> None:
        self.observations, self.costs, self.space = observations, costs, observations.space
        self._all_series: dict[str, list[list[Knobs]]] = {}

    def choose(self, phase: str, knobs: Knobs, *, keep: bool = False) -> Knobs | None:
        """The most promising setting, measured or not. With ``keep``, the present one if it may fit."""
        if not self.space.owned(phase):
            return knobs if self.observations.allows(phase, knobs) else None
        if best := self.observations.best(phase, knobs):
            return best if keep else self._improvement(phase, best) or best
        present = self.observations.allows(phase, knobs) and self.costs.relative(phase, knobs) < math.inf
        if present and keep:
            return knobs
        found = self.cheapest(phase, knobs) or self.cheapest(phase, self.leanest(phase, knobs))
        return knobs if present and not (found and self._promises(phase, found, knobs)) else found

    def cheapest(self, phase: str, knobs: Knobs, *, untested: bool = False) -> Knobs | None:
        """The setting that should be fastest among those that may fit. Ties go to less memory."""
        return self._cheapest_on(self._series(phase), phase, knobs, untested)

    def _cheapest_on(
        self, unpriced: list[list[Knobs]], phase: str, knobs: Knobs, untested: bool
    ) -> Knobs | None:
        priced = [self._priced(phase, knobs, series) for series in unpriced]
        found: list[tuple[float, Knobs]] = []
        bound = math.inf
        for series in sorted(filter(None, priced), key=lambda series: series[-1][0]):
            if series[-1][0] > bound:
                break
            if pick := self._best_level(phase, series, untested):
                found.append(pick)
                bound = min(bound, pick[0] * (1 + TIE))
        ties = [setting for cost, setting in found if cost <= bound]
        for plain in filter(None, [self.batched_as(phase, setting, knobs) for setting in ties]):
            if self.observations.allows(phase, plain) and not (
                untested and self.observations.tested(phase, plain)
            ):
                ties.append(plain)
        return min(ties, key=lambda s: (self.observations.need(phase, s), _changes(s, knobs)), default=None)

    def batched_as(self, phase: str, new: Knobs, old: Knobs) -> Knobs | None:
        """``new`` with the old limit or size, if that cuts the pass into as many micro-batches."""
        plain = new | {key: old[key] for key in BATCHING_KEYS.get(phase, ()) if key in old}
        same = self.costs.relative(phase, plain) == self.costs.relative(phase, new)
        return plain if same and self.space.holds(phase, plain) else None

    def any_untested(self, phase: str, knobs: Knobs) -> Knobs | None:
        """The next setting that no trial has seen, if one may fit."""
        sides = merged(*(self.space.options(phase, knob.kind) for knob in self._knobs(phase, modelled=False)))
        found = (self.cheapest(phase, knobs | side, untested=True) for side in [{}, *sides])
        return next(filter(None, found), None)

    def leanest(self, phase: str, knobs: Knobs) -> Knobs:
        """The setting that needs the least memory."""
        lean = dict(knobs)
        for knob in self._knobs(phase, modelled=False):
            lean |= self.space.leanest_first(knob)[0]
        for series in self._series(phase):
            for _, setting in self._priced(phase, lean, series):
                if phase != Phase.GEN or self.observations.possible(phase, setting):
                    return setting
        return lean

    def _improvement(self, phase: str, best: Knobs) -> Knobs | None:
        """An untested setting that may beat the best measured one."""
        if self._misses(phase, best) >= MAX_MISSES:
            return None
        found = self.cheapest(phase, best, untested=True)
        if found and (self._promises(phase, found, best) or self.observations.doubtful(phase, best)):
            return found
        return self._other_recompute(phase, best) or next(self._probes(phase, best), None)

    def _other_recompute(self, phase: str, best: Knobs) -> Knobs | None:
        """Recomputing trades against the size of a micro-batch, so a near miss on paper gets one trial."""
        seen = {self._recompute(phase, knobs) for knobs in self.observations.settings(phase)}
        if phase not in UPDATES or len(seen) > 2:
            return None
        unseen = [each for each in self._series(phase) if self._recompute(phase, best | each[0]) not in seen]
        found = self._cheapest_on(unseen, phase, best, untested=True)
        bound = self.costs.relative(phase, best) * (1 + CONTENDER)
        return found if found and self.costs.relative(phase, found) <= bound else None

    def _recompute(self, phase: str, knobs: Knobs) -> float | None:
        return (
            self.space.get(knobs, phase, "share") if self.space.get(knobs, phase, "checkpointing") else None
        )

    def _promises(self, phase: str, new: Knobs, old: Knobs) -> bool:
        """Whether ``new`` should beat ``old`` by enough to be worth what trying it costs."""
        worth = WORTH_A_RESTART if self.space.restarts(new, old) else WORTH_A_TRIAL
        return self.costs.relative(phase, new) < self.costs.relative(phase, old) * (1 - worth)

    def _misses(self, phase: str, best: Knobs) -> int:
        """Settings that had room and should have beaten the best, but did not."""
        layout = self.space.layout(best)
        tried = (knobs for knobs in self.observations.settings(phase) if self.space.layout(knobs) == layout)
        return sum(self._promises(phase, k, best) and self.observations.roomy(phase, k) for k in tried)

    def _probes(self, phase: str, best: Knobs) -> Iterator[Knobs]:
        """One step toward more memory, taken once, along each knob that the cost model cannot rank.

        Communication comes first, since only it may repay a smaller micro-batch.
        """
        seen = self.observations.settings(phase)
        for knob in sorted(
            self._knobs(phase, modelled=False), key=lambda k: Requires.NETWORK not in k.requires
        ):
            value = self._next_value(knob, best)
            probe = best | {knob.key: value}
            if value is None or any(knobs[knob.key] == value for knobs in seen):
                continue
            if self.observations.tested(phase, probe):
                continue
            if self.observations.allows(phase, probe):
                yield probe
            elif Requires.NETWORK in knob.requires:
                yield from filter(None, [self.cheapest(phase, probe, untested=True)])

    def _next_value(self, knob: Knob, knobs: Knobs) -> Value:
        """The knob's next value in the direction that takes more memory, if it has one."""
        direction, present = knob.memory.direction if knob.memory else MORE, knobs[knob.key] or 0
        values = self.space.values[knob.key][::direction]
        return next((value for value in values if (value - present) * direction > 0), None)

    def _knobs(self, phase: str, *, modelled: bool) -> list[Knob]:
        """The searched knobs of the phase that the cost model can or cannot rank, costliest saving first."""
        knobs = [
            KNOBS[key] for key in self.space.owned(phase) if (KNOBS[key].kind in MODELLED_KINDS) == modelled
        ]
        return sorted(knobs, key=lambda knob: -((knob.memory and knob.memory.slowdown) or 0))

    def _series(self, phase: str) -> list[list[Knobs]]:
        """The phase's settings, in lists along which memory grows and time falls. The leanest list first."""
        if phase not in self._all_series:
            knobs = self._knobs(phase, modelled=True)
            starts = self._expanded({}, [knob for knob in knobs if knob.kind not in _SERIES_KINDS])
            sizes = [knob for knob in knobs if knob.kind in _SERIES_KINDS]
            self._all_series[phase] = [self._expanded(start, sizes) for start in starts]
        return self._all_series[phase]

    def _expanded(self, start: Knobs, knobs: list[Knob]) -> list[Knobs]:
        """``start`` with every combination of those knobs that have an effect in it, leanest first."""
        settings = [start]
        for knob in knobs:
            settings = [
                setting | option
                for setting in settings
                for option in (
                    self.space.leanest_first(knob) if self.space.active(knob.key, setting) else [{}]
                )
            ]
        return settings

    def _priced(self, phase: str, knobs: Knobs, series: list[Knobs]) -> list[tuple[float, Knobs]]:
        """Each setting of the series that can run, with its cost."""
        settings = [knobs | setting for setting in series]
        priced = [(self.costs.relative(phase, setting), setting) for setting in settings]
        return [(cost, setting) for cost, setting in priced if cost < math.inf]

    def _best_level(
        self, phase: str, series: list[tuple[float, Knobs]], untested: bool
    ) -> tuple[float, Knobs] | None:
        """The leanest setting of the series that is as fast as the largest one that may fit."""
        observations = self.observations
        if not observations.roomy(phase, series[0][1]):
            return None
        end = bisect_left(series, True, key=lambda level: not observations.roomy(phase, level[1]))
        levels = [level for level in series[:end] if not (untested and observations.tested(phase, level[1]))]
        top = next(
            (cost for cost, setting in reversed(levels) if observations.possible(phase, setting)), -1.0
        )
        return next(
            (r for r in levels if r[0] <= top * (1 + TIE) and observations.possible(phase, r[1])), None
        )


def _changes(new: Knobs, old: Knobs) -> int:
    return sum(new[key] != old[key] for key in new)
