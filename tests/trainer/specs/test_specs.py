"""The specs, against the code and the stored files that they describe."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.models import make_model
from trainer.config.schema import Model
from trainer.models.building import build_model
from trainer.models.source import ModelSource
from trainer.specs.families import FAMILIES
from trainer.specs.formats import stored_shape

RELEASED_STUDY = Path(__file__).parents[2] / "tuner/search/sample_study/summary.json"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_names_the_tensors_and_units_of_the_model_that_it_builds(tmp_path, name, tied):
    folder = make_model(tmp_path, name, tied=tied, attention_bias=True, mlp_bias=True, sliding_window=None)
    source = ModelSource.open(Model(path=str(folder)), random_weights=True)
    assert source.shape.fast
    with torch.device("meta"):
        ours = build_model(source, "language")
        theirs = AutoModelForCausalLM.from_config(source.config)
    declared = list(source.shape.tensors())
    assert declared == [(key, tuple(tensor.shape)) for key, tensor in ours.named_parameters()]
    assert dict(declared) == {key: tuple(tensor.shape) for key, tensor in theirs.named_parameters()}
    assert source.shape.parameters() == theirs.num_parameters()
    in_units = {
        id(p) for unit in source.shape.units("language") for p in ours.get_submodule(unit).parameters()
    }
    with_the_root = [key for key, tensor in ours.named_parameters() if id(tensor) not in in_units]
    assert with_the_root == ["model.embed_tokens.weight"] * tied + ["model.norm.weight"]


def test_a_shape_is_stored_under_the_released_names(tmp_path):
    shape = ModelSource.open(Model(path=str(make_model(tmp_path))), random_weights=True).shape
    released = json.loads(RELEASED_STUDY.read_text())["inputs"]["shapes"]["actor"]
    assert stored_shape(shape) == {name: getattr(shape, name) for name in released}
