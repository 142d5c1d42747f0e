from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import make_model
from trainer.config.load import load_job
from trainer.config.rehearsal import Rehearsal
from trainer.rollout.engine import GenerationRequest
from trainer.rollout.hf import TransformersEngine
from trainer.runtime.inputs import Inputs


@pytest.mark.parametrize("corrected", [False, True])
def test_rollout_correction_gets_the_log_probs_after_the_cut(tmp_path, corrected):
    folder = make_model(tmp_path / "model")
    overrides = ["rollout.top_k=3", *["algorithm.rollout_correction.rollout_is=token"] * corrected]
    config = load_job(None, overrides, model=str(folder), device="cpu").config
    source, rollout = Inputs.open(config, Rehearsal()).sources["actor"], config.actor_rollout_ref.rollout
    engine = TransformersEngine(config, source, SimpleNamespace(device=torch.device("cpu")), torch.float32, 1)
    model, prompt = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), np.array([5, 6, 7])
    engine.load(model.state_dict().items())
    (response,) = engine.generate(
        [GenerationRequest(prompt, 1, frozenset(), 0)], rollout, rollout, lambda: None
    )
    logits = model(torch.from_numpy(prompt)[None]).logits[0, -1]
    expected = logits[response.tokens[0]] - (logits.topk(3).values if corrected else logits).logsumexp(0)
    assert response.log_probs[0] == pytest.approx(expected.item(), abs=1e-5)
