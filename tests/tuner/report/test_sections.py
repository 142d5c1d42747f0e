"""The limits of the phases, generation, communication, Optuna's view and what was not tried."""

import json
import re
import shutil

import plotly.graph_objects as go
import pytest

from tests.support import report_studies as made
from tests.support.modelled_studies import GRPO, SLOWER, detailed, study_of
from tests.support.report_pages import figures, plain, section, sections
from tests.support.stored_studies import RELEASED
from tuner.estimate.time.rates import Links
from tuner.records import LENGTHS_FILE, load_study
from tuner.report import bottlenecks as limits
from tuner.report.forecast import Forecast, load_lengths
from tuner.report.page import render, write_report

LONG = f"{GRPO} data.max_response_length=8192"


def limits_of(study, lengths):
    return {row.phase: row for row in limits.bottlenecks(Forecast(study, study.result.best, lengths))}


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        (f"{LONG} data.train_batch_size=256", limits.BANDWIDTH),
        (f"{LONG} rollout.gpu_memory_utilization=0.25", limits.KV_CACHE),
        (f"{LONG} rollout.max_num_seqs=16", limits.MAX_SEQUENCES),
        (f"{LONG} data.train_batch_size=32", limits.SLOWEST),
    ],
)
def test_generation_names_its_limit(overrides, limit):
    found = limits_of(*study_of(overrides))["gen"]
    assert found.limit == limit
    assert bool(found.evidence) == (limit != limits.BANDWIDTH)


def test_a_pass_is_limited_by_what_it_spends_most_on():
    study, lengths = study_of()
    phases = study.result.best.phases
    phases["ref"].offload_seconds = 0.6 * phases["ref"].seconds
    phases["values"].communication.seconds += 0.6 * phases["values"].seconds
    phases["old_log_prob"].seconds *= 3
    phases["update_critic"].wait_seconds = 0.6 * phases["update_critic"].seconds
    phases["reward"].seconds = 60
    found = limits_of(study, lengths)
    assert {
        name: found[name].limit for name in ("update_actor", "ref", "values", "old_log_prob", "reward")
    } == {
        "update_actor": limits.COMPUTE,
        "ref": limits.TRANSFERS,
        "values": limits.COMMUNICATION,
        "old_log_prob": limits.OVERHEAD,
        "reward": limits.REWARD_FUNCTION,
    }
    assert next(iter(found)) == "reward" and found["update_critic"].limit == limits.OTHER_RANKS
    assert 0.7 / SLOWER < found["update_actor"].reached < 1 / SLOWER


def test_no_distance_from_a_limit_is_given_for_a_gpu_with_unknown_rates():
    study, lengths = study_of()
    assert "At peak rates" in section(render(study, lengths), "next")
    study.hardware.name = "Some other GPU"
    assert "peak rates" not in section(render(study, lengths), "next")
    study.job = study.job.with_values({"trainer.device": "cpu"})
    assert limits_of(study, lengths)["update_actor"].limit == limits.CPU


def test_a_study_from_the_first_release_gets_the_sections_that_it_has_data_for():
    folder = RELEASED / "ppo-7b"
    study = load_study(folder)
    page = render(study, load_lengths(folder, study))
    assert not {"communication", "untried"} & set(sections(page)) and "importances" not in section(
        page, "search"
    )
    assert "The largest phase is gen (generating the responses), with 28% of the step." in page
    assert "update_actor 6.31 25% compute" in plain(section(page, "next"))
    assert {"running", "cache", "lengths"} & set(figures(page)) == {"lengths"}


@pytest.mark.parametrize(
    "text", [None, "{", '{"prompts": [], "responses": []}', '{"prompts": [5], "responses": [9]}']
)
def test_a_study_without_its_own_lengths_still_gets_a_report(tmp_path, text):
    shutil.copytree(RELEASED / "ppo-7b", tmp_path, dirs_exist_ok=True)
    (tmp_path / LENGTHS_FILE).write_text(text) if text else (tmp_path / LENGTHS_FILE).unlink()
    page = write_report(tmp_path).read_text()
    assert "generation" not in sections(page) and "limited by" not in section(page, "next").lower()


def test_generation_shows_both_engines_their_preemptions_and_every_length():
    study, lengths = detailed()
    page = render(study, lengths)
    yours, tuned = (side.phases["gen"].generation for side in (study.result.baseline, study.result.best))
    assert yours.preemptions > 0
    assert f"Preemptions 0, against {yours.preemptions} with your" in plain(section(page, "generation"))
    drawn = figures(page)
    running, cache = ({line["name"]: line for line in drawn[name]["data"]} for name in ("running", "cache"))
    assert running["Tuned"]["y"] == [state.running for state in tuned.timeline]
    assert running["Your settings"]["x"][-1] == pytest.approx(yours.seconds, abs=0.001)
    assert max(cache["Tuned"]["y"]) < 50 < 95 < max(cache["Your settings"]["y"]) <= 100
    [bars] = drawn["lengths"]["data"]
    assert sum(bars["y"]) == len(lengths.responses)
    assert bars["y"][-1] == sum(length > 8192 - 256 for length in lengths.responses)
    assert all(
        go.Figure(f).data for f in json.loads(re.sub(r"var\(--[\w-]+\)", "black", json.dumps(drawn))).values()
    )


def test_communication_is_marked_as_projected_or_measured_and_one_rank_has_none():
    study, lengths = study_of()
    for phase in study.result.best.phases.values():
        phase.communication.seconds = phase.communication.hidden_seconds = 0
    update = study.result.best.phases["update_actor"]
    update.seconds, update.communication.seconds, update.communication.hidden_seconds = 10, 4, 3
    text = plain(section(render(study, lengths), "communication"))
    assert "projected" in text and "450 GB/s" in text and "update_actor 4.00 40% 75% 1.00" in text
    assert "update_critic" not in text
    study.hardware.links = Links(node=32)
    assert "at 32 GB/s per GPU" in render(study, lengths)
    update.communication.basis = "measured"
    text = plain(section(render(study, lengths), "communication"))
    assert "Communication · measured" in text and "projected" not in text and "GB/s" not in text
    assert "communication" not in sections(render(*study_of(gpus=1)))


def test_each_knob_that_was_left_alone_has_a_reason_and_says_whether_to_search_longer():
    study, lengths = detailed()
    html = section(render(study, lengths), "untried")
    rows = {key: plain(row) for row in html.split("<tr>") for key in re.findall('title="(.*?)"', row)}
    assert {knob.key for knob in study.search.untried} <= rows.keys()
    assert "needs 88.0 GiB of the usable 75.0. No" in rows[made.TOKENS]
    assert [key for key, row in rows.items() if " first. Yes" in row] == [study.search.untried[1].key]
    assert "the job has no critic" in rows[made.CRITIC]
    assert "A longer search could help" in html
    study.search.untried.pop(1)
    assert "A longer search could help" not in render(study, lengths)


def test_knobs_outside_the_space_are_listed_only_if_the_job_has_them():
    html = section(render(*study_of(GRPO, space="quick")), "untried")
    assert "Not in the space quick" in html and "max_num_seqs" in html and "critic" not in html
    small = "data.train_batch_size=2 data.max_response_length=64"  # which leaves some grids one value
    assert "untried" not in sections(render(*study_of(small, gpus=1)))


def test_optunas_view_names_the_sampler_its_end_and_the_knobs_that_mattered():
    html = section(render(*detailed()), "search")
    assert "with the phase sampler, and stopped because it reached --budget" in plain(html)
    assert re.findall('title="(.*?)"', html) == [made.ENGINE, made.SHARE]
    assert "71%" in html and "no measure of time saved" in html


def test_a_model_that_the_study_cannot_describe_gets_only_what_was_measured():
    study, lengths = study_of(f"{LONG} rollout.gpu_memory_utilization=0.25")
    study.inputs.shapes["actor"]["parameters"] = 123
    text = plain(section(render(study, lengths), "next"))
    assert "It is limited by the KV cache" in text and "Train without the KL term" in text
    assert "peak rates" not in text and "Double the batch" not in text


def test_no_phase_is_said_to_run_above_peak_speed():
    study, lengths = study_of()
    study.result.best.phases["update_weights"].seconds = 0.001
    found = limits_of(study, lengths)
    assert found["update_weights"].reached is None and found["update_actor"].reached < 1
