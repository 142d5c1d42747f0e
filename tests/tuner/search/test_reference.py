import shutil
from pathlib import Path

import pytest

from benchmarks.reference import SPEED_UP, Reference, ReferenceRun, column
from benchmarks.sweep import sweep
from tests.support.simulated_pool import SimulatedPool, make_space, search
from tuner.estimate.time.results import CommunicationTime
from tuner.records import load_study

JOB = Path(__file__).parents[3] / "benchmarks/jobs/ppo-7b-40g.yaml"
GPU = "Simulated GPU"
SPACE = make_space("ppo-7b-40g")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    search(folder, SPACE, SimulatedPool(SPACE, card_gib=40))
    return folder


@pytest.fixture
def folder(searched, tmp_path):
    return shutil.copytree(searched, tmp_path / "study")


def test_a_step_at_maximum_lengths_is_run_once_and_stored(folder):
    pool = SimulatedPool(SPACE, card_gib=40)
    for _ in range(2):
        run = ReferenceRun(JOB, folder, GPU, 40, pool)
        run.longest()
        run.save()
    [request] = pool.requests
    assert set(request.rehearsal.lengths.responses) == {SPACE.job.data.max_response_length}
    cells = dict(column(load_study(folder), Reference.of(folder)))
    assert cells["A step at maximum lengths"].startswith("runs, and needs")
    assert cells[SPEED_UP].startswith("it runs out of memory in")


def test_a_step_that_does_not_fit_says_so(folder):
    run = ReferenceRun(JOB, folder, GPU, 20, SimulatedPool(SPACE, card_gib=20))
    run.longest()
    assert dict(column(load_study(folder), run.figures))["A step at maximum lengths"] == "runs out of memory"


def test_times_from_two_gpus_are_never_compared(folder):
    with pytest.raises(SystemExit, match=f"The search ran on an {GPU}"):
        ReferenceRun(JOB, folder, "Other GPU", 40, SimulatedPool(SPACE)).rehearsal()


def test_a_rehearsal_is_compared_without_what_emulation_only_projects(folder):
    study = load_study(folder)
    gen, predicted = study.result.best.phases["gen"], study.result.predicted_step_seconds
    gen.communication = CommunicationTime(seconds=1.5, hidden_seconds=0.5, basis="projected")
    gen.wait_seconds = 0.25
    timed = study.trials[study.result.best.trial].phases["gen"]
    timed.share, timed.communication = 0.5, gen.communication
    rehearsed = {"step": (predicted - 1.25) / 1.02, "gen": (timed.seconds - 1) / 0.97}
    cells = dict(column(study, Reference(rehearsal=[rehearsed])))
    assert cells["Predicted step against rehearsed"].endswith("+2.0%")
    assert cells["Modelled generation against rehearsed"].endswith("-3.0%")


def test_a_sweep_times_each_change_after_the_winner_as_the_search_would(folder):
    pool, study = SimulatedPool(SPACE, card_gib=40), load_study(folder)
    too_large = "actor.use_dynamic_bsz=true actor.ppo_max_token_len_per_gpu=200000"
    *_, winner, changed = sweep(folder, [["update_actor", too_large]], pool)
    assert float(winner.split("|")[3]) == pytest.approx(
        study.best_trial.phases["update_actor"].seconds, rel=0.05
    )
    assert changed == f"| `update_actor` | `{too_large}` | out of memory |  |"
    assert [request.headroom_gib for request in pool.requests] == [study.hardware.headroom_gib] * 2
    assert {request.rehearsal.lengths.tokens for request in pool.requests} == {study.method.tokens}


def test_a_mistake_in_a_sweeps_later_argument_costs_no_trial(folder):
    pool = SimulatedPool(SPACE, card_gib=40)
    with pytest.raises(SystemExit, match="The job has no phase generation"):
        list(sweep(folder, [["update_actor"], ["generation"]], pool))
    assert not pool.requests
