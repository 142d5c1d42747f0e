"""The search's decisions, against a simulated GPU."""

import random
from itertools import pairwise

import optuna
import pytest

from tests.support.simulated_pool import SimulatedPool, make_space, search, stored_space
from tests.support.stored_studies import PUBLISHED
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths
from trainer.errors import InputError
from trainer.rollout.settings import engine_settings
from tuner.records import ConfirmationRecord, Repeat, TrialRecord, load_study
from tuner.report.forecast import load_lengths
from tuner.report.terminal import result_lines
from tuner.search.budget import Durations, parse_duration
from tuner.search.models import Models
from tuner.search.optimizer import Optimizer
from tuner.search.priors import Priors
from tuner.search.progress import Progress
from tuner.search.verdict import Match
from tuner.space.knobs import KEYS
from tuner.trials.protocol import Outcome, PhaseResult

LIMIT, SHARE = KEYS["update_actor", "limit"], KEYS["update_actor", "share"]
UTILIZATION, BURST = KEYS["gen", "gpu_memory_utilization"], KEYS["gen", "decode_burst"]
OOM = Outcome(status="oom", cause="CUDA out of memory.", failed_phase="update_actor")
CRASH = Outcome(status="error", cause="Segmentation fault.", failed_phase="start")


def run(folder, job="grpo-7b", *overrides, space="quick", trials=None, budget=float("inf"), **pool):
    if "\n" in space:
        (folder / "space.yaml").write_text(space)
        space = folder / "space.yaml"
    resolved = make_space(job, *overrides, space=space)
    workers = SimulatedPool(resolved, **pool)
    return search(folder, resolved, workers, trials, budget), workers


def recomputes_nothing(request):
    return not request.config.value(KEYS["update_actor", "checkpointing"]) or request.config.value(SHARE) == 0


def of_kind(pool, kind):
    return [request for request in pool.requests if request.kind == kind]


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    return folder, *run(folder, "ppo-7b", space="default")


def test_a_handful_of_trials_comes_within_two_percent_of_the_best(default):
    _, study, pool = default
    space, lengths = make_space("ppo-7b"), Lengths.typical(study.job)
    found = pool.step_seconds(study.best_config, lengths)
    could_save = 0.0
    for phase in ("update_actor", "update_critic", "old_log_prob", "ref", "values"):
        recompute = [{}]
        if phase.startswith("update"):
            on, share = KEYS[phase, "checkpointing"], KEYS[phase, "share"]
            recompute = [{on: False}, *({on: True, share: value} for value in space.values[share])]
        grid = [
            study.best_config.with_values(each | {KEYS[phase, "limit"]: limit, KEYS[phase, "dynamic"]: True})
            for each in recompute
            for limit in space.values[KEYS[phase, "limit"]]
        ]
        fitting = [config for config in grid if pool.needs(config)[phase] <= study.hardware.usable_gib]
        could_save += max(0, found - min(pool.step_seconds(config, lengths) for config in fitting))
    assert could_save < 0.02 * found
    assert len(study.trials) <= 8
    assert study.result.verdict == "faster"
    assert study.result.gain == pytest.approx(pool.step_seconds(study.job, lengths) / found, rel=0.01)
    assert study.result.predicted_step_seconds == pytest.approx(found, rel=0.01)


def test_no_phase_is_measured_twice_and_only_the_check_or_another_engine_restarts(default):
    _, study, pool = default
    space = make_space("ppo-7b")
    cells = [
        (phase, space.inputs(phase, {key: request.config.value(key) for key in space.values}))
        for request in of_kind(pool, "trial")
        for phase in request.phases
    ]
    assert len(cells) == len(set(cells))
    assert any(trial.reused for trial in study.trials)
    assert {"old_log_prob", "ref", "update_critic", "update_actor"} <= set(pool.requests[1].phases)
    engines = [engine_settings(request.config) for request in pool.requests]
    switches = sum(before != after for before, after in pairwise(engines))
    assert pool.starts == 2 + switches <= 4  # one other engine may be worth a trial


def test_trials_that_keep_the_engine_reuse_its_generation(tmp_path):
    study, pool = run(tmp_path, space=f"knobs: {{{SHARE}: [0.5, 1]}}\n")
    assert ["gen" in trial.reused for trial in study.trials] == [False, True]
    assert ["gen" in request.phases for request in of_kind(pool, "trial")] == [True, False]


def test_the_baseline_is_first_and_has_the_whole_gpu(default):
    _, study, pool = default
    assert (pool.requests[0].config, pool.requests[0].headroom_gib) == (study.job, 0)
    withheld = {request.headroom_gib for request in pool.requests[1:] if request.kind != "steps"}
    assert withheld == {79 * 0.05}


@pytest.mark.parametrize(
    ("share", "noise", "rounds"),
    [(0.25, 0.001, 2), (0.75, 0.001, 3), (0.25, 0.15, 5)],
    ids=["a clear gain", "a small gain", "a noisy machine"],
)
def test_confirmation_runs_go_on_until_the_gain_is_clear_or_precise(tmp_path, share, noise, rounds):
    (tmp_path / "space.yaml").write_text(f"knobs: {{{SHARE}: [{share}, 1]}}\n")
    space = make_space("grpo-7b", "actor.ppo_max_token_len_per_gpu=4096", space=tmp_path / "space.yaml")

    def noisy_confirmation(request):
        pool.noise["update_actor"] = noise if request.kind == "steps" else 0.0

    pool = SimulatedPool(space, noise=0.001, fault=noisy_confirmation)
    study = search(tmp_path, space, pool, trials=2)
    assert [len(record.repeats) for record in study.finals] == [rounds, rounds]


@pytest.mark.parametrize(
    ("knobs", "overrides", "order"),
    [
        (f"{SHARE}: [0.75, 1]", [], "ABBAAB"),
        (f"{UTILIZATION}: [0.22, 0.5]", [f"{UTILIZATION}=0.22"], "ABBAAB"),
        (f"{SHARE}: 0.75, {BURST}: [16, 64]", [f"{BURST}=16"], "ABCCBAABC"),
    ],
    ids=["one engine", "two engines", "a close runner-up that generates differently"],
)
def test_confirmation_runs_take_turns(tmp_path, knobs, overrides, order):
    space = f"finalists: 2\nrounds: 3\nknobs: {{{knobs}}}\n"
    study, pool = run(tmp_path, "grpo-7b", *overrides, space=space, trials=3)
    contenders = [study.job.with_values(study.trials[final.trial].knobs) for final in study.finals]
    assert contenders[-1] == study.job
    assert "".join("ABC"[contenders.index(request.config)] for request in of_kind(pool, "steps")) == order


def test_best_yaml_is_the_whole_job_for_the_real_gpus(default):
    folder, study, _ = default
    emitted = load_job(folder / "best.yaml", []).config
    assert emitted == study.job.with_values(study.result.changed) == load_study(folder).best_config
    assert emitted.world_size == 8
    assert study.method.emulated


def test_optuna_opens_the_study_and_an_oom_is_a_violated_constraint(tmp_path):
    study, pool = run(tmp_path, hunger=1.0, fault=lambda r: OOM if recomputes_nothing(r) else None)
    stored = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path / 'study.db'}")
    assert [trial.user_attrs["status"] for trial in stored.trials] == [t.status for t in study.trials]
    failed = next(trial for trial in stored.trials if trial.user_attrs["status"] == "oom")
    assert (failed.state.name, failed.constraints["fits"]) == ("COMPLETE", 1.0)
    assert stored.best_value == max(trial.throughput or 0 for trial in study.trials)
    assert stored.best_trial.user_attrs["peak_gib"] > 0
    assert pool.fault(of_kind(pool, "check")[-1]) is None


def test_trials_correct_a_memory_model_that_is_too_hopeful(tmp_path):
    study, pool = run(tmp_path, hunger=1.5)
    assert study.result.verdict == "faster"
    assert sum(trial.status == "oom" for trial in study.trials) <= 1
    assert max(pool.needs(study.best_config).values()) <= study.hardware.usable_gib


def test_a_baseline_that_runs_out_of_memory_is_followed_by_a_config_that_fits(tmp_path):
    study, _ = run(tmp_path, "grpo-7b", "rollout.gpu_memory_utilization=0.9")
    assert [trial.status for trial in study.trials[:2]] == ["oom", "ok"]
    assert study.result.reasons[UTILIZATION].required
    assert (study.result.verdict, study.result.gain, study.result.baseline) == ("no_baseline", None, None)


@pytest.mark.slow
def test_a_job_that_needs_offload_gets_it(tmp_path):
    study, pool = run(tmp_path, "ppo-7b-40g", space="default", card_gib=40.0)
    assert any("offload" in key and value for key, value in study.result.changed.items())
    assert max(pool.needs(study.best_config).values()) <= 38


@pytest.mark.slow
def test_needless_offload_and_a_starved_engine_are_undone(tmp_path):
    poor = ("actor.fsdp_config.offload_policy=true", "actor_rollout_ref.model.enable_activation_offload=true")
    poor += ("rollout.enforce_eager=true", "rollout.max_num_seqs=16")
    study, _ = run(tmp_path, "grpo-7b", *poor, space="default")
    best = study.best_config.actor_rollout_ref
    assert not (best.actor.fsdp_config.offload_policy or best.model.enable_activation_offload)
    sequences_per_gpu = best.rollout.max_num_seqs / best.rollout.tensor_model_parallel_size
    assert (best.rollout.enforce_eager, sequences_per_gpu) == (False, 128)


@pytest.mark.slow
def test_sharding_and_tensor_parallelism_are_searched(tmp_path):
    reshard, split = KEYS["update_actor", "reshard_after_forward"], KEYS["gen", "tensor_model_parallel_size"]
    (tmp_path / "space.yaml").write_text(f"knobs:\n  {reshard}: auto\n  {split}: auto\n")
    overrides = f"{UTILIZATION}=0.25", f"{LIMIT}=10240"
    space = make_space("grpo-8b-long", *overrides, space=tmp_path / "space.yaml", emulate=False)
    changed = search(tmp_path, space, SimulatedPool(space)).result.changed
    assert (changed[reshard], changed[split] > 1) == (False, True)


def test_every_change_has_a_gain_or_a_reason(default):
    _, study, _ = default
    result = study.result
    assert result.reasons.keys() == result.changed.keys()
    assert all(why.required or why.saved_seconds > 0 for why in result.reasons.values())
    untried = {knob.key: knob for knob in study.search.untried}
    alone = {k for k in study.space.values if all(t.knobs[k] == study.job.value(k) for t in study.trials)}
    assert {key for key, knob in untried.items() if knob.reason != "not_applicable"} == alone
    assert untried[KEYS["gen", "enforce_eager"]].reason == "no_gain"
    assert untried[KEYS["reward", "limit"]].detail == "the job has no reward model"


def test_a_knob_that_the_search_had_no_time_for_says_so(tmp_path):
    study, _ = run(tmp_path, trials=1, space=f"knobs:\n  {SHARE}: [0.75, 1]\n")
    [knob] = study.search.untried
    assert (knob.reason, knob.value, knob.longer_search_could_help) == ("stopped", 0.75, True)
    assert knob.saved_seconds > 0


def test_a_change_that_turns_out_to_gain_nothing_is_put_back(tmp_path):
    chunk = KEYS["ref", "chunk"]  # which the simulated GPU's times ignore
    space = f"knobs:\n  {chunk}: auto\n  {SHARE}: [0.75, 1]\n"
    study, _ = run(tmp_path, "grpo-7b", f"{chunk}=64", space=space, noise=0.0)
    assert study.trials[1].knobs[chunk] > 64
    assert study.result.changed == {SHARE: 0.75}


@pytest.mark.slow
def test_offload_is_traded_for_a_larger_cache(tmp_path):
    offload = KEYS["actor", "optimizer_offload"]
    space = f"knobs:\n  {offload}: auto\n  {UTILIZATION}: auto\n"
    study, _ = run(tmp_path, "grpo-8b-long", "trainer.n_gpus_per_node=4", space=space)
    assert (study.result.verdict, study.result.changed[offload]) == ("faster", True)
    assert study.result.changed[UTILIZATION] > 0.6


def test_a_long_step_is_confirmed_on_a_stated_part(tmp_path):
    study, pool = run(tmp_path, "grpo-8b-long", trials=2)
    [part] = {request.part for request in of_kind(pool, "steps")}
    assert part * study.trials[0].step_seconds == pytest.approx(20)
    assert study.result.confirmed_fraction == part < 0.5
    assert f"timed {part:.1%} of each pass" in " ".join(result_lines(study, study.result))


@pytest.mark.slow
def test_a_nodes_host_memory_is_a_limit_only_if_it_is_known(tmp_path):
    offload = KEYS["actor", "optimizer_offload"]
    (tmp_path / "space.yaml").write_text(f"knobs:\n  {offload}: auto\n  {UTILIZATION}: auto\n")
    space = make_space("grpo-8b-long", "trainer.n_gpus_per_node=4", space=tmp_path / "space.yaml")
    unknown = search(tmp_path / "unknown", space, SimulatedPool(space))
    need = unknown.result.host_need_gib
    assert f"A node must have {need:.1f} GiB" in " ".join(result_lines(unknown, unknown.result))
    study = search(tmp_path / "known", space, SimulatedPool(space), host_gib=need - 1)
    assert not any(trial.knobs[offload] for trial in study.trials)
    assert study.result.host_need_gib < need - 1
    tiny = search(tmp_path / "tiny", space, SimulatedPool(space), host_gib=4)
    assert (tiny.state, tiny.checks[0].status) == ("nothing_fits", "host_oom")
    assert "3.6 GiB of host memory per node" in tiny.message.splitlines()[0]


def test_a_space_that_leaves_nothing_to_choose_checks_the_users_settings(tmp_path):
    study, pool = run(tmp_path, space=f"knobs:\n  {LIMIT}: 24000\n")
    assert (study.result.verdict, study.search.stopped, pool.kinds()[-1]) == ("keep", "exhausted", "check")


def test_an_engine_that_cannot_start_gets_more_memory_and_not_less(tmp_path):
    refusal = Outcome(status="oom", cause="No available memory for the cache blocks.", failed_phase="start")
    space = f"knobs:\n  {UTILIZATION}: auto\n"
    study, _ = run(tmp_path, space=space, fault=lambda r: r.config.value(UTILIZATION) <= 0.5 and refusal)
    assert [trial.status for trial in study.trials[:2]] == ["oom", "ok"]
    assert study.result.reasons[UTILIZATION].required


def test_a_value_that_keeps_crashing_is_given_up(tmp_path):
    space = f"knobs:\n  {LIMIT}: auto\n  {SHARE}: auto\n"
    study, _ = run(tmp_path, space=space, fault=lambda request: recomputes_nothing(request) and CRASH)
    assert sum(trial.status == "error" for trial in study.trials) == 2
    assert study.result.verdict == "faster"


def test_a_config_that_fails_the_worst_case_check_is_never_emitted(tmp_path):
    checks = []

    def fault(request):
        if request.kind == "check":
            checks.append(request.config)
        return OOM if request.kind == "check" and len(checks) == 1 else None

    study, pool = run(tmp_path, fault=fault)
    assert [check.status for check in study.checks] == ["oom", "ok"]
    assert load_job(tmp_path / "best.yaml", []).config == checks[1] != checks[0]
    assert pool.needs(checks[1])["update_actor"] < pool.needs(checks[0])["update_actor"]
    stored = optuna.load_study(study_name=None, storage=f"sqlite:///{tmp_path / 'study.db'}")
    assert stored.trials[study.checks[0].trial].constraints["fits"] == 1.0


def test_nothing_is_emitted_if_every_check_fails_the_users_own_included(tmp_path):
    study, _ = run(tmp_path, trials=2, fault=lambda request: OOM if request.kind == "check" else None)
    assert {check.trial for check in study.checks} == {0, 1}
    assert (study.state, study.result) == ("nothing_fits", None)
    assert not (tmp_path / "best.yaml").exists()


def test_nothing_fits_says_what_comes_closest_and_what_would_help(tmp_path):
    study, _ = run(tmp_path, card_gib=12.0)
    assert (study.state, len(study.trials)) == ("nothing_fits", 1)
    assert "came closest" in study.message
    assert "What would help" in study.message


def test_a_gain_inside_the_noise_keeps_the_users_settings_after_checking_them(tmp_path):
    study, pool = run(tmp_path, space=f"knobs:\n  {LIMIT}: [24000, 24100]\n", trials=2)
    assert (study.result.verdict, study.result.changed) == ("keep", {})
    assert abs(study.result.gain - 1) <= study.result.spread
    assert [request.config for request in of_kind(pool, "check")] == [study.job]
    assert study.message.startswith("Keep your settings")


def test_settings_that_run_but_leave_no_headroom_are_not_kept(tmp_path):
    study, pool = run(
        tmp_path,
        space=f"headroom: 35%\nknobs:\n  {UTILIZATION}: auto\n",
        card_gib=70.0,
    )
    assert study.trials[0].status == "ok"
    assert study.result.verdict == "baseline_unsafe"
    assert max(pool.needs(study.best_config).values()) <= study.hardware.usable_gib


def test_allocator_thrash_does_not_fit(tmp_path):
    space = make_space("grpo-7b", space="quick")
    pool, honest = SimulatedPool(space), SimulatedPool(space)

    def thrash(request):
        outcome = honest.run(request, None)
        if "update_actor" in outcome.steps[0] and honest.needs(request.config)["update_actor"] > 45:
            outcome.steps[0]["update_actor"].retries = 9
        return outcome

    pool.fault = thrash
    study = search(tmp_path, space, pool)
    assert "thrash" in study.trials[1].cause
    assert study.trials[1].status == "oom"
    assert pool.needs(study.best_config)["update_actor"] <= 45


def test_a_setting_close_to_the_limit_gets_its_trial_once_the_model_is_corrected(tmp_path):
    space = f"knobs:\n  {SHARE}: 0\n  {LIMIT}: [4096, 16384]\n"
    job = make_space("grpo-7b").job.with_values({SHARE: 0.0, LIMIT: 16384})
    need = SimulatedPool(make_space("grpo-7b"), hunger=1.0).needs(job)["update_actor"]
    study, _ = run(tmp_path, space=space, hunger=1.0, card_gib=need / 0.99 / 0.95)
    assert study.result.knobs[LIMIT] == 16384


def test_a_hopeless_setting_is_pruned_and_an_exhausted_space_ends_the_search(tmp_path):
    offload = KEYS["update_actor", "activation_offload"]
    study, _ = run(tmp_path, space=f"knobs:\n  {offload}: auto\n", trials=9)
    assert [trial.status for trial in study.trials] == ["ok", "pruned"]
    assert study.result.verdict == "keep"


def test_trials_gives_exactly_that_many_different_configs(tmp_path):
    study, _ = run(tmp_path, trials=9)
    assert len({tuple(trial.knobs.items()) for trial in study.trials}) == len(study.trials) == 9


def test_the_budget_covers_the_checks_and_shortens_the_finals(tmp_path):
    study, pool = run(tmp_path, space="extends: quick\nrounds: 9\n", trials=99, budget=330)
    assert pool.now <= 330
    assert study.result.verdict == "faster"
    assert all(2 <= len(final.repeats) < 9 for final in study.finals)


def slowed(folder, kind, seconds, budget, answer=None):
    """A search in which each request of this kind, but for the baseline's trial, takes longer."""
    space = make_space("grpo-7b", space="quick")
    pool = SimulatedPool(space)

    def fault(request):
        if request.kind != kind or len(pool.requests) == 1:
            return None
        pool.now += seconds
        return answer

    pool.fault = fault
    return search(folder, space, pool, budget=budget), pool


def test_the_budget_cuts_a_trial_that_runs_long(tmp_path):
    study, pool = slowed(tmp_path, "trial", 3600, budget=400)
    assert [trial.status for trial in study.trials] == ["ok", "interrupted"]
    assert (study.result.verdict, pool.now <= 400) == ("keep", True)


def test_the_budget_ends_finals_that_run_long(tmp_path):
    study, pool = slowed(tmp_path, "steps", 50, budget=500)
    assert [len(final.repeats) for final in study.finals] == [2, 2]
    assert (study.result.verdict, pool.now <= 500) == ("faster", True)


def test_no_second_check_starts_after_the_budget_and_the_search_resumes(tmp_path, caplog):
    study, _ = slowed(tmp_path, "check", 3600, budget=600, answer=OOM)
    assert (study.state, len(study.checks)) == ("interrupted", 1)
    assert "overrun" in caplog.text
    assert not (tmp_path / "best.yaml").exists()
    assert run(tmp_path)[0].state == "finished"


def test_trials_fills_up_with_mixes_of_measured_phases(tmp_path):
    space = f"knobs:\n  {LIMIT}: [8192, 16384]\n  {KEYS['ref', 'limit']}: [8192, 16384]\n"
    study, pool = run(tmp_path, space=space, trials=9)
    assert len({tuple(trial.knobs.values()) for trial in study.trials}) == len(study.trials) == 1 + 2 * 2
    assert sum(len(request.phases) for request in of_kind(pool, "trial")[1:]) == 2 + 2
    assert any(f"{LIMIT}=24000" in note and "outside the space" in note for note in study.method.notes)


def test_a_limit_that_holds_the_whole_pass_is_not_swapped_for_a_size_that_does(tmp_path):
    small = ("data.train_batch_size=4", "data.max_prompt_length=64", "data.max_response_length=8")
    small += ("actor.ppo_mini_batch_size=4", "critic.ppo_mini_batch_size=4")
    keys = [KEYS[phase, kind] for phase in ("update_critic", "values") for kind in ("dynamic", "size")]
    knobs = ", ".join(f"{key}: auto" for key in keys)
    study, _ = run(tmp_path, "ppo-1.5b", *small, space=f"extends: quick\nknobs: {{{knobs}}}")
    assert not study.result.changed.keys() & keys


def test_noise_in_generation_does_not_choose_the_layout(tmp_path):
    offloaded = KEYS["actor", "optimizer_offload"]
    (tmp_path / "space.yaml").write_text(f"knobs:\n  {offloaded}: auto\n")
    space = make_space("grpo-7b", space=tmp_path / "space.yaml")
    honest = SimulatedPool(space)

    def lucky(request):
        outcome = honest.run(request, None)
        if request.kind == "trial" and request.config.value(offloaded):
            outcome.steps[0]["gen"].seconds *= 0.7
        return outcome

    study = search(tmp_path, space, SimulatedPool(space, fault=lucky), trials=2)
    assert study.trials[1].knobs[offloaded]
    assert study.trials[1].step_seconds < study.trials[0].step_seconds
    assert study.result.verdict == "keep"


def test_noise_in_generation_does_not_hide_a_gain_and_the_finals_keep_their_own_times(tmp_path):
    study, pool = run(tmp_path, trials=2, gen_noise=0.2)
    result, lengths = study.result, Lengths.typical(study.job)
    true_gain = pool.step_seconds(study.job, lengths) / pool.step_seconds(study.best_config, lengths)
    assert (result.verdict, result.pooled_generation) == ("faster", True)
    assert abs(result.gain - true_gain) <= result.spread
    assert result.gain == pytest.approx(result.best.throughput / result.baseline.throughput)
    assert len({repeat.phases["gen"].seconds for final in study.finals for repeat in final.repeats}) == 4


@pytest.mark.parametrize(("tuned", "won"), [([0.5, 0.1, 0.1], True), ([1.5, 0.8, 0.4], False)])
def test_one_slow_step_hides_a_small_gain_but_not_a_large_one(tuned, won):
    finals = [
        ConfirmationRecord(trial=number, repeats=[Repeat(seconds=each, phases={}) for each in seconds])
        for number, seconds in enumerate([tuned, [1.0, 1.0, 1.0]])
    ]
    assert Match(*finals, pooled=[]).won == won


def test_a_gain_from_a_larger_cache_is_not_pooled_away(tmp_path):
    space = f"knobs:\n  {UTILIZATION}: auto\n"
    study, _ = run(tmp_path, "grpo-7b", f"{UTILIZATION}=0.22", space=space)
    assert (study.result.verdict, study.result.pooled_generation) == ("faster", False)


def test_the_same_error_in_every_trial_stops_the_search_and_a_fixed_job_starts_anew(tmp_path):
    broken = Outcome(status="error", cause="KeyError: 'lm_head.weight'", failed_phase="start")
    study, _ = run(tmp_path, trials=20, fault=lambda request: broken)
    assert (study.state, len(study.trials)) == ("failed", 2)
    assert "lm_head.weight" in study.message
    assert run(tmp_path, trials=1)[0].state == "finished"


def crash_once(at, phase, status="error"):
    """In the first request that ``at`` picks."""
    left = [Outcome(status=status, cause="Rank 0 was killed by signal 9.", failed_phase=phase)]
    return lambda request: left.pop() if left and at(request) else None


@pytest.mark.parametrize(("kind", "status"), [("trial", "error"), ("trial", "timeout"), ("steps", "error")])
def test_one_crash_of_the_users_settings_does_not_cost_the_baseline(tmp_path, caplog, kind, status):
    job = make_space("grpo-7b").job
    fault = crash_once(lambda request: (request.kind, request.config) == (kind, job), "update_actor", status)
    study, _ = run(tmp_path, trials=3, fault=fault)
    assert (study.trials[0].status, study.result.verdict) == ("ok", "faster")
    assert "killed by signal 9" in caplog.text


@pytest.mark.parametrize("phase", ["start", "gen", "adv"])
def test_a_crash_rules_out_nothing_that_has_already_run(tmp_path, phase):
    (tmp_path / "unbroken").mkdir()
    space = f"knobs:\n  {LIMIT}: auto\n  {SHARE}: auto\n"
    unbroken, _ = run(tmp_path / "unbroken", space=space)
    study, pool = run(tmp_path, space=space, fault=crash_once(lambda request: request.headroom_gib, phase))
    assert (study.trials[1].status, study.trials[1].failed_phase) == ("error", phase)
    assert study.trials[2].knobs == study.trials[1].knobs
    assert study.result.verdict == "faster"
    found, usual = (pool.step_seconds(s.best_config, Lengths.typical(s.job)) for s in (study, unbroken))
    assert found == pytest.approx(usual, rel=0.01)


@pytest.mark.parametrize("kind", ["check", "steps"])
def test_one_crash_of_the_winner_does_not_cost_it_its_place(tmp_path, kind):
    space = f"knobs:\n  {SHARE}: [0.75, 1]\n"
    fault = crash_once(lambda request: request.kind == kind and request.config.value(SHARE) < 1, "start")
    study, _ = run(tmp_path, space=space, fault=fault)
    assert (study.result.verdict, study.result.changed) == ("faster", {SHARE: 0.75})


@pytest.mark.parametrize("order", [1, -1])
def test_a_crash_and_a_disturbance_are_each_forgiven_once(tmp_path, order):
    answers = [CRASH, OOM.model_copy(update={"disturbed": True})][::order]
    study, pool = run(tmp_path, trials=1, fault=lambda request: answers.pop() if answers else None)
    assert (len(of_kind(pool, "trial")), study.trials[0].status) == (3, "ok")


def test_a_config_that_crashes_twice_is_given_up_for_the_next_best(tmp_path):
    tuned = []

    def crash_the_first_proposal(request):
        tuned.extend([request.config] if request.headroom_gib else [])
        return request.config in tuned[:1] and CRASH

    study, _ = run(tmp_path, fault=crash_the_first_proposal)
    assert 1 <= sum(trial.status == "error" for trial in study.trials) <= 2
    assert study.result.verdict == "faster"


def test_a_winner_that_always_crashes_in_its_check_is_not_emitted(tmp_path):
    study, _ = run(tmp_path, trials=2, fault=lambda request: request.kind == "check" and CRASH)
    assert (study.state, (tmp_path / "best.yaml").exists()) == ("failed", False)


def test_a_disturbed_trial_is_repeated(tmp_path):
    answers = [OOM.model_copy(update={"disturbed": True})]
    study, pool = run(tmp_path, trials=1, fault=lambda request: answers.pop() if answers else None)
    assert pool.kinds()[:2] == ["trial", "trial"]
    assert [trial.status for trial in study.trials] == ["ok"]


def test_a_restart_is_not_taken_to_be_free_when_the_first_trial_found_the_workers_warm():
    space = make_space("grpo-7b")
    ran = {"status": "ok", "step_seconds": 9.0, "phases": {"gen": PhaseResult(seconds=9.0)}}
    first = TrialRecord(number=0, knobs=space.own, seconds=5, start_seconds=0.002, **ran)
    second = TrialRecord(number=1, knobs=space.own | {UTILIZATION: 0.3}, seconds=85, start_seconds=80, **ran)
    assert Durations(space, [first]).start == Durations(space, []).start
    assert (Durations(space, [first, second]).start, Durations(space, [first, second]).rebuild) == (80, 80)


def test_durations():
    assert [parse_duration(text) for text in ("90", "90s", "20m", "1h30m", "1.5 min")] == [
        90,
        90,
        1200,
        5400,
        90,
    ]
    for text in ("soon", "0", "-5m", "5d", "1.2.3", ""):
        with pytest.raises(InputError, match="--budget"):
            parse_duration(text)


def test_stopping_by_the_times_leaves_a_false_gain_as_rare_as_fixed_rounds_do():
    noise, won = random.Random(0), 0
    for _ in range(2000):
        finals = [ConfirmationRecord(trial=number) for number in (1, 0)]
        for rounds in range(1, 6):
            for record in finals:
                seconds = noise.lognormvariate(0, 0.04)
                record.repeats.append(Repeat(seconds=seconds, phases={"gen": PhaseResult(seconds=seconds)}))
            match = rounds > 1 and Match(*finals, pooled=[], open_ended=True)
            if match and (match.clear or (rounds > 2 and match.precise)):
                break
        won += match.won
    assert won / 2000 < 0.03


def test_a_random_trial_is_expected_to_wait_only_for_what_the_space_can_change(tmp_path):
    (tmp_path / "passes.yaml").write_text(f"knobs:\n  {KEYS['update_actor', 'limit']}: auto\n")
    vllm, sglang, passes = (
        Durations(space, [])
        for space in (
            make_space("grpo-7b"),
            make_space("grpo-7b", "rollout.name=sglang"),
            make_space("grpo-7b", space=tmp_path / "passes.yaml"),
        )
    )
    assert 0 == passes.any_switch < vllm.any_switch == vllm.rebuild < sglang.any_switch == sglang.start


def test_a_change_of_tensor_parallelism_is_priced_with_the_sequences_that_suit_it():
    folder = PUBLISHED / "grpo-8b-long"
    study = load_study(folder)
    priors = Priors(stored_space(study), load_lengths(folder, study), study.hardware)
    parallel, sequences = KEYS["gen", "tensor_model_parallel_size"], KEYS["gen", "max_num_seqs"]
    chosen = study.result.knobs
    no_wider = [trial for trial in study.trials if trial.knobs[parallel] <= chosen[parallel]]
    optimizer = Optimizer(Models(priors, no_wider, []))
    wider = chosen | {parallel: 2 * chosen[parallel]}
    both = wider | {sequences: 2 * chosen[sequences]}
    assert optimizer.score(both) < optimizer.score(chosen) < optimizer.score(wider)
    assert optimizer.best(chosen)[parallel] == both[parallel]
    # The study also timed the wider engine, which was slower than its estimate.
    assert Optimizer(Models(priors, study.trials, [])).best(chosen)[parallel] == chosen[parallel]


def test_a_resumed_search_shows_its_best_trial_from_the_start(tmp_path, monkeypatch):
    study, _ = run(tmp_path, trials=2)
    shown, begin = [], Progress.begin
    monkeypatch.setattr(
        Progress, "begin", lambda self, *a, **k: (shown.append(self.best), begin(self, *a, **k))
    )
    run(tmp_path, trials=3)
    assert shown[0].startswith(f"trial {study.best_trial.number}, ")
