"""What every engine must do, under every layout."""

import os
import subprocess
from dataclasses import replace
from functools import cache

import psutil
import pytest
import torch

from tests.support.engines import case, exclusive, interpreter
from tests.support.models import make_model, make_parquet
from tests.support.processes import ROOT, wait_until
from trainer.config.load import load_job

LIMITS = {"max_num_seqs": 6, "max_num_batched_tokens": 128, "gpu_memory_utilization": 0.2}


BURSTS = [case("vllm", device, 1, 8) for device in ("cpu", "cuda")]
STOCK = [case("vllm", device, 1, 1) for device in ("cpu", "cuda")]
SGLANG = [case("sglang", device) for device in ("cpu", "cuda")]
SINGLE = [case("hf", "cpu"), case("hf", "cuda"), case("vllm", "cuda"), *BURSTS, *STOCK, *SGLANG]
#: Ulysses 2 and rollout tensor parallelism 2
PAIRS = [case("vllm", "cpu", 2, 8), case("vllm", "cuda", 2), case("sglang", "cpu", 2)]
every_engine = pytest.mark.parametrize("setup", SINGLE + PAIRS)


def write_job(setup, folder):
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    model = make_model(folder / "model", initializer_range=0.04, **sizes)
    settings = {
        "data.train_files": make_parquet(folder / "rows.parquet"),
        "data.train_batch_size": 8,
        "data.max_prompt_length": 200,
        "data.max_response_length": 24,
        "actor.optim.lr": 0.003,
        "actor.ppo_max_token_len_per_gpu": 256,
        "actor.ulysses_sequence_parallel_size": setup.ranks,
        "critic.ulysses_sequence_parallel_size": setup.ranks,
        "rollout.name": setup.engine,
        "rollout.temperature": 0.7,
        "rollout.tensor_model_parallel_size": setup.ranks,
        **{f"rollout.{key}": value for key, value in LIMITS.items()},
    }
    if setup.ranks > 1 and setup.device == "cuda":  # ranks that share a GPU confuse vLLM's own sizing
        settings["+rollout.engine_kwargs.vllm.kv_cache_memory_bytes"] = 3 << 30
        settings["rollout.enforce_eager"] = True  # NCCL over sockets cannot be captured in a graph
    if setup.burst:
        settings["rollout.decode_burst"], settings["trainer.mixed_precision"] = setup.burst, "fp32"
        arguments = {"block_size": 32, "num_gpu_blocks_override": 10, "kv_cache_memory_bytes": 1 << 28}
        settings |= {f"+rollout.engine_kwargs.vllm.{name}": value for name, value in arguments.items()}
    overrides = [f"{key}={value}" for key, value in settings.items()]
    job = load_job(None, overrides, model=str(model), gpus=setup.ranks, device=setup.device)
    (folder / "job.json").write_text(job.config.model_dump_json())


def run_probe(setup, folder):
    python = interpreter(setup)
    write_job(setup, folder)
    ranks = []
    with (folder / "log").open("w") as log:
        for rank in range(setup.ranks):
            variables = {
                "RANK": rank,
                "WORLD_SIZE": setup.ranks,
                "LOCAL_RANK": rank if setup.device == "cpu" else 0,
                "TRAINER_STORE": folder / "store",
                "NCCL_HOSTID": f"rank{rank}",  # lets NCCL ranks share one GPU
                "NCCL_IB_DISABLE": 1,
                "VLLM_CPU_KVCACHE_SPACE": 1,
                "VLLM_CPU_OMP_THREADS_BIND": "nobind",
                "OMP_NUM_THREADS": 1,
                "PYTHONDONTWRITEBYTECODE": "",  # SGLang's processes would each compile all of it
            }
            command = [python, "-m", "tests.support.engine_probe", folder / "job.json", folder / "seen.pt"]
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            ranks.append(subprocess.Popen(command, env=environment, cwd=ROOT, stdout=log, stderr=log))
    try:
        wait_until(lambda: any(r.poll() for r in ranks) or all(r.poll() == 0 for r in ranks), 400)
    finally:
        for rank in ranks:
            rank.kill()
    if any(rank.wait() for rank in ranks):
        return (folder / "log").read_text()[-6000:]
    return torch.load(folder / "seen.pt", weights_only=False)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    @cache
    def once(setup):
        with exclusive(setup):
            return run_probe(setup, tmp_path_factory.mktemp(str(setup)))

    def seen(setup):
        result = once(setup)
        assert isinstance(result, dict), result
        return result

    return seen


@every_engine
def test_log_probs_agree_with_the_trainer_after_an_update_and_would_not_if_stale(probe, setup):
    seen = probe(setup)
    rounding = 0.05 if setup.device == "cuda" else 1e-4
    print({name: seen[name] for name in ("gap_at_start", "gap_after_update", "gap_when_stale")})
    assert seen["gap_at_start"] < rounding
    assert seen["gap_after_update"] < rounding
    assert seen["gap_when_stale"] > 0.4


@every_engine
def test_responses_have_the_lengths_asked_for(probe, setup):
    seen = probe(setup)
    assert seen["lengths"] == seen["wanted"]
    assert seen["nothing"] == []


@every_engine
def test_a_stop_token_ends_the_response_and_stays_in_it(probe, setup):
    seen = probe(setup)
    assert any(len(tokens) < limit for tokens, limit in zip(seen["stopped"], seen["wanted"], strict=True))
    for tokens, limit in zip(seen["stopped"], seen["wanted"], strict=True):
        assert all(token % 4 for token in tokens[:-1])
        assert tokens[-1] % 4 == 0 or len(tokens) == limit


@every_engine
def test_sampling_settings_are_applied(probe, setup):
    seen = probe(setup)
    greedy, greedy_again = seen["greedy"]

    def same_start(responses):
        # In bf16 two tokens can tie for the top, and the responses then part for good.
        return sum(ours[0] == theirs[0] for ours, theirs in zip(responses, greedy, strict=True))

    assert seen["sampled"] != seen["other_seed"]
    assert same_start(seen["sampled"]) < 4
    for responses in (greedy_again, seen["top_one"], seen["narrow_p"]):
        assert same_start(responses) >= 7 if setup.device == "cuda" else responses == greedy


@every_engine
def test_a_whole_step_trains_on_what_the_engine_sampled(probe, setup):
    metrics = probe(setup)["step"]
    assert metrics["training/rollout_probs_diff_mean"] < (5e-3 if setup.device == "cuda" else 1e-5)
    assert metrics["training/rollout_probs_diff_mean"] <= metrics["training/rollout_log_probs_diff_mean"]
    assert metrics["training/rollout_log_probs_diff_mean"] < (0.05 if setup.device == "cuda" else 1e-4)
    assert metrics["actor/grad_norm"] > 0 and metrics["critic/grad_norm"] > 0


@pytest.mark.parametrize("setup", [case("vllm", "cpu", 1, 8), case("vllm", "cuda")])
def test_vllm_is_built_with_the_limits(probe, setup):
    assert probe(setup)["limits"] == LIMITS


@pytest.mark.parametrize("setup", [case("vllm", "cpu", 1, 8), case("vllm", "cuda")])
def test_vllm_does_not_go_on_without_a_weight(probe, setup):
    assert "no value for model.norm.weight" in probe(setup)["missed_weight"]


@pytest.mark.parametrize("setup", [*BURSTS, *STOCK, case("vllm", "cuda"), *PAIRS[:2]])
def test_vllm_is_replaced_in_its_process_and_leaves_nothing_behind(probe, setup):
    seen = probe(setup)["replaced"]
    (first, used_gib), (second, used_later_gib) = seen["engines"]
    assert (first, second, seen["first_is_gone"]) == ((4, 1), (LIMITS["max_num_seqs"], setup.ranks), True)
    assert seen["gap"] < (0.05 if setup.device == "cuda" else 1e-4)
    if setup.device == "cuda" and setup.ranks == 1:
        assert used_later_gib - used_gib < 0.05


@pytest.mark.parametrize("setup", [*BURSTS, case("vllm", "cpu", 2, 8)])
def test_bursts_give_stock_vllm_s_tokens_and_log_probs_in_fewer_calls(probe, setup):
    ours, stock = (probe(each)["crowded"] for each in (setup, replace(setup, ranks=1, burst=1)))
    assert ours["preemptions"] > 0 and stock["preemptions"] > 0
    assert ours["calls"] < stock["calls"] / 2
    assert ours["tokens"] == stock["tokens"]
    for got, expected in zip(ours["log_probs"], stock["log_probs"], strict=True):
        assert got == pytest.approx(expected, abs=1e-3 if setup.device == "cuda" else 1e-4)


@pytest.mark.parametrize("setup", BURSTS + STOCK)
def test_a_crowded_engine_ends_responses_at_stop_tokens_and_at_the_model_s_length(probe, setup):
    seen = probe(setup)["crowded"]
    half = len(seen["tokens"]) // 2
    whole, stopped = seen["tokens"][:half], seen["tokens"][half:]
    assert [len(tokens) for tokens in whole] == [24] * half  # the first two have the longest prompts allowed
    for tokens, cut, stop in zip(whole, stopped, seen["stops"], strict=True):
        assert cut == tokens[: tokens.index(stop) + 1]
    assert len({len(tokens) % 8 for tokens in stopped}) > 2  # so some stop in the middle of a burst


@pytest.mark.parametrize("setup", [*BURSTS, case("vllm", "cuda")])
def test_a_group_s_prompt_is_prefilled_once(probe, setup):
    assert 100 <= probe(setup)["tokens_for_four_equal_prompts_of_100"] <= 100 + 3 * 4


@pytest.mark.parametrize("setup", [*SGLANG, case("sglang", "cpu", 2)])
def test_sglang_s_processes_are_measured_listen_on_loopback_and_end_with_the_rank(probe, setup):
    seen = probe(setup)
    assert len(seen["resident"]) == 3  # the rank, its scheduler and the server
    assert seen["measured_resident"] == pytest.approx(sum(seen["resident"]), rel=0.05)
    assert seen["listening"] == {"127.0.0.1"}

    def running():
        alive = psutil.process_iter(["pid", "create_time", "status"])
        ours = [each.info for each in alive if seen["children"].get(each.pid) == each.info["create_time"]]
        return [each for each in ours if each["status"] != psutil.STATUS_ZOMBIE]

    wait_until(lambda: not running(), 30)


@pytest.mark.parametrize("setup", SGLANG)
def test_an_allocation_that_fails_in_sglang_s_scheduler_is_the_rank_s_oom(probe, setup):
    kind, message = probe(setup)["exhausted"]
    assert kind == ("oom" if setup.device == "cuda" else "host_oom"), message


@pytest.mark.parametrize("setup", SGLANG)
def test_sglang_reports_its_cache_and_keeps_to_max_num_seqs(probe, setup):
    activity = probe(setup)["activity"]
    assert 0 < activity.peak_cached_tokens <= activity.cache_tokens
    assert 0 < max(sample.running for sample in activity.samples) <= LIMITS["max_num_seqs"]


@pytest.mark.parametrize("setup", [case("vllm", "cuda"), case("sglang", "cuda")])
def test_sleep_gives_the_engine_s_share_of_the_gpu_back(probe, setup):
    share = LIMITS["gpu_memory_utilization"] * torch.cuda.get_device_properties(0).total_memory / 2**30
    assert 0.6 * share < probe(setup)["freed_gib"] < 1.1 * share


@pytest.mark.parametrize("setup", [case("vllm", "cpu", 2, 8), case("vllm", "cuda", 2)])
def test_the_collectives_of_a_tensor_parallel_engine_are_timed(probe, setup):
    metrics = probe(setup)["step"]
    assert metrics["communication/share/gen"] > 0
    assert metrics["communication/hidden/gen"] == 0


@pytest.mark.parametrize("setup", PAIRS)
def test_two_ranks_agree_with_one(probe, setup):
    one, two = probe(replace(setup, ranks=1)), probe(setup)
    rounding = 0.03 if setup.device == "cuda" else 1e-4
    for role in ("actor", "critic"):
        # After one step, Adam's first moment is the clipped gradient times a constant.
        names = [name for name in one["moments"] if name.startswith(role)]
        expected, got = (
            torch.cat([seen["moments"][name].flatten() for name in names]) for seen in (one, two)
        )
        print(role, "gradient error", float((got - expected).norm() / expected.norm()))
        assert (got - expected).norm() < rounding * expected.norm()
        norm = f"{role}/grad_norm"
        assert two["fixed_update"][norm] == pytest.approx(one["fixed_update"][norm], rel=rounding)
