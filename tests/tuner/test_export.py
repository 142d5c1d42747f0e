import json
import shlex

import pytest

from tests.support import report_studies
from tests.support.jobs import job_from_text, own_job
from tests.support.stored_studies import RELEASED
from tests.trainer.config.verl_composition import composed
from trainer.config.keys import ACTOR, ENGINE_ARGUMENTS, MODEL, REF, REWARD_ARGUMENTS, ROLLOUT
from trainer.config.load import dump_config
from trainer.config.secrets import masked
from trainer.config.verl.export import verl_overrides
from trainer.config.verl.kept import keys_to_keep
from trainer.errors import InputError
from tuner.export import export_verl, export_yaml
from tuner.records import BEST_FILE, JobSource, load_study
from tuner.storage.files import save_study

LIMITS = (
    f"{ACTOR}.ppo_max_token_len_per_gpu",
    f"{ROLLOUT}.log_prob_max_token_len_per_gpu",
    f"{REF}.log_prob_max_token_len_per_gpu",
    "critic.ppo_infer_max_token_len_per_gpu",
)


def unquoted(overrides):
    return shlex.split(" ".join(overrides))


@pytest.mark.parametrize("changed_only", [False, True])
@pytest.mark.parametrize(
    ("name", "limits", "undone"),
    [
        ("ppo-7b", [24000, 98304, 98304, 98304], 2),
        ("grpo-7b", [24000, 24000, 65536, None], 1),
        ("ppo-7b-40g", [7168, 24000, 24000, 20480], 0),
    ],
)
def test_the_released_studies(name, limits, undone, changed_only):
    overrides, notes = export_verl(RELEASED / name, changed_only=changed_only)
    script = []
    if changed_only:  # a script of the job that leaves the kernels at verl's defaults
        script = [
            part
            for part in verl_overrides(load_study(RELEASED / name).job, [])[0]
            if "model.use_" not in part
        ]
        assert not [part for part in overrides if part.startswith(("data.", "trainer.", "algorithm."))]
    theirs = composed([*script, *unquoted(overrides)])
    assert [theirs(key) for key in LIMITS] == limits
    assert theirs(f"{MODEL}.use_fused_kernels") and theirs(f"{MODEL}.use_liger")
    assert sum(note.startswith("Undone") for note in notes) == undone


@pytest.mark.parametrize(("verdict", "limit"), [("faster", 24000), ("baseline_unsafe", 16384)])
def test_a_limit_goes_back_only_to_settings_that_fitted(tmp_path, verdict, limit):
    study = load_study(RELEASED / "grpo-7b")
    study.result.verdict = verdict
    save_study(tmp_path, study)
    assert f"{LIMITS[0]}={limit}" in export_verl(tmp_path)[0]


@pytest.fixture
def winner(tmp_path):
    """The winning config of a study in ``tmp_path`` that has a literal secret and a reference."""
    study = report_studies.finished()
    study.job = study.job.with_values(
        {
            REWARD_ARGUMENTS: {"api_key": "it's abc123"},
            ENGINE_ARGUMENTS["vllm"]: {"hf_token": "${oc.env:HUB}"},
        }
    )
    config = study.best_config
    study.job = masked(study.job)
    save_study(tmp_path, study)
    (tmp_path / BEST_FILE).write_text(dump_config(config))
    return config


def test_both_formats_take_secrets_from_best_yaml_and_keep_references(tmp_path, winner, monkeypatch):
    monkeypatch.setenv("HUB", "def456")
    text, (overrides, notes) = export_yaml(tmp_path), export_verl(tmp_path)
    assert "def456" not in text + "".join(overrides) and "abc123" not in "".join(notes)
    job = job_from_text(tmp_path, text).config
    assert all(job.value(key) == winner.value(key) for key in (REWARD_ARGUMENTS, ENGINE_ARGUMENTS["vllm"]))
    theirs = composed(unquoted(overrides))
    assert theirs(f"{REWARD_ARGUMENTS}.api_key") == "it's abc123"
    assert theirs(f"{ENGINE_ARGUMENTS['vllm']}.hf_token") == "def456"


@pytest.mark.parametrize("export", [export_yaml, export_verl])
@pytest.mark.parametrize("content", [None, "data: [", "data.seed: 1"])
def test_a_secret_that_best_yaml_cannot_give_is_an_error(tmp_path, winner, export, content):
    (tmp_path / BEST_FILE).unlink()
    if content:
        (tmp_path / BEST_FILE).write_text(content)
    with pytest.raises(InputError, match=r"needs reward\S+api_key.*best\.yaml"):
        export(tmp_path)


def test_changed_only_needs_no_secret(tmp_path, winner):
    (tmp_path / BEST_FILE).unlink()
    overrides, _ = export_verl(tmp_path, changed_only=True)
    assert overrides and "_kwargs" not in "".join(overrides)


def test_the_users_keys_with_no_effect_here_are_stored_and_exported(tmp_path):
    study = report_studies.finished()
    study.source = JobSource(no_effect=keys_to_keep(own_job("ray_kwargs.ray_init.num_cpus=32")))
    save_study(tmp_path, study)
    assert "ray_kwargs.ray_init.num_cpus=32" in export_verl(tmp_path)[0]


def test_a_study_on_small_gpus_is_changed_to_fit_in_verl():
    overrides, notes = export_verl(RELEASED / "ppo-7b-40g")
    assert composed(unquoted(overrides))(f"{ACTOR}.fsdp_config.offload_policy")
    assert any(
        note.startswith("Changed to fit") and "offload_policy from False to True" in note for note in notes
    )


def test_a_saved_adapter_is_exported_with_its_rank(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 24, "target_modules": ["q_proj"]}))
    (tmp_path / "adapter_model.safetensors").touch()
    study = report_studies.finished()
    study.job = study.job.with_values({f"{MODEL}.lora_adapter_path": str(tmp_path)})
    save_study(tmp_path, study)
    theirs = composed(unquoted(export_verl(tmp_path)[0]))
    assert (theirs(f"{MODEL}.lora_adapter_path"), theirs(f"{MODEL}.lora_rank")) == (str(tmp_path), 24)
