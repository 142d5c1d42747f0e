"""What cannot be measured without a GPU: residency, the engine, the host, corrections and advice."""

import pytest

from trainer.config.load import load_job
from trainer.config.roles import phases, roles
from trainer.config.rules import problems
from trainer.pretrained.model_config import load_shape
from trainer.units import GIB
from tuner.estimate.advice import cheapest_fix
from tuner.estimate.memory.model import MemoryModel

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
FSDP = f"{ACTOR}.fsdp_config"
LIMIT, SHARE = f"{ACTOR}.ppo_max_token_len_per_gpu", f"{ROLLOUT}.gpu_memory_utilization"
ACTOR_SHARD = 4 * 7_615_616_512 / 8 / GIB  # Qwen2-7B's published parameter count, in fp32 over 8 GPUs


def job(*overrides, model="qwen2-7b", gpus=8, gpu=79.0, device=None):
    config = load_job(None, overrides, model=model, gpus=gpus, device=device).config
    return MemoryModel({name: load_shape(role.model) for name, role in roles(config).items()}, gpu), config


def needs(model, config):
    return {name: phase.need_gib for name, phase in model.phases(config).items()}


def savings(changes, *overrides):
    model, config = job(*overrides)
    after = needs(model, config.with_values(changes))
    return {name: need - after[name] for name, need in needs(model, config).items()}


def only(gib, absent, config):
    return pytest.approx({name: 0 if name in absent else gib for name in phases(config)}, abs=1e-6)


def test_offloaded_weights_leave_every_phase_but_their_own_and_those_that_fetch_them():
    offloaded, config = {f"{FSDP}.param_offload": True}, job()[1]
    own = {"update_weights", "old_log_prob", "update_actor"}
    assert savings(offloaded, "trainer.offload_prefetch=false") == only(ACTOR_SHARD, own, config)
    assert savings(offloaded) == only(ACTOR_SHARD, own | {"update_critic"}, config)


def test_the_logits_of_sglangs_graphs_stay_on_the_gpu_while_it_sleeps():
    fewer, engine = {f"{ROLLOUT}.max_num_seqs": 1024}, ("rollout.name=sglang", "rollout.max_num_seqs=2048")
    logits = 1024 * 152_064  # Qwen2-7B's vocabulary
    assert savings(fewer, *engine)["update_actor"] == pytest.approx(6 * logits / GIB)
    assert savings(fewer, *engine, "rollout.enforce_eager=true")["update_actor"] == 0


def test_a_model_that_runs_next_is_not_offloaded_in_between():
    grpo = (
        "algorithm.adv_estimator=grpo",
        "algorithm.use_kl_in_reward=false",
        "trainer.offload_prefetch=false",
    )
    saved = savings({f"{FSDP}.param_offload": True}, *grpo)
    assert [name for name, gib in saved.items() if gib > 1e-6] == ["gen"]


def test_offloaded_optimizer_state_is_back_for_its_update_alone():
    assert savings({f"{FSDP}.optimizer_offload": True}) == only(2 * ACTOR_SHARD, {"update_actor"}, job()[1])


def test_the_offload_policy_takes_the_gradients_only_if_they_add_up_on_the_host():
    policy = {f"{FSDP}.offload_policy": True}
    assert savings(policy)["update_actor"] == pytest.approx(3 * ACTOR_SHARD)
    policy[f"{FSDP}.accumulate_on_host"] = True
    assert savings(policy)["update_actor"] == pytest.approx(4 * ACTOR_SHARD)
    assert savings(policy, f"{FSDP}.fsdp_size=4")["update_actor"] == pytest.approx(2 * 3 * ACTOR_SHARD)


def test_offloaded_activations_move_to_the_host_in_powers_of_two():
    model, config = job(f"{LIMIT}=12288")
    offloaded = config.with_values({f"{MODEL}.enable_activation_offload": True})
    layer_input = 12288 * 3584 * 2 / GIB  # 84 MiB
    assert needs(model, config)["update_actor"] - needs(model, offloaded)["update_actor"] > 20 * layer_input
    assert model.host_gib(offloaded) - model.host_gib(config) == pytest.approx(8 * 27 * 128 / 1024)


def test_offload_pins_exact_sizes_and_the_offload_policy_rounds_up():
    model, config = job()

    def more(*keys):
        return model.host_gib(config.with_values({f"{FSDP}.{key}": True for key in keys})) - model.host_gib(
            config
        )

    assert more("param_offload", "optimizer_offload") == pytest.approx(8 * 3 * ACTOR_SHARD)
    assert 8 * 4.5 * ACTOR_SHARD < more("offload_policy") < 8 * 6 * ACTOR_SHARD


def test_a_limit_beyond_what_the_pass_holds_changes_nothing():
    model, config = job("data.train_batch_size=32")  # four sequences a rank
    need = [needs(model, config.with_values({LIMIT: limit}))["update_actor"] for limit in (8192, 10**9)]
    assert need[0] == need[1]


def test_the_engine_takes_its_share_and_gives_what_is_left_to_the_cache():
    model, config = job()
    larger, token = config.with_values({SHARE: 0.6}), 2 * 2 * 28 * 4 * 128
    assert needs(model, larger)["gen"] - needs(model, config)["gen"] == pytest.approx(7.9)
    assert model.kv_tokens(larger) - model.kv_tokens(config) == pytest.approx(7.9 * GIB / token, abs=1)
    split = config.with_values({f"{ROLLOUT}.tensor_model_parallel_size": 2})
    assert model.kv_tokens(split) > 2 * model.kv_tokens(config)


def test_a_share_that_cannot_hold_the_weights_is_named():
    model, config = job(f"{SHARE}=0.15")
    assert f"{SHARE}=0.15" in model.engine_problem(config)
    assert model.kv_tokens(config) == 0
    assert model.engine_problem(config.with_values({f"{ROLLOUT}.tensor_model_parallel_size": 2})) is None
    assert model.engine_problem(config.with_values({f"{ROLLOUT}.name": "hf"})) is None


def test_on_cpu_offload_saves_nothing():
    model, config = job(model="smollm2-135m", gpus=2, device="cpu")
    before, after = needs(model, config), needs(model, config.with_values({f"{FSDP}.param_offload": True}))
    assert after["gen"] == pytest.approx(before["gen"])
    assert after["update_actor"] > before["update_actor"]
    assert model.host_gib(config) == 2 * max(before.values())


@pytest.mark.parametrize(
    ("overrides", "options", "keys"),
    [
        ((), {}, set()),
        ((f"{SHARE}=0.9",), {}, {SHARE}),
        ((f"{SHARE}=0.1",), {}, {SHARE}),
        ((f"{MODEL}.enable_gradient_checkpointing=false",), {}, {LIMIT}),
        (("actor.ppo_micro_batch_size_per_gpu=32", f"{MODEL}.gradient_checkpointing_share=0"), {}, None),
        ((), {"gpus": 4, "gpu": 40.0}, None),
        (("data.max_response_length=64000",), {"model": "qwen2.5-32b"}, None),
    ],
)
def test_the_fix_fits_and_has_nothing_to_spare(overrides, options, keys):
    model, config = job(*overrides, **options)
    usable = 0.95 * model.gpu_gib

    def fits(changes):
        changed = config.with_values(changes)
        runs = not problems(changed) and not model.engine_problem(changed)
        return runs and max(needs(model, changed).values()) <= usable

    fix = cheapest_fix(model, config, usable)
    assert fits(fix)
    assert set(fix) == keys if keys is not None else fix
    assert not any(fits({k: v for k, v in fix.items() if k != left_out}) for left_out in fix)
    assert not any(key.endswith("offload_policy") for key in fix)


def test_there_is_no_fix_for_a_gpu_or_a_host_that_is_too_small():
    assert cheapest_fix(*job(gpus=1, gpu=8.0), 7.6) is None
    model, config = job(gpus=4, gpu=40.0)
    assert cheapest_fix(model, config, 38.0, host_gib=32.0) is None


@pytest.mark.parametrize(
    "sampling", ["rollout.temperature=1", "rollout.temperature=0.7", "rollout.top_p=0.9"]
)
@pytest.mark.parametrize("batch", [64, 8192])
def test_more_sequences_at_once_never_lower_the_estimate_for_generation(sampling, batch):
    needs, caches = [], []
    for sequences in (16, 256, 1024, 2048):
        keys = [f"rollout.max_num_seqs={sequences}", f"data.train_batch_size={batch}", sampling]
        model, config = job(*keys)
        needs.append(round(model.phases(config)["gen"].need_gib, 6))
        caches.append(model.kv_tokens(config))
    assert needs == sorted(needs)
    assert caches == sorted(set(caches), reverse=True)
