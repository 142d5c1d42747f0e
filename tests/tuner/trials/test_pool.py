import itertools
import json
import os
import signal
import threading

import psutil
import pytest

from tests.support.processes import Python, alive, foreign_process, litter, wait_until
from tests.support.scripted_rank import COMMAND
from tests.support.trials import pids, request
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.errors import InputError, RunError
from tuner import hardware
from tuner.trials.pool import WorkerPool

FOREVER = ["sleep", 600]
PEER_ERROR = ["fail", "error", "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"]


@pytest.fixture
def pool():
    with WorkerPool(COMMAND) as pool:
        yield pool


@pytest.fixture
def log(tmp_path):
    return tmp_path / "logs" / "trial.log"


def test_ranks_merge_into_the_slowest_time_and_the_fullest_memory(pool, log):
    slow = {"seconds": 3, "wait_seconds": 1, "peak_gib": 5, "need_gib": 4, "host_gib": 2}
    full = {"seconds": 2, "wait_seconds": 2, "peak_gib": 7, "host_gib": 3, "retries": 1, "gave_up": True}
    lengths = {"prompts": [3], "responses": [4]}
    rank0 = [
        ["phase", "gen", slow],
        ["send", "step", {"seconds": 4}],
        ["send", "lengths", {"lengths": lengths}],
    ]
    outcome = pool.run(
        request(rank0=rank0, rank1=[["phase", "gen", full], ["send", "step", {"seconds": 5}]]), log
    )
    merged = outcome.steps[0]["gen"]
    assert (outcome.status, outcome.step_seconds, outcome.peak_gib) == ("ok", [5], 7)
    assert (merged.seconds, merged.wait_seconds, merged.peak_gib, merged.need_gib) == (3, 1, 7, 4)
    assert (merged.host_gib, merged.retries, merged.gave_up, merged.reserved_gib) == (5, 1, True, None)
    assert outcome.lengths == Lengths(**lengths)


def test_workers_stay_warm_until_they_must_be_new(pool, tmp_path):
    def workers(name, *arguments, fresh=False, **options):
        pool.run(request(*arguments, ranks=1, **options), tmp_path / name, fresh=fresh)
        (pid,) = pids(tmp_path / name)  # each log has only its own request
        return pid

    first = workers("first")
    huge = Rehearsal(lengths=Lengths(prompts=[1000] * 50_000, responses=[1]))  # more than a pipe holds
    assert workers("cheap knob", rehearsal=huge, values={"critic.ppo_max_token_len_per_gpu": 2048}) == first
    fresh = workers("fresh", fresh=True)
    assert workers("failure", [["fail", "oom", "out of memory"]]) == fresh
    recovered = workers("recovered")
    engine = workers("engine", values={"actor_rollout_ref.rollout.max_num_seqs": 7})
    os.kill(engine, signal.SIGKILL)
    wait_until(lambda: not alive(engine))
    last = workers("died while idle", values={"actor_rollout_ref.rollout.max_num_seqs": 7})
    assert [alive(pid) for pid in (first, fresh, recovered, engine, last)] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        (["fail", "oom", "CUDA out of memory"], "oom", "rank 1: CUDA out of memory"),
        (["crash"], "error", "rank 1: killed by signal 11"),
        (["exit", 0], "error", "rank 1: exited with status 0; its last output: last words"),
    ],
)
def test_the_first_cause_wins_even_when_a_peer_speaks_first(pool, log, tmp_path, fault, status, cause):
    done, spoke = ["phase", "gen", {"seconds": 1}], str(tmp_path / "spoke")
    pool.run(request(ranks=3), log)  # logs the pids, which a failure would hide if it came in the same poll
    outcome = pool.run(
        request(
            [done, ["touch", spoke + "2"], FOREVER],
            ranks=3,
            rank0=[done, ["wait_for", spoke + "1"], ["wait_for", spoke + "2"], ["touch", spoke], PEER_ERROR],
            rank1=[
                *(done, ["heartbeat", "values"], ["say", "last words"], ["touch", spoke + "1"]),
                *(["wait_for", spoke], ["sleep", 0.1], fault),
            ],
        ),
        log,
    )
    assert (outcome.status, outcome.failed_phase) == (status, "values")
    assert outcome.cause.startswith(cause)
    assert list(outcome.steps[0]) == ["gen"]
    assert outcome.cause in log.read_text()
    assert len(pids(log)) == 3
    assert not any(map(alive, pids(log)))


def test_the_log_has_the_traceback_of_a_first_cause_that_was_reported_late(pool, log, tmp_path):
    def rank(name, *actions):
        return [["wait_for", str(tmp_path / "spoke")], ["sleep", 0.2], ["say", name], *actions]

    peer_error = ["send", "failure", {"kind": "error", "phase": "gen", "message": PEER_ERROR[-1]}]
    outcome = pool.run(
        request(
            rank("mere noise", FOREVER),
            ranks=3,
            rank0=[peer_error, ["touch", str(tmp_path / "spoke")], FOREVER],
            rank1=rank("the traceback", ["sleep", 0.2], ["fail", "oom", "out of memory"]),
        ),
        log,
    )
    assert outcome.status == "oom"
    assert "the traceback" in log.read_text() and "mere noise" not in log.read_text()


@pytest.mark.slow
def test_a_collective_error_with_no_other_cause_is_the_cause(pool, log):
    assert "closed by peer" in pool.run(request([FOREVER], rank1=[PEER_ERROR]), log).cause


def test_bad_input_is_raised_and_the_pool_goes_on(pool, log):
    with pytest.raises(InputError, match=r"^data\.parquet is cut$"):
        pool.run(request([["fail", "input", "data.parquet is cut"]]), log)
    assert pool.run(request(), log).status == "ok"


def test_a_log_that_cannot_be_opened_is_a_clear_error(pool, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="Cannot write the log"):
        pool.run(request(), tmp_path / "file" / "trial.log")


def test_a_request_is_cut_at_its_time_limit_and_the_pool_goes_on(pool, log, tmp_path):
    assert pool.run(request(), log).status == "ok"
    cut = pool.run(request([FOREVER]).model_copy(update={"time_limit": 0.2}), log)
    assert (cut.status, cut.failed_phase) == ("interrupted", None)
    assert [alive(pid) for pid in pids(log)] == [False, False]
    assert pool.run(request(), tmp_path / "next").status == "ok"


def test_a_hang_is_lack_of_progress(pool, log, monkeypatch):
    assert pool.run(request(), log).status == "ok"
    monkeypatch.setenv("TUNER_HANG_SECONDS", "0.7")
    slow = [["crawl", 0.9, "print"], ["heartbeat", "gen"], ["crawl", 0.9, "heartbeat"]]
    assert pool.run(request(rank0=slow), log).status == "ok"
    outcome = pool.run(
        request(
            rank1=[["heartbeat", "ref"], FOREVER], rank0=[["sleep", 0.2], ["heartbeat", "values"], FOREVER]
        ),
        log,
    )
    assert (outcome.status, outcome.failed_phase) == ("timeout", "ref")
    assert not any(map(alive, pids(log)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "actions", "status"),
    [
        ("cuda", [["crawl", 2, "spin"]], "ok"),
        ("cpu", [["heartbeat", "gen"], ["crawl", 2, "spin"]], "ok"),
        ("cuda", [["heartbeat", "save_checkpoint"], ["sleep", 2]], "ok"),
        ("cuda", [["heartbeat", "gen"], ["crawl", 600, "spin"]], "timeout"),
        ("cuda", [["crawl", 600, "spin"]], "timeout"),
        ("cuda", [FOREVER], "timeout"),
    ],
)
def test_saving_and_computing_earn_patience_but_a_spinning_collective_does_not(
    pool, log, monkeypatch, device, actions, status
):
    pool.run(request(ranks=1, device=device), log)
    monkeypatch.setenv("TUNER_HANG_SECONDS", "0.7")
    assert pool.run(request(actions, ranks=1, device=device), log).status == status


def test_a_trial_is_stopped_at_the_users_host_limit(pool, log, monkeypatch):
    monkeypatch.setenv("TUNER_HOST_MEMORY_GIB", "0.2")
    outcome = pool.run(request([["heartbeat", "update_actor"], ["allocate", 400], FOREVER], ranks=1), log)
    assert (outcome.status, outcome.failed_phase) == ("host_oom", "update_actor")
    assert outcome.peak_gib > 0.2
    assert pool.run(request(ranks=1), log).status == "ok"


def test_a_trial_is_stopped_short_of_the_containers_limit(pool, log, monkeypatch):
    earlier = set(psutil.Process().children())  # such as the tests' fork server

    def container():
        yield 2**29, sum(child.memory_info().rss for child in set(psutil.Process().children()) - earlier)

    monkeypatch.setattr(hardware, "memory_limits", container)
    outcome = pool.run(request([["allocate", 300], FOREVER], ranks=1), log)
    assert outcome.status == "host_oom"
    assert "of this node's 0.5" in outcome.cause


def test_a_rank_that_the_kernel_killed_first_is_a_host_oom_too(pool, log, monkeypatch):
    monkeypatch.setattr("tuner.launch.watch._kernel_kills", itertools.count().__next__)
    assert pool.run(request([["kill"]], ranks=1), log).status == "host_oom"


def test_ranks_meet_in_a_file_on_loopback_from_any_folder(pool, log, tmp_path, monkeypatch):
    (tmp_path / "trainer.py").write_text("raise SystemExit('the wrong trainer')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("MASTER_PORT", "29500")
    pool.run(request([["environment"]], ranks=8, rehearsal=Rehearsal(emulate=True)), log)
    variables = json.loads(log.read_text().splitlines()[1])
    assert (variables["RANK"], variables["WORLD_SIZE"], len(pids(log))) == ("0", "1", 1)
    assert variables["GLOO_SOCKET_IFNAME"] == variables["NCCL_SOCKET_IFNAME"] == "lo"
    assert variables["TRAINER_STORE"].startswith(variables["TMPDIR"])
    assert "MASTER_PORT" not in variables


def test_an_interrupt_passes_through_after_the_workers_are_gone(pool, log, tmp_path):
    def interrupt():
        wait_until(lambda: len(litter(tmp_path)) == 8)
        os.kill(os.getpid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        pool.run(request([["litter", str(tmp_path)], FOREVER]), log)
    signal.signal(signal.SIGINT, before)
    assert litter(tmp_path) == []


@pytest.mark.slow
def test_a_crashed_rank_leaves_no_child_or_shared_memory(pool, log, tmp_path):
    outcome = pool.run(request([["litter", str(tmp_path)], ["sleep", 3], ["crash"]], ranks=1), log)
    assert outcome.status == "error"
    assert list(tmp_path.glob("*.litter"))
    assert litter(tmp_path) == []


def test_nothing_survives_a_killed_launcher(tmp_path):
    program = f"""
from pathlib import Path
from tests.support.scripted_rank import COMMAND
from tests.support.trials import request
from tuner.trials.pool import WorkerPool
WorkerPool(COMMAND).run(request([["litter", {str(tmp_path)!r}], {FOREVER}], device="cuda"), Path("log"))
"""
    (scratch := tmp_path / "scratch").mkdir()
    with (
        foreign_process() as other,
        Python(["-c", program], tmp_path / "out", TMPDIR=str(scratch)) as launcher,
    ):
        launcher.until(lambda: len(litter(tmp_path)) == 8)
        family = [process.pid for process in psutil.Process(launcher.pid).children(recursive=True)]
        os.killpg(launcher.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(alive, family)))
        assert other.poll() is None
    assert len(family) == 8  # two reapers, two ranks with a child each, and two spares
    assert litter(tmp_path) == []
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(("device", "from_spares"), [("cuda", True), ("cpu", False)])
def test_only_gpu_jobs_restart_from_spares(pool, tmp_path, device, from_spares):
    pool.run(request(ranks=1, device=device), tmp_path / "first")
    waiting = {child.pid for child in psutil.Process().children()}
    outcome = pool.run(request(ranks=1, device=device), tmp_path / "second", fresh=True)
    assert outcome.status == "ok"
    assert (pids(tmp_path / "second") <= waiting) == from_spares
    assert pids(tmp_path / "second") != pids(tmp_path / "first")
