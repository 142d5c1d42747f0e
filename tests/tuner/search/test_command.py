"""``tuner search`` with real workers, processes and signals."""

import csv
import json
import signal
import time
from contextlib import contextmanager

import optuna
import pytest
import yaml

from tests.support.faults import family, ranks
from tests.support.models import make_model, make_parquet
from tests.support.processes import Python, alive, wait_until
from tuner.records import load_study

pytestmark = pytest.mark.slow

JOB = """
actor_rollout_ref.model.path: {inputs}/model
data: {{train_files: {inputs}/sums.parquet, val_files: {inputs}/sums.parquet, train_batch_size: 8}}
data.max_prompt_length: 24
data.max_response_length: 12
actor_rollout_ref.actor: {{ppo_mini_batch_size: 8, ppo_micro_batch_size_per_gpu: 1}}
algorithm.use_kl_in_reward: true
reward.custom_reward_function.path: {inputs}/reward.py
trainer: {{total_training_steps: 2, default_local_dir: run}}
trainer.rollout_data_dir: run/rollouts
trainer.validation_data_dir: run/validation
"""
REWARD = "def compute_score(solution_str, **_):\n    return len(solution_str) / 12\n"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    inputs = tmp_path_factory.mktemp("inputs")
    make_model(inputs / "model", kind="llama")
    make_parquet(inputs / "sums.parquet", 16, data_source="mine")
    (inputs / "reward.py").write_text(REWARD)
    (inputs / "sums.yaml").write_text(JOB.format(inputs=inputs))
    return inputs / "sums.yaml"


def tuner(folder, *arguments, log="output.log"):
    return Python(["-m", "tuner", *arguments], folder / log)


def finish(folder, *arguments, status=0):
    with tuner(folder, *arguments, log="finished.log") as process:
        assert process.wait() == status, process.output
    assert "Traceback" not in process.output
    return process.output


def rows(study):
    table = study / "trials.csv"
    return list(csv.DictReader(table.read_text().splitlines())) if table.exists() else []


def test_two_ranks_search_a_users_own_job_and_its_best_yaml_trains(job, tmp_path):
    output = finish(tmp_path, "search", job, "--device", "cpu", "--gpus", 2, "--trials", 4)
    folder = tmp_path / "reports/sums"
    study = load_study(folder)
    assert [row["memory_kind"] for row in rows(folder)] == ["resident"] * 4
    assert (study.method.lengths, study.inputs.rows) == ("rollout", 16)
    assert "should take about" in output
    assert (study.checks[-1].trial, study.checks[-1].status) == (study.result.best.trial, "ok")
    assert {"testing", "save_checkpoint"} <= set(study.checks[-1].phases)
    assert study.result.best.wait_share > 0
    assert "Best so far" in output
    assert (folder / "report.html").exists()
    assert (folder / study.trials[0].log).exists()
    assert not (tmp_path / "run").exists()
    assert yaml.safe_load((folder / "best.yaml").read_text())["trainer"]["n_gpus_per_node"] == 2

    finish(tmp_path, "train", folder / "best.yaml")
    steps = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [step["training/global_step"] for step in steps] == [1, 2]
    assert not any(step.get("rehearsal") for step in steps)
    assert (tmp_path / "run/rollouts/2.jsonl").exists() and (tmp_path / "run/validation/2.jsonl").exists()


def test_a_search_survives_sigkill_and_sigterm_and_refuses_intruders(job, tmp_path):
    folder = tmp_path / "study"
    command = ["search", job, "--device", "cpu", "--weights", "random", "--out", folder]
    with tuner(tmp_path, *command, "--trials", 99) as first:
        first.until(lambda: len(rows(folder)) >= 2)
        first.send_signal(signal.SIGSTOP)
        assert "Another search" in finish(tmp_path, *command, status=2)
    kept = load_study(folder).trials

    with tuner(tmp_path, *command, "--trials", 99) as second:
        second.until(lambda: "Resuming" in second.output)
        second.terminate()
        assert second.wait() == 1
    assert "To resume" in second.output
    assert load_study(folder).state == "interrupted"
    assert (folder / "report.html").exists()

    assert "42 there, 7 now" in finish(tmp_path, *command, "trainer.seed=7", status=2)
    total = len(rows(folder)) + 1
    finish(tmp_path, *command, "--trials", total)
    study = load_study(folder)
    assert study.trials[: len(kept)] == kept
    assert (study.state, len(study.trials)) == ("finished", total)
    assert len(optuna.load_study(study_name=None, storage=f"sqlite:///{folder}/study.db").trials) == total


def test_a_worker_killed_under_the_users_own_settings_does_not_end_the_search(job, tmp_path):
    command = ["search", job, "--device", "cpu", "--weights", "random", "--out", "study", "--trials", 2]
    with tuner(tmp_path, *command) as search:
        search.until(lambda: "Measuring your own" in search.output and ranks(search))
        for worker in ranks(search):
            worker.kill()
        assert search.wait() == 0, search.output
    assert "second try" in search.output
    study = load_study(tmp_path / "study")
    assert study.trials[0].status == "ok"
    assert "signal 9" in (tmp_path / "study" / study.trials[0].log).read_text()


@contextmanager
def slow_to_stop(job, folder):
    """A search whose workers take until the block's end to go, as those that hold a full GPU may."""
    command = ["search", job, "--device", "cpu", "--weights", "random", "--out", "study", "--trials", 99]
    search = tuner(folder, *command)
    try:
        search.until(lambda: rows(folder / "study"))
        members = family(search)
        [reaper] = [member for member in members if any("reaper.py" in word for word in member.cmdline())]
        reaper.suspend()
        try:
            yield search
        finally:
            reaper.resume()
        search.wait(60)
    finally:
        search.kill()
    wait_until(lambda: not any(alive(member.pid) for member in members))


def test_a_repeated_sigterm_does_not_cost_a_search_its_report(job, tmp_path):
    with slow_to_stop(job, tmp_path) as search:
        for _ in range(5):
            search.terminate()
            time.sleep(0.2)
        assert search.poll() is None, search.output
    assert search.returncode == 1
    assert "To resume" in search.output
    assert (tmp_path / "study/report.html").exists()


def test_a_second_ctrl_c_stops_a_search_at_once(job, tmp_path):
    with slow_to_stop(job, tmp_path) as search:
        kept = load_study(tmp_path / "study").trials
        search.press_ctrl_c()
        time.sleep(1)
        search.press_ctrl_c()
        assert search.wait(20) == 1
    assert "Stopped at once. The same command resumes" in search.output
    assert "Traceback" not in search.output
    assert load_study(tmp_path / "study").trials[: len(kept)] == kept


def test_a_resumed_search_follows_its_command_and_refuses_changed_files(job, tmp_path):
    make_model(tmp_path / "model")
    make_parquet(tmp_path / "sums.parquet", 16)
    files = ["--model", "./model", "data.train_files=sums.parquet"]
    command = ["search", job, *files, "--device", "cpu", "--weights", "random", "--out", "study"]
    with tuner(tmp_path, *command, "--trials", 98) as search:
        search.until(lambda: rows(tmp_path / "study"))
    with tuner(tmp_path, *command, "--trials", 99) as search:
        search.until(lambda: "--trials 99" in (tmp_path / "study/summary.json").read_text())
        search.terminate()  # while it opens its database
        assert search.wait() == 1
    assert "To resume" in search.output
    assert (tmp_path / "study/report.html").exists()

    make_parquet(tmp_path / "sums.parquet", 17)
    assert "the data's content" in finish(tmp_path, *command, status=2)
    make_model(tmp_path / "model", intermediate_size=96)
    assert "the actor's intermediate: 48 there, 96 now" in finish(tmp_path, *command, status=2)


@pytest.mark.parametrize("key", ["data.train_files", "reward.custom_reward_function.path"])
def test_a_damaged_file_is_named_before_a_study_begins(job, tmp_path, key):
    name = "cut.parquet" if key.startswith("data") else "cut.py"
    (tmp_path / name).write_text("def compute_score(")
    assert name in finish(tmp_path, "search", job, "--device", "cpu", f"{key}={name}", status=2)
    assert not (tmp_path / "reports").exists()


def test_a_real_memory_cap_that_nothing_fits_emits_nothing(job, tmp_path):
    arguments = ["--device", "cpu", "--weights", "random", "--gpu-memory", 0.1, "--out", "study"]
    assert "Nothing fits" in finish(tmp_path, "search", job, *arguments, status=1)
    assert rows(tmp_path / "study")[0]["status"] == "oom"
    assert (tmp_path / "study/report.html").exists()
    assert not (tmp_path / "study/best.yaml").exists()
