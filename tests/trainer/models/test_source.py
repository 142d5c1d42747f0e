"""Model folders, in the forms in which they are published, give transformers' log-probs or are refused."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.models import make_model
from tests.trainer.models.folders import edit_json
from trainer.batching.batch import Batch, Trajectory
from trainer.batching.packing import pack
from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config, Model
from trainer.errors import InputError
from trainer.models.attention import attend
from trainer.models.decoder import Decoder, Execution
from trainer.models.ops import PlainOps
from trainer.models.source import ModelSource
from trainer.runtime.inputs import Inputs
from trainer.specs.families import FAMILIES

CPU = torch.device("cpu")
TOKENS = np.random.default_rng(0).integers(4, 64, size=48)
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def source_of(folder, **overrides):
    return ModelSource.open(Model(path=str(folder), override_config=overrides), random_weights=False)


@torch.no_grad()
def ours(folder, **overrides):
    source = source_of(folder, **overrides)
    model = Decoder(source.shape, source.config.rms_norm_eps, "language")
    for name, parameter in model.named_parameters():
        parameter.copy_(source.files.rows(name, parameter.shape, 0, len(parameter)))
    batch = Batch([Trajectory(0, TOKENS[:1], TOKENS[1:])], 1, np.array([len(TOKENS) - 1]))
    execution = Execution(PlainOps(), attend, (), False, 16, False)
    return model(pack(batch, [[0]], CPU), execution, source.rotary(CPU), 1.0)[0]


@torch.no_grad()
def theirs(folder):
    tokens = torch.from_numpy(TOKENS)
    logits = AutoModelForCausalLM.from_pretrained(folder)(tokens[None, :-1]).logits[0]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def edit_config(folder, *dropped, **fields):
    edit_json(folder / "config.json", *dropped, **fields)


def edit_weights(folder, change):
    file = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in change(load_file(file)).items()}, file, {"format": "pt"})


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fast_decoder_computes_what_transformers_does_for_each_of_its_families(tmp_path, family):
    make_model(tmp_path, family, sliding_window=None)
    torch.testing.assert_close(ours(tmp_path), theirs(tmp_path))


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (
            "qwen2",
            {"rope_theta": 50.0, "rope_scaling": None, "sliding_window": 4, "use_sliding_window": False},
        ),
        ("qwen2", {"rope_theta": 50.0, "rope_scaling": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"rope_theta": 50.0, "attention_factor": 1.5}}),
        ("llama", {"rope_theta": 50.0, "rope_scaling": LLAMA3, "rms_norm_eps": 0.01}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
    ],
    ids=["unused window", "yarn", "yarn's attention factor", "llama3", "linear"],
)
def test_rotary_schemes_in_either_spelling(tmp_path, kind, fields):
    plain = ours(make_model(tmp_path, kind))
    edit_config(tmp_path, "rope_parameters", "layer_types", **fields)
    torch.testing.assert_close(ours(tmp_path), theirs(tmp_path))
    assert not torch.allclose(ours(tmp_path), plain, atol=1e-3)


@pytest.mark.parametrize("stored", [{"rope_theta": 50.0}, {"rope_parameters": {"rope_theta": 50.0}}])
@pytest.mark.parametrize(
    ("override", "meant"),
    [
        ({"rope_scaling": YARN}, {"rope_theta": 50.0, "rope_scaling": YARN}),
        ({"rope_parameters": YARN}, {"rope_theta": 50.0, "rope_scaling": YARN}),
        ({"rope_theta": 7.0}, {"rope_theta": 7.0}),
    ],
)
def test_a_rotary_override_changes_what_it_names_and_no_more(tmp_path, stored, override, meant):
    edit_config(make_model(tmp_path), "rope_parameters", **stored)
    found = ours(tmp_path, **copy.deepcopy(override))  # transformers fills such dicts in
    edit_config(tmp_path, "rope_parameters", **meant)
    torch.testing.assert_close(found, theirs(tmp_path))


@pytest.mark.parametrize(
    "change",
    [
        lambda stored: stored | {HEAD: stored[TABLE]},
        lambda stored: {HEAD if name == TABLE else name: each for name, each in stored.items()},
        lambda stored: {name.removeprefix("model."): each for name, each in stored.items()},
    ],
    ids=["both names", "the head's name alone", "a bare decoder"],
)
def test_a_tied_table_under_any_of_its_names(tmp_path, change):
    expected = theirs(make_model(tmp_path, tied=True)).clone()
    edit_weights(tmp_path, change)
    torch.testing.assert_close(ours(tmp_path), expected)
    assert not source_of(tmp_path).files.has_own_head()


def test_a_config_that_ties_two_different_tables_is_refused_with_the_remedy(tmp_path):
    edit_config(make_model(tmp_path), tie_word_embeddings=True)
    job = {"actor_rollout_ref.rollout.name": "hf", "algorithm.adv_estimator": "grpo"}
    config = Config().with_values(job | {"actor_rollout_ref.model.path": str(tmp_path)})
    with pytest.raises(InputError, match="tie_word_embeddings=false"):
        Inputs.open(config, Rehearsal())
    torch.testing.assert_close(ours(tmp_path, tie_word_embeddings=False), theirs(tmp_path))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model_type": "no_such_family"}, "no causal model of the type no_such_family"),
        ({"model_type": "t5"}, "no causal model of the type t5"),
        ({"model_type": None}, "names no model_type"),
        ({"model_type": "gemma3", "vision_config": {"hidden_size": 8}}, "gemma3 is not a text-only model"),
        ({"model_type": "gemma2", "hidden_size": "wide"}, "gemma2 model.*hidden_size"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps"),
        ({"num_hidden_layers": 0, "head_dim": "8"}, "above 0 for num_hidden_layers, head_dim"),
        ({"num_key_value_heads": 3}, "does not divide"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(tmp_path, fields, named):
    edit_config(make_model(tmp_path), **fields)
    with pytest.raises(InputError, match=named):
        source_of(tmp_path)


def test_the_depth_can_be_overridden_and_a_null_end_token_stays_null(tmp_path):
    assert source_of(make_model(tmp_path / "qwen"), num_hidden_layers=1).config.num_hidden_layers == 1
    assert source_of(make_model(tmp_path / "llama", "llama", eos_token_id=None)).end_tokens == set()
