import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import plotly.graph_objects as go
import pytest

from benchmarks.reference import table
from tests.support import report_studies as made
from tests.support.stored_studies import PUBLISHED, studies_in
from trainer.specs.algorithms import ESTIMATORS
from trainer.specs.phases import BATCHING_KEYS
from tuner.records import SpaceRecord, load_study
from tuner.report import series
from tuner.report.answers import answers, headline
from tuner.report.comparison import compare, groups
from tuner.report.page import render
from tuner.storage.files import save_study

MEASURED = Path(__file__).parent / "measured"  # studies from an H200


def savings(study):
    """Each group, by its changed keys."""
    found = groups(study, compare(study))
    return {frozenset(key for change in group.changes for key in change.settings): group for group in found}


@pytest.mark.parametrize(
    ("state", "title", "figures"),
    [
        (
            "faster",
            "Change 5 settings for 22.9% more throughput",
            ["5 settings", "+22.9%", "± 1.2%", "7.30 GiB spare"],
        ),
        ("keep", "Keep your settings", ["Nothing", "No clear gain", "± 1.2%", "34.5 GiB spare"]),
        (
            "no_baseline",
            "Change 5 settings to make the job run",
            ["5 settings", "35.0 s per step", "3 whole steps", "7.30 GiB spare"],
        ),
        (
            "baseline_unsafe",
            "Change 5 settings to fit in the worst case",
            ["5 settings", "+22.9%", "± 1.2%", "7.30 GiB spare"],
        ),
        (
            "unfinished",
            "The search was interrupted",
            ["Nothing yet", "+22.9% so far", "Not confirmed", "9.30 GiB spare"],
        ),
        ("nothing_fits", "No config fits", ["The job", "–", "–", "Does not fit"]),
        ("without_trials", "The search has not finished", ["Nothing yet", "–", "–", "–"]),
        (
            "without_memory",
            "The search was interrupted",
            ["Nothing yet", "+22.9% so far", "Not confirmed", "Not measured"],
        ),
    ],
)
def test_the_first_screen_in_each_state(state, title, figures):
    study = made.STATES[state]()
    assert headline(study, compare(study)) == title
    assert [answer.figure.replace("\xa0", " ") for answer in answers(study, compare(study))] == figures


def test_savings_add_up_and_knobs_that_share_a_phase_share_one_figure():
    study = made.finished()
    found = {keys: group.saved for keys, group in savings(study).items()}
    total = study.result.baseline.step_seconds - study.result.best.step_seconds
    assert sum(found.values()) == pytest.approx(total)
    assert found.pop(frozenset([made.TOKENS, made.SHARE])) == pytest.approx(9 * 1.25 - 8 * 1.0625)
    assert {key: saved for [key], saved in found.items()} == pytest.approx(
        {made.ENGINE: 3.0, made.OFFLOAD: 1.5, made.CRITIC: 0.75}
    )


def test_a_knob_in_a_group_has_its_own_figure_only_if_trials_differ_in_it_alone():
    def alone():
        group = savings(study)[frozenset([made.TOKENS, made.SHARE])]
        return {change.keys[-1] == made.SHARE: change.alone for change in group.changes}

    study = made.finished()
    study.trials = [study.trials[0], study.trials[-1]]
    assert alone() == {False: None, True: None}
    study.trials.append(made.trial(2, made.YOURS | {made.TOKENS: 16384}))
    assert alone() == {False: pytest.approx(9 * (1024 / 4096 - 1024 / 16384)), True: None}


def test_the_keys_that_batch_one_pass_are_one_change():
    study = made.finished()
    study.result.changed = {made.CRITIC: 32768, "critic.use_dynamic_bsz": False}
    [[change]] = (group.changes for group in savings(study).values())
    assert change.settings == {made.CRITIC: (8192, 32768), "critic.use_dynamic_bsz": (True, False)}


def test_another_micro_batch_size_does_not_stand_in_for_the_users():
    dynamic, _, size = BATCHING_KEYS["update_actor"]
    study, yours = made.finished(), {dynamic: False, size: 1}
    study.job = study.job.with_values(yours)
    study.space = study.space.model_copy(update={"phases": study.space.phases | {dynamic: ["update_actor"]}})
    study.result.changed = {dynamic: True, made.SHARE: 0.5}
    batchings = [yours, yours | {size: 16}, yours | {size: 32}, yours | {dynamic: True}]
    study.trials = [made.trial(number, made.YOURS | knobs) for number, knobs in enumerate(batchings)]
    study.trials[0].phases["update_actor"].seconds += 7
    [group] = savings(study).values()
    assert [change.alone for change in group.changes] == [pytest.approx(7), None]


def test_a_study_of_one_trial_says_that_nothing_else_was_tried():
    study = made.finished("keep")
    assert "Nothing else was tried" not in render(study)
    study.trials = study.trials[:1]
    study.finals = study.checks = []
    assert "Nothing else was tried" in render(study)


def test_a_limit_that_was_lowered_to_make_room_gets_no_credit_of_its_own():
    study = load_study(MEASURED / "lowered-limit")
    group = savings(study)[frozenset([made.TOKENS, made.SHARE])]
    before, after = (side.phases["update_actor"] for side in (study.result.baseline, study.result.best))
    assert group.saved == pytest.approx(before.seconds - after.seconds)
    assert [change.alone for change in group.changes] == [None, None]
    controlled = {curve.key: [p.value for p in curve.controlled] for curve in series.knob_curves(study)}
    assert (controlled[made.TOKENS], controlled[made.LOG_PROB]) == ([], [16384, 98304, 131072])


def test_with_no_baseline_the_knob_that_lets_the_job_run_comes_first():
    study = load_study(MEASURED / "no-baseline")
    assert next(iter(savings(study))) == {made.ENGINE}
    assert series.knob_curves(study)[0].never_fitted == [0.6]
    assert render(study).count("Lets the job run.") == 1


def test_the_published_studies_give_their_pages_and_the_manuals_table():
    root, folders = Path(__file__).parents[3], studies_in(PUBLISHED)
    for folder in folders:
        study = load_study(folder)
        assert f"{study.result.best.throughput:,.0f}" in render(study)
    assert table(folders) in (root / "docs/performance.md").read_text()


def test_the_pareto_front_is_the_undominated_trials():
    points = series.trade_off(made.unfinished())
    pairs = {(point.gib, point.throughput) for point in points}
    undominated = {p for p in pairs if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in pairs)}
    assert [(point.gib, point.throughput) for point in series.pareto_front(points)] == sorted(undominated)
    assert 1 < len(undominated) < len(pairs)


def test_a_knobs_curve_ends_where_its_own_phase_runs_out_of_memory():
    study = made.unfinished()
    tried = [{made.CRITIC: 8192}, {made.CRITIC: 65536}, {made.CRITIC: 32768, made.TOKENS: 65536}]
    unused = {made.CRITIC: 4096, "critic.use_dynamic_bsz": False}
    study.trials = [made.trial(number, made.YOURS | knobs) for number, knobs in enumerate([*tried, unused])]
    [curve] = [curve for curve in series.knob_curves(study) if curve.key == made.CRITIC]
    assert [(point.value, point.seconds) for point in curve.fastest] == [(8192, 9.0), (32768, 8.25)]
    assert curve.never_fitted == [65536]


@pytest.mark.parametrize(
    ("key", "fitted", "failed", "blamed"),
    [
        (made.ENGINE, 0.5, 0.8, [0.8]),
        (made.ENGINE, 0.8, 0.5, []),
        ("actor_rollout_ref.rollout.decode_burst", 16, 64, []),
    ],
)
def test_a_value_is_blamed_for_an_oom_only_if_it_takes_more_memory(key, fitted, failed, blamed):
    study = made.unfinished()
    study.space = SpaceRecord(name="one", values={key: [fitted, failed]}, phases={key: ["gen"]})
    study.trials = [made.trial(0, made.YOURS | {key: fitted}), made.trial(1, made.YOURS | {key: failed}, 30)]
    [curve] = series.knob_curves(study)
    assert curve.never_fitted == blamed and curve.out_of_memory == [study.trials[1]]


def test_progress_never_falls_and_ignores_trials_that_did_not_fit():
    study = made.unfinished()
    study.trials[1].throughput = 1e9
    best = list(series.best_so_far(study).values())
    assert best == sorted(best) and best[-1] == study.trials[-1].throughput


def test_every_figure_is_valid_plotly_and_its_script_is_there_once():
    page = render(made.finished())
    text = re.search(r'<script id="figures"[^>]*>(.*?)</script>', page)[1]
    figures = json.loads(re.sub(r"var\(--[\w-]+\)", "black", text))
    assert set(figures) == {"time", "memory", "host", "trade-off", "progress", *made.SPACE.values}
    assert all(go.Figure(figure).data for figure in figures.values())
    assert page.count("* plotly.js v") == 1


def test_the_page_names_the_algorithm_as_its_estimator_does(monkeypatch):
    monkeypatch.setitem(ESTIMATORS, "gae", replace(ESTIMATORS["gae"], algorithm="Another"))
    assert "Another ·" in re.search(r'<p class="job">(.*?)</p>', render(made.finished()), re.DOTALL)[1]


def test_the_command_writes_the_page_or_says_that_there_is_no_study(tmp_path):
    command = [sys.executable, "-m", "tuner", "report", tmp_path]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2 and "is not a study" in refused.stderr
    save_study(tmp_path, made.finished())
    subprocess.run(command, check=True)
    assert "22.9% more throughput" in (tmp_path / "report.html").read_text()


def test_the_first_screen_says_when_generation_is_pooled():
    study = made.STATES["faster"]()
    for pooled in (False, True):
        study.result.pooled_generation = pooled
        assert ("both use its median time" in answers(study, compare(study))[2].detail) == pooled


def test_the_engine_is_not_blamed_for_a_start_in_which_the_models_alone_did_not_fit():
    study = load_study(PUBLISHED / "ppo-7b-40g")
    assert study.trials[0].failed_phase == "start"
    assert not any(curve.never_fitted == [1] for curve in series.knob_curves(study))
