"""The supervisor of a run, over scripted ranks."""

import json
import signal

import pytest

from tests.support.processes import Python, alive
from tests.support.scripted_rank import COMMAND
from tests.support.trials import job, pids
from trainer.config.rehearsal import Rehearsal
from trainer.errors import InputError, RunError
from tuner.run.supervisor import train

LIMIT = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu"
NEEDS_TWO_STEPS = [["beat", "update_actor"], ["oom_above", LIMIT, 4096]]


@pytest.fixture
def run(tmp_path, capsys):
    def run(actions, rehearsal=None, **values):
        values["trainer.default_local_dir"] = str(tmp_path)
        train(job(actions, ranks=1, values=values), rehearsal or Rehearsal(), COMMAND)
        return capsys.readouterr().err

    return run


def test_a_step_down_is_announced_recorded_and_kept(run, tmp_path):
    first = run(NEEDS_TWO_STEPS)
    assert f"{LIMIT} 16384 -> 8192 (out of memory in update_actor)" in first
    assert "did NOT fit. This run finished only after stepping down" in first
    record = json.loads((tmp_path / "step_downs.json").read_text())
    assert [step["after"] for step in record] == [{LIMIT: 8192}, {LIMIT: 4096}]

    again = run(NEEDS_TWO_STEPS)
    assert (again.count("pid "), again.count("Keeping an earlier step-down")) == (1, 2)
    assert f"{LIMIT}=3000" in run(NEEDS_TWO_STEPS, **{LIMIT: 3000})  # the user's later choice stands


def test_a_rehearsal_shows_its_step_down_and_does_not_pass_it_to_the_run(run):
    actions = [["beat", "update_actor"], ["oom_above", LIMIT, 8192]]
    assert "This rehearsal finished only after stepping down" in run(actions, Rehearsal(gpu_memory_gib=40))
    assert f"{LIMIT}=16384" in run([["oom_above", LIMIT, 99999]])


@pytest.mark.parametrize(("limit", "words"), [(0, "step-down is off"), (1, "Giving up after 1")])
def test_the_step_down_has_a_limit(run, capsys, limit, words):
    with pytest.raises(RunError, match=rf"(?s)out of memory in update_actor.*{words}.*max_oom_restarts"):
        run(NEEDS_TWO_STEPS, **{"trainer.max_oom_restarts": limit})
    assert capsys.readouterr().err.count("pid ") == limit + 1


@pytest.mark.parametrize(("before", "mode"), [([], "disable"), ([["beat", "save_checkpoint"]], "auto")])
def test_a_run_that_began_afresh_resumes_only_from_its_own_checkpoint(run, before, mode):
    actions = [*before, ["beat", "update_actor"], ["oom_above", LIMIT, 8192]]
    assert f"=8192 resume_mode={mode}" in run(actions, **{"trainer.resume_mode": "disable"})


def test_other_failures_are_not_retried(run, capsys, tmp_path):
    with pytest.raises(RunError, match="failed in reward: ValueError: no"):
        run([["beat", "reward"], ["fail", "error", "ValueError: no"]])
    assert capsys.readouterr().err.count("pid ") == 1
    with pytest.raises(InputError, match=r"^x\.parquet is cut$"):
        run([["fail", "input", "x.parquet is cut"]])
    (tmp_path / "step_downs.json").write_text("[{")
    with pytest.raises(InputError, match=r"step_downs\.json is damaged"):
        run([])


def test_several_nodes_are_pointed_to_torchrun(run):
    with pytest.raises(InputError, match="torchrun --nnodes 2 --nproc-per-node 1"):
        run([], **{"trainer.nnodes": 2})


def launch(tmp_path, actions, **variables):
    program = f"""
from tests.support.scripted_rank import COMMAND
from tests.support.trials import job
from trainer.config.rehearsal import Rehearsal
from tuner.run.supervisor import train
train(job({actions}), Rehearsal(), COMMAND)
"""
    return Python(["-c", program], tmp_path / "log", **variables)


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_every_rank_save_and_a_repeated_sigterm_does_not_cut_it_short(tmp_path, first):
    with launch(tmp_path, [["train_until_stopped", 0.3]]) as launcher:
        launcher.until(lambda: launcher.output.count("training") == 2)
        launcher.press_ctrl_c() if first == signal.SIGINT else launcher.terminate()
        launcher.until(lambda: "Stopping at the end of this step" in launcher.output)
        launcher.terminate()
        assert launcher.wait() == 1
    assert launcher.output.count("checkpoint written") == 2
    assert "The same command resumes" in launcher.output


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with launch(tmp_path, [["train_until_stopped", 600]]) as launcher:
        launcher.until(lambda: launcher.output.count("training") == 2)
        launcher.press_ctrl_c()
        launcher.until(lambda: "Ctrl-C again" in launcher.output)
        launcher.press_ctrl_c()
        assert launcher.wait() == 1
    assert "Stopped at once" in launcher.output
    assert not any(map(alive, pids(launcher.log)))


@pytest.mark.slow
@pytest.mark.parametrize(("pause", "status"), [("suspend_job", 0), ("sleep", 1)])
def test_a_silent_run_has_hung_unless_it_was_suspended(tmp_path, pause, status):
    actions = [["beat", "gen"], ["crawl", 2, "beat"], [pause, 5], ["sleep", 0.2]]
    with launch(tmp_path, actions, TUNER_HANG_SECONDS="2") as launcher:
        assert launcher.wait() == status, launcher.output
    assert ("The run hung in gen" in launcher.output) == bool(status)


def test_a_run_that_is_still_starting_has_nothing_to_save(tmp_path):
    with launch(tmp_path, [["sleep", 600]]) as launcher:
        launcher.until(lambda: len(pids(launcher.log)) == 2)
        launcher.terminate()
        assert launcher.wait() == 1
    assert "Stopped at once" in launcher.output
