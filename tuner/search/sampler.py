"""The phase-aware Optuna sampler."""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from statistics import NormalDist
from typing import Any, Self

from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler
from optuna.trial import FrozenTrial

from trainer.config.rehearsal import Lengths
from trainer.pretrained.checks import checked_shapes
from tuner.records import LENGTHS_FILE, CheckRecord, Knobs, TrialRecord, load_study
from tuner.search.budget import Durations
from tuner.search.models import Models
from tuner.search.optimizer import Optimizer
from tuner.search.priors import Priors
from tuner.search.selection import Selection
from tuner.space.definition import Definition
from tuner.space.knobs import KNOBS
from tuner.space.ranges import Ranges
from tuner.space.space import Space

#: A trial is worth running if it is expected to save this fraction of a step per minute that it takes.
THRESHOLD = 0.005
#: Seconds that are added to every trial's cost, so that even a very quick one must promise something.
LEAST_COST = 20.0
#: While nothing fits, the leanest config gets a trial if its estimate is within this factor of the limit.
BENEFIT_OF_DOUBT = 1.25


class PhaseSampler(BaseSampler):
    """Proposes a setting for every phase of a step at once, from models of each phase's time and memory.

    It keeps no state. Each proposal fits the models to the study's trials that have the attributes ``status``
    and ``phases``. It depends only on those, on their ``failed_phase`` and ``checks``, and on the seed.
    """

    def __init__(self, priors: Priors, seed: int = 0) -> None:
        self._priors, self._seed = priors, seed
        #: Pass these to ``Study.ask``. ``knobs(trial.params)`` then gives the config's keys and values.
        self.distributions, self.knobs = priors.parameters.distributions, priors.parameters.knobs

    @classmethod
    def from_folder(cls, folder: str | Path, seed: int = 0) -> Self:
        """The sampler for the job, space and hardware of the study that ``tuner search`` wrote there."""
        study = load_study(folder)
        ranges = Ranges(study.job, checked_shapes(study.job), study.method.emulated)
        lengths = Lengths.model_validate_json(Path(folder, LENGTHS_FILE).read_bytes())
        space = Space(Definition(study.space.name), ranges, study.space.values)
        return cls(Priors(space, lengths, study.hardware), seed)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        trials: list[TrialRecord] = []
        checks: list[CheckRecord] = []
        for stored in study.get_trials(deepcopy=False):
            if {"status", "phases"} <= (fields := stored.user_attrs).keys():
                checks += [
                    CheckRecord(**check | {"trial": len(trials)}) for check in fields.get("checks", ())
                ]
                knobs = fields.get("knobs") or self.knobs(stored.params)
                trials.append(TrialRecord.model_validate(fields | {"knobs": knobs, "number": len(trials)}))
        if not trials:
            return self._priors.parameters.of(self._priors.space.own)
        selection = Selection(Models(self._priors, trials, checks))
        proposal = propose(selection, random.Random(f"{self._seed} {len(trials)}"))
        return self._priors.parameters.of(proposal or trials[-1].knobs)  # a repeat, if nothing new may fit

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Draw at random a parameter that is not a knob of the space."""
        sampler = RandomSampler((self._seed + trial.number) % 2**32)
        return sampler.sample_independent(study, trial, param_name, param_distribution)


def propose(selection: Selection, generator: random.Random) -> Knobs | None:
    """The untried config with the best expected gain per second, or None if no such config may fit.

    The candidates are the best config under the models' means and under a draw from them, each both with any
    engine and with the present one, which is already built.
    """
    models, space = selection.models, selection.space
    start = selection.combination or space.start
    best = selection.optimizer.best(start)
    if selection.combination is None:  # first find anything that fits
        most = BENEFIT_OF_DOUBT * models.priors.usable_gib
        phases = (models.predict(phase, best) for phase in space.phases)
        near = all(phase.need_gib < most and not phase.ruled_out for phase in phases)
        return best if near and models.may_run(best) and models.seen.is_new(best) else None
    engine_keys = [key for key in space.values if KNOBS[key].replaces_engine(space.job)]
    replaces = any(best[key] != start[key] for key in engine_keys)
    warm = Optimizer(models, held=engine_keys).best(start) if replaces else best
    candidates = [best, warm]
    for base, held in ((best, []), (warm, engine_keys)):
        drawn = Optimizer(models, generator.uniform(0, 1), generator, held)
        candidates.append(drawn.best(base, layouts=False))
    new = [knobs for knobs in candidates if _may_try(models, knobs) and models.seen.unknown(knobs)]
    if new:
        return max(new, key=lambda knobs: worth(selection, knobs))
    neighbours = _neighbours(selection, start)
    return next((k for k in neighbours if _may_try(models, k) and selection.optimizer.fits(k)), None)


def worth(selection: Selection, knobs: Knobs) -> float:
    """The fraction of a step that a trial of this config is expected to save, per minute that it takes."""
    models, incumbent = selection.models, selection.combination
    if incumbent is None:
        return math.inf
    if not (chance := models.chance_to_fit(knobs)):
        return 0.0
    variance = 0.0
    for phase, regression in models.regressions.items():
        new, old = models.predict(phase, knobs).terms, models.predict(phase, incumbent).terms
        variance += regression.variance({n: new.get(n, 0.0) - old.get(n, 0.0) for n in {**new, **old}})
    optimizer = Optimizer(models, caution=-3)  # the risk of an OOM is in the chance, and not in the gain
    gain = NormalDist(optimizer.score(incumbent) - optimizer.score(knobs), math.sqrt(variance) or 1e-9)
    expected = gain.mean * (1 - gain.cdf(0)) + gain.variance * gain.pdf(0)  # of the gain's positive part
    durations = Durations(models.space, models.seen.trials)
    cost = LEAST_COST + durations.trial(knobs, models.seen.unknown(knobs)) + (1 - chance) * durations.start
    return chance * expected / optimizer.step / (cost / 60)


def _may_try(models: Models, knobs: Knobs) -> bool:
    return models.seen.is_new(knobs) and models.chance_to_fit(knobs) > 0


def _neighbours(selection: Selection, best: Knobs) -> Iterator[Knobs]:
    """The configs that are one move from the best one, and then from any trial."""
    for knobs in [best, *(trial.knobs for trial in selection.seen.trials)]:
        yield selection.space.canonical(knobs)
        for key in selection.space.values:
            yield from selection.optimizer.neighbours(key, knobs)
