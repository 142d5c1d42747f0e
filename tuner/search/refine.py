"""Ask Optuna's TPE sampler about one phase at a time, since a trial is an observation for every phase."""

from collections.abc import Iterator

import optuna

from tuner.records import Knobs
from tuner.search.observations import Observations

DRAWS = 16


def suggestions(observations: Observations, phase: str, knobs: Knobs, seed: int) -> Iterator[Knobs]:
    """Settings of this phase that TPE favours, given its results under the same layout."""
    space = observations.space
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=2, seed=seed))
    for setting in observations.settings(phase):
        if space.layout(setting) == space.layout(knobs):
            study.add_trial(_observation(observations, phase, setting))
    for _ in range(DRAWS):
        trial, setting = study.ask(), dict(knobs)
        for key in space.owned(phase):  # a switch comes before the knobs that it enables
            if space.active(key, setting):
                setting[key] = space.values[key][trial.suggest_int(key, 0, len(space.values[key]) - 1)]
        study.tell(trial, state=optuna.trial.TrialState.FAIL)  # drawn, not measured
        yield setting


def _observation(observations: Observations, phase: str, knobs: Knobs) -> optuna.trial.FrozenTrial:
    """One phase's result as an Optuna trial. Values are given as grid indices, which keeps their order."""
    space, found = observations.space, observations.measurement(phase, knobs)
    keys = [key for key in space.owned(phase) if space.active(key, knobs) and knobs[key] in space.values[key]]
    return optuna.trial.create_trial(
        params={key: space.values[key].index(knobs[key]) for key in keys},
        distributions={
            key: optuna.distributions.IntDistribution(0, len(space.values[key]) - 1) for key in keys
        },
        value=found.result.seconds if found else 0.0,
        constraints={"fits": 0.0 if observations.possible(phase, knobs) else 1.0},
    )
