"""The contract of every sampler, on a simulated job with a known optimum, OOMs, noise and crashes."""

import itertools
import math
import shutil

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from tests.support.simulated_pool import SimulatedPool, make_space, search, stored_space
from tests.support.stored_studies import PUBLISHED
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths
from tuner.records import load_study
from tuner.search.sampler import PhaseSampler
from tuner.search.study import importances
from tuner.space.knobs import KEYS
from tuner.space.parameters import Parameters
from tuner.trials.protocol import Outcome

pytestmark = pytest.mark.slow

LIMIT, FRACTION, CHUNK = (KEYS["update_actor", kind] for kind in ("limit", "share", "chunk"))
OFFLOAD = KEYS["actor", "optimizer_offload"]
SPACE = f"""
knobs:
  {LIMIT}: [2048, 8192, 24000, 49152]
  {FRACTION}: [0, 0.5, 1]
  {CHUNK}: [512, 2048]
  {OFFLOAD}: auto
"""
TRIALS = 12
OOM = Outcome(status="oom", cause="CUDA out of memory.", failed_phase="update_actor")
CRASH = Outcome(status="error", cause="Segmentation fault.", failed_phase="update_actor")


def run(folder, sampler, trials=TRIALS):
    """The third trial crashes, the first check fails, and the memory model is 20% short on activations."""
    (folder / "space.yaml").write_text(SPACE)
    space = make_space("grpo-7b", space=folder / "space.yaml")
    pool = SimulatedPool(space, hunger=1.2, noise=0.005)
    faults = {("trial", 3): CRASH, ("check", 1): OOM}
    pool.fault = lambda request: faults.get((request.kind, pool.kinds().count(request.kind)))
    return search(folder, space, pool, trials, sampler=sampler), pool, space


def database(folder, **options):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{folder / 'study.db'}", **options)


@pytest.fixture(scope="module", params=["phase", "tpe", "random", "gp"])
def searched(request, tmp_path_factory):
    folder, told = tmp_path_factory.mktemp(request.param), []
    tell = optuna.Study.tell
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optuna.Study, "tell", lambda *args: told.append(tell(*args)))
        study, pool, space = run(folder, request.param)
    assert study.search.sampler == request.param
    return folder, study, pool, space, told


def test_every_trial_is_asked_for_and_told(searched):
    _, study, _, _, told = searched
    assert [trial.user_attrs["knobs"] for trial in told if trial.user_attrs] == [
        t.knobs for t in study.trials
    ]
    assert len(study.trials) == TRIALS
    assert (study.trials[0].origin, study.job.with_values(study.trials[0].knobs)) == ("baseline", study.job)
    assert (
        {study.search.sampler} <= {t.origin for t in study.trials[1:]} <= {study.search.sampler, "combined"}
    )


def test_only_a_crash_is_tried_again_and_trials_stay_in_the_space(searched):
    _, study, _, space, _ = searched
    ended = [tuple(trial.knobs.values()) for trial in study.trials if trial.status != "error"]
    assert len(set(ended)) == len(ended) == TRIALS - 1
    assert all(trial.knobs[key] in values for trial in study.trials for key, values in space.values.items())


def test_the_emitted_config_passed_its_check_and_is_near_the_optimum(searched):
    folder, study, pool, space, _ = searched
    checked = [request.config for request in pool.requests if request.kind == "check"]
    assert load_job(folder / "best.yaml", []).config == checked[-1] != checked[0]
    room, lengths = pool.needs(checked[0])["update_actor"], Lengths.typical(study.job)
    grid = [
        space.config(dict(zip(space.values, v, strict=True)))
        for v in itertools.product(*space.values.values())
    ]
    fitting = [config for config in grid if pool.needs(config)["update_actor"] < room]
    optimum = min(pool.step_seconds(config, lengths) for config in fitting)
    within = 0.01 if study.search.sampler == "phase" else 0.05
    assert pool.step_seconds(study.best_config, lengths) < optimum * (1 + within)
    assert pool.needs(study.best_config)["update_actor"] < room


def test_the_database_has_numbers_constraints_and_phases(searched):
    folder, study, *_ = searched
    stored = database(folder)
    assert stored.trials[0].distributions == {
        LIMIT: IntDistribution(2048, 49152, log=True),
        FRACTION: FloatDistribution(0, 1),
        CHUNK: IntDistribution(512, 2048, log=True),
        OFFLOAD: CategoricalDistribution((False, True)),
    }
    assert [trial.params for trial in stored.trials] == [trial.knobs for trial in study.trials]
    violated = {trial.number for trial in stored.trials if trial.constraints["gpu_memory_gib"] > 0}
    assert violated == study.unsafe | {trial.number for trial in study.trials if trial.status == "oom"}
    best, record = stored.best_trial, study.trials[stored.best_trial.number]
    assert best.number not in violated
    assert best.constraints["gpu_memory_gib"] == pytest.approx(record.need_gib - study.hardware.usable_gib)
    assert best.user_attrs["seconds/update_actor"] == record.phases["update_actor"].seconds
    assert best.user_attrs["need_gib/gen"] == record.phases["gen"].need_gib
    assert math.fsum(load_study(folder).search.importances.values()) == pytest.approx(1)


def test_a_study_goes_on_where_it_stopped(searched, tmp_path):
    folder, before, *_ = searched
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert run(copy, before.search.sampler)[1].requests == []
    study = run(copy, before.search.sampler, TRIALS + 1)[0]
    assert study.trials[:TRIALS] == before.trials
    assert len(database(copy).trials) == len(study.trials) == TRIALS + 1


def test_users_can_drive_the_phase_sampler_themselves_and_it_keeps_no_state(tmp_path):
    _, pool, space = run(tmp_path, "phase", trials=1)
    sampler = PhaseSampler.from_folder(tmp_path)
    lengths, mine = Lengths.typical(space.job), optuna.create_study(direction="maximize", sampler=sampler)
    for _ in range(3):
        trial = mine.ask(sampler.distributions)
        config = space.config(sampler.knobs(trial.params))
        outcome = SimulatedPool(space).run(pool.requests[0].model_copy(update={"config": config}), None)
        trial.set_user_attr("status", outcome.status)
        trial.set_user_attr("phases", outcome.model_dump()["steps"][0])
        mine.tell(trial, 1 / pool.step_seconds(config, lengths))
    assert sampler.knobs(mine.trials[0].params) == space.own
    assert mine.best_value > 1.05 * mine.trials[0].value

    again = optuna.create_study(direction="maximize", sampler=PhaseSampler.from_folder(tmp_path))
    again.add_trials(mine.trials[:2])
    assert again.ask(sampler.distributions).params == mine.trials[2].params


def test_the_phase_sampler_passes_over_trials_without_phases_as_the_first_release_stored_them(tmp_path):
    space = run(tmp_path, "phase", trials=1)[2]
    sampler = PhaseSampler.from_folder(tmp_path)
    mine = optuna.create_study(direction="maximize", sampler=sampler)
    mine.add_trial(optuna.trial.create_trial(value=900.0, user_attrs={"status": "ok", "step_seconds": 20.0}))
    assert sampler.knobs(mine.ask(sampler.distributions).params) == space.own


def test_a_few_trials_that_changed_many_knobs_at_once_give_no_importances():
    study = load_study(PUBLISHED / "grpo-8b-long")
    assert len(study.trials) > 3 and importances(study, Parameters(stored_space(study))) == {}
