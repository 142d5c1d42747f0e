"""The real worker, on real gloo collectives."""

import re
import sys
import threading

import psutil
import pytest

from tests.support.faults import make_job
from tests.support.processes import alive
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths, Rehearsal
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import TrialRequest

pytestmark = pytest.mark.slow

COLD_WORKER = """
from trainer.runtime.process import run_rank
from trainer.step import Step
from tuner.trials import measure, worker
measure.STARTS_COLD["cpu"] = True
run_phase = Step.run_phase
Step.run_phase = lambda step, name, *rest: print(f"<{name}>") or run_phase(step, name, *rest)
run_rank(worker.main)
"""

#: On the last rank alone, the listed runs of a phase flush the allocator's cache, or are slow without a sign.
STALLING_WORKER = """
from collections import Counter
from trainer.runtime.process import run_rank
from trainer.step import Step
from tuner.trials import measure, worker
measure.TIMED_TOKENS["cpu"], runs, run_phase = 160, Counter(), Step.run_phase

def stalling(step, name, part=None):
    runs[name] += 1
    affected = step.rank.world.rank == 1 and name in ("ref", "update_actor")
    if affected and runs[name] in slow:
        part.projected_seconds = lambda seconds: 1e6
    if affected:
        print(f"<{name} offloaded={step.rank.roles[measure.PHASE_ROLE[name]].weights.offloaded}>")
    cost = run_phase(step, name, part)
    cost.retries = int(affected and runs[name] in flushes)
    return cost

Step.run_phase = stalling
run_rank(worker.main)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("job"))


def workers():
    found = [child for child in psutil.Process().children() if "tuner.trials.worker" in child.cmdline()]
    return sorted(found, key=lambda worker: worker.environ()["RANK"])


def test_a_frozen_rank_a_killed_rank_and_an_oom_each_cost_one_trial(job, tmp_path, monkeypatch):
    config = load_job(job, [], gpus=2, visible_gpus=0).config
    rehearsal = Rehearsal(lengths=Lengths.typical(config), gpu_memory_gib=8)
    trial = TrialRequest(kind="trial", config=config, rehearsal=rehearsal)
    endless = trial.model_copy(update={"kind": "steps", "steps": 10**6})
    with WorkerPool() as pool:
        assert pool.run(trial, tmp_path / "0").status == "ok"
        first = workers()
        threading.Timer(1, first[1].kill).start()
        killed = pool.run(endless, tmp_path / "1")
        assert (killed.status, killed.cause[:26]) == ("error", "rank 1: killed by signal 9")
        assert not any(alive(worker.pid) for worker in first)

        full = pool.run(trial.model_copy(update={"headroom_gib": 7.9}), tmp_path / "2")
        assert (full.status, full.peak_gib > 0.1) == ("oom", True)

        assert pool.run(trial, tmp_path / "3").status == "ok"
        last = workers()
        monkeypatch.setenv("TUNER_HANG_SECONDS", "2")
        threading.Timer(1, last[0].suspend).start()
        assert pool.run(endless, tmp_path / "4").status == "timeout"
        assert not any(alive(worker.pid) for worker in last)


@pytest.mark.parametrize(("kind", "first"), [("trial", [2, 2, 2, 1]), ("steps", [2, 1, 2, 1])])
def test_a_process_that_starts_cold_runs_each_pass_untimed_once(job, tmp_path, kind, first):
    offloaded = ["actor.fsdp_config.param_offload=true", "critic.fsdp.optimizer_offload=true"]
    config = load_job(job, [*offloaded, "algorithm.use_kl_in_reward=true"], visible_gpus=0).config
    trial = TrialRequest(kind=kind, config=config, rehearsal=Rehearsal(lengths=Lengths.typical(config)))
    runs = []
    with WorkerPool([sys.executable, "-c", COLD_WORKER]) as pool:
        for log in (tmp_path / "first", tmp_path / "second"):
            outcome = pool.run(trial, log)
            assert outcome.status == "ok", outcome.cause
            runs.append(
                [log.read_text().count(f"<{name}>") for name in ("ref", "adv", "update_actor", "gen")]
            )
    assert runs == [first, [1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("flushes", "slow", "limit", "timings", "stalled"),
    [
        ([], [], 1e5, 1, False),
        ([1], [1], None, 2, False),
        ([], [1], 1e5, 2, False),
        ([2], [1, 2], 1e5, 3, False),
        ([1], [2], 1e5, 3, False),
        ([], [1, 2, 3], 1e5, 2, True),
        ([1, 2, 3, 4], [1, 2, 3, 4], None, 3, True),
    ],
)
def test_a_partial_pass_that_may_have_stalled_is_timed_again(
    job, tmp_path, flushes, slow, limit, timings, stalled
):
    batching = ["actor.ppo_micro_batch_size_per_gpu=1", "ref.log_prob_micro_batch_size_per_gpu=1"]
    batching += ["actor.use_dynamic_bsz=false", "ref.log_prob_use_dynamic_bsz=false"]
    overrides = [*batching, "data.train_batch_size=24", "ref.fsdp_config.param_offload=true"]
    config, passes = load_job(job, overrides, gpus=2, visible_gpus=0).config, ("ref", "update_actor")
    request = TrialRequest(
        kind="trial",
        config=config,
        rehearsal=Rehearsal(lengths=Lengths.maximum(config)),
        phases=passes,
        give_up_after=dict.fromkeys(passes, limit) if limit else {},
    )
    with WorkerPool([sys.executable, "-c", f"{flushes=}; {slow=}" + STALLING_WORKER]) as pool:
        outcome = pool.run(request, tmp_path / "log")
    assert outcome.status == "ok", outcome.cause
    for phase in passes:
        result = outcome.steps[0][phase]
        starts = re.findall(rf"<{phase} offloaded=(\w+)>", (tmp_path / "log").read_text())
        assert starts == starts[:1] * timings
        assert (result.seconds > 1e5, result.gave_up) == (stalled, stalled and bool(limit))
        assert result.retries == bool(flushes)


@pytest.mark.parametrize("kinds", [("trial",), ("check", "steps")])
def test_a_reward_functions_start_is_in_no_timed_phase(job, tmp_path, kinds):
    """The function logs its first call, and the worker each phase that it runs."""
    (tmp_path / "lazy.py").write_text(
        "from functools import cache\n"
        "def compute_score(**_):\n    return load()\n"
        "@cache\ndef load():\n    print('<loaded>')\n    return 1\n"
    )
    config = load_job(job, [f"reward.custom_reward_function.path={tmp_path}/lazy.py"], visible_gpus=0).config
    rehearsal = Rehearsal(lengths=Lengths.typical(config))
    with WorkerPool([sys.executable, "-c", COLD_WORKER]) as pool:
        for kind in kinds:
            outcome = pool.run(TrialRequest(kind=kind, config=config, rehearsal=rehearsal), tmp_path / kind)
            assert outcome.status == "ok", outcome.cause
    before, timed = (tmp_path / kinds[-1]).read_text().split("<gen>")
    assert ("<loaded>" in before, "<loaded>" in timed, "<reward>" in timed) == (True, False, True)


def test_a_reward_function_may_refuse_the_warm_ups_response(job, tmp_path):
    (tmp_path / "strict.py").write_text(
        "print('<loaded>')\ncalls = []\n"
        "def compute_score(solution_str, **_):\n"
        "    calls.append(solution_str)\n    assert calls != ['0']\n    return 1\n"
    )
    config = load_job(
        job, [f"reward.custom_reward_function.path={tmp_path}/strict.py"], visible_gpus=0
    ).config
    request = TrialRequest(kind="steps", config=config, rehearsal=Rehearsal(lengths=Lengths.typical(config)))
    with WorkerPool([sys.executable, "-c", COLD_WORKER]) as pool:
        assert pool.run(request, tmp_path / "log").status == "ok"
    assert "<loaded>" not in (tmp_path / "log").read_text().split("<gen>")[1]
