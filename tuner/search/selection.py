"""Choose among what has been measured: rank the trials, and put the best phases together."""

from functools import cached_property

from trainer.specs.phases import Phase
from tuner.records import Knobs, TrialRecord
from tuner.search.models import Models
from tuner.search.optimizer import LEAST_GAIN, Optimizer


class Selection:
    """Compares configs by the models and not by their raw timings, so that noise does not choose."""

    def __init__(self, models: Models) -> None:
        self.models, self.seen, self.space = models, models.seen, models.space
        self.optimizer = Optimizer(models)

    @cached_property
    def ranking(self) -> list[TrialRecord]:
        """The trials that still count as fitting, best first."""
        fitting = (t for t in self.seen.trials if t.status == "ok" and not self.seen.unknown(t.knobs))
        return sorted(filter(self._stands, fitting), key=self._score)

    @cached_property
    def combination(self) -> Knobs | None:
        """Each phase's best measured setting, under the layout where they add up to the least."""
        layouts: dict[object, list[TrialRecord]] = {}
        for trial in [*self.ranking, *self.seen.trials]:
            layouts.setdefault(self.models.priors.estimate(Phase.ADV, trial.knobs).inputs, []).append(trial)
        found = [knobs for trials in layouts.values() for knobs in self._combine(trials)]
        return min([*(t.knobs for t in self.ranking[:1]), *found], key=self.optimizer.score, default=None)

    def final(self, *, may_measure: bool) -> Knobs | None:
        """The combination without the changes that gain nothing, if that is better than every trial."""
        if (knobs := self.combination) is None:
            return None
        knobs = self.plain(knobs, may_measure=may_measure)
        margin = LEAST_GAIN / 2 * self.optimizer.step
        better = not self.ranking or self.optimizer.score(knobs) < self._score(self.ranking[0]) - margin
        return knobs if better and self.seen.is_new(knobs) else None

    def plain(self, knobs: Knobs, *, may_measure: bool = True) -> Knobs:
        """The config with the user's value for each knob whose change neither gains time nor lets it fit."""
        for key in [*self.space.values] * 2:  # putting one back can make another needless
            undone = self.space.canonical(knobs | {key: self.space.own[key]})
            better = self.optimizer.score(undone) < self.optimizer.score(knobs)
            if better and (self._usable(undone) or (may_measure and self.seen.is_new(undone))):
                knobs = undone
        return knobs

    def same_generation(self, first: Knobs, second: Knobs) -> bool:
        """Whether two engines do the same work: they differ at most in a cache that neither one fills."""
        differing = [key for key in self.space.owned(Phase.GEN) if first[key] != second[key]]
        if not differing or any(not key.endswith("gpu_memory_utilization") for key in differing):
            return not differing
        runs = [self.models.engine.generation(self.models.priors.config(knobs)) for knobs in (first, second)]
        return all(run.seconds <= run.unlimited_cache_seconds * (1 + LEAST_GAIN) for run in runs)

    def _stands(self, trial: TrialRecord) -> bool:
        if trial.number in self.seen.protected:
            return True
        return trial.number not in self.seen.failed and self.models.chance_to_fit(trial.knobs) > 0

    def _score(self, trial: TrialRecord) -> float:
        if trial.number in self.seen.protected:
            return self.optimizer.score(trial.knobs, penalties=False)
        return self.optimizer.score(trial.knobs)

    def _usable(self, knobs: Knobs) -> bool:
        """Whether every phase of the config is measured, and the config has not failed as a whole."""
        if self.seen.unknown(knobs) or not self.models.chance_to_fit(knobs):
            return False
        return self.seen.is_new(knobs) or any(trial.knobs == knobs for trial in self.ranking)

    def _combine(self, trials: list[TrialRecord]) -> list[Knobs]:
        """The best config that these trials of one layout have measured, if there is one."""
        starts = (self.space.canonical(trial.knobs) for trial in trials)
        if (knobs := next((knobs for knobs in starts if not self.seen.unknown(knobs)), None)) is None:
            return []
        for phase in reversed(self.space.phases):  # an update chooses knobs for its forward passes too
            keys = self.space.owned(phase)
            settings = dict.fromkeys(tuple((key, trial.knobs[key]) for key in keys) for trial in trials)
            mixes = [self.space.canonical(knobs | dict(setting)) for setting in settings]
            knobs = min(
                (mix for mix in mixes if not self.seen.unknown(mix)), key=self.optimizer.score, default=knobs
            )
        return [knobs] if self._usable(knobs) else []
