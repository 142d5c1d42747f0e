"""Resuming a study, and keeping its files whole."""

import csv
import errno
import fcntl
import json
import os
import resource
import shutil
from pathlib import Path

import optuna
import pytest

from tests.support.simulated_pool import SimulatedPool, make_space, search, stored_space
from trainer.config.load import load_job
from trainer.errors import InputError, RunError
from tuner.records import load_study
from tuner.storage.files import save_study
from tuner.storage.folder import open_folder

SAMPLE = Path(__file__).parents[1] / "search/sample_study"


def run(folder, *overrides, space="quick", trials=3, **pool):
    resolved = make_space("grpo-7b", *overrides, space=space)
    workers = SimulatedPool(resolved, **pool)
    return search(folder, resolved, workers, trials), workers


def stop_at(count):
    seen = []

    def fault(request):
        seen.append(request)
        if len(seen) == count:
            raise KeyboardInterrupt

    return fault


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, run(folder)[1].kinds()


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "a study? 100%")


def test_a_finished_study_runs_nothing_and_more_trials_extend_it(folder):
    before = load_study(folder)
    study, pool = run(folder)
    assert (pool.requests, study.result, study.state) == ([], before.result, "finished")
    study, _ = run(folder, trials=5)
    assert study.trials[:3] == before.trials
    assert (len(study.trials), study.state) == (5, "finished")


def test_a_search_that_stopped_by_itself_runs_nothing_more(tmp_path):
    before, _ = run(tmp_path, trials=None)
    study, pool = run(tmp_path, trials=None)
    assert (pool.requests, study.result, study.search.stopped) == ([], before.result, "converged")


def test_a_stopped_trial_is_recorded_and_the_finished_ones_are_kept(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, fault=stop_at(2))
    first = load_study(tmp_path).trials
    study, _ = run(tmp_path)
    assert study.trials[:1] == first
    assert [trial.status for trial in study.trials] == ["ok", "interrupted", "ok"]
    assert study.trials[2].knobs == study.trials[1].knobs


def test_a_stopped_baseline_is_still_trial_zero(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, fault=stop_at(1))
    assert [(t.origin, t.status) for t in run(tmp_path, trials=1)[0].trials] == [("baseline", "ok")]


def test_checks_and_repeats_survive_an_interruption(finished, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, fault=stop_at(len(finished[1])))
    study, pool = run(tmp_path)
    assert pool.kinds() == ["steps"]
    assert [len(final.repeats) for final in study.finals] == [2, 2]


@pytest.mark.parametrize(
    ("overrides", "flags", "words"),
    [
        (["data.max_response_length=900"], {}, "data.max_response_length: 1024 there, 900 now"),
        (["actor.entropy_coeff=0.01"], {}, "entropy_coeff: 0.0 there, 0.01 now"),
        (["+rollout.engine_kwargs.vllm.block_size=32"], {}, "block_size: none there, 32 now"),
        ([], {"space": "default"}, "the space's actor_rollout_ref.actor.use_dynamic_bsz: none there"),
        ([], {"card_gib": 40.0}, "79.0 there, 40.0 now"),
    ],
)
def test_another_job_space_or_gpu_is_refused_with_the_difference(folder, overrides, flags, words):
    before = load_study(folder)
    with pytest.raises(InputError) as refusal:
        run(folder, *overrides, **flags)
    assert words in str(refusal.value)
    assert load_study(folder) == before


def test_a_study_that_was_checked_with_greedy_validation_does_not_resume_with_sampling(tmp_path):
    greedy = "rollout.val_kwargs.temperature=0.6", "rollout.val_kwargs.do_sample=false"
    first, _ = run(tmp_path, *greedy)
    with pytest.raises(InputError, match=r"val_kwargs\.do_sample"):
        run(tmp_path, greedy[0])
    assert run(tmp_path, *greedy)[0].trials == first.trials


def test_a_second_writer_is_refused(folder):
    with (
        open_folder(folder, load_study(folder), make_space("grpo-7b", space="quick"), lambda: 0.0),
        pytest.raises(InputError, match="Another search"),
    ):
        run(folder)


@pytest.mark.parametrize("name", ["best.yaml", "lengths.json", "study.db"])
def test_a_file_that_no_search_wrote_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"has a {name} but no summary.json"):
        run(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_the_database_is_rebuilt_from_the_small_files(folder, tmp_path):
    (folder / "study.db").write_text("torn" * 999)
    with pytest.raises(RunError, match="delete it"):
        run(folder)
    (folder / "study.db").unlink()
    run(folder)
    copy = shutil.copy(folder / "study.db", tmp_path / "copy.db")
    assert len(optuna.load_study(study_name=None, storage=f"sqlite:///{copy}").trials) == 3


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_leaves_the_study_intact(folder, monkeypatch, code):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    before = load_study(folder)
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(RunError, match=os.strerror(code)):
        run(folder, trials=4)
    assert load_study(folder) == before


def test_a_write_that_fails_halfway_leaves_every_file_as_it_was(folder):
    def contents():
        return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}

    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    study = load_study(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before["trials.json"]) // 2, limits[1]))
    try:
        with pytest.raises(RunError, match=r"trials\.json: File too large"):
            save_study(folder, study)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before


def test_a_file_system_without_locks_holds_a_study(folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert len(run(folder, trials=4)[0].trials) == 4


def test_trials_csv_has_a_line_a_trial_and_no_formula(folder):
    study = load_study(folder)
    study.trials[1].cause = ' =HYPERLINK("x")\nmore'
    save_study(folder, study)
    lines = (folder / "trials.csv").read_text().splitlines()
    rows = list(csv.DictReader(lines))
    assert len(lines) == 1 + len(rows) == 4
    assert rows[1]["cause"] == '\'=HYPERLINK("x") more'
    assert float(rows[0]["peak_gib"]) == pytest.approx(study.trials[0].peak_gib, abs=1e-3)


def test_the_sample_study_opens():
    study = load_study(SAMPLE)
    assert (study.format_version, study.state) == (1, "finished")
    assert study.best_config == load_job(SAMPLE / "best.yaml", []).config
    assert study.best_trial.throughput > 0
    assert study.inputs.shapes["critic"]["layers"] == 2


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, part in parts for place, leaf in leaves(part, (*path, key)).items()}


def test_the_sample_study_resumes_with_all_that_it_stored(tmp_path):
    copy = shutil.copytree(SAMPLE, tmp_path / "sample")
    new = load_study(SAMPLE).model_copy(update={"trials": [], "checks": [], "finals": [], "result": None})
    with open_folder(copy, new, stored_space(new), lambda: 0.0) as opened:
        assert opened.load_lengths().tokens == new.method.tokens
    tables = (csv.DictReader((each / "trials.csv").read_text().splitlines()) for each in (SAMPLE, copy))
    stored, saved = (leaves(list(table)) for table in tables)
    assert {(0, "number"), (0, "peak_gib")} <= stored.keys()
    assert stored.items() <= saved.items()
    for name in ("summary.json", "trials.json"):
        stored, saved = (leaves(json.loads((each / name).read_text())) for each in (SAMPLE, copy))
        assert stored.items() <= saved.items()
    rebuilt = optuna.load_study(study_name=None, storage=f"sqlite:///{copy / 'study.db'}")
    assert [trial.value for trial in rebuilt.trials] == [t.throughput for t in load_study(SAMPLE).trials]


def test_a_newer_or_damaged_study_is_refused(folder):
    summary = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps(summary | {"format_version": 2}))
    with pytest.raises(InputError, match="newer tuner"):
        load_study(folder)
    (folder / "summary.json").write_text(json.dumps(summary | {"hardware": 3}))
    with pytest.raises(InputError, match="damaged at hardware"):
        load_study(folder)


@pytest.mark.parametrize(
    "override",
    [
        "trainer.experiment_name=second",
        "trainer.save_freq=5",
        "actor.optim.lr=3e-6",
        "actor.kl_loss_coef=0.5",
        "trainer.total_training_steps=7",
        "critic.ppo_epochs=2",  # the job has no critic
    ],
)
def test_a_key_that_changes_no_time_or_memory_resumes_and_reaches_best_yaml(folder, override):
    before = load_study(folder)
    study, pool = run(folder, override)
    job = make_space("grpo-7b", override).job
    assert (pool.requests, study.result, load_study(folder).job) == ([], before.result, job)
    assert load_job(folder / "best.yaml", []).config == job.with_values(before.result.knobs)


def test_paths_are_compared_by_where_they_lead(tmp_path):
    def paths(prefix):
        return f"data.val_files={prefix}val.parquet", f"reward.custom_reward_function.path={prefix}reward.py"

    run(tmp_path, *paths(""), trials=1)
    for prefix in ("./", f"{Path.cwd()}/"):
        assert run(tmp_path, *paths(prefix), trials=1)[1].requests == []
        assert load_job(tmp_path / "best.yaml", []).config.data.val_files == (f"{prefix}val.parquet",)
    with pytest.raises(InputError, match=r"other/reward\.py now"):
        run(tmp_path, *paths("other/"))
