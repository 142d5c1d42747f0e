"""A saved model keeps the files and the spelling of its original, so that the same programs read it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from tests.support.models import TEMPLATE, make_model
from tests.support.training import train, write_job
from tests.trainer.models.folders import edit_json, store_weights
from trainer.config.schema import Model
from trainer.models.source import ModelSource
from trainer.pretrained.files import names_in

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
LINEAR = {"rope_type": "linear", "factor": 2.0}
CUSTOM = "{{ messages[0].content }} → "


@pytest.fixture
def original(tmp_path):
    """A model as transformers 4 saved it."""
    folder = make_model(tmp_path / "original", "llama")
    old = {
        "transformers_version": "4.45.2",
        "torch_dtype": "float16",
        "rope_theta": 5e5,
        "rope_scaling": LLAMA3,
    }
    edit_json(folder / "config.json", "rope_parameters", "dtype", **old)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", chat_template=TEMPLATE)
    (folder / "chat_template.jinja").unlink()
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    return folder


def saved_from(original, **settings):
    source = ModelSource.open(Model(path=str(original), **settings), random_weights=False)
    (saved := original.with_name("saved")).mkdir()
    source.description.write(saved, dtype="bfloat16", with_tokenizer=True)
    return saved


def fields(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def test_only_the_dtype_changes_and_no_other_file_comes_along(original):
    names = names_in(original) - {"model.safetensors"}
    for other in ("hf_token.txt", "notes.py"):
        (original / other).write_text("private")
    saved = saved_from(original)
    assert names_in(saved) == names
    assert fields(saved) == fields(original) | {"torch_dtype": "bfloat16"}
    assert fields(saved, "generation_config.json") == fields(original, "generation_config.json")
    for name in names - {"config.json", "generation_config.json"}:
        assert (saved / name).read_bytes() == (original / name).read_bytes()


def test_the_original_may_be_gone_when_the_run_saves(original, tmp_path):
    source = ModelSource.open(Model(path=str(original)), random_weights=False)
    shutil.rmtree(original)
    source.description.write(tmp_path, dtype="float32", with_tokenizer=True)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == TEMPLATE


@pytest.mark.parametrize("spelling", ["4", "5", "both"])
@pytest.mark.parametrize(
    ("override", "theta", "scaling"),
    [
        ({"rope_theta": 7.0}, 7.0, LLAMA3),
        ({"rope_scaling": LINEAR}, 5e5, LINEAR),
        ({"rope_parameters": LINEAR | {"rope_theta": 7.0}}, 7.0, LINEAR),
        ({"rope_scaling": None}, 5e5, None),
    ],
)
def test_a_rotary_override_is_saved_in_the_originals_spelling(original, spelling, override, theta, scaling):
    if spelling != "4":
        dropped = ("rope_theta", "rope_scaling") if spelling == "5" else ()
        edit_json(original / "config.json", *dropped, rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    saved = saved_from(original, override_config=override)
    old = {"rope_theta": theta, "rope_scaling": scaling}
    new = {"rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": theta}}
    rotary = {key: value for key, value in fields(saved).items() if key.startswith("rope_")}
    assert rotary == {"4": old, "5": new, "both": old | new}[spelling]
    assert AutoConfig.from_pretrained(saved).rope_parameters == new["rope_parameters"]


def test_a_new_config_keeps_its_spelling_and_follows_an_overridden_depth(tmp_path):
    original = make_model(tmp_path / "original", "qwen3")
    saved = saved_from(original, override_config={"num_hidden_layers": 1})
    changes = {"dtype": "bfloat16", "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    assert fields(saved) == fields(original) | changes


@pytest.mark.parametrize("places", [(), ("settings",), ("file",), ("settings", "file")])
def test_a_custom_chat_template_replaces_the_originals_wherever_it_is_kept(original, places):
    if "settings" not in places:
        edit_json(original / "tokenizer_config.json", "chat_template")
    if "file" in places:
        (original / "chat_template.jinja").write_text(TEMPLATE)
        (original / "additional_chat_templates").mkdir()
        (original / "additional_chat_templates/tools.jinja").write_text(TEMPLATE)
    saved = saved_from(original, custom_chat_template=CUSTOM)
    assert AutoTokenizer.from_pretrained(saved).chat_template == CUSTOM
    in_settings = fields(saved, "tokenizer_config.json").get("chat_template")
    assert in_settings == (None if places == ("file",) else CUSTOM)


def test_the_tokenizer_comes_from_tokenizer_path_with_its_own_code(original, tmp_path):
    other = make_model(tmp_path / "other")
    edit_json(other / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "words.Words"]})
    (other / "words.py").write_text("")
    saved = saved_from(original, tokenizer_path=str(other))
    assert fields(saved, "tokenizer_config.json") == fields(other, "tokenizer_config.json")
    assert (saved / "words.py").exists()
    assert not (saved / "special_tokens_map.json").exists()


@pytest.mark.slow
def test_a_run_saves_an_old_model_with_pickled_weights_as_it_found_it(original, tmp_path):
    weights = torch.load(store_weights(original, "pytorch_model.bin") / "pytorch_model.bin")
    values = {
        "actor_rollout_ref.model.path": str(original),
        "actor_rollout_ref.actor.optim.lr": 0,
        "data": {"train_batch_size": 2, "max_response_length": 2},
        "trainer": {"total_training_steps": 1, "val_before_train": False},
    }
    train(write_job(tmp_path, values), tmp_path / "run")
    saved = tmp_path / "run/global_step_1/actor/huggingface"
    assert fields(saved) == fields(original) | {"torch_dtype": "float32"}
    assert fields(saved, "tokenizer_config.json") == fields(original, "tokenizer_config.json")
    torch.testing.assert_close(load_file(saved / "model-00001.safetensors"), weights, rtol=0, atol=0)
    assert len({file.stat().st_mode for file in saved.iterdir()}) == 1  # whoever may read one may read all
