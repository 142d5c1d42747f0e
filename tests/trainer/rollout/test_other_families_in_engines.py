"""vLLM takes the weights of families that run as transformers' own models, experts included."""

from unittest import mock

import pytest

from tests.support.engines import case, exclusive
from tests.support.models import make_other_model
from tests.trainer.rollout import test_contract

#: Sizes that vLLM's kernels for experts take.
FIELDS = {"qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 8}, "gemma2": {"sliding_window": 64}}


@pytest.mark.parametrize("kind", FIELDS)
@pytest.mark.parametrize("setup", [case("vllm", "cpu"), case("vllm", "cuda")])
def test_log_probs_agree_with_the_trainer_after_an_update(tmp_path, setup, kind):
    def make_model(folder, **sizes):
        return make_other_model(folder, kind, **sizes | FIELDS[kind])

    with exclusive(setup), mock.patch.object(test_contract, "make_model", make_model):
        seen = test_contract.run_probe(setup, tmp_path)
    assert isinstance(seen, dict), seen
    rounding = 0.05 if setup.device == "cuda" else 1e-4
    assert max(seen["gap_at_start"], seen["gap_after_update"]) < rounding
    assert seen["gap_when_stale"] > 3 * rounding
