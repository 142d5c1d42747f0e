"""Real workers on a step that is too long to run whole, with real and with emulated ranks."""

import re
import sys

import pytest

from tests.support.engines import case, interpreter
from tests.support.faults import make_job
from tests.support.models import make_model
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths, Rehearsal
from tuner.estimate.time.rates import Links
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import TrialRequest

pytestmark = pytest.mark.slow

#: A worker that logs its engine's steps, and times each probe once.
WORKER = """
from trainer.rollout.hf import TransformersEngine as Engine
from trainer.runtime.process import run_rank
from tuner.estimate.time import probes
from tuner.trials import engine_timer, worker
probes.DECODE_STEPS = probes.LONG_DECODE_STEPS = 8
engine_timer.MOST_REPEATS = 1
advance = Engine._advance
Engine._advance = lambda *arguments: print("<step>") or advance(*arguments)
run_rank(worker.main)
"""
LONG = [
    *(
        "algorithm.adv_estimator=grpo",
        "algorithm.use_kl_in_reward=false",
        "rollout.n=4",
        "rollout.max_num_seqs=2",
    ),
    *("data.max_response_length=128", "actor.ppo_max_token_len_per_gpu=152"),
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("job"))


class Workers:
    def __init__(self, pool, config, folder, emulate):
        self.pool, self.config, self.log = pool, config, folder / "log"
        self.rehearsal = Rehearsal(emulate=emulate, lengths=Lengths.typical(config))

    def run(self, kind, on_phase=None, **fields):
        """The outcome, and the steps that all engines took for it."""
        self.log.unlink(missing_ok=True)
        request = TrialRequest(**{"kind": kind, "config": self.config, "rehearsal": self.rehearsal} | fields)
        outcome = self.pool.run(request, self.log, on_phase=on_phase)
        assert outcome.status == "ok", outcome.cause
        return outcome, self.log.read_text().count("<step>")


@pytest.fixture(scope="module")
def emulated(job, tmp_path_factory):
    with WorkerPool([sys.executable, "-c", WORKER]) as pool:
        yield Workers(pool, load_job(job, LONG, gpus=2).config, tmp_path_factory.mktemp("emulated"), True)


def test_a_trial_times_the_engine_briefly_and_only_once(emulated):
    seen = []
    (first, probed), (second, again) = (emulated.run("trial", seen.append) for _ in range(2))
    _, whole = emulated.run("steps")
    assert again < probed < whole / 3
    generation = first.steps[0]["gen"].generation
    assert (generation.basis, generation.sequences) == ("modelled", 16)
    assert generation.speed == second.steps[0]["gen"].generation.speed
    assert 0 < generation.seconds < first.steps[0]["gen"].seconds
    assert {"start", "gen"} <= set(seen)


def test_a_part_of_a_step_is_scaled_to_the_whole(emulated):
    (part, probed), (whole, steps) = emulated.run("steps", part=0.1), emulated.run("steps")
    update, whole_update = part.steps[0]["update_actor"], whole.steps[0]["update_actor"]
    assert (probed < steps / 3, update.share < 0.5, whole_update.share) == (True, True, 1)
    assert update.communication.seconds == pytest.approx(whole_update.communication.seconds, rel=0.01)
    assert part.step_seconds == [pytest.approx(sum(phase.seconds for phase in part.steps[0].values()))]


def test_emulation_adds_the_projected_communication_and_the_other_ranks_host_memory(emulated):
    fast, slow = (
        emulated.run("trial", phases=("update_actor",), links=Links(node=speed))[0].steps[0]["update_actor"]
        for speed in (450, 1e-6)
    )
    assert slow.communication.basis == "projected"
    assert slow.seconds > slow.communication.exposed_seconds > 100 > 1 > fast.communication.seconds
    assert fast.node_host_gib == 2 * fast.host_gib


def test_real_ranks_measure_communication_and_limit_the_first_rollout(job, tmp_path):
    with WorkerPool([sys.executable, "-c", WORKER]) as pool:
        workers = Workers(pool, load_job(job, LONG, gpus=2).config, tmp_path, False)
        cut, _ = workers.run("lengths", rehearsal=Rehearsal(), rollout_seconds=0.001)
        assert cut.lengths.responses == (128,) * 32
        assert re.fullmatch(r"To stay within 0.001 s, about 100% .* count at the limit\.", cut.lengths_note)
        real, _ = workers.run("lengths", rehearsal=Rehearsal(), rollout_seconds=1e6)
        assert (min(real.lengths.responses) < 128, real.lengths_note) == (True, "")

        phases = workers.run("trial")[0].steps[0]
    update = phases["update_actor"]
    assert update.communication.basis == "measured"
    assert 0 < update.communication.exposed_seconds < update.seconds
    assert (phases["gen"].generation.basis, update.node_host_gib) == ("modelled", update.host_gib)


@pytest.mark.parametrize("setup", [case("vllm", device) for device in ("cpu", "cuda")])
def test_vllm_is_timed_and_checked_without_generating_the_step(setup, job, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    model = make_model(tmp_path / "model", vocab_size=512, hidden_size=256, head_dim=64)
    engine = ["rollout.name=vllm", "rollout.tensor_model_parallel_size=2", "rollout.decode_burst=4"]
    engine += ["rollout.gpu_memory_utilization=0.2", "rollout.max_num_batched_tokens=256"]
    engine += [f"+rollout.engine_kwargs.vllm.kv_cache_memory_bytes={1 << 24}"]
    config = load_job(job, [*LONG, *engine], model=str(model), gpus=4, device=setup.device).config
    with WorkerPool([interpreter(setup), "-c", WORKER, "vllm"]) as pool:
        workers = Workers(pool, config, tmp_path, True)
        unsplit = config.with_values({"actor_rollout_ref.rollout.tensor_model_parallel_size": 1})
        alone = workers.run("trial", config=unsplit)[0].steps[0]["gen"]
        ranks = pool.launcher._node._active
        timed, checked = (workers.run(kind)[0].steps[0]["gen"] for kind in ("trial", "check"))
        assert pool.launcher._node._active is ranks  # the same workers have built the other engine
    assert timed.generation.cache_tokens == pytest.approx(2 * alone.generation.cache_tokens, rel=0.05)
    assert timed.generation.cache_tokens > config.max_sequence_length
    assert (timed.generation.basis, timed.communication.basis) == ("modelled", "projected")
    assert 0 < timed.communication.seconds < timed.seconds
    assert (checked.share, checked.need_gib > 0) == (0, True)
