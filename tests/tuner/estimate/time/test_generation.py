"""The model of the scheduler, and fitting an engine's speed to probes."""

from unittest import mock

import numpy as np
import pytest

from tests.support.jobs import own_job
from trainer.config.rehearsal import LogNormal
from tuner.estimate.time.engine import fitted_speed, schedule_seconds
from tuner.estimate.time.probes import Probes, fullest_probes
from tuner.estimate.time.results import EngineSpeed
from tuner.estimate.time.sampling import sampled_replay
from tuner.estimate.time.scheduler import RequestSize, SchedulerLimits, replay

LONGEST = 1024 + 8192
#: An 8B model on an H100, whose step is flat until its products take longer than reading the weights.
SPEED = EngineSpeed(
    sequences=(1, 96, 200, 1024),
    steps=(0.0065, 0.0075, 0.0095, 0.036),
    context=5e-8,
    prefill=2.6e-5,
    request=2e-4,
    admission=0.01,
)


def limits(cache=None, sequences=256, burst=16, shares=True, tokens=8192):
    return SchedulerLimits(True, sequences, tokens, cache, burst, shares)


def batch(prompts, n=8):
    asked = LogNormal(median=400).draw(prompts, 1024, "prompts")
    answered = LogNormal(median=2800).draw(prompts * n, 8192, "responses")
    return [RequestSize(at // n, asked[at // n], length) for at, length in enumerate(answered)]


def probe_seconds(probes, settings):
    """What the timed probes take. The prompts of the last two come from the cache, and are only hashed."""
    schedules, cached = probes.schedules(settings), SPEED.model_copy(update={"prefill": 5e-7})
    return np.array([*map(schedule_seconds, schedules, [SPEED] * len(probes.fresh) + [cached] * 2)])


def test_a_burst_runs_to_its_end_because_no_stop_is_foreseen():
    assert replay([RequestSize(0, 10, 33)], limits()).steps.sum() == 48
    assert replay([RequestSize(0, 10, 33)], limits(burst=1)).steps.sum() == 33


def test_requests_start_in_order_and_not_by_their_lengths():
    short, long = [RequestSize(at, 10, 16) for at in range(4)], RequestSize(9, 10, 160)
    assert replay([long, *short], limits(sequences=2)).steps.sum() == 160
    assert replay([*short, long], limits(sequences=2)).steps.sum() == 192


def test_a_shared_prompt_is_computed_and_cached_once():
    group = [RequestSize(0, 1025, 16)] * 8
    shared, apart = replay(group, limits()), replay(group, limits(shares=False))
    assert (shared.prefill.sum(), apart.prefill.sum()) == (1024 + 8, 8 * 1025)
    assert shared.cached.max() < 1500 < 8 * 1025 < apart.cached.max()


def test_a_long_prompt_is_prefilled_in_single_steps():
    schedule = replay([RequestSize(0, 1000, 1)], limits(tokens=256))
    assert (schedule.steps.tolist(), schedule.prefill.sum()) == ([1, 1, 1, 16], 1000)


@pytest.mark.parametrize("burst", [1, 16])
def test_a_smaller_cache_preempts_and_takes_longer_but_generates_every_token(burst):
    requests = batch(16)
    schedules = [replay(requests, limits(cache, burst=burst)) for cache in (None, 150_000, 40_000, LONGEST)]
    seconds = [schedule_seconds(schedule, SPEED) for schedule in schedules]
    assert seconds == sorted(set(seconds))
    assert [bool(schedule.preemptions) for schedule in schedules] == [False, True, True, True]
    wanted = sum(request.response for request in requests)
    for schedule in schedules:
        assert wanted <= schedule.steps @ schedule.running < wanted + burst * len(requests)


@pytest.mark.parametrize(
    "settings", [limits(10**6), limits(10**6, 1024), limits(300_000, 1024), limits(60_000)]
)
def test_a_sample_of_a_large_engine_takes_about_as_long_as_all_of_it(settings):
    requests = batch(256)
    with mock.patch("tuner.estimate.time.sampling.replay", wraps=replay) as replayed:
        whole, sample = replay(requests, settings), sampled_replay(requests, settings, 256)
    assert sum(len(call.args[0]) for call in replayed.call_args_list) <= len(requests) / 4
    assert schedule_seconds(sample, SPEED) == pytest.approx(schedule_seconds(whole, SPEED), rel=0.08)


@pytest.mark.parametrize("settings", [limits(160_000), limits(10**6, 512), limits(20_000, burst=1)])
@pytest.mark.parametrize("seed", range(3))
def test_seconds_of_noisy_probes_predict_minutes_of_generation(settings, seed):
    schedule, noise = replay(batch(64), settings), np.random.default_rng(seed)
    probes = Probes.of(schedule, settings, LONGEST)
    replayed = probes.schedules(settings)
    assert not any(each.preemptions for each in replayed)
    seconds = probe_seconds(probes, settings)
    assert sum(seconds) < 15 < 200 < schedule_seconds(schedule, SPEED)
    # A busy host adds up to 50 ms to each.
    fitted = fitted_speed(probes, settings, seconds + noise.uniform(0, 0.05, len(seconds)))
    assert schedule_seconds(schedule, fitted) == pytest.approx(schedule_seconds(schedule, SPEED), rel=0.05)


def test_a_kernel_that_reads_a_small_cache_slowly_does_not_mislead_the_model():
    """As on an H200, where a token took 22 ns in a cache of 60,000 and about 17 in one of 300,000."""

    def slower(schedule):
        return 5e-4 * schedule.steps @ np.minimum(1, schedule.context / schedule.steps / 60_000)

    settings = limits(450_000, burst=64)
    schedule = replay(batch(32), settings)
    probes = Probes.of(schedule, settings, LONGEST)
    seconds = probe_seconds(probes, settings) + [slower(each) for each in probes.schedules(settings)]
    modelled = schedule_seconds(schedule, fitted_speed(probes, settings, seconds))
    assert modelled == pytest.approx(schedule_seconds(schedule, SPEED) + slower(schedule), rel=0.02)


def test_no_fitted_cost_is_negative_however_the_timings_fall():
    probes = Probes.of(replay(batch(4), limits()), limits(), LONGEST)
    seconds = np.random.default_rng(0).uniform(0.01, 1, len(probes.timed))
    fitted = fitted_speed(probes, limits(), seconds)
    assert list(fitted.steps) == sorted(fitted.steps)
    assert min(fitted.steps[0], fitted.context, fitted.prefill, fitted.request, fitted.admission) >= 0


@pytest.mark.parametrize(("sequences", "tokens"), [(1024, 2048), (2048, 4096), (2048, 2048)])
def test_without_bursts_the_fullest_probe_lasts_until_all_its_sequences_run(sequences, tokens):
    settings = limits(10**6, sequences, burst=1, tokens=tokens)
    assert replay(fullest_probes(sequences, settings, LONGEST)[0], settings).running.max() == sequences


def test_the_engines_own_arguments_set_its_limits():
    job = own_job("rollout.name=vllm", "+rollout.engine_kwargs.vllm.max_num_seqs=1000", device="cuda")
    assert SchedulerLimits.of(job.config, None).max_sequences == 1000


def test_the_fullest_probes_reach_every_limit_of_the_engine():
    settings = limits(160_000)
    wide, mixed = fullest_probes(1000, settings, LONGEST)
    assert replay(wide, settings).running.max() == 256
    assert replay(mixed, settings).prefill.max() == 8192
    assert max(request.prompt + request.response for request in mixed) == LONGEST
