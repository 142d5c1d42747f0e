"""A search never replaces or deletes what the user wrote, and stores no secret outside ``best.yaml``."""

import json
import shlex
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import optuna
import pytest

from tests.support.simulated_pool import SimulatedPool, make_space, search, stored_space
from tests.support.stored_studies import RELEASED, studies_in
from trainer.config.load import dump_config, load_job
from trainer.config.secrets import MASK
from trainer.config.sources import split_arguments
from trainer.errors import InputError
from tuner.records import load_study
from tuner.report.page import write_report
from tuner.report.terminal import how_to_resume, train_command
from tuner.storage.files import trials_table
from tuner.storage.folder import open_folder
from tuner.trials.protocol import Outcome

STORED = [Path(__file__).parents[1] / "search/sample_study", *studies_in(RELEASED)]
ARGUMENTS = "reward.custom_reward_function.reward_kwargs"
OOM = Outcome(status="oom", cause="CUDA out of memory.", failed_phase="update_actor")


def run(folder, *overrides, trials=2, fault=None):
    space = make_space("grpo-7b", *overrides, space="quick")
    command = shlex.join(["tuner", "search", *overrides])
    return search(folder, space, SimulatedPool(space, fault=fault), trials, command=command)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(folder)
    write_report(folder)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "study")


@pytest.mark.parametrize(
    "name", ["report.html", "trials.csv", "trials.json", "summary.json", "logs", "logs/finals.log"]
)
def test_a_users_file_in_a_new_folder_is_named_and_kept(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=name):
        run(tmp_path)
    assert [text for text in contents(tmp_path).values() if text == b"mine"] == [b"mine"]
    assert not (tmp_path / "study.db").exists()


def test_other_files_and_logs_do_not_stand_in_the_way(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/mine.log").write_text("mine")
    assert run(tmp_path).state == "finished"


@pytest.mark.parametrize(
    ("name", "old", "new", "has_checksums"),
    [
        ("best.yaml", "total_epochs: 30", "total_epochs: 3", True),
        ("best.yaml", "total_epochs: 30", "total_epochs: 3", False),
        ("best.yaml", "trainer:\n", "trainer:  # my note\n", False),
        ("trials.csv", "number,", "my notes,number,", True),
        ("trials.csv", "baseline", "the old run", True),
        ("report.html", "<main>", "<main>My note", True),
    ],
)
def test_an_edited_file_is_kept_until_the_user_moves_it(folder, name, old, new, has_checksums):
    if not has_checksums:
        (folder / ".best.yaml.sha256").unlink()
    (folder / name).write_text((folder / name).read_text().replace(old, new, 1))
    before = contents(folder)
    with pytest.raises(InputError, match=f"{name} was not written by tuner, or has been edited"):
        run(folder, trials=3)
    assert contents(folder) == before
    (folder / name).rename(folder / "mine")
    assert run(folder, trials=3).state == "finished"


@pytest.mark.parametrize("name", ["best.yaml", "trials.csv"])
def test_a_file_that_is_edited_during_the_search_is_kept(folder, name):
    def edit(request):
        (folder / name).write_text("mine")

    with pytest.raises(InputError, match=name):
        run(folder, trials=3, fault=edit)
    assert (folder / name).read_text() == "mine"


def test_the_report_command_replaces_only_a_page_that_it_wrote(folder):
    page = write_report(folder)
    first_release = "".join(line for line in page.read_text().splitlines(True) if "tuner-sha256" not in line)
    page.write_text(first_release)
    assert "tuner-sha256" in write_report(folder).read_text()
    page.write_text("<html>mine</html>")
    with pytest.raises(InputError, match=r"report\.html"):
        write_report(folder)
    assert page.read_text() == "<html>mine</html>"


@pytest.mark.parametrize("source", STORED, ids=lambda folder: folder.name)
def test_a_released_study_resumes_with_new_values_and_keys_that_it_never_had(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy")
    old, values = load_study(copy), {"trainer.experiment_name": "second", "reward.max_concurrent_calls": 3}
    new = old.model_copy(update={"job": old.job.with_values(values), "trials": [], "result": None})
    with open_folder(copy, new, stored_space(new), lambda: 0.0) as opened:
        assert opened.study.trials == old.trials
    assert load_job(copy / "best.yaml", []).config == old.best_config.with_values(values)


def test_what_the_user_added_to_the_database_survives_a_failed_check(folder):
    storage = f"sqlite:///{folder / 'study.db'}"
    stored = optuna.load_study(study_name=None, storage=storage)
    stored.set_user_attr("ticket", 12)
    stored.add_trial(optuna.trial.create_trial(value=1.0, user_attrs={"by": "hand"}))
    optuna.create_study(study_name="another", storage=storage).set_user_attr("mine", True)
    with closing(sqlite3.connect(folder / "study.db")) as connection, connection:
        connection.execute(
            "INSERT INTO trial_user_attributes (trial_id, key, value_json) VALUES (2, 'note', '7')"
        )
    summary = json.loads((folder / "summary.json").read_text())
    (folder / "summary.json").write_text(json.dumps(summary | {"result": None, "checks": []}))
    answers = [OOM]

    study = run(folder, trials=3, fault=lambda r: answers.pop() if r.kind == "check" and answers else None)
    stored = optuna.load_study(study_name="simulated", storage=storage)
    own = [trial for trial in stored.trials if "by" not in trial.user_attrs]
    assert (stored.user_attrs, len(stored.trials), own[1].user_attrs["note"]) == ({"ticket": 12}, 4, 7)
    assert {number for number, trial in enumerate(own) if trial.constraints["fits"]} == study.unsafe != set()
    assert optuna.load_study(study_name="another", storage=storage).user_attrs == {"mine": True}


def test_the_users_attributes_and_trials_survive_a_study_that_starts_anew(tmp_path):
    run(tmp_path, fault=lambda request: Outcome(status="error", cause="KeyError", failed_phase="start"))
    storage = f"sqlite:///{tmp_path / 'study.db'}"
    failed = optuna.load_study(study_name=None, storage=storage)
    failed.set_user_attr("ticket", 12)
    failed.add_trial(optuna.trial.create_trial(value=1.0, user_attrs={"status": "mine"}))
    run(tmp_path)
    stored = optuna.load_study(study_name=None, storage=storage)
    assert stored.user_attrs == {"ticket": 12}
    assert [(t.number, t.user_attrs["status"]) for t in stored.trials] == [(0, "mine"), (1, "ok"), (2, "ok")]


def files_with(text, folder):
    return {name for name, content in contents(folder).items() if text.encode() in content}


def test_a_secret_is_only_in_a_private_best_yaml_and_may_change(tmp_path):
    answers = [OOM.model_copy(update={"cause": "401 for the key abc123"})]
    study = run(tmp_path, f"+{ARGUMENTS}.api_key=abc123", fault=lambda request: answers and answers.pop())
    write_report(tmp_path)
    assert files_with("abc123", tmp_path) == {"best.yaml"}
    assert stat.S_IMODE((tmp_path / "best.yaml").stat().st_mode) == 0o600
    assert f"your secret in place of {MASK}" in how_to_resume(load_study(tmp_path))

    assert len(run(tmp_path, f"+{ARGUMENTS}.api_key=def456").trials) == len(study.trials)
    assert (files_with("abc123", tmp_path), files_with("def456", tmp_path)) == (set(), {"best.yaml"})
    with pytest.raises(InputError, match="strict: none there, True now") as refusal:
        run(tmp_path, f"+{ARGUMENTS}.api_key=ghi789", f"+{ARGUMENTS}.strict=true")
    assert "ghi789" not in str(refusal.value)


def test_a_secret_that_a_released_study_stored_leaves_its_report_and_then_its_files(folder):
    secret = "it's-abc123"
    study = load_study(folder)
    study.job = study.job.with_values({ARGUMENTS: {"token": secret}})
    study.command = shlex.join(["tuner", "search", f'+{ARGUMENTS}.token="{secret}"'])
    study.trials[1].cause = f"Refused: {secret}"
    trials = [trial.model_dump(mode="json") for trial in study.trials]
    (folder / "summary.json").write_text(study.model_dump_json(exclude={"trials"}))
    (folder / "trials.json").write_text(json.dumps({"format_version": 1, "trials": trials}))
    (folder / "trials.csv").write_text(trials_table(study))
    (folder / "best.yaml").write_text(dump_config(study.best_config))
    (folder / ".best.yaml.sha256").unlink()
    with closing(sqlite3.connect(folder / "study.db")) as connection, connection:
        connection.execute(
            "UPDATE trial_user_attributes SET value_json = ? WHERE key = 'cause'", [json.dumps(secret)]
        )

    assert "abc123" not in write_report(folder).read_text()
    run(folder, f"+{ARGUMENTS}.token=${{oc.env:JUDGE_TOKEN}}")
    assert files_with("abc123", folder) == set()
    assert files_with("${oc.env:JUDGE_TOKEN}", folder) == {"summary.json", "best.yaml"}


@pytest.mark.parametrize("name", ["my study", "it's $HOME", "lr=1e-6", "-x"])
def test_the_printed_train_command_can_be_pasted(name):
    program, command, argument = shlex.split(train_command(Path(name)))
    assert (program, command, argument.startswith("-")) == ("tuner", "train", False)
    assert split_arguments([argument]) == (Path(name, "best.yaml"), [])
