import logging
from itertools import pairwise

import pytest
from transformers import Qwen2Config, Qwen3NextConfig

from trainer.rollout import vllm_decoding
from trainer.rollout.vllm_decoding import burst_arguments, graph_sizes


@pytest.mark.parametrize(
    ("steps", "version", "arguments", "model", "reason"),
    [
        (1, "0.30.0", {}, Qwen2Config, None),
        (16, "0.30.0", {}, Qwen2Config, "vLLM 0.30.0"),
        (16, "0.32.0", {"async_scheduling": True}, Qwen2Config, "engine_kwargs.vllm.async_scheduling"),
        (16, "0.26.0", {}, Qwen3NextConfig, "linear_attention layers"),
    ],
)
def test_stock_vllm_runs_where_bursts_cannot_and_the_reason_is_given_once(
    steps, version, arguments, model, reason, caplog, monkeypatch
):
    monkeypatch.setattr(vllm_decoding, "log", logging.getLogger())
    assert burst_arguments(steps, version, arguments, model()) == {}
    assert [reason in message for message in caplog.messages] == [True] * bool(reason)


@pytest.mark.parametrize("most", [1, 6, 100, 512, 2048])
def test_every_batch_size_has_a_cuda_graph_that_is_not_much_larger(most):
    sizes = graph_sizes(most)
    assert sizes[-1] == most
    assert all(0 < larger - size <= max(8, size / 8) for size, larger in pairwise(sizes))
