"""Each knob's effect on the estimated time, and the estimates against published measurements."""

import math
from pathlib import Path
from unittest import mock

import pytest

from benchmarks.replay.table import Table, cell, settings
from tests.support.layouts import A
from tests.support.stored_studies import PUBLISHED, parent_and_name, studies_in
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths
from trainer.pretrained.checks import checked_shapes
from trainer.specs.phases import BATCHING_KEYS
from tuner.estimate.time import generation
from tuner.estimate.time.engine import EngineWork
from tuner.estimate.time.model import TimeModel
from tuner.estimate.time.rates import LISTED_GPUS, Links, rates_of
from tuner.records import load_study

ROOT = Path(__file__).parents[4]
ACTOR, FSDP, ROLLOUT = A + "actor.", A + "actor.fsdp_config.", A + "rollout."


def job(name="ppo-7b", *overrides, links=None):
    config = load_job(ROOT / f"benchmarks/jobs/{name}.yaml", overrides, visible_gpus=8).config
    return TimeModel(
        checked_shapes(config), Lengths.typical(config), rates_of("cuda", "H100", links), 79
    ), config


@pytest.fixture(scope="module")
def on_pcie():
    return job("ppo-7b", "actor.ppo_max_token_len_per_gpu=8192", links=Links(node=8))


@pytest.mark.parametrize(
    ("phase", "changes", "part", "slower"),
    [
        ("update_actor", {A + "model.gradient_checkpointing_share": 0.5}, "compute", False),
        ("update_actor", {A + "model.use_remove_padding": False}, "compute", True),
        ("update_actor", {A + "model.enable_activation_offload": True}, "streaming", True),
        ("update_actor", {ACTOR + "ppo_max_token_len_per_gpu": 2048}, "memory", True),
        ("update_actor", {ACTOR + "entropy_from_logits_chunk_size": 512}, "memory", True),
        ("update_actor", {ACTOR + "ulysses_sequence_parallel_size": 2}, "communication", True),
        ("update_actor", {FSDP + "reshard_after_forward": False}, "communication", False),
        ("update_actor", {FSDP + "use_no_sync_for_gradient_accumulation": True}, "communication", False),
        ("update_actor", {FSDP + "optimizer_offload": True}, "offload", True),
        ("update_actor", {FSDP + "offload_policy": True}, "streaming", True),
        ("old_log_prob", {FSDP + "forward_prefetch": True}, "communication", False),
        ("old_log_prob", {FSDP + "fsdp_size": 2}, "communication", False),
        ("old_log_prob", {FSDP + "param_offload": True}, "offload", True),
        ("ref", {"trainer.offload_prefetch": False}, "offload", True),
        ("gen", {ROLLOUT + "gpu_memory_utilization": 0.22}, "memory", True),
        ("gen", {ROLLOUT + "max_num_seqs": 32}, "memory", True),
        ("gen", {ROLLOUT + "max_num_batched_tokens": 512}, "overhead", True),
        ("gen", {ROLLOUT + "decode_burst": 1}, "overhead", True),
        ("gen", {ROLLOUT + "tensor_model_parallel_size": 2}, "communication", True),
    ],
)
def test_a_knob_moves_its_part_of_the_time(on_pcie, phase, changes, part, slower):
    model, config = on_pcie
    before, after = (model.phase(each, phase).parts[part] for each in (config, config.with_values(changes)))
    assert after > before if slower else after < before


def test_a_small_model_waits_for_python_without_cuda_graphs():
    model, config = job("ppo-1.5b")
    eager = config.with_values({ROLLOUT + "enforce_eager": True})
    assert model.phase(eager, "gen").seconds > 1.5 * model.phase(config, "gen").seconds


@pytest.mark.parametrize("folder", studies_in(PUBLISHED), ids=parent_and_name)
def test_measured_passes_take_longer_than_at_peak_rates_but_not_twice_as_long(folder):
    study, lengths = load_study(folder), Lengths.model_validate_json((folder / "lengths.json").read_text())
    config, rates = study.best_config, rates_of("cuda", study.hardware.name)
    phases = TimeModel(checked_shapes(config), lengths, rates, study.hardware.card_gib).phases(config)
    for phase in phases.keys() - {"update_weights", "gen", "reward", "adv"}:
        measured = study.result.best.phases[phase].seconds
        assert phases[phase].limit[1] < phases[phase].seconds < measured < 2 * phases[phase].seconds


def test_the_estimate_follows_passes_whose_micro_batches_are_too_small_to_keep_the_gpu_busy():
    table = Table.model_validate_json((PUBLISHED / "replay.json").read_bytes())
    space, rates = table.space(), rates_of("cuda", table.hardware.name)
    model = TimeModel(space.ranges.shapes, Lengths.typical(table.job), rates, table.hardware.card_gib)
    ratios = [
        result.seconds / model.phase(space.config(space.own | setting), phase).seconds
        for phase in BATCHING_KEYS
        if phase in space.phases and space.owned(phase)
        for setting in settings(space, phase)
        if (result := table.results[cell(space, phase, space.own | setting)])
    ]
    assert len(ratios) > 40
    assert (round(min(ratios), 1), round(max(ratios), 1)) == (1.0, 2.3)


def test_each_phase_names_what_limits_it(on_pcie):
    model, config = job()
    assert model.phase(config, "update_actor").limit[0] == "compute"
    assert model.phase(config, "gen").limit[0] == "memory_bandwidth"
    assert on_pcie[0].phase(config, "update_actor").limit[0] == "communication"


def test_compute_hides_communication_only_as_far_as_it_lasts(on_pcie):
    model, config = job()
    fast, slow = (each.phase(config, "update_actor") for each in (model, on_pcie[0]))
    assert fast.communication.hidden_seconds > 0.9 * fast.communication.seconds
    waiting = model.phase(config.with_values({FSDP + "backward_prefetch": False}), "update_actor")
    assert waiting.communication.hidden_seconds < 0.8 * fast.communication.seconds
    assert slow.communication.hidden_seconds < slow.seconds - slow.communication.exposed_seconds
    assert slow.communication.exposed_seconds > slow.communication.seconds / 2


def test_the_network_counts_only_for_groups_that_leave_a_node():
    def seconds(network, *overrides):
        model, config = job("ppo-7b", "trainer.nnodes=2", *overrides, links=Links(network=network))
        return model.phase(config, "old_log_prob").communication.seconds

    assert seconds(1) > 10 * seconds(50)
    assert seconds(1, "actor.fsdp_config.fsdp_size=8") == seconds(50, "actor.fsdp_config.fsdp_size=8")


def test_what_cannot_hold_one_sequence_takes_forever(on_pcie):
    model, config = on_pcie
    starved = config.with_values(
        {ROLLOUT + "gpu_memory_utilization": 0.1, ACTOR + "ppo_max_token_len_per_gpu": 64}
    )
    assert model.phase(starved, "gen").seconds == model.phase(starved, "update_actor").seconds == math.inf


def test_rounds_of_dynamic_sampling_and_remaxs_greedy_round_are_generated_too():
    def sequences(*overrides):
        model, config = job("grpo-1.5b", *overrides)
        return model.generation(config).sequences

    assert sequences() == 128
    assert sequences("algorithm.adv_estimator=remax") == 128 + 16
    assert sequences("algorithm.filter_groups.enable=true", "algorithm.filter_groups.metric=score") == 2 * 128


def test_generation_waits_for_the_engine_with_the_longest_response():
    model, config = job()
    even = Lengths(prompts=(100,) * 1024, responses=(64,) * 1024)
    uneven = even.model_copy(update={"responses": (*even.responses[:517], 1024, *even.responses[518:])})
    short, long = (
        TimeModel(model.shapes, each, model.rates, 79).generation(config) for each in (even, uneven)
    )
    assert long.seconds > long.slowest_response_seconds > 8 * short.seconds


def test_a_starved_cache_shows_in_the_record():
    model, config = job("grpo-8b-long", "rollout.gpu_memory_utilization=0.3")
    record = model.generation(config)
    assert record.preemptions > 0
    assert record.seconds == record.unlimited_sequences_seconds > 1.5 * record.unlimited_cache_seconds
    assert (
        0.9 * record.cache_tokens
        < max(state.cached_tokens for state in record.timeline)
        <= record.cache_tokens
    )
    assert record.timeline[-1].seconds == pytest.approx(record.seconds, abs=0.01)


def test_a_trials_timings_and_cache_replace_the_estimates():
    model, config = job("grpo-8b-long")
    other = config.with_values({ROLLOUT + "tensor_model_parallel_size": 2})
    before, estimate = model.phase(other, "gen").seconds, model.generation(config)
    speed = generation_speed(model, config).scaled(2)
    model.observe(config, estimate.model_copy(update={"speed": speed}))
    assert model.phase(other, "gen").seconds == pytest.approx(2 * before)
    model.observe(config, estimate.model_copy(update={"speed": speed, "cache_tokens": 50_000}))
    assert (model.generation(config).cache_tokens, model.generation(config).basis) == (50_000, "modelled")


def generation_speed(model, config):
    return EngineWork(config, model.shapes["actor"], model.rates).speed()


def test_more_gpus_mean_no_more_requests_to_replay():
    def replayed(nodes):
        sizes = [f"data.train_batch_size={128 * nodes}", f"actor.ppo_mini_batch_size={32 * nodes}"]
        model, config = job("grpo-8b-long", f"trainer.nnodes={nodes}", *sizes)
        with mock.patch.object(generation, "sampled_replay", wraps=generation.sampled_replay) as replay:
            model.phases(config)
        return sum(len(call.args[0]) for call in replay.call_args_list)

    assert 0 < replayed(64) <= replayed(1)


def test_gpus_are_found_by_the_names_that_nvml_gives():
    assert all(rates_of("cuda", name).name == name for name in LISTED_GPUS)
    assert rates_of("cuda", "NVIDIA A100-SXM4-80GB").node_link == 300e9
    assert rates_of("cuda", "NVIDIA A100 80GB PCIe").node_link == 32e9
    assert not any(
        rates_of("cuda", name).known for name in ("Tesla T4", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", None)
    )
