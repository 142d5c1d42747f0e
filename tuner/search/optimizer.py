"""Find the best config under the models, by coordinate descent. Nothing here runs a trial."""

import math
import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from trainer.specs.phases import Phase
from tuner.records import Knobs, Value
from tuner.search.models import Models
from tuner.search.priors import computed_in
from tuner.space.declaration import LESS, Slowdown
from tuner.space.knobs import KNOBS

#: A knob leaves the user's value only to save this fraction of a step, or to make the job fit.
LEAST_GAIN = 0.002
#: Between settings whose times differ by less than about this fraction, the one with less memory wins.
TIE = 0.005
#: What a phase that does not fit costs, in steps. It grows with the excess, which leads back to what fits.
PENALTY = 100
#: The kinds of knob that fill a phase's free memory. One of them is active in each phase.
_SIZES = ("limit", "size", "gpu_memory_utilization")
#: The kinds of knob that belong to one phase, and are moved like a layout because so much depends on them.
_LIKE_LAYOUT = ("activation_offload", "tensor_model_parallel_size")
#: The offload between phases that leaves each phase the most memory.
_OFFLOADED: Knobs = {
    key: knob.memory.direction == LESS
    for key, knob in KNOBS.items()
    if knob.memory and knob.memory.slowdown in (Slowdown.OFFLOAD, Slowdown.WAITING_FOR_WEIGHTS)
}
_WITHOUT_POLICY = {KNOBS[key].only_if for key in _OFFLOADED}


class Optimizer:
    """Scores configs in seconds per step, and improves them one move at a time.

    Memory counts ``caution`` standard deviations above its mean. With a ``generator``, times are one draw
    from the models (Thompson sampling), and otherwise their means. The ``held`` keys do not move.
    """

    def __init__(
        self,
        models: Models,
        caution: float = 1.0,
        generator: random.Random | None = None,
        held: Collection[str] = (),
    ) -> None:
        self.models, self.space, self._caution = models, models.space, caution
        self._draws = {phase: fit.draw(generator) for phase, fit in models.regressions.items() if generator}
        self._grids = {
            key: [value for value in grid if (key, value) not in models.seen.crashing]
            for key, grid in models.priors.parameters.grids.items()
            if key not in held
        }
        self._layout = [k for k in self._grids if not KNOBS[k].phases or KNOBS[k].kind in _LIKE_LAYOUT]
        self._layout.sort(key=_slowdown)
        owned = {p: [k for k in self.space.owned(p) if k in self._grids] for p in reversed(self.space.phases)}
        self._owned = {p: [k for k in keys if k not in self._layout] for p, keys in owned.items() if keys}
        #: Those of them that trade time for memory, which a change of layout may move.
        self._trades = {phase: list(filter(_slowdown, keys)) for phase, keys in self._owned.items()}
        self._affected = {
            p: [q for q, keys in models.priors.keys.items() if {*keys} & {*owned[p]}] for p in self._owned
        }
        self._phase_score = models.priors.per_phase(self._score_phase)
        timed = [trial.step_seconds for trial in models.seen.trials if trial.step_seconds]
        estimated = (models.predict(phase, self.space.start).seconds for phase in self.space.phases)
        self.step = min(timed, default=sum(seconds for seconds in estimated if seconds < math.inf))

    def score(self, knobs: Knobs, *, penalties: bool = True) -> float:
        """The step's seconds, with the price of each change and a penalty for whatever does not fit."""
        if broken := len(self.models.priors.problems(knobs)):
            return self._penalty(broken * PENALTY**2)
        total = self.price(knobs, self.space.values)
        if not penalties:
            return total + sum(self._seconds(phase, knobs) for phase in self.space.phases)
        total += self._penalty(self.models.host_need_gib(knobs) / self.models.host_limit_gib - 1)
        return total + sum(self._phase_score(phase, knobs) for phase in self.space.phases)

    def fits(self, knobs: Knobs) -> bool:
        """Whether the config's score holds no penalty."""
        return self.score(knobs) < PENALTY * self.step

    def price(self, knobs: Knobs, keys: Collection[str]) -> float:
        """The seconds that the changes among these keys must save to be worth making."""
        changed = sum(knobs[key] != self.space.own[key] and self.space.active(key, knobs) for key in keys)
        return changed * LEAST_GAIN * self.step

    def best(self, start: Knobs, *, layouts: bool = True) -> Knobs:
        """Tune each phase. Then take any change of layout that pays once its phases are tuned again."""
        knobs, before = self._tuned(self._settable(start)), math.inf
        while layouts and (now := self.score(knobs)) < before:
            before, slack = now, self._slack(knobs)
            for move in self._layout_moves(knobs):
                if (phases := self._to_tune_again(knobs, moved := knobs | move, slack)) is not None:
                    trades = {phase: keys for phase, keys in self._trades.items() if phase in phases}
                    knobs = min(knobs, self._sweep(moved, trades), key=self.score)
            knobs = min(knobs, self._tuned(knobs), key=self.score)
        return self.space.canonical(knobs)

    def neighbours(self, key: str, knobs: Knobs) -> list[Knobs]:
        """The configs of the space that differ from this one by a nearby value of one knob."""
        knobs = self._settable(knobs)
        return [self.space.canonical(knobs | {key: value}) for value in self._nearby(key, knobs)]

    def _settable(self, knobs: Knobs) -> Knobs:
        """The nearest config in which every knob has a value of its grid, even if it has no effect yet."""
        parameters = self.models.priors.parameters
        return {key: parameters.nearest(key, value) for key, value in parameters.of(knobs).items()}

    def _nearby(self, key: str, knobs: Knobs) -> list[Value]:
        """An active knob's other values: two on either side, the user's own, and a group of a whole node."""
        grid, always = self._grids[key], (self.space.own[key], self.space.job.trainer.n_gpus_per_node)
        at = grid.index(knobs[key]) if knobs[key] in grid else 0
        near = [value for index, value in enumerate(grid) if abs(index - at) <= 2 or value in always]
        return [value for value in near if value != knobs[key] and self.space.active(key, knobs)]

    def _seconds(self, phase: str, knobs: Knobs) -> float:
        predicted = self.models.predict(phase, knobs)
        seconds = predicted.seconds
        if phase in self._draws:
            shift = sum(size * self._draws[phase][name] for name, size in predicted.terms.items())
            seconds = max(seconds / 10, seconds + shift)
        return seconds * (1 + TIE * predicted.need_gib / self.models.priors.usable_gib)

    def _score_phase(self, phase: str, knobs: Knobs) -> float:
        seconds = min(self._seconds(phase, knobs), self._penalty(PENALTY))
        return seconds + self._penalty(self._excess(phase, knobs))

    def _excess(self, phase: str, knobs: Knobs) -> float:
        """By what fraction of the usable memory the phase is too large. Not positive if it probably fits."""
        predicted = self.models.predict(phase, knobs)
        gib = max(predicted.excess_gib, self._caution * predicted.deviation_gib - predicted.spare_gib)
        return gib / self.models.priors.usable_gib if self._caution > -math.inf else 0.0

    def _penalty(self, excess: float) -> float:
        return PENALTY * self.step * (1 + 10 * excess) if excess > 0 else 0.0

    def _tuned(self, knobs: Knobs) -> Knobs:
        while (better := self._sweep(knobs, self._owned)) != knobs:
            knobs = better
        return knobs

    def _sweep(self, knobs: Knobs, chosen: Mapping[str, list[str]]) -> Knobs:
        for phase, keys in chosen.items():
            knobs = self._tune(phase, keys, knobs)
        return knobs

    def _tune(self, phase: str, keys: list[str], knobs: Knobs) -> Knobs:
        """Try these knobs of one phase at their nearby values, alone and with the free memory filled."""
        problems, predict = self.models.priors.problems, self.models.predict

        def score(setting: Knobs) -> float:
            scores = (self._phase_score(each, setting) for each in self._affected[phase])
            return sum(scores) + self.price(setting, self._owned[phase])

        knobs = min(knobs, self._filled(phase, knobs), key=score)
        for key in keys:
            for move in self._moves(key, knobs):
                moved = knobs | move
                change = predict(phase, moved).need_gib / predict(phase, knobs).need_gib - 1
                if abs(change) > TIE and KNOBS[key].kind not in _SIZES:
                    moved = min(moved, self._filled(phase, moved), key=score)
                if score(moved) < score(knobs) and len(problems(moved)) <= len(problems(knobs)):
                    knobs = moved
        return knobs

    def _moves(self, key: str, knobs: Knobs) -> Iterator[Knobs]:
        """A knob's nearby values. A switch may pay only with a knob that it enables, so that moves too."""
        for value in self._nearby(key, knobs):
            yield {key: value}
            for other, grid in self._grids.items():
                if KNOBS[other].only_if == (key, value) and KNOBS[other].kind not in _SIZES:
                    yield from ({key: value, other: each} for each in grid)

    def _filled(self, phase: str, knobs: Knobs) -> Knobs:
        """The setting with the largest micro-batch or KV cache that fits, or else the smallest that runs."""
        sizes = (k for k in self._owned[phase] if KNOBS[k].kind in _SIZES and self.space.active(k, knobs))
        if (key := next(sizes, None)) is None:
            return knobs
        settings = [knobs | {key: value} for value in self._grids[key]]
        at = max(0, bisect_left(settings, True, key=lambda setting: self._excess(phase, setting) > 0) - 1)
        return next((s for s in settings[at:] if self.models.predict(phase, s).seconds < math.inf), knobs)

    def _layout_moves(self, knobs: Knobs) -> Iterator[Knobs]:
        """All offload at once. Then each layout knob's nearby values, for one model and for all of them."""
        offloaded = {key: lean for key, lean in _OFFLOADED.items() if lean in self._grids.get(key, ())}
        together: dict[tuple[str, Value], Knobs] = defaultdict(dict)
        yield offloaded
        for key in self._layout:
            for value in self._nearby(key, knobs):
                # Without offload_policy, a model needs the others to make room. Later moves undo some.
                yield (move := (offloaded if (key, value) in _WITHOUT_POLICY else {}) | {key: value})
                together[KNOBS[key].kind, value] |= move
        yield from together.values()

    def _slack(self, knobs: Knobs) -> dict[str, float]:
        """The most that each phase could gain from more memory."""
        unlimited = Optimizer(self.models, -math.inf, held=self.space.values.keys() - self._grids)
        roomy = unlimited._sweep(knobs, self._trades)
        return {p: self._phase_score(p, knobs) - unlimited._phase_score(p, roomy) for p in self.space.phases}

    def _to_tune_again(self, knobs: Knobs, moved: Knobs, slack: dict[str, float]) -> list[str] | None:
        """The phases whose best setting a change of layout may alter. None if it cannot pay even at best."""
        phases, cost = [], self.price(moved, self._layout) - self.price(knobs, self._layout)
        for phase in self.space.phases:
            old, new = self.models.predict(phase, knobs), self.models.predict(phase, moved)
            gains = slack[phase] > LEAST_GAIN * self.step and new.need_gib < old.need_gib
            reshaped = any(moved[k] != knobs[k] and phase in computed_in(k) for k in self._layout)
            if reshaped and phase == Phase.GEN:
                return [phase]  # an engine of another size may pay only with another max_num_seqs
            if gains or reshaped or self._excess(phase, moved) > 0:
                phases.append(phase)
            slower = new.seconds - old.seconds
            cost += (slower if math.isfinite(slower) else -self.step) - slack[phase] * (gains or reshaped)
        return phases if moved != knobs and (cost < 0 or not self.fits(knobs)) else None


def _slowdown(key: str) -> int:
    """What saving memory with this knob costs, as a rank. It is 0 for a knob that is not used to save any."""
    memory = KNOBS[key].memory
    return (memory and memory.slowdown) or 0
