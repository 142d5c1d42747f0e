"""Which modules get an adapter, against peft itself, and what a job is told about LoRA's keys."""

import json

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support.jobs import own_job, refusal
from tests.support.models import make_model
from trainer.config.load import dump_config, load_job
from trainer.config.roles import roles
from trainer.config.verl.export import verl_overrides
from trainer.errors import InputError
from trainer.pretrained.adapter import adapter_of, parameter_counts
from trainer.pretrained.checks import checked_shapes
from tuner.space.knobs import KNOBS, memory_savers
from tuner.space.ranges import Ranges

MODEL = "actor_rollout_ref.model"
WITH_REFERENCE = ("actor.use_kl_loss=true", "algorithm.adv_estimator=grpo", "rollout.n=2")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"))


def job(base, **keys):
    overrides = [f"{MODEL}.{key}={value}" for key, value in keys.items()]
    return own_job(*WITH_REFERENCE, *overrides, model=str(base), gpus=2)


def adapter(base, **keys):
    config = job(base, **keys).config
    return adapter_of(config.actor_rollout_ref.model, checked_shapes(config)["actor"])


def in_peft(base, **settings):
    return get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**settings))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"target_modules": "[q_proj,v_proj]"},
        {"target_modules": "[mlp.up_proj,model.layers.1.self_attn.o_proj]"},
        {"target_modules": "'.*(gate|down)_proj'"},
        {"exclude_modules": "[down_proj]"},
        {"target_modules": "ALL-LINEAR", "exclude_modules": "'.*layers.0.*'"},
        {"exclude_modules": "'.*visual.*'"},
    ],
)
def test_the_modules_are_those_that_peft_chooses(base, keys):
    config = job(base, lora_rank=4, **keys).config
    model, shape = config.actor_rollout_ref.model, checked_shapes(config)["actor"]
    stated = json.loads(model.model_dump_json(include={"target_modules", "exclude_modules"}))
    theirs = in_peft(base, r=4, **stated)
    assert set(adapter_of(model, shape).modules) == set(theirs.targeted_module_names)
    counts = parameter_counts(roles(config)["actor"], shape)
    assert (counts.trained, sum(counts)) == theirs.get_nb_trainable_parameters()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"target_modules": "[q_proj,vproj]"}, "lists vproj, which the model lacks"),
        ({"target_modules": "q_proj"}, r"select no module.*a list in brackets.*\[q_proj,k_proj"),
        ({"target_modules": "[q_proj,lm_head]"}, "selects lm_head"),
        ({"target_modules": "[embed_tokens]"}, "selects model.embed_tokens"),
        ({"exclude_modules": "'.*'"}, "select no module"),
        ({"target_modules": "'*_proj'"}, "not a regular expression"),
        ({"lora_adapter_path": "missing"}, "missing is not a folder with adapter_config.json"),
    ],
)
def test_an_adapter_that_cannot_be_built_is_refused(base, keys, words):
    with pytest.raises(InputError, match=f"{MODEL}: .*{words}"):
        adapter(base, lora_rank=4, **keys)


@pytest.mark.parametrize("override", ["target_modules=null", "target_parameters=[gate_up_proj]"])
def test_keys_are_refused_only_where_lora_would_read_them(override):
    assert f"{MODEL}.{override.partition('=')[0]}" in refusal(f"{MODEL}.lora_rank=8", f"{MODEL}.{override}")
    assert "no effect" in "".join(own_job(f"{MODEL}.{override}").notes)


def test_a_saved_adapter_brings_its_own_settings(base, tmp_path):
    in_peft(base, r=9, lora_alpha=6, use_rslora=True, target_modules=["k_proj"]).save_pretrained(tmp_path)
    found = adapter(base, lora_adapter_path=tmp_path, lora_rank=2)
    assert (found.rank, found.scale, len(found.modules)) == (9, 2, 2)
    assert f"own settings: {MODEL}.lora_rank" in job(base, lora_adapter_path=tmp_path, lora_rank=2).notes[0]


@pytest.mark.parametrize(
    "change",
    [
        *({"use_dora": True}, {"bias": "all"}, {"modules_to_save": ["lm_head"]}, {"layers_to_transform": 0}),
        *({"rank_pattern": {"k_proj": 2}}, {"init_lora_weights": "pissa"}, {"peft_type": "IA3"}),
        *({"a_later_option": True}, {"r": 0}, {"target_modules": None}),
    ],
    ids=str,
)
def test_a_saved_adapter_that_is_not_plain_lora_is_refused_by_name(base, tmp_path, change):
    in_peft(base, target_modules=["k_proj"]).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    ((name, value),) = change.items()
    with pytest.raises(InputError) as caught:
        adapter(base, lora_adapter_path=tmp_path)
    assert str(caught.value).endswith(f"has {name}={json.dumps(value)}.")


@pytest.mark.parametrize("rank", [0, 4])
def test_the_reference_models_storage_is_tuned_only_if_it_has_weights(base, rank):
    config = job(base, lora_rank=rank).config
    ranges = Ranges(config, checked_shapes(config))
    searched = {knob.kind for knob in KNOBS.values() if knob.role == "ref" and not ranges.no_effect(knob)}
    savers = {knob.kind for knob, *_ in memory_savers(config) if knob.role == "ref"}
    for kinds in (searched, savers):
        assert "limit" in kinds
        assert kinds.isdisjoint({"param_offload", "offload_policy", "fsdp_size"}) == bool(rank)


def test_the_keys_survive_a_dump_and_an_export_to_verl(base, tmp_path):
    config = job(base, lora_rank=4, target_modules="[q_proj]", exclude_modules=r"'.*\.0\..*'").config
    (tmp_path / "job.yaml").write_text(dump_config(config))
    assert load_job(tmp_path / "job.yaml", []).config == config
    exported = load_job(None, verl_overrides(config, ())[0]).config
    assert exported.actor_rollout_ref.model == config.actor_rollout_ref.model
