"""The report's YAML and overrides, applied to the user's job, resolve to exactly ``best.yaml``."""

import html
import random
import re
import shlex
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from tests.support import report_studies as made
from tests.support.stored_studies import PUBLISHED, RELEASED, parent_and_name, studies_in
from trainer.config.defaults import FOLLOWS
from trainer.config.keys import ACTOR, REF, ROLLOUT, nest
from trainer.config.load import load_job
from trainer.config.yamlfile import dump_yaml, read_yaml
from trainer.errors import InputError
from trainer.specs.phases import BATCHING_KEYS
from tuner.records import load_study
from tuner.report.page import render
from tuner.report.settings import as_overrides, as_yaml, held_settings
from tuner.report.terminal import result_lines
from tuner.space.knobs import KNOBS
from tuner.storage.describe import job_source

ROOT = Path(__file__).parents[3]
LIMIT, SIZE = f"{ACTOR}.ppo_max_token_len_per_gpu", f"{ACTOR}.ppo_micro_batch_size_per_gpu"
OFFLOAD = f"{ACTOR}.fsdp_config.param_offload"


def with_copied(job_file, yaml, overrides, folder):
    """The job with the YAML merged into its file, and the job with the overrides appended."""
    (folder / "copied.yaml").write_text(yaml)
    merged = OmegaConf.merge(read_yaml(job_file), read_yaml(folder / "copied.yaml"))
    (folder / "merged.yaml").write_text(dump_yaml(OmegaConf.to_container(merged)))
    return [load_job(folder / "merged.yaml", []).config, load_job(job_file, shlex.split(overrides)).config]


def study_of(folder, written, *, has_source):
    (folder / "job.yaml").write_text(dump_yaml(nest(written)))
    study = made.finished()
    study.job = load_job(folder / "job.yaml", []).config
    study.source = job_source(load_job(folder / "job.yaml", []).written) if has_source else None
    return study


def assert_exact(folder, study, changed):
    settings = changed | held_settings(study, changed)
    found = with_copied(folder / "job.yaml", as_yaml(study, settings), as_overrides(settings), folder)
    assert found == [study.job.with_values(changed)] * 2


@pytest.mark.parametrize("folder", studies_in(RELEASED, PUBLISHED), ids=parent_and_name)
def test_a_stored_studys_copied_text_gives_its_best_yaml(tmp_path, folder):
    page = render(load_study(folder))
    copied = [
        html.unescape(re.search(f'(?s)<pre id="{id}">(.*?)</pre>', page)[1]) for id in ("yaml", "overrides")
    ]
    found = with_copied(ROOT / f"benchmarks/jobs/{folder.name}.yaml", *copied, tmp_path)
    assert found == [load_job(folder / "best.yaml", []).config] * 2


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize(
    ("written", "changed"),
    [
        ({LIMIT: 9000, "critic.ppo_max_token_len_per_gpu": f"${{{LIMIT}}}"}, {LIMIT: 4096}),
        (
            {LIMIT: 9000, f"{ROLLOUT}.max_num_batched_tokens": f"${{{REF}.log_prob_max_token_len_per_gpu}}"},
            {LIMIT: 4096},
        ),
        ({"trainer.experiment_name": f'it\'s "a" \\${{b}} ${{{LIMIT}}}'}, {LIMIT: 4096}),
        ({"data.train_files": [f"my data/${{{LIMIT}}}.parquet"]}, {LIMIT: 4096}),
        (
            {f"{ROLLOUT}.engine_kwargs.vllm": {"a": {"b": f"${{{LIMIT}}}"}, "c": 1, "api_key": "x16384"}},
            {LIMIT: 4096},
        ),
        ({"critic.fsdp.param_offload": f"${{{OFFLOAD}}}"}, {OFFLOAD: True}),
        ({OFFLOAD: False, f"{REF}.fsdp_config": f"${{{ACTOR}.fsdp_config}}"}, {OFFLOAD: True}),
        ({f"{REF}.log_prob_micro_batch_size_per_gpu": f"${{{SIZE}}}"}, {SIZE: 4}),
        (
            {SIZE: 8, "trainer.n_gpus_per_node": 2, f"{REF}.log_prob_micro_batch_size": f"${{{SIZE}}}"},
            {SIZE: 4},
        ),
    ],
)
def test_a_reference_to_a_changed_key_does_not_move(tmp_path, written, changed, has_source):
    assert_exact(tmp_path, study_of(tmp_path, written, has_source=has_source), changed)


def test_the_text_of_a_reward_argument_is_never_copied(tmp_path):
    written = {"reward.custom_reward_function.reward_kwargs": {"auth": "Bearer x16384", "size": 16384}}
    held = held_settings(study_of(tmp_path, written, has_source=False), {LIMIT: 4096})
    assert held["reward.custom_reward_function.reward_kwargs"] == {"size": 16384}


def test_the_yaml_uses_the_spelling_of_the_users_file(tmp_path):
    study = study_of(tmp_path, {"critic.model.fsdp_config.param_offload": True}, has_source=True)
    assert_exact(tmp_path, study, {"critic.fsdp.param_offload": False})


def test_no_follower_moves_whichever_keys_the_job_sets(tmp_path):
    source, checked = random.Random(0), 0
    values = {
        key: [2048, 16384] if "token" in key else [1, 2]
        for pair in FOLLOWS.items()
        for key in pair
        if key in KNOBS
    }
    for switch, _, size in BATCHING_KEYS.values():
        values |= {switch: [True, False], size: [1, 2]}
    for number in range(120):
        written, drawn = (
            {k: source.choice(v) for k, v in values.items() if source.random() < 0.25} for _ in range(2)
        )
        try:
            study = study_of(tmp_path, written | {"trainer.n_gpus_per_node": 2}, has_source=number % 4)
            load_job(tmp_path / "job.yaml", [f"{key}={value}" for key, value in drawn.items()])
        except InputError:  # fixed batches with no size
            continue
        changed = {key: value for key, value in drawn.items() if value != study.job.value(key)}
        overrides = shlex.split(as_overrides(changed | held_settings(study, changed)))
        best = study.job.with_values(changed)
        if all(best.value(switch) or best.value(size) for switch, _, size in BATCHING_KEYS.values()):
            assert load_job(tmp_path / "job.yaml", overrides).config == best
            checked += 1
    assert checked > 20


def test_the_terminal_names_the_keys_that_would_follow_and_no_others(tmp_path):
    study = study_of(tmp_path, {LIMIT: 9000, f"{REF}.log_prob_max_token_len_per_gpu": 8000}, has_source=True)
    study.result.changed = {LIMIT: 4096}
    lines = result_lines(study, study.result)
    assert lines[0] == f"  {LIMIT}: 9000 -> 4096"
    assert f"  {ROLLOUT}.log_prob_max_token_len_per_gpu=9000" in lines


@pytest.mark.parametrize(("other", "tuned"), [(2048, 2048), (4096, 1024)])
def test_the_yaml_sets_both_spellings_that_a_whole_verl_config_has(tmp_path, other, tuned):
    key = f"{ACTOR}.entropy_from_logits_chunk_size"
    written = {key: 4096, f"{ACTOR}.fsdp_config.entropy_from_logits_chunk_size": other}
    assert_exact(tmp_path, study_of(tmp_path, written, has_source=True), {key: tuned})
