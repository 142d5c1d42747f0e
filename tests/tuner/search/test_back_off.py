"""What the search does when configs pass their trials and fail the worst-case check."""

import math
from collections import Counter

import pytest

from tests.support.simulated_pool import SimulatedPool, make_space, search
from tuner.report.page import render
from tuner.trials.protocol import Outcome

#: A little more than grpo-7b's own settings need.
TIGHT = {"update_actor": 30.1, "old_log_prob": 21.2, "ref": 18.8}


def run(folder, limits, trials=None, job="grpo-7b", space="quick", budget=math.inf):
    """A search whose checks fail in the first phase that needs more than its limit."""
    resolved = make_space(job, space=space)
    pool = SimulatedPool(resolved)

    def fault(request):
        needs = pool.needs(request.config)
        over = [phase for phase in resolved.phases if needs[phase] > limits.get(phase, pool.card_gib)]
        if over and request.kind == "check":
            return Outcome(status="oom", cause="CUDA out of memory.", failed_phase=over[0])
        return None

    pool.fault = fault
    return search(folder, resolved, pool, trials, budget), pool


def run_with_one_safe(folder, knobs, phase, trials, status="oom"):
    """A search whose checks all fail in this phase, but for the user's settings with these knobs."""
    space = make_space("grpo-7b", space="quick")
    safe, failed = space.config(space.own | knobs), Outcome(status=status, failed_phase=phase)
    pool = SimulatedPool(space)
    pool.fault = lambda request: failed if request.kind == "check" and request.config != safe else None
    return search(folder, space, pool, trials)


def test_checks_that_keep_failing_back_off_to_what_is_safe(tmp_path):
    study, _ = run(tmp_path, {"update_critic": 60, "update_actor": 60}, job="ppo-7b")
    assert study.result.verdict == "faster"
    failures = Counter(check.failed_phase for check in study.checks[:-1])
    assert set(failures) == {"update_critic", "update_actor"}
    assert max(failures.values()) <= 3  # the third retreat is of 18%, which is enough for either phase


def test_backing_off_does_not_call_the_users_settings_unsafe(tmp_path):
    study, _ = run(tmp_path, TIGHT)
    assert 2 < len(study.checks) <= 7
    assert study.result.verdict in ("keep", "faster")
    assert 0 not in study.unsafe
    extended, _ = run(tmp_path, TIGHT, len(study.trials) + 2)
    assert extended.result.verdict in ("keep", "faster")


def test_a_search_that_runs_out_of_checks_goes_on_with_the_same_command(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.search.driver.MAX_LATE_FAILURES", 1)
    study, _ = run(tmp_path, {"update_actor": 25})
    assert (study.state, len(study.checks)) == ("interrupted", 2)
    assert study.message.startswith("1 tries were used up")
    assert not (tmp_path / "best.yaml").exists()
    monkeypatch.undo()
    assert run(tmp_path, {"update_actor": 25})[0].state == "finished"


def test_a_search_with_no_trials_left_asks_for_more_instead_of_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.search.driver.MAX_LATE_FAILURES", 2)
    study, _ = run(tmp_path, {"update_actor": 1}, trials=2)
    assert (study.state, len(study.checks)) == ("nothing_fits", 2)
    assert study.message.startswith("Nothing tried so far fits")
    assert "raise --trials" in study.message


@pytest.mark.parametrize(
    ("phase", "status"), [("update_weights", "oom"), ("update_actor", "oom"), ("update_actor", "error")]
)
def test_a_config_that_passed_outlasts_the_failures_of_an_extension(tmp_path, phase, status):
    first = run(tmp_path, {}, trials=2)[0].result
    emitted = (tmp_path / "best.yaml").read_text()
    study = run_with_one_safe(tmp_path, first.knobs, phase, 6, status)
    assert study.unsafe
    assert (study.result.verdict, study.result.best.trial) == ("faster", first.best.trial)
    assert (tmp_path / "best.yaml").read_text() == emitted


def test_the_users_settings_get_their_own_check_though_they_share_the_engine_that_failed(tmp_path):
    study = run_with_one_safe(tmp_path, {}, "update_weights", trials=2)
    assert [(check.trial, check.status) for check in study.checks] == [(1, "oom"), (0, "ok")]
    assert study.message.startswith("Keep your settings: the best alternatives failed")
    assert "The best alternatives failed" in render(study)


def test_an_extension_that_runs_out_of_budget_settles_for_what_has_passed(tmp_path):
    limits = {"update_actor": 40}
    assert "raise --trials or --budget" in run(tmp_path, limits, trials=1)[0].message
    emitted = (tmp_path / "best.yaml").read_text()
    study, _ = run(tmp_path, limits, trials=8, budget=350)
    assert [check.status for check in study.checks] == ["ok", "oom", "oom"]
    assert (study.state, study.result.verdict) == ("finished", "keep")
    assert (tmp_path / "best.yaml").read_text() == emitted


def run_with_failing_finals(folder, trials, *, own_check_fails=False):
    """Every tuned config runs out of memory in its whole steps, which also use up the budget."""
    space = make_space("grpo-7b", space="quick")
    pool, oom = SimulatedPool(space), Outcome(status="oom", cause="Full.", failed_phase="update_actor")

    def fault(request):
        if request.config == space.config(space.own):
            return oom if own_check_fails and request.kind == "check" else None
        pool.now += 1e6 * (request.kind == "steps")
        return oom if request.kind == "steps" else None

    pool.fault = fault
    return search(folder, space, pool, trials, budget=1e5)


def test_settling_goes_on_to_the_next_config_that_has_passed(tmp_path):
    for trials in (1, 2):
        run(tmp_path, {}, trials)
    study = run_with_failing_finals(tmp_path, 5)
    assert sum(final.status == "oom" for final in study.finals) == 2
    assert study.message.startswith("Keep your settings: the best alternatives failed")
    assert (tmp_path / "best.yaml").exists()


def test_nothing_fits_names_the_failure_of_a_config_that_had_passed_its_check(tmp_path):
    run_with_failing_finals(tmp_path, 1, own_check_fails=True)
    study = run_with_failing_finals(tmp_path, 2)
    assert (study.state, study.checks[-1].status) == ("nothing_fits", "ok")
    assert "in the confirmation runs: oom in update_actor. Full." in study.message
