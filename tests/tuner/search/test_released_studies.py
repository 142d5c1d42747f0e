"""A study of the first release goes on under today's search."""

import shutil
from pathlib import Path

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, IntDistribution

from tests.support.simulated_pool import SimulatedPool, stored_space
from tests.support.stored_studies import RELEASED
from trainer.config.rehearsal import Rehearsal
from tuner.records import load_study
from tuner.search.driver import Search
from tuner.search.runner import TrialRunner
from tuner.search.trials import Goal
from tuner.space.knobs import KEYS
from tuner.storage.folder import open_folder

LIMIT = KEYS["update_actor", "limit"]


@pytest.mark.slow
@pytest.mark.parametrize("source", [Path(__file__).with_name("sample_study"), RELEASED / "grpo-7b"])
def test_it_is_extended_and_its_database_becomes_numeric_with_the_users_notes(source, tmp_path):
    folder, old = shutil.copytree(source, tmp_path / "copy"), load_study(source)
    storage, choices = f"sqlite:///{folder / 'study.db'}", CategoricalDistribution(old.space.values[LIMIT])
    database = optuna.create_study(study_name=old.name, storage=storage, direction="maximize")
    for trial in old.trials:  # as that release wrote them
        active = {LIMIT: trial.knobs[LIMIT]} if trial.knobs[KEYS["update_actor", "dynamic"]] else {}
        stored = optuna.trial.create_trial(
            value=trial.throughput or 0.0,
            params=active,
            distributions=dict.fromkeys(active, choices),
            user_attrs={"memory_kind": old.hardware.memory_kind, "note": "mine"},
        )
        database.add_trial(stored)

    space = stored_space(old)
    pool = SimulatedPool(space)
    with open_folder(
        folder, old.model_copy(update={"trials": [], "result": None}), space, pool.clock
    ) as opened:
        runner = TrialRunner(pool, folder, Rehearsal(random_weights=True), pool.clock)
        Search(opened, runner, Goal(len(old.trials) + 1)).run()
    study, trials = load_study(folder), optuna.load_study(study_name=None, storage=storage).trials
    assert (study.state, study.trials[:-1]) == ("finished", old.trials)
    assert [trial.user_attrs.get("note") for trial in trials] == ["mine"] * len(old.trials) + [None]
    limited = [trial for trial in trials if LIMIT in trial.params]
    assert {type(trial.distributions[LIMIT]) for trial in limited} == {IntDistribution}
    assert all(trial.params[LIMIT] == study.trials[trial.number].knobs[LIMIT] for trial in limited)


@pytest.mark.slow
def test_the_same_command_leaves_a_finished_one_finished(tmp_path):
    folder = shutil.copytree(RELEASED / "ppo-1.5b", tmp_path / "copy")
    old = load_study(folder)
    space = stored_space(old)
    pool = SimulatedPool(space)
    new = old.model_copy(update={"trials": [], "result": None})
    with open_folder(folder, new, space, pool.clock) as opened:
        Search(opened, TrialRunner(pool, folder, Rehearsal(random_weights=True), pool.clock), Goal()).run()
    study = load_study(folder)
    assert not pool.requests
    assert (study.trials, study.result.knobs) == (old.trials, old.result.knobs)
