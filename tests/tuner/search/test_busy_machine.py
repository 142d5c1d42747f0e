"""A change in the machine's speed during the confirmation runs never passes for a gain."""

import html
import re
from pathlib import Path

import pytest

from tests.support.simulated_pool import SimulatedPool, make_space, search
from tests.support.stored_studies import RELEASED
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths
from tuner.control import controlled_result, unchanged_phases
from tuner.records import ConfirmationRecord, Repeat, load_study
from tuner.report.page import render
from tuner.report.terminal import result_lines
from tuner.search.verdict import Match
from tuner.storage.files import save_study
from tuner.trials.protocol import PhaseResult

ROOT = Path(__file__).parents[3]
MEASURED = [
    *(RELEASED / name for name in ("ppo-1.5b", "ppo-7b", "grpo-7b")),
    ROOT / "tests/tuner/report/measured/lowered-limit",
    ROOT / "tests/tuner/search/sample_study",
]


def run(folder, factor=1.0, steps=0, side="yours", space="quick", budget=float("inf")):
    """A search whose machine is slower by ``factor`` during the first so many whole steps of one side."""
    resolved, left = make_space("grpo-7b", space=space), [factor] * steps

    def slowdown(request):
        hit = request.kind == "steps" and (request.config == resolved.job) == (side == "yours")
        return left.pop() if hit and left else 1.0

    pool = SimulatedPool(resolved, slowdown=slowdown)
    return search(folder, resolved, pool, trials=2, budget=budget), pool


def true_gain(study, pool):
    lengths = Lengths.typical(study.job)
    return pool.step_seconds(study.job, lengths) / pool.step_seconds(study.best_config, lengths)


def visible_text(study):
    body = re.search("<main>(.*)</main>", render(study), re.DOTALL)[1]
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", body)).split())


@pytest.mark.parametrize(
    ("factor", "steps", "side"),
    [(2, 2, "yours"), (1.05, 2, "yours"), (2, 1, "yours"), (3, 4, "yours"), (1.5, 2, "tuned")],
)
def test_steps_on_a_busy_machine_are_measured_again(tmp_path, factor, steps, side):
    study, pool = run(tmp_path, factor, steps, side)
    assert (study.result.verdict, study.result.machine_drift) == ("faster", None)
    assert study.result.gain == pytest.approx(true_gain(study, pool), rel=0.01)
    assert all(final.discarded for final in load_study(tmp_path).finals)


def test_a_quiet_machine_runs_the_finals_once(tmp_path):
    study, pool = run(tmp_path)
    assert (study.result.verdict, pool.kinds().count("steps")) == ("faster", 4)


def test_a_machine_that_stays_busy_gives_no_gain_and_the_same_command_measures_again(tmp_path):
    study, _ = run(tmp_path, 2, 99)
    result = load_study(tmp_path).result
    assert (result.verdict, result.gain, result.spread, result.baseline) == ("keep", None, None, None)
    assert result.machine_drift == pytest.approx(2, rel=0.02)
    assert load_job(tmp_path / "best.yaml", []).config == study.job
    assert "not confirmed" in study.message
    assert "×" not in "".join([study.message, *result_lines(study, result)])
    assert "The gain is not confirmed" in visible_text(study)
    assert not re.search(r"% throughput|for [\d.]+% more throughput|Saved per step", visible_text(study))

    study, pool = run(tmp_path)
    assert set(pool.kinds()) == {"steps"}
    assert study.result.gain == pytest.approx(true_gain(study, pool), rel=0.01)
    assert load_job(tmp_path / "best.yaml", []).config == study.best_config != study.job


def test_without_time_to_measure_again_the_gain_is_not_confirmed(tmp_path):
    study, pool = run(tmp_path, 3, 99, budget=260)
    assert (study.result.gain, pool.kinds().count("steps")) == (None, 4)
    assert "not confirmed" in study.message


def test_settings_that_do_not_fit_are_replaced_with_no_gain_claimed(tmp_path):
    (tmp_path / "space.yaml").write_text("headroom: 42%\nknobs: {rollout.gpu_memory_utilization: auto}")
    study, _ = run(tmp_path, 2, 99, space=tmp_path / "space.yaml")
    assert (study.result.verdict, study.result.gain) == ("baseline_unsafe", None)
    assert not re.search(r"% throughput|for [\d.]+% more throughput|Saved per step", visible_text(study))


def test_a_slow_reward_service_is_no_gain(tmp_path):
    study, _ = run(tmp_path)
    tuned, yours = study.finals
    for repeat in yours.repeats:
        repeat.phases["reward"].seconds += 30
        repeat.seconds += 30
    match = Match(tuned, yours, pooled=unchanged_phases(study, tuned.trial, 0, same_generation=True))
    assert 1 < match.gain < study.result.gain


@pytest.mark.parametrize("folder", MEASURED, ids=lambda folder: folder.name)
def test_the_noise_of_real_finals_voids_no_gain_and_a_slowdown_of_them_does(folder):
    study = load_study(folder)
    tuned, yours = study.finals
    unchanged = unchanged_phases(study, tuned.trial, 0, same_generation=True)
    assert Match(tuned, yours, pooled=unchanged).won
    assert controlled_result(study) == study.result
    for repeat in yours.repeats:
        for timed in (repeat, *repeat.phases.values()):
            timed.seconds *= 2
    assert Match(tuned, yours, pooled=unchanged).void


def test_a_stored_gain_that_its_finals_do_not_bear_out_is_not_reported(tmp_path):
    study = load_study(MEASURED[1])
    for repeat in study.finals[1].repeats:
        for phase in repeat.phases.values():
            phase.seconds *= 1.07
    save_study(tmp_path, study)
    text = visible_text(load_study(tmp_path))
    assert "The gain is not confirmed" in text
    assert "6.9%" not in text


@pytest.mark.parametrize("folder", MEASURED, ids=lambda folder: folder.name)
def test_the_headline_and_the_tables_show_one_figure(folder):
    study = load_study(folder)
    text, gain = visible_text(study), study.result.gain
    assert f"for {gain - 1:.1%} more throughput" in text
    assert f"which is {gain - 1:+.1%} throughput" in text
    table = text.partition("whole steps, timed in turn")[2]
    tuned, yours = (re.search(rf"{name} ([\d.]+)", table)[1] for name in (r"step, s \d+", "yours"))
    for shown, side in ((tuned, study.result.best), (yours, study.result.baseline)):
        assert shown == f"{side.step_seconds:#.3g}"
    assert f"{gain:.2f}×" in study.message
    assert any(line.endswith(f"{gain:.2f}×") for line in result_lines(study, study.result))


def test_a_gain_that_a_busy_machine_has_blurred_is_measured_again():
    def final(trial, *steps):
        phases = [
            {
                "gen": PhaseResult(seconds=gen),
                "adv": PhaseResult(seconds=0.0007),
                "update_actor": PhaseResult(seconds=update),
            }
            for gen, update in steps
        ]
        repeats = [Repeat(seconds=sum(step), phases=timed) for step, timed in zip(steps, phases, strict=True)]
        return ConfirmationRecord(trial=trial, repeats=repeats)

    # Steps of a search on shared cores. The same generation took from 0.05 to 0.15 s.
    tuned = final(1, (0.103, 0.052), (0.146, 0.108), (0.114, 0.059))
    yours = final(0, (0.097, 0.352), (0.133, 0.313), (0.051, 0.154))
    match = Match(tuned, yours, pooled=["gen", "adv"])
    assert (match.won, match.void, match.disturbed) == (True, False, True)
