"""The Optuna study that proposes every trial, and the importance of each knob in it."""

from collections.abc import Callable

import optuna
from optuna.samplers import BaseSampler, GPSampler, RandomSampler, TPESampler
from optuna.trial import TrialState

from tuner.records import Knobs, StudyRecord, TrialRecord
from tuner.search.priors import Priors
from tuner.search.sampler import PhaseSampler
from tuner.space.parameters import Parameters
from tuner.storage.optuna_trials import STATES, attributes, constraints, frozen

OPTUNA_SAMPLERS: dict[str, Callable[..., BaseSampler]] = {
    "tpe": TPESampler,
    "random": RandomSampler,
    "gp": GPSampler,
}
#: Optuna's own samplers may repeat a config, or break a rule. They get so many tries, and then random draws.
SAMPLER_TRIES, RANDOM_TRIES = 2, 100


class OptunaStudy:
    """The study in memory, built from the stored trials. For each trial, call ``ask`` and then ``tell``."""

    def __init__(self, record: StudyRecord, priors: Priors, sampler: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._record, self._parameters, seed = record, priors.parameters, record.job.trainer.seed
        self._samplers: list[BaseSampler] = [PhaseSampler(priors, seed)]
        if sampler in OPTUNA_SAMPLERS:
            seed = (seed + len(record.trials)) % 2**32  # or a resumed study would repeat its first draws
            chosen, fallback = OPTUNA_SAMPLERS[sampler](seed=seed), RandomSampler(seed ^ 1)
            self._samplers = [*[chosen] * SAMPLER_TRIES, *[fallback] * RANDOM_TRIES]
        self._study = optuna.create_study(direction="maximize")
        self._study.add_trials(frozen(trial, record, self._parameters) for trial in record.trials)

    def ask(self, accepts: Callable[[Knobs], bool]) -> Knobs | None:
        """The sampler's next config that ``accepts`` takes. It learns what a refused one gave, or would."""
        for sampler in self._samplers:
            self._study.sampler = sampler
            self._asked = self._study.ask(self._parameters.distributions)
            if accepts(knobs := self._parameters.knobs(self._asked.params)):
                return knobs
            same = next((trial for trial in reversed(self._record.trials) if trial.knobs == knobs), None)
            self._tell(same or TrialRecord(number=-1, knobs=knobs, status="host_oom"))
        return None

    def ask_for(self, knobs: Knobs) -> Knobs:
        """Start a trial of a given config, such as the user's own, and return that config."""
        self._study.enqueue_trial(self._parameters.of(knobs))
        self._asked = self._study.ask(self._parameters.distributions)
        return knobs

    def tell(self, trial: TrialRecord) -> None:
        """Report how the trial that was last asked for ended."""
        for name, value in attributes(trial, self._record).items():
            self._asked.set_user_attr(name, value)
        self._tell(trial)

    def _tell(self, trial: TrialRecord) -> None:
        for name, violation in constraints(trial, self._record).items():
            self._asked.set_constraint(name, violation)
        state = STATES.get(trial.status, TrialState.FAIL)
        value = (trial.throughput or 0.0) if state == TrialState.COMPLETE else None
        self._study.tell(self._asked, value, state)


def importances(study: StudyRecord, parameters: Parameters) -> dict[str, float]:
    """Optuna's importance of each knob that varies. Empty if the trials are too few to tell those apart."""
    ran = [trial for trial in study.trials if trial.status == "ok"]
    varying = [key for key in parameters.grids if len({trial.knobs[key] for trial in ran}) > 1]
    if not varying or len({trial.throughput for trial in ran}) <= max(2, len(varying)):
        return {}
    copy = optuna.create_study(direction="maximize")
    copy.add_trials(frozen(trial, study, parameters) for trial in ran)
    return optuna.importance.get_param_importances(copy, params=varying)
