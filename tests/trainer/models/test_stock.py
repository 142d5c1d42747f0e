"""What a survey finds out about transformers' own models, and what it refuses."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.models.mistral.modeling_mistral import MistralForCausalLM, MistralMLP

from tests.support.models import make_model, make_other_model, make_parquet
from tests.support.training import metrics, train, write_job
from trainer.config.load import load_job
from trainer.config.schema import Model
from trainer.errors import InputError
from trainer.models.source import ModelSource
from trainer.models.stock import survey
from trainer.pretrained.checks import checked_shapes
from trainer.pretrained.model_config import load_shape, model_fields, position_limit, shape_from
from trainer.specs.families import FAMILIES
from trainer.specs.formats import restored_shape, stored_shape
from trainer.specs.presets import preset_surveys, presets
from tuner.space.knobs import KNOBS
from tuner.space.ranges import Ranges

pytestmark = pytest.mark.slow  # a survey takes about a second


@pytest.fixture(autouse=True)
def fresh_surveys():
    """Some tests change transformers' code, and with it what a survey of the same config finds."""
    yield
    survey._survey_once.cache_clear()


def shape_in(folder, **overrides):
    return load_shape(Model(path=str(folder), override_config=overrides))


@pytest.mark.parametrize(
    "fields",
    [{"use_sliding_window": True, "sliding_window": 6}, {"hidden_act": "gelu"}],
    ids=["window", "activation"],
)
def test_an_option_that_the_fast_decoder_lacks_runs_in_transformers_model(tmp_path, fields):
    fast, stock = shape_in(make_model(tmp_path)), shape_in(tmp_path, **fields)
    assert (fast.fast, stock.fast, stock.attention) == (True, False, "packed")
    assert dict(stock.tensors()) == dict(fast.tensors())
    assert stock.linears() == fast.linears()
    for question in ("parameters", "flops_per_token"):
        assert getattr(stock, question)() == getattr(fast, question)()
    assert stock.kv_bytes_per_token(2, 2) == fast.kv_bytes_per_token(2, 2)
    assert ("Qwen2MLP" in stock.fusable) == ("hidden_act" not in fields)


def test_a_layer_that_mixes_tokens_outside_attention_runs_padded(tmp_path, monkeypatch):
    plain = MistralMLP.forward
    monkeypatch.setattr(MistralMLP, "forward", lambda self, x: plain(self, x + 0.01 * x.cumsum(dim=1)))
    shape = shape_in(make_other_model(tmp_path, "mistral"))
    assert (shape.attention, shape.fusable) == ("sdpa", ("MistralRMSNorm",))


def test_a_model_that_scales_queries_by_their_place_in_the_row_runs_padded(tmp_path):
    fields = {"attention_chunk_size": None, "num_hidden_layers": 4, "intermediate_size_mlp": 32}
    fields |= {"num_local_experts": 2, "layer_types": ["full_attention"] * 4}
    assert shape_in(make_model(tmp_path, "llama4_text", **fields)).attention != "packed"


@pytest.mark.parametrize(
    ("kind", "fields", "left_out"),
    [("mamba", {}, {"dt_proj", "out_proj"}), ("phimoe", {"num_local_experts": 4}, {"router"})],
)
def test_lora_is_kept_off_linear_modules_that_are_bypassed_or_do_more(tmp_path, kind, fields, left_out):
    shape = shape_in(make_model(tmp_path, kind, **fields))
    assert left_out <= {name.split(".")[-2] for name, _ in shape.tensors()}
    assert shape.linears() and not left_out & {name.split(".")[-1] for name in shape.linears()}


def test_a_layer_that_reads_later_tokens_is_refused_by_name(tmp_path, monkeypatch):
    plain = MistralMLP.forward
    monkeypatch.setattr(MistralMLP, "forward", lambda self, x: plain(self, x - x.mean(dim=1, keepdim=True)))
    with pytest.raises(InputError, match=r"mistral model.*not causal"):
        shape_in(make_other_model(tmp_path, "mistral"))


def test_a_head_that_is_more_than_a_scale_and_a_cap_is_refused_by_name(tmp_path, monkeypatch):
    def forward(self, plain=MistralForCausalLM.forward, **inputs):
        output = plain(self, **inputs)
        output.logits = output.logits.clamp(min=-0.5)
        return output

    monkeypatch.setattr(MistralForCausalLM, "forward", forward)
    with pytest.raises(InputError, match=r"mistral model.*its head"):
        shape_in(make_other_model(tmp_path, "mistral"))


def test_eager_attention_is_found_to_keep_its_scores(tmp_path):
    shape = shape_in(make_model(tmp_path, "gpt_oss", num_local_experts=4))
    assert shape.attention == "eager"  # it has attention sinks
    assert shape.kinds[0].activations["fp32"].saved[1] >= 4 * shape.heads


def test_a_family_that_cannot_be_packed_has_no_knob_that_needs_packing(tmp_path, caplog):
    folder = str(make_other_model(tmp_path, "bloom"))
    job = load_job(None, [], model=folder, gpus=2, device="cuda").config
    ranges = Ranges(job, checked_shapes(job))
    assert "runs padded in spite of use_remove_padding" in caplog.text
    left_out = {
        knob.key.rpartition(".")[2] for knob in KNOBS.values() if "bloom" in (ranges.no_effect(knob) or "")
    }
    assert left_out >= {"use_remove_padding", "decode_burst", "ulysses_sequence_parallel_size"}
    with pytest.raises(InputError, match=r"critic\.ulysses_sequence_parallel_size must be 1, because"):
        checked_shapes(job.with_values({"critic.ulysses_sequence_parallel_size": 2}))


def test_long_rope_is_held_to_the_lengths_at_which_its_angles_are_fixed(tmp_path):
    fields = {
        "model_type": "phi3",
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
    }
    (tmp_path / "config.json").write_text(json.dumps(fields | {"rope_scaling": {"type": "longrope"}}))
    assert position_limit(Model(path=str(tmp_path))) == 4096


def test_a_missing_expert_is_refused(tmp_path):
    file = make_other_model(tmp_path, "qwen3_moe") / "model.safetensors"
    save_file({name: each for name, each in load_file(file).items() if ".experts.7." not in name}, file)
    files = ModelSource.open(Model(path=str(tmp_path)), random_weights=False).files
    with pytest.raises(InputError, match=r"down_proj .* has the shape \[14, 32, 16\], not \[15, 32, 16\]"):
        files.rows("model.layers.0.mlp.experts.down_proj", torch.Size([15, 32, 16]), 0, 8)


def test_a_mixture_of_experts_counts_the_experts_that_its_tokens_reach():
    shape = load_shape(Model(path="qwen3-30b-a3b"))
    assert shape.parameters() == pytest.approx(30.5e9, rel=0.005)  # as its model card says
    assert shape.active_parameters() + shape.embedding_parameters == pytest.approx(3.3e9, rel=0.02)
    assert shape.active_parameters(tokens=1000) == pytest.approx(
        30.5e9 - shape.embedding_parameters, rel=0.005
    )
    assert restored_shape(stored_shape(shape)) == shape


def test_a_window_saves_attention_work_only_past_its_size():
    shape = load_shape(Model(path="gemma-2-2b"))
    full = replace(shape, windows=(0,) * shape.layers)
    assert shape.attention_flops(4096) == full.attention_flops(4096)
    assert shape.attention_flops(8192) / full.attention_flops(8192) == (1 + 3 / 4) / 2


def test_every_preset_that_needs_a_survey_has_one():
    needed = {each["hub_id"] for each in presets().values() if each["model_type"] not in FAMILIES}
    assert preset_surveys().keys() == needed


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "gemma-2-2b"])
def test_a_stored_survey_is_what_a_new_one_finds(name):
    model = Model(path=name, override_config={"num_hidden_layers": 5})
    stored, found = load_shape(model), shape_from(model, model_fields(model, use_preset=True))
    assert replace(stored, kinds=()) == replace(found, kinds=()), "Run python -m scripts.preset_surveys."
    assert list(stored.tensors()) == list(found.tensors())
    saved = [each.kinds[0].activations["fused"].saved[0] for each in (stored, found)]
    assert saved[0] == pytest.approx(saved[1], rel=0.2)  # it varies with the version of transformers


def test_a_trained_mixture_is_saved_in_its_published_layout(tmp_path):
    folder = make_other_model(tmp_path / "model", "deepseek_v3")
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, **_):\n    return len(solution_str)\n"
    )
    values = {
        "actor_rollout_ref.model.path": str(folder),
        "actor_rollout_ref.rollout.n": 2,
        "actor_rollout_ref.actor.ppo_mini_batch_size": 4,
        "actor_rollout_ref.actor.optim.lr": 1e-3,
        "algorithm.adv_estimator": "grpo",
        "data": {"train_batch_size": 4, "max_prompt_length": 16, "max_response_length": 8},
        "data.train_files": str(make_parquet(tmp_path / "rows.parquet")),
        "reward.custom_reward_function.path": str(tmp_path / "reward.py"),
        "trainer": {"n_gpus_per_node": 2, "total_training_steps": 1},
    }
    train(write_job(tmp_path, values), tmp_path / "run")
    assert metrics(tmp_path / "run")
    saved = tmp_path / "run/global_step_1/actor/huggingface"
    before, after = load_file(folder / "model.safetensors"), load_file(saved / "model-00001.safetensors")
    torch.testing.assert_close(after, before, rtol=0, atol=1.1e-3)  # one step of Adam
    experts = [name for name in before if ".experts." in name]
    assert not all(torch.equal(after[name], before[name]) for name in experts)
    _, report = AutoModelForCausalLM.from_pretrained(saved, output_loading_info=True)
    assert not any(report.values())
