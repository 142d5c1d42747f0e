import pytest

from benchmarks.sweep import sweep
from tests.support.simulated_pool import SimulatedPool, make_space, search
from tuner.records import load_study

SPACE = make_space("ppo-7b-40g")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    search(folder, SPACE, SimulatedPool(SPACE, card_gib=40))
    return folder


def test_each_change_is_timed_after_the_winner_as_the_search_would_time_it(folder):
    pool, study = SimulatedPool(SPACE, card_gib=40), load_study(folder)
    too_large = "actor.use_dynamic_bsz=true actor.ppo_max_token_len_per_gpu=200000"
    *_, winner, changed = sweep(folder, [["update_actor", too_large]], pool)
    assert float(winner.split("|")[3]) == pytest.approx(
        study.best_trial.phases["update_actor"].seconds, rel=0.05
    )
    assert changed == f"| `update_actor` | `{too_large}` | out of memory |  |"
    assert [request.headroom_gib for request in pool.requests] == [study.hardware.headroom_gib] * 2
    assert {request.rehearsal.lengths.tokens for request in pool.requests} == {study.method.tokens}


def test_a_mistake_in_a_later_argument_costs_no_trial(folder):
    pool = SimulatedPool(SPACE, card_gib=40)
    with pytest.raises(SystemExit, match="The job has no phase generation"):
        list(sweep(folder, [["update_actor"], ["generation"]], pool))
    assert not pool.requests
