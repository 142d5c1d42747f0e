"""Choosing one phase's setting, with everything else held."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import product
from typing import Any

from trainer.config.roles import BATCHING_KEYS, UPDATES
from tuner.records import Knobs
from tuner.search.costs import Costs
from tuner.search.evidence import TIE, Evidence

#: The least expected gain, as a share of a phase, that is worth a trial; and worth restarting the engine.
WORTH_A_TRIAL = 0.01
WORTH_A_RESTART = 0.05
#: A setting that is expected within this share of the best may well be the best.
CONTENDER = 0.04
#: How many promising settings of a phase may disappoint before the cost model is no longer followed.
MAX_MISSES = 2
#: Switches that buy time with memory, and the state in which they do. Only a trial can say how much.
SPENDING = {
    "reshard_after_forward": False,
    "forward_prefetch": True,
    "backward_prefetch": True,
    "use_no_sync_for_gradient_accumulation": True,
}


def merged(*options: list[Knobs]) -> list[Knobs]:
    """Every way to take one setting from each list."""
    return [{key: value for part in parts for key, value in part.items()} for parts in product(*options)]


class Chooser:
    def __init__(self, evidence: Evidence, costs: Costs) -> None:
        self.evidence, self.costs, self.space = evidence, costs, evidence.space

    def choose(self, phase: str, knobs: Knobs, *, keep: bool = False) -> Knobs | None:
        """The most promising setting, measured or not. With ``keep``, the present one if it may fit."""
        if not self.space.owned(phase):
            return knobs if self.evidence.allows(phase, knobs) else None
        if best := self.evidence.best(phase, knobs):
            return best if keep else self._improvement(phase, best) or best
        present = self.evidence.allows(phase, knobs) and self.costs.relative(phase, knobs) < math.inf
        if present and keep:
            return knobs
        found = self.cheapest(phase, knobs) or self.cheapest(phase, self.leanest(phase, knobs))
        return knobs if present and not (found and self._promises(phase, found, knobs)) else found

    def cheapest(self, phase: str, knobs: Knobs, *, untested: bool = False) -> Knobs | None:
        """The setting that should be fastest among those that may fit. Ties go to the smaller need."""
        return self._cheapest_on(self._ladders(phase), phase, knobs, untested)

    def _cheapest_on(
        self, unpriced: list[list[Knobs]], phase: str, knobs: Knobs, untested: bool
    ) -> Knobs | None:
        ladders = [self._priced(phase, knobs, ladder) for ladder in unpriced]
        found: list[tuple[float, Knobs]] = []
        bound = math.inf
        for ladder in sorted(filter(None, ladders), key=lambda ladder: ladder[-1][0]):
            if ladder[-1][0] > bound:
                break
            if pick := self._best_rung(phase, ladder, untested):
                found.append(pick)
                bound = min(bound, pick[0] * (1 + TIE))
        ties = [setting for cost, setting in found if cost <= bound]
        for plain in filter(None, [self.batched_as(phase, setting, knobs) for setting in ties]):
            if self.evidence.allows(phase, plain) and not (untested and self.evidence.tested(phase, plain)):
                ties.append(plain)
        return min(ties, key=lambda s: (self.evidence.need(phase, s), _changes(s, knobs)), default=None)

    def batched_as(self, phase: str, new: Knobs, old: Knobs) -> Knobs | None:
        """``new`` with the old limit or size, if that cuts the pass into as many micro-batches."""
        plain = new | {key: old[key] for key in BATCHING_KEYS.get(phase, ()) if key in old}
        same = self.costs.relative(phase, plain) == self.costs.relative(phase, new)
        return plain if same and self.space.holds(phase, plain) else None

    def any_untested(self, phase: str, knobs: Knobs) -> Knobs | None:
        """The next setting that no trial has seen, if one may fit."""
        sides = merged(*(self.space.options(phase, kind) for kind in ("chunk", *SPENDING)))
        found = (self.cheapest(phase, knobs | side, untested=True) for side in [{}, *sides])
        return next(filter(None, found), None)

    def leanest(self, phase: str, knobs: Knobs) -> Knobs:
        """The setting that needs the least memory."""
        lean = knobs | self.space.options(phase, "chunk")[0]
        for kind, spends in SPENDING.items():
            lean |= self.space.options(phase, kind)[0 if spends else -1]
        for ladder in self._ladders(phase):
            for _, setting in self._priced(phase, lean, ladder):
                if phase != "gen" or self.evidence.possible(phase, setting):
                    return setting
        return lean

    def _improvement(self, phase: str, best: Knobs) -> Knobs | None:
        if self._misses(phase, best) >= MAX_MISSES:
            return None
        found = self.cheapest(phase, best, untested=True)
        if found and (self._promises(phase, found, best) or self.evidence.doubtful(phase, best)):
            return found
        return self._other_recompute(phase, best) or next(self._probes(phase, best), None)

    def _other_recompute(self, phase: str, best: Knobs) -> Knobs | None:
        """Recomputing trades against the size of a micro-batch, so a near miss on paper gets one trial."""
        seen = {self._recompute(phase, knobs) for knobs in self.evidence.settings(phase)}
        if phase not in UPDATES or len(seen) > 2:
            return None
        ladders = [
            each for each in self._ladders(phase) if self._recompute(phase, best | each[0]) not in seen
        ]
        found = self._cheapest_on(ladders, phase, best, untested=True)
        bound = self.costs.relative(phase, best) * (1 + CONTENDER)
        return found if found and self.costs.relative(phase, found) <= bound else None

    def _recompute(self, phase: str, knobs: Knobs) -> float | None:
        return (
            self.space.get(knobs, phase, "share") if self.space.get(knobs, phase, "checkpointing") else None
        )

    def _promises(self, phase: str, new: Knobs, old: Knobs) -> bool:
        worth = WORTH_A_RESTART if phase == "gen" else WORTH_A_TRIAL
        return self.costs.relative(phase, new) < self.costs.relative(phase, old) * (1 - worth)

    def _misses(self, phase: str, best: Knobs) -> int:
        """Settings that had room and should have beaten the best, but did not."""
        layout = self.space.layout(best)
        tried = (knobs for knobs in self.evidence.settings(phase) if self.space.layout(knobs) == layout)
        return sum(self._promises(phase, k, best) and self.evidence.roomy(phase, k) for k in tried)

    def _probes(self, phase: str, best: Knobs) -> Iterator[Knobs]:
        """One step, taken once, along each knob that the cost model cannot rank."""
        steps = [side for kind, on in SPENDING.items() for side in self._side(phase, kind) if side[1] == on]
        steps += [side for side in self._side(phase, "chunk") if side[1] > (best[side[0]] or 0)][:1]
        seen = self.evidence.settings(phase)
        for key, value in steps:
            probe = best | {key: value}
            if any(knobs[key] == value for knobs in seen) or self.evidence.tested(phase, probe):
                continue
            if self.evidence.allows(phase, probe):
                yield probe
            elif key not in self.space.options(phase, "chunk")[0]:  # only communication may repay the room
                yield from filter(None, [self.cheapest(phase, probe, untested=True)])

    def _side(self, phase: str, kind: str) -> list[tuple[str, Any]]:
        return [item for option in self.space.options(phase, kind) for item in option.items()]

    def _ladders(self, phase: str) -> list[list[Knobs]]:
        """The phase's settings, in lists along which memory grows and time falls. The leanest list first."""
        options = self.space.options
        if phase == "gen":
            rest = merged(
                options(phase, "tensor_model_parallel_size")[::-1],
                options(phase, "max_num_seqs"),
                options(phase, "max_num_batched_tokens"),
                options(phase, "enforce_eager"),
            )
            return [merged([setting], options(phase, "gpu_memory_utilization")) for setting in rest]
        recompute = [
            switch | share
            for switch in options(phase, "checkpointing")[::-1]
            for share in (
                options(phase, "share")[::-1] if self.space.get(switch, phase, "checkpointing") else [{}]
            )
        ]
        ladders = []
        for setting in merged(
            options(phase, "activation_offload")[::-1], recompute, options(phase, "dynamic")[::-1]
        ):
            kind = "limit" if self.space.get(setting, phase, "dynamic") else "size"
            ladders.append(merged([setting], options(phase, kind)))
        return ladders

    def _priced(self, phase: str, knobs: Knobs, ladder: list[Knobs]) -> list[tuple[float, Knobs]]:
        priced = [(self.costs.relative(phase, setting), setting) for setting in merged([knobs], ladder)]
        return [(cost, setting) for cost, setting in priced if cost < math.inf]

    def _best_rung(
        self, phase: str, ladder: list[tuple[float, Knobs]], untested: bool
    ) -> tuple[float, Knobs] | None:
        evidence = self.evidence
        if not evidence.roomy(phase, ladder[0][1]):
            return None
        end = bisect_left(ladder, True, key=lambda rung: not evidence.roomy(phase, rung[1]))
        rungs = [rung for rung in ladder[:end] if not (untested and evidence.tested(phase, rung[1]))]
        top = next((cost for cost, setting in reversed(rungs) if evidence.possible(phase, setting)), -1.0)
        return next((r for r in rungs if r[0] <= top * (1 + TIE) and evidence.possible(phase, r[1])), None)


def _changes(new: Knobs, old: Knobs) -> int:
    return sum(new[key] != old[key] for key in new)
