"""The parts of the SGLang adapter that need no SGLang. The engine contract runs the whole of it."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from unittest.mock import Mock

import pytest
import torch

from tests.support.jobs import own_job, refusal
from trainer.errors import InputError, RunError
from trainer.pretrained.checks import checked_shapes
from trainer.rollout.settings import require_engine
from trainer.rollout.sglang_arguments import environment, static_fraction
from trainer.rollout.sglang_folder import EngineFolder
from trainer.rollout.sglang_server import SglangServer
from trainer.rollout.sglang_weights import load_all, receive_weights, send_weights
from trainer.telemetry.events import failure_kind
from trainer.units import GIB
from tuner.estimate.memory.model import MemoryModel

SGLANG = "rollout.name=sglang"


@pytest.mark.parametrize("buffer_bytes", [7, 48, 1 << 16])
def test_weights_arrive_whole_through_a_buffer_of_any_size(buffer_bytes):
    generator = torch.Generator().manual_seed(0)
    weights = {
        "odd": torch.randn(3, generator=generator).bfloat16(),
        "transposed": torch.randn(5, 9, generator=generator).T,
        "scalar": torch.tensor(2.0),
        "last": torch.randn(24, generator=generator).bfloat16(),
    }
    buffer, (ours, theirs) = torch.empty(buffer_bytes, dtype=torch.uint8), Pipe()
    with ThreadPoolExecutor(1) as receiver:
        received = receiver.submit(dict, receive_weights(theirs, buffer))
        send_weights(weights.items(), buffer, lambda pieces: (ours.send(pieces), ours.recv()))
    torch.testing.assert_close(received.result(), weights, rtol=0, atol=0)


def test_a_parameter_that_takes_no_value_is_an_error():
    model = torch.nn.Linear(2, 2)
    model.load_weights = lambda weights: model.load_state_dict(dict(weights), strict=False)
    load_all(model, iter([("weight", torch.ones(2, 2)), ("bias", torch.ones(2))]))
    with pytest.raises(RunError, match="no value for bias"):
        load_all(model, iter([("weight", torch.ones(2, 2))]))


def test_the_fraction_of_the_gpu_becomes_one_of_the_free_memory():
    assert static_fraction(0.5, 80 * GIB, 64 * GIB) * 64 == 40
    with pytest.raises(RunError) as caught:
        static_fraction(0.9, 80 * GIB, 64 * GIB)
    assert failure_kind(caught.value) == "oom"


def test_sglang_finds_the_programs_of_an_environment_that_is_not_activated(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("pytest", path=environment(EngineFolder(tmp_path), torch.device("cpu"), 1)["PATH"])


def test_the_first_error_of_the_engine_s_processes_is_the_rank_s(tmp_path):
    folder = EngineFolder(tmp_path)
    assert failure_kind(folder.failure()) == "error"  # a crash leaves no record
    for error in (torch.OutOfMemoryError("CUDA out of memory. Tried: 2 GiB"), RuntimeError("A peer is gone")):
        with pytest.raises(type(error)), folder.recording_failure():
            raise error
    assert failure_kind(folder.failure()) == "oom" and "Tried: 2 GiB" in str(folder.failure())


def test_a_scheduler_that_exits_while_waking_is_out_of_memory(tmp_path):
    folder, kinds = EngineFolder(tmp_path), []
    server = SglangServer(folder)
    server._engine = Mock()
    # What a rank would report if the memory saver ended the scheduler here, as it does without room.
    server._engine.resume_memory_occupation = lambda tags: kinds.append(failure_kind(folder.failure()))
    server.sleep()
    server.load()
    assert [*kinds, failure_kind(folder.failure())] == ["oom", "error"]


def test_the_server_waits_for_a_turn_of_the_scheduler_before_it_sleeps(tmp_path):
    server = SglangServer(EngineFolder(tmp_path))
    server._engine = Mock()
    server.sleep()
    assert [name for name, *_ in server._engine.mock_calls] == ["collective_rpc", "release_memory_occupation"]


def test_the_plan_gives_sglang_s_weights_and_cache_the_fraction_of_the_gpu():
    def plan(*arguments):
        config = own_job("rollout.gpu_memory_utilization=0.6", *arguments, model="qwen2-7b", gpus=8).config
        model = MemoryModel(checked_shapes(config), 80)
        return {name: phase.parts["engine"] for name, phase in model.phases(config).items()}, model.kv_tokens(
            config
        )

    (ours, _), (vllm, _) = plan(SGLANG), plan("rollout.name=vllm")
    assert ours["gen"] - ours["update_actor"] == pytest.approx(48)
    assert ours["update_actor"] > vllm["update_actor"]  # its own process stays on the GPU
    assert plan(SGLANG, "rollout.engine_kwargs.sglang.max_total_tokens=5000")[1] == 5000


def test_what_sglang_cannot_do_is_refused():
    assert "must divide a node's 2 GPUs" in refusal(
        SGLANG, "trainer.nnodes=2", "rollout.tensor_model_parallel_size=4", gpus=2
    )
    assert "SGLang does not give" in refusal(
        SGLANG, "algorithm.rollout_correction.rollout_is=token", "rollout.top_p=0.9"
    )


def test_a_missing_sglang_is_named_with_its_extra(monkeypatch):
    monkeypatch.setattr("trainer.rollout.settings.find_spec", lambda package: None)
    with pytest.raises(InputError, match=r"pip install '\.\[sglang\]'"):
        require_engine(own_job(SGLANG).config)
