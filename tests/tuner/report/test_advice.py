"""What the page concludes from a study: failures, reasons, margins and the time saved."""

import re
from pathlib import Path

import pytest

from tests.support import report_studies as made
from tests.support.report_pages import figures, plain, section
from tests.support.simulated_pool import SimulatedPool, make_space, search
from tests.support.stored_studies import RELEASED
from trainer.specs.phases import Phase
from tuner.records import ChangeReason, CheckRecord, ConfirmationRecord, load_study
from tuner.report import words
from tuner.report.answers import answers
from tuner.report.comparison import compare, groups, memory_effect
from tuner.report.failures import explain
from tuner.report.page import render
from tuner.report.reasons import reason
from tuner.report.time_saved import time_saved
from tuner.trials.protocol import Outcome, PhaseResult

MEASURED = Path(__file__).parent / "measured"


def trial_rows(page):
    return [plain(row) for row in section(page, "trials").split("<tr")[2:]]


def reasons(study):
    """The note under each changed key."""
    comparison = compare(study)
    return {
        key: plain(reason(study, comparison, group, change))
        for group in groups(study, comparison)
        for change in group.changes
        for key in change.settings
    }


def required(study):
    return {key for key, why in reasons(study).items() if why.startswith("Lets the job")}


def fit(study):
    return answers(study, compare(study))[3]


def test_a_failed_check_shows_in_the_trials_row_the_counts_and_the_plots():
    page = render(load_study(RELEASED / "ppo-7b-40g"))
    assert "Out of memory in update_actor during the worst-case check" in trial_rows(page)[3]
    assert "Fits" in trial_rows(page)[4]
    assert "Out of memory : 3 ✓ Fits : 3" in plain(section(page, "trials"))
    marks = {trace["name"]: trace["x"] for trace in figures(page)["progress"]["data"]}
    assert (marks["Out of memory"], marks["Fits"]) == ([0, 2, 3], [1, 4, 6])


@pytest.mark.parametrize(
    ("status", "shown"), [("oom", "Out of memory during the confirmation runs"), ("interrupted", "Fits")]
)
def test_confirmation_runs_that_fail_show_in_the_row_and_interrupted_ones_do_not(status, shown):
    study = made.unfinished()
    study.finals = [ConfirmationRecord(trial=0, status=status)]
    assert shown in trial_rows(render(study))[0]


def simulated(folder, fault=None, host_gib=None):
    """The study of a short search, in which ``fault(request)`` may answer for the GPU."""
    space = make_space("grpo-7b", space="quick")
    return search(folder, space, SimulatedPool(space, fault=fault), trials=2, host_gib=host_gib)


@pytest.mark.parametrize("kind", ["trial", "check"])
def test_neither_the_terminal_nor_the_first_screen_quotes_the_physical_gpu(tmp_path, caplog, kind):
    caplog.set_level("INFO", "tuner")
    raw = load_study(RELEASED / "ppo-7b-40g").trials[0].cause
    oom = Outcome(status="oom", cause=raw, failed_phase="update_actor")
    study = simulated(tmp_path, lambda request: oom if request.kind == kind else None)
    page = render(study)
    notice = re.search('<p class="notice">(.*?)</p>', page, re.DOTALL)[1]
    reason = "oom in update_actor. It needs more than"
    assert "fits in 75.0 GiB" in notice and reason in notice and reason in caplog.text
    assert "79.18" not in notice + caplog.text and "79.18" in section(page, "trials")


def test_where_nothing_fits_the_first_screen_says_if_the_host_is_what_ran_out(tmp_path):
    assert fit(simulated(tmp_path, host_gib=20)).detail.endswith(" ran out of host memory.")
    study = made.nothing_fits()
    assert fit(study).detail == "20 of 20 trials ran out of memory."
    study.trials[3].status = "host_oom"
    assert fit(study).detail == "20 of 20 trials ran out of memory, 1 of them on the host."


def test_where_nothing_fits_the_memory_plot_names_the_trial_that_it_draws():
    study = made.nothing_fits()
    study.trials[7].predicted_gib = dict.fromkeys(study.trials[7].predicted_gib, 25.0)
    [line] = figures(render(study))["memory"]["data"]
    assert (line["name"], set(line["y"])) == ("Trial 7, estimated", {25.0})


def test_settings_that_fail_in_the_confirmation_runs_are_said_to_have_failed():
    study = made.finished("no_baseline")
    study.trials[0] = made.trial(0, made.YOURS)
    study.finals.append(ConfirmationRecord(trial=0, status="oom"))
    assert answers(study, compare(study))[1].detail.endswith("Your settings did not run (out of memory).")


def test_an_oom_is_told_in_the_studys_terms_and_the_raw_message_is_kept():
    study = load_study(RELEASED / "ppo-7b-40g")
    row = trial_rows(render(study))[0]
    assert row.index("more than the limit of 40.0 GiB") < row.index("total capacity of 79.18 GiB")
    raw = study.trials[0].cause
    later = study.trials[0].model_copy(update={"number": 1})
    for record in (later, CheckRecord(trial=0, status="oom", cause=raw, headroom_gib=2)):
        assert "more than 38.0 GiB: the limit of 40.0, less 2.00" in plain(explain(study, record))
    assert "headroom" not in explain(study, ConfirmationRecord(trial=1, status="oom", cause=raw))
    assert explain(study, study.trials[2]).startswith("Allocator thrash")
    assert explain(study, later.model_copy(update={"status": "error"})) == raw


def test_a_limit_that_was_lowered_again_after_the_first_fit_is_still_required():
    study = load_study(RELEASED / "ppo-7b-40g")
    assert required(study) == set(study.result.changed) >= {made.TOKENS}
    study.result.reasons = {key: ChangeReason(required=False) for key in study.result.changed}
    assert required(study) == set(study.result.changed)  # where the models miss the failure, trials decide
    assert "against trial" not in render(study)
    assert required(load_study(RELEASED / "ppo-7b")) == set()


@pytest.mark.parametrize("verdict", ["no_baseline", "baseline_unsafe"])
def test_only_a_trial_that_never_failed_shows_that_a_change_is_not_required(verdict):
    study = made.finished(verdict)
    fewer, other = {made.CRITIC: 4096}, {made.VALUES: 4096}
    chosen = fewer | {made.LOG_PROB: 4096, made.TOKENS: 8192}
    for number, knobs in enumerate([other, fewer, chosen], 1):
        study.trials[number:] = [made.trial(number, made.YOURS | knobs)]
    study.result.changed, study.result.best = chosen, made.measured(study.trials[3])
    assert required(study) == {made.CRITIC}
    assert ("worst case" in reasons(study)[made.CRITIC]) == (verdict == "baseline_unsafe")
    study.checks.append(CheckRecord(trial=2, status="oom"))
    assert required(study) == {made.CRITIC, made.LOG_PROB}


def test_settings_whose_trial_was_interrupted_are_not_said_to_need_a_change():
    study = made.unfinished()
    study.trials[0].status = "interrupted"
    assert set(reasons(study).values()) == {"Its gain is not confirmed."}


def test_sharding_over_all_ranks_takes_the_least_memory():
    study, key = made.finished(), "actor_rollout_ref.actor.fsdp_config.fsdp_size"
    assert study.job.value(key) == -1 and memory_effect(study, key, 4) == 1


def test_a_change_that_saves_no_time_has_a_reason():
    study = load_study(RELEASED / "ppo-1.5b")
    found = reasons(study)
    assert found[made.ENGINE] == "Saves memory, not time: its phases need 51.4 GiB in place of 75.2."
    assert "makes room" in found[made.CRITIC]
    assert "saved no time" in found["actor_rollout_ref.ref.entropy_from_logits_chunk_size"]
    assert found[made.SHARE] == ""  # its row shows its gain
    study.result.best.phases["gen"].need_gib = 75.0
    assert reasons(study)[made.ENGINE].startswith("No gain was measured.")


def test_with_no_baseline_gains_are_against_the_trial_with_the_fewest_changes():
    study = load_study(MEASURED / "no-baseline")
    first, best = (study.trials[number].phases["update_critic"].seconds for number in (1, 5))
    assert f"saved {first - best:.2f} s per step against trial 1" in plain(section(render(study), "changes"))


def test_a_node_of_unknown_size_is_told_what_it_must_have_and_is_not_judged():
    study = load_study(RELEASED / "ppo-7b-40g")
    answer, page = fit(study), render(study)
    assert (plain(answer.figure), answer.detail[:10]) == ("3.03 GiB spare", "On the GPU")
    header = page.split("</header>")[0].split("<main>")[1]
    assert "GPU 37.0 of 40.0 GiB Each node must have 187 GiB of host memory, estimated for 4" in plain(header)
    assert "danger" not in header and "126" not in header
    assert " 187 " in trial_rows(page)[4]
    host = figures(page)["host"]
    assert max(host["data"][0]["y"]) == pytest.approx(187, abs=1)
    assert host["layout"]["shapes"] == []
    study.hardware.card_gib, study.result.host_need_gib = None, 200
    assert plain(fit(study).figure) == "200 GiB per node"


@pytest.mark.parametrize(
    ("emulated", "capped", "target", "figure", "detail"),
    [
        (True, 40, 1024, "3.03 GiB spare", "The GPU is tighter"),
        (True, 40, 190, "2.52 GiB spare", "The host is tighter"),
        (True, None, 126, "Does not fit", "The host is 61.5 GiB short"),
        (False, None, None, "3.03 GiB spare", "The GPU is tighter"),
        (False, 40, None, "3.03 GiB spare", "On the GPU"),
    ],
)
def test_the_tighter_margin_is_named_and_other_nodes_do_not_count(emulated, capped, target, figure, detail):
    study = load_study(RELEASED / "ppo-7b-40g")
    study.job = study.job.with_values({"trainer.nnodes": 2})
    study.method.emulated, study.method.gpu_memory_gib = emulated, capped
    study.hardware.target_host_gib = target
    assert plain(fit(study).figure) == figure
    assert plain(fit(study).detail).startswith(detail)
    limits = [shape["y0"] for shape in figures(render(study))["host"]["layout"]["shapes"]]
    assert limits == ([target] if target else [] if capped else [study.hardware.host_gib])


def test_an_unfinished_study_shows_the_check_and_the_steps_that_it_has():
    study = made.finished()
    study.result, study.state = None, "interrupted"
    study.finals[1].repeats = [study.finals[1].repeats[0].model_copy(update={"seconds": 77.7})]
    assert plain(fit(study).figure) == "7.30 GiB spare"
    assert "77.7 77.7" in plain(section(render(study), "confirmation"))


def test_the_searchs_own_account_of_each_change_decides_its_reason():
    study = made.finished("no_baseline")
    study.result.reasons = {key: ChangeReason(required=False, saved_seconds=0.5) for key in made.TUNED}
    study.result.reasons[made.CRITIC] = ChangeReason(required=True)
    assert required(study) == {made.CRITIC}
    assert reasons(study)[made.ENGINE] == "By itself it saves an estimated 0.50 s."
    fitting = made.finished()
    fitting.result.reasons = study.result.reasons | {made.TOKENS: ChangeReason(required=True)}
    fitting.trials[1:-1] = [fitting.trials[0]] * (len(fitting.trials) - 2)
    assert required(fitting) == set()
    assert reasons(fitting)[made.TOKENS].startswith("Makes room for the other changes")
    assert reasons(fitting)[made.ENGINE] == ""  # its row shows its measured gain


def test_a_gain_that_was_confirmed_on_part_of_a_step_says_so():
    study = made.finished()
    assert "partial step" not in render(study)
    study.result.confirmed_fraction = 0.25
    sure = answers(study, compare(study))[2].detail
    assert "3 partial steps each" in sure and "25.0% of a step" in sure
    assert "whole steps" not in render(study)


def saving(steps, verdict="faster", device="cuda", rows=0):
    study = made.finished(verdict)
    study.job = study.job.with_values({"trainer.total_training_steps": steps})
    study.seconds, study.hardware.device, study.inputs.rows = 1800, device, rows
    if study.result.baseline:
        study.result.baseline.step_seconds = study.result.best.step_seconds + 8
    return plain(" ".join(time_saved(study, compare(study)) or ()))


def test_the_time_saved_is_over_the_users_run_and_beside_the_searchs_cost():
    assert saving(900) == (
        "2.00 hours (16.0 GPU-hours) over your run of 900 steps "
        "The search took 30.0 minutes (0.50 GPU-hours). It takes 29 steps to repay the GPU time."
    )
    assert "more than your run has" in saving(28) and "more than" not in saving(29)
    assert "per 1,000 steps" in saving(None) and "30 epochs" in saving(None)
    batch = made.finished("faster").job.data.train_batch_size
    assert saving(None, rows=31 * batch - 1) == saving(900) == saving(900, rows=batch)  # 30 epochs of 30
    assert "GPU" not in saving(900, device="cpu")


def test_no_time_is_said_to_be_saved_without_a_confirmed_gain():
    assert [saving(900, verdict) for verdict in ("keep", "no_baseline", "baseline_unsafe")] == ["", "", ""]
    assert "Time saved" not in render(made.unfinished())
    assert "Time saved" in render(made.finished())


@pytest.mark.parametrize("name", ["ppo-7b-40g", "grpo-7b", "nothing_fits"])
def test_each_phase_is_explained_in_the_first_part_of_the_page_that_names_it(name):
    assert set(words.PHASE_MEANINGS) == set(Phase)
    page = render(made.STATES[name]() if name in made.STATES else load_study(RELEASED / name))
    parts = re.search("<main>(.*)</main>", page, re.DOTALL)[1].split("<section")
    naming = {
        phase: [part for part in parts if re.search(rf"(>|\bin |, |\+ ){phase}[<,)\n]", part)]
        for phase in Phase
    }
    assert naming["gen"] and naming["adv"]
    for phase, found in naming.items():
        assert not found or f"<dt>{phase}</dt>" in found[0], phase


def test_the_host_plot_and_the_first_screen_agree_on_what_saving_a_model_takes():
    study = made.finished()
    saving = PhaseResult(seconds=1, host_gib=40, node_host_gib=40 + 7 * 14)  # rank 0 collects the model
    study.checks[0].phases["save_checkpoint"], study.result.host_need_gib = saving, saving.node_host_gib

    def highest():
        lines = {line["name"]: line["y"] for line in figures(render(study))["host"]["data"]}
        return max(lines["Tuned"] + lines["Worst case"]), fit(study).margins[1].need_gib

    assert highest() == (138, 138)
    study.result.best.phases["gen"].node_host_gib = 150
    assert highest() == (150, 150)


def test_settings_that_fit_only_without_the_headroom_say_so():
    study = made.finished("baseline_unsafe")
    assert "headroom" not in trial_rows(render(study))[0]
    study.trials[0].need_gib = study.hardware.usable_gib + 0.1
    assert "Fits but only by using the headroom" in trial_rows(render(study))[0]


def test_under_keep_the_confirmation_runs_give_the_times_behind_the_candidates_gain():
    study = made.finished("keep")
    study.result.gain, study.result.best.step_seconds = 1.25, 50.0
    text = plain(section(render(study), "confirmation"))
    assert "+25.0%" in text and "compares 40.0 s with your 50.0 s" in text
    study.result.gain = None
    assert "candidate" not in section(render(study), "confirmation")


def test_a_figure_that_rounds_to_zero_has_no_minus_sign():
    assert [words.number(value) for value in (-0.0001, -0.002)] == ["0.000", "−0.002"]
    assert [words.percent(value, "+") for value in (-0.0001, -0.002)] == ["+0.0%", "−0.2%"]
