"""The supervisor of a run, over scripted ranks."""

import json
import signal
from contextlib import closing

import pytest

from tests.support.processes import Python, alive, wait_until
from tests.support.scripted_rank import COMMAND
from tests.support.trials import job, pids
from trainer.config.rehearsal import Rehearsal
from trainer.errors import InputError, RunError
from tuner.launch.cluster import Cluster
from tuner.launch.launcher import Launcher
from tuner.launch.place import Place
from tuner.run.supervisor import train

LIMIT = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu"
NEEDS_TWO_STEPS = [["heartbeat", "update_actor"], ["oom_above", LIMIT, 4096]]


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


def test_a_rehearsal_that_steps_down_fails_and_does_not_pass_its_step_down_to_the_run(run, capsys):
    actions = [["heartbeat", "update_actor"], ["oom_above", LIMIT, 8192]]
    for _ in range(2):  # the second time, with the recorded step-down
        with pytest.raises(RunError, match="This rehearsal finished only after stepping down"):
            run(actions, Rehearsal(gpu_memory_gib=40))
    capsys.readouterr()
    assert f"{LIMIT}=16384" in run([["oom_above", LIMIT, 99999]])


@pytest.mark.parametrize(("limit", "words"), [(0, "step-down is off"), (1, "Giving up after 1")])
def test_the_step_down_has_a_limit(run, capsys, limit, words):
    with pytest.raises(RunError, match=rf"(?s)out of memory in update_actor.*{words}.*max_oom_restarts"):
        run(NEEDS_TWO_STEPS, **{"trainer.max_oom_restarts": limit})
    assert capsys.readouterr().err.count("pid ") == limit + 1


@pytest.mark.parametrize("given", ["disable", "resume_path"])
@pytest.mark.parametrize("saved", [False, True])
def test_a_restart_keeps_the_chosen_starting_point_until_the_run_has_saved(run, given, saved):
    checkpoint = ["send", "checkpoint", {"path": "global_step_1", "new": saved}]
    actions = [
        checkpoint,
        ["heartbeat", "save_checkpoint"],
        ["heartbeat", "update_actor"],
        ["oom_above", LIMIT, 8192],
    ]
    output = run(actions, **{"trainer.resume_mode": given, "trainer.resume_from_path": "global_step_1"})
    assert f"=8192 resume_mode={'auto' if saved else given}" in output


def test_a_save_just_before_another_nodes_failure_is_not_missed(tmp_path, monkeypatch):
    saved = ["send", "checkpoint", {"path": "global_step_1", "new": True}]
    actions = [["wait_for", str(tmp_path / "go")], saved, ["touch", str(tmp_path / "saved")], ["sleep", 600]]
    cluster, seen = Cluster(Place(0, 2)), []
    monkeypatch.setattr(Launcher, "_ports", lambda *_: [])  # the other node is only played

    def between_two_polls(task, events):
        seen.extend(event["event"] for event in events)
        (tmp_path / "go").touch()
        wait_until((tmp_path / "saved").exists)
        cluster.received["state"][1], cluster.received["report"][1] = "failed", {"results": {}}

    with closing(Launcher(cluster, lambda _: COMMAND)) as launcher:
        launcher.run(job(actions, ranks=1), Rehearsal(), print, between_two_polls)
    assert "checkpoint" in seen


def test_a_rank_that_dies_while_saving_after_an_error_is_reported_by_that_error(run):
    failing = ["send", "failing", {"kind": "error", "phase": "gen", "message": "the engine broke"}]
    with pytest.raises(RunError, match="failed in gen: the engine broke"):
        run([failing, ["heartbeat", "save_checkpoint"], ["kill"]])


def test_other_failures_are_not_retried(run, capsys, tmp_path):
    with pytest.raises(RunError, match="failed in reward: ValueError: no"):
        run([["heartbeat", "reward"], ["fail", "error", "ValueError: no"]])
    assert capsys.readouterr().err.count("pid ") == 1
    with pytest.raises(InputError, match=r"^x\.parquet is cut$"):
        run([["fail", "input", "x.parquet is cut"]])
    (tmp_path / "step_downs.json").write_text("[{")
    with pytest.raises(InputError, match=r"step_downs\.json is damaged"):
        run([])
    assert (tmp_path / "step_downs.json").read_text() == "[{"


def launch(tmp_path, actions, **variables):
    program = f"""
from tests.support.scripted_rank import COMMAND
from tests.support.trials import job
from trainer.config.rehearsal import Rehearsal
from tuner.run.supervisor import train
train(job({actions}), Rehearsal(), COMMAND)
"""
    return Python(["-c", program], tmp_path / "log", **variables)


@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_lets_every_rank_save_and_a_repeated_sigterm_does_not_cut_it_short(tmp_path, first):
    with launch(tmp_path, [["train_until_stopped", 0.3]]) as launcher:
        launcher.until(lambda: launcher.output.count("training") == 2)
        launcher.press_ctrl_c() if first == signal.SIGINT else launcher.send_signal(first)
        launcher.until(lambda: "Stopping at the end of this step" in launcher.output)
        launcher.terminate()
        assert launcher.wait() == 1
    assert launcher.output.count("checkpoint written") == 2
    assert "RunStopped: Stopped on request after step 1, and saved" in launcher.output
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
    actions = [["heartbeat", "gen"], ["crawl", 2, "heartbeat"], [pause, 5], ["sleep", 0.2]]
    with launch(tmp_path, actions, TUNER_HANG_SECONDS="2") as launcher:
        assert launcher.wait() == status, launcher.output
    assert ("The run hung in gen" in launcher.output) == bool(status)


def test_a_run_that_is_still_starting_has_nothing_to_save(tmp_path):
    with launch(tmp_path, [["sleep", 600]]) as launcher:
        launcher.until(lambda: len(pids(launcher.log)) == 2)
        launcher.terminate()
        assert launcher.wait() == 1
    assert "Stopped at once" in launcher.output
