"""Each phase's collectives: counted as torch ran them, the same under emulation, and timed on real ranks."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.layouts import A, fsdp, micro_batch, ulysses
from tests.support.models import make_model, make_parquet
from tests.support.recordings import run_ranks
from trainer.config.schema import Config
from trainer.parallel.collective_log import CollectiveLog
from trainer.parallel.traffic import Collective, Traffic

RANKS, LAYERS, MINI_BATCHES, MICRO_BATCHES = 4, 2, 2, 3  # micro-batches of one mini-batch
UNITS = 2 * LAYERS  # beside the root: FSDP2 gathers attention and the MLP apart
LAYOUTS = {
    "sharded": {},
    "kept and deferred": fsdp(reshard_after_forward=False, use_no_sync_for_gradient_accumulation=True),
    "other prefetch": fsdp(forward_prefetch=True, backward_prefetch=False),
    "ulysses": ulysses(2),
    "hybrid": fsdp(fsdp_size=2),
    "replicas": fsdp(fsdp_size=1),
}
GATHER = Collective("fsdp", "all_gather", 8)


def run(folder, name, ranks):
    prompts = RANKS * MINI_BATCHES * MICRO_BATCHES
    values = micro_batch(1) | {
        A + "model.path": str(folder / "model"),
        "data.train_files": [str(folder / "rows.parquet")],
        "data.train_batch_size": prompts,
        "data.max_prompt_length": 16,
        "data.max_response_length": 4,
        A + "actor.ppo_mini_batch_size": prompts // MINI_BATCHES,
        A + "actor.entropy_coeff": 0.01,  # so that no response is skipped
        A + "rollout.name": "hf",
        A + "rollout.max_num_seqs": 4,
        "algorithm.adv_estimator": "grpo",
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": RANKS,
    }
    jobs = {layout: [Config().with_values(values | changes)] for layout, changes in LAYOUTS.items()}
    printed = run_ranks("tests.support.communicating_rank", jobs, folder / name, ranks)
    assert (folder / name / "records.pt").exists(), printed
    return torch.load(folder / name / "records.pt", weights_only=False)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("communication")
    make_model(folder / "model", num_hidden_layers=LAYERS)
    make_parquet(folder / "rows.parquet", 24)
    return SimpleNamespace(real=run(folder, "real", RANKS), emulated=run(folder, "emulated", 1))


def calls(record, phase):
    traffic = record["costs"][phase].communication.traffic
    return {(c.kind, c.ranks, c.stride, c.overlaps, c.per): t.calls for t in traffic for c in [t.collective]}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_counted_bytes_are_those_that_torch_sent(runs, layout):
    record = runs.real[layout]
    assert record["by_torch"]["update_actor"]
    for phase, sent in record["by_torch"].items():
        counted = dict.fromkeys(sent, 0)
        for traffic in record["costs"][phase].communication.traffic:
            counted[traffic.collective.kind, traffic.collective.ranks] += traffic.bytes
        # Ulysses peers also add up a number or two for each token at the end of a pass.
        assert sum(counted.values()) == pytest.approx(sum(sent.values()), rel=0.01 * (layout == "ulysses"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_emulation_counts_what_real_ranks_send_and_times_nothing(runs, layout):
    real, emulated = runs.real[layout], runs.emulated[layout]
    for phase, cost in emulated["costs"].items():
        assert cost.communication.traffic == real["costs"][phase].communication.traffic, phase
        assert cost.communication.seconds is None
    name = "communication/sent_gib/update_actor"
    assert emulated["metrics"][name] == real["metrics"][name] > 0
    assert "communication/share/update_actor" not in emulated["metrics"]
    assert 0 < emulated["metrics"]["actor/grad_norm"] < 1e3
    assert (emulated["log_probs"] < -1).all()  # also those that a Ulysses peer would have computed


@pytest.mark.slow
def test_each_collective_says_what_hides_it_and_what_it_is_repeated_for(runs):
    every = MINI_BATCHES * MICRO_BATCHES
    assert calls(runs.real["sharded"], "update_actor") == {
        ("all_gather", 4, 1, None, "micro_batch"): every,
        ("all_gather", 4, 1, "forward", "micro_batch"): every * UNITS,
        ("all_gather", 4, 1, "backward", "micro_batch"): every * (UNITS - 1),  # the last unit stays
        ("reduce_scatter", 4, 1, "backward", "micro_batch"): every * UNITS,
        ("reduce_scatter", 4, 1, None, "micro_batch"): every,
    }
    assert calls(runs.real["kept and deferred"], "update_actor") == {
        ("all_gather", 4, 1, None, "mini_batch"): MINI_BATCHES,
        ("all_gather", 4, 1, "forward", "mini_batch"): MINI_BATCHES * UNITS,
        ("reduce_scatter", 4, 1, "backward", "mini_batch"): MINI_BATCHES * UNITS,
        ("reduce_scatter", 4, 1, None, "mini_batch"): MINI_BATCHES,
    }
    assert calls(runs.real["sharded"], "old_log_prob") == {
        ("all_gather", 4, 1, None, "mini_batch"): 1,
        ("all_gather", 4, 1, "forward", "micro_batch"): every * UNITS,
    }
    unfetched = calls(runs.real["other prefetch"], "update_actor")
    assert unfetched["all_gather", 4, 1, None, "micro_batch"] == every * UNITS
    hybrid = calls(runs.real["hybrid"], "update_actor")
    assert hybrid["all_reduce", 2, 2, "backward", "mini_batch"] == MINI_BATCHES * UNITS
    assert calls(runs.real["replicas"], "old_log_prob") == {}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_real_ranks_time_their_collectives_and_a_cpu_hides_none(runs, layout):
    record = runs.real[layout]
    for cost in record["costs"].values():
        assert (cost.communication.seconds > 0) == bool(cost.communication.traffic)
        assert cost.communication.seconds < cost.seconds
    assert 0 < record["metrics"]["communication/share/update_actor"] < 1
    assert record["metrics"]["communication/hidden/update_actor"] == pytest.approx(0, abs=1e-6)
    assert "communication/share/adv" not in record["metrics"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fsdp2_makes_compute_wait_only_where_the_log_sees_a_pause(runs, layout):
    waits = runs.real[layout]["waits"]
    # A backward pass ends with one more wait for its last reduce-scatter, which is over by then.
    assert waits.get(False, 0) <= MINI_BATCHES * MICRO_BATCHES < waits[True]


@pytest.mark.slow
def test_the_transformers_engine_reports_its_batches(runs):
    record = runs.real["sharded"]
    seen = [
        (each.running, each.waiting, each.cached_tokens) for each in record["costs"]["gen"].engine.samples
    ]
    assert seen == [(size, left, size * (16 + at)) for size, left in ((4, 2), (2, 0)) for at in range(4)]
    assert record["metrics"]["rollout/kv_cache_peak_tokens"] == 4 * 19
    assert record["metrics"]["rollout/preemptions"] == 0
    assert "rollout/kv_cache_peak_use" not in record["metrics"]


def test_a_collective_is_hidden_except_while_compute_is_paused(monkeypatch):
    """Two streams of a GPU, which passes its events only when the host waits for it."""
    times, passed = iter([0, 1, 5, 4, 6, 2, 4.5, 8, 9]), []

    class Event:
        def __init__(self, enable_timing):
            self.record = self.synchronize = lambda: None
            self.seconds = next(times)

        def query(self):
            return bool(passed)

        def elapsed_time(self, later):
            assert passed
            return 1000 * (later.seconds - self.seconds)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    log = CollectiveLog(torch.device("cuda"), timed=True)
    log.ran_since(log.now(), GATHER, 10)  # from 1 to 5
    with log.pause():  # from 4 to 6
        pass
    log.ran_since(log.now(), GATHER, 10)  # from 2 to 4.5, beside the first
    with log.blocking(GATHER, 10):  # from 8 to 9
        pass
    log.count(GATHER, 70, calls=7, seconds=0.5)
    passed.append(True)
    found = log.read()
    assert (found.seconds, found.hidden_seconds, found.traffic) == (5.5, 3, [Traffic(GATHER, 10, 100)])


@pytest.mark.gpu
def test_cuda_events_tell_a_hidden_collective_from_one_that_is_waited_for():
    log, side = CollectiveLog(torch.device("cuda"), timed=True), torch.cuda.Stream()

    def hidden_fraction(compute_cycles):
        log.restart()
        with torch.cuda.stream(side):
            start = log.now()
            torch.cuda._sleep(200_000_000)
            log.ran_since(start, GATHER, 1)
        torch.cuda._sleep(compute_cycles)
        with log.pause():
            torch.cuda.current_stream().wait_stream(side)
        torch.cuda.synchronize()
        return (found := log.read()).hidden_seconds / found.seconds

    fractions = [hidden_fraction(cycles) for cycles in (1, 1, 100_000_000, 400_000_000)]
    assert fractions[1:] == pytest.approx([0, 0.5, 1], abs=0.1)


def test_an_all_reduce_sends_twice_what_a_gather_does():
    assert Traffic(GATHER, 1, 800).sent_bytes == 700
    assert Traffic(Collective("engine", "all_reduce", 8), 1, 800).sent_bytes == 1400
