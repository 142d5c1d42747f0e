"""Each rule of "What now?" fires on the figures that call for it, and stays silent on others."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from tests.support import report_studies as made
from tests.support.modelled_studies import GRPO, detailed, study_of
from tests.support.report_pages import plain, section
from tests.support.stored_studies import RELEASED
from trainer.config.keys import ACTOR, FIELDS, MODEL, REF, ROLLOUT
from trainer.config.load import load_job
from trainer.specs.phases import UPDATES
from tuner.cli import search
from tuner.records import LENGTHS_FILE, UntriedKnob, load_study
from tuner.report import advice, next_steps
from tuner.report.forecast import Forecast
from tuner.report.page import render
from tuner.report.words import number
from tuner.storage.describe import job_source
from tuner.storage.files import save_study

NO_KL = "algorithm.use_kl_in_reward=false"
JUDGE = f"{GRPO} reward.custom_reward_function.path=judge.py"
OFFLOADED = " ".join(
    f"{fsdp}.{kind}_offload=true"
    for fsdp in (f"{ACTOR}.fsdp_config", "critic.fsdp")
    for kind in ("param", "optimizer")
)


def slowed(pair, phase, **seconds):
    """The study with more time in one phase of its best config, under these fields."""
    study, _ = pair
    result = study.result.best.phases[phase]
    for name, more in seconds.items():
        setattr(result, name, getattr(result, name) + more)
    study.result.best.step_seconds += seconds["seconds"]
    return pair


def stopped(reason, saved_seconds=2.0, knob_reason="stopped"):
    study, lengths = study_of()
    study.search.stopped = reason
    study.search.untried = [
        UntriedKnob(key=made.SHARE, reason=knob_reason, value=0, saved_seconds=saved_seconds)
    ]
    return study, lengths


def with_tail(longest, basis="rollout"):
    """A real rollout's lengths: 1 in 32 responses has the ``longest`` length, and the others 300 tokens."""
    responses = (longest, *[300] * 31) * 32
    study, lengths = study_of(f"{GRPO} data.max_response_length=4096", responses=responses)
    study.method.lengths = basis
    return study, lengths


def ranks_waiting(overrides, seconds):
    return slowed(study_of(overrides), "update_actor", seconds=seconds, wait_seconds=seconds)


#: For each rule: a study on which it fires, what it then advises, and studies on which it is silent.
CASES = {
    advice.search_longer: (
        lambda: stopped("trials"),
        {},
        [
            lambda: stopped("converged"),
            lambda: stopped("budget", saved_seconds=0.01),
            lambda: stopped("budget", knob_reason="no_room"),
        ],
    ),
    advice.unsearched_knob: (
        lambda: study_of(f"{ROLLOUT}.max_num_seqs=32", space="quick"),
        {f"{ROLLOUT}.max_num_seqs": 128},
        [lambda: study_of(f"{ROLLOUT}.max_num_seqs=32")],  # the search has had its say on that
    ),
    advice.fast_paths: (
        lambda: study_of(f"{GRPO} {MODEL}.share_prompts=false"),
        {f"{MODEL}.share_prompts": True},
        [lambda: study_of(GRPO), lambda: study_of(f"{MODEL}.share_prompts=false")],
    ),
    advice.faster_engine: (lambda: study_of(f"{ROLLOUT}.name=hf"), {f"{ROLLOUT}.name": "vllm"}, [study_of]),
    advice.balance_ranks: (
        lambda: ranks_waiting("trainer.balance_batch=false", 3),
        {"trainer.balance_batch": True},
        [lambda: ranks_waiting("", 3), lambda: ranks_waiting("trainer.balance_batch=false", 0.1)],
    ),
    advice.more_reward_calls: (
        lambda: slowed(study_of(JUDGE), "reward", seconds=5),
        {"reward.max_concurrent_calls": 128},
        [
            lambda: study_of(JUDGE),
            lambda: slowed(study_of(f"{JUDGE} reward.max_concurrent_calls=128"), "reward", seconds=5),
            lambda: slowed(study_of(f"{JUDGE} reward.max_concurrent_calls=1"), "reward", seconds=5),
            lambda: slowed(study_of(GRPO), "reward", seconds=5),
            lambda: slowed(study_of(f"{JUDGE} reward.reward_manager.name=batch"), "reward", seconds=5),
        ],
    ),
    advice.more_gpus: (
        lambda: study_of(f"data.train_batch_size=1024 {OFFLOADED} critic.fsdp.offload_policy=true", gpus=4),
        {"trainer.n_gpus_per_node": 8},
        [
            lambda: study_of(gpus=4),
            lambda: study_of(OFFLOADED),
            lambda: study_of(f"{OFFLOADED} critic.fsdp.offload_policy=true", gpus=1),
        ],
    ),
    advice.bypass_log_probs: (
        study_of,
        {"algorithm.rollout_correction.bypass_mode": True},
        [
            lambda: study_of(f"{NO_KL} {ACTOR}.ppo_mini_batch_size=1024"),
            lambda: study_of(f"{GRPO} algorithm.adv_estimator=optimal_token_baseline"),
        ],
    ),
    advice.drop_kl: (
        lambda: study_of(f"{GRPO} {ACTOR}.use_kl_loss=true"),
        {f"{ACTOR}.use_kl_loss": False},
        [lambda: study_of(NO_KL)],
    ),
    advice.one_epoch: (
        lambda: study_of(f"{ACTOR}.ppo_epochs=2"),
        {f"{ACTOR}.ppo_epochs": 1, "critic.ppo_epochs": 1},
        [study_of],
    ),
    advice.shorter_responses: (
        lambda: with_tail(4096),
        {"data.max_response_length": 320},
        [lambda: with_tail(300), lambda: with_tail(4096, "assumed")],
    ),
    advice.larger_batch: (
        lambda: study_of(GRPO),
        {"data.train_batch_size": 256, f"{ACTOR}.ppo_mini_batch_size": 64, "critic.ppo_mini_batch_size": 64},
        [lambda: study_of(f"{GRPO} data.train_batch_size=2048")],
    ),
}
KEEP_THE_TRAINING = advice.RULES[: advice.RULES.index(advice.bypass_log_probs)]


def steps_of(pair):
    study, lengths = pair
    return next_steps.next_steps(Forecast(study, study.result.best, lengths))


def job_of(command):
    """The job and the options that ``tuner search`` reads from a command line."""
    app = typer.Typer()
    app.command()(search.command)
    given = typer.main.get_command(app).make_context("search", shlex.split(command)[2:]).params
    return load_job(None, given["args"] or [], model=given["model"], gpus=given["gpus"]), given


@pytest.mark.parametrize("rule", advice.RULES, ids=lambda rule: rule.__name__)
def test_a_rule_fires_with_arguments_that_resolve_and_is_otherwise_silent(rule, monkeypatch):
    monkeypatch.setattr(next_steps, "RULES", [rule])
    fires, expected, silent = CASES[rule]
    study, lengths = fires()
    [step] = steps_of((study, lengths))
    assert bool(step.changes_training) == (rule not in KEEP_THE_TRAINING)
    job, options = job_of(f"{study.command} {next_steps.arguments(study, step)}")
    assert job.config == study.job.with_values(expected)
    if expected:
        assert Path(options["out"]).name not in ("", study.name)
    else:  # it continues the same study
        assert options["out"] is None and options["trials"] > len(study.trials)
    assert [steps_of(case()) for case in silent] == [[]] * len(silent)


def test_keys_that_refer_to_a_changed_one_keep_their_values(monkeypatch):
    monkeypatch.setattr(next_steps, "RULES", [advice.larger_batch])
    study, lengths = study_of(f"{GRPO} '{ROLLOUT}.max_num_seqs=${{data.train_batch_size}}'", gpus=16)
    study.source = job_source(job_of(study.command)[0].written)
    [step] = steps_of((study, lengths))
    config = job_of(f"{study.command} {next_steps.arguments(study, step)}")[0].config
    moved = {key for key in FIELDS if config.value(key) != study.job.value(key)}
    assert moved == CASES[advice.larger_batch][1].keys()


def test_a_faster_value_that_would_not_fit_is_not_advised():
    study, lengths = study_of(space="verl")
    forecast, lean = Forecast(study, study.result.best, lengths), {made.SHARE: 0.5}
    assert forecast.gain(lean) > 0.02 and forecast.fits(lean)
    for name in UPDATES:
        study.checks[0].phases[name].need_gib = study.hardware.usable_gib - 0.1
    assert not forecast.fits(lean)
    assert all(forecast.fits(step.overrides) for step in advice.unsearched_knob(forecast))


def test_an_offload_that_would_fill_the_host_does_not_fit():
    study, lengths = study_of()
    forecast, offload = (
        Forecast(study, study.result.best, lengths),
        {f"{REF}.fsdp_config.param_offload": True},
    )
    assert forecast.fits(offload)
    study.hardware.target_host_gib = 8 * study.trials[0].host_gib + 1
    assert not forecast.fits(offload)


def test_a_dropped_phase_gains_its_measured_seconds():
    study = load_study(RELEASED / "ppo-7b")
    best = study.result.best
    gains = {step.name: step.gain for step in steps_of((study, None))}
    assert gains == pytest.approx(
        {
            name: best.step_seconds / (best.step_seconds - best.phases[phase].seconds) - 1
            for name, phase in (("bypass", "old_log_prob"), ("no-kl", "ref"))
        }
    )


def test_steps_that_keep_the_training_lead_and_the_others_are_marked_and_never_applied():
    study, lengths = detailed()
    steps, page = steps_of((study, lengths)), render(study, lengths)
    assert [bool(step.changes_training) for step in steps] == [False, True, True]
    assert steps[0].gain < steps[1].gain > steps[2].gain
    items = [plain(item) for item in section(page, "next").split("<li>")[1:]]
    assert ["Changes the training" in item for item in items] == [False, True, True]
    assert all(next_steps.arguments(study, step) in item for step, item in zip(steps, items, strict=True))
    assert not any(key.split(".")[-1] in section(page, "changes") for s in steps for key in s.overrides)


def test_the_page_says_when_it_has_no_advice_and_gives_none_before_the_search_ends():
    study, lengths = study_of(f"{GRPO} {NO_KL} data.train_batch_size=2048 {ACTOR}.ppo_mini_batch_size=2048")
    assert "no further change with a clear gain" in render(study, lengths)
    study, lengths = detailed()
    study.result, study.state = None, "interrupted"
    text = plain(section(render(study, lengths), "next"))
    assert "The largest phase is" in text and "about +" not in text and "no further change" not in text


def test_the_terminal_gets_the_pages_first_step(tmp_path):
    study, lengths = detailed()
    save_study(tmp_path, study)
    (tmp_path / LENGTHS_FILE).write_text(lengths.model_dump_json())
    text = next_steps.first_next_step(tmp_path)
    assert text.startswith("Next: Let the search go on") and text.endswith("\n  --budget 21m")
    assert "changes the training" not in text
    assert "This changes the training" in next_steps.first_next_step(RELEASED / "ppo-7b")
    save_study(tmp_path, made.nothing_fits())
    assert next_steps.first_next_step(tmp_path) is None


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        (advice.fast_paths, False),
        (advice.balance_ranks, False),
        (advice.more_reward_calls, False),
        (advice.bypass_log_probs, True),
    ],
)
def test_a_study_for_verl_gets_only_steps_that_verl_obeys(rule, kept, monkeypatch):
    monkeypatch.setattr(next_steps, "RULES", [rule])
    study, lengths = CASES[rule][0]()
    study.space.tune_for = "verl"
    assert bool(steps_of((study, lengths))) == kept


@pytest.mark.parametrize(("slow", "named"), [(0, "gen"), (60, "update_weights")])
def test_a_larger_batch_is_explained_by_the_phase_that_gives_its_gain(slow, named):
    study, lengths = slowed(study_of(GRPO), "update_weights", seconds=slow)
    [step] = advice.larger_batch(Forecast(study, study.result.best, lengths))
    now, then, phase_then, _ = map(float, re.findall(r"\d+\.?\d*", step.why))
    phase_now = study.result.best.phases[named].seconds
    assert f"saving is in {named}," in step.why
    assert 2 * now / then - 1 == pytest.approx(step.gain, abs=0.02)
    assert f"two steps now take {number(2 * phase_now, 's')}." in step.why
    assert phase_now <= phase_then < 1.5 * phase_now
