from pathlib import Path

import pytest

from tests.support.jobs import own_job
from trainer.config.load import load_job
from trainer.config.sources import split_arguments
from trainer.errors import InputError

RECIPE = """
hydra:
  searchpath:
    - file://verl/trainer/config
defaults:
  - ppo_trainer
  - override hydra/job_logging: disabled
  - _self_
data:
  train_files: train.parquet
  gen_batch_size: ${data.train_batch_size}
reward_model:
  reward_manager: dapo
  overlong_buffer: {enable: false, len: 0, penalty_factor: 0.0, log: false}
algorithm:
  filter_groups: {_target_: verl.trainer.config.FilterGroupsConfig, enable: false, metric: null}
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def load(arguments):
    return load_job(*split_arguments(arguments.format(here=Path.cwd()).split()))


@pytest.mark.parametrize(
    "flags",
    [
        "--config-path=recipe/config --config-name=dapo",
        "--config-name dapo.yaml --config-path {here}/recipe/config",
        "-cp recipe/config/ -cn=dapo",
        "-cd ./recipe/config -cn other -cn dapo",
        "--config-d=recipe/config --config-n dapo",
        "--config-name {here}/recipe/config/dapo",
        "recipe/config/dapo.yaml",
    ],
)
def test_every_way_to_name_a_recipe_gives_the_same_job(flags):
    write({"recipe/config/dapo.yaml": RECIPE})
    job = load(f"data.train_batch_size=64 {flags} reward_model.overlong_buffer.len=8")
    same = ("data.train_batch_size=64", "data.gen_batch_size=64", "algorithm.filter_groups.metric=null")
    reward = ("reward.reward_manager.name=dapo", "reward.reward_kwargs.overlong_buffer_cfg.len=8")
    assert job.config == own_job(*same, *reward).config
    assert job.written.file.name == "dapo.yaml"


@pytest.mark.parametrize(
    "flags", ["--config-name ppo_trainer", "--config-path=config -cn ppo_trainer.yaml", "-cp ."]
)
def test_verls_own_config_needs_no_file(flags):
    assert load(f"{flags} data.train_files=train.parquet").config == own_job().config


def test_files_groups_and_packages_are_merged_in_hydras_order():
    write(
        {
            "conf/job.yaml": "hydra.searchpath: [pkg://shared.conf]\ntrainer.seed: 1\ndata.seed: ???\n"
            "defaults: [base, _self_, optim@critic.optim: slow, optional local: mine, late]",
            "shared/conf/base.yaml": "defaults: [ppo_trainer, override data@data: sums]\n"
            "trainer: {seed: 2, save_freq: 2, test_freq: 2}",
            "shared/conf/data/sums.yaml": "train_files: sums.json\nseed: 5",
            "conf/late.yaml": "trainer.save_freq: 3",
            "conf/optim/slow.yaml": "lr: 1e-7",
            "conf/optim/fast.yaml": "lr: 1e-3",
            "conf/size/small.yaml": "\ufeff# Für\r\n---\r\n# @package _global_\r\ndata.train_batch_size: 8",
        }
    )
    config = load("-cp conf -cn job").config
    assert (config.trainer.seed, config.trainer.test_freq, config.trainer.save_freq) == (1, 2, 3)
    assert (config.data.train_files, config.data.seed, config.critic.optim.lr) == (("sums.json",), 5, 1e-7)
    config = load("-cp conf -cn job optim@critic.optim=fast +size=small trainer.save_freq=4").config
    assert (config.critic.optim.lr, config.data.train_batch_size, config.trainer.save_freq) == (1e-3, 8, 4)


@pytest.mark.parametrize(
    ("section", "keys"),
    [
        ("algorithm.filter_groups", "{enable: true}"),
        ("algorithm.rollout_correction", "{rollout_is: token}"),
        ("reward.reward_kwargs.overlong_buffer_cfg", "{enable: true, len: 8}"),
        ("custom_reward_function", "{path: mine.py}"),
    ],
)
def test_a_null_section_switches_off_what_an_earlier_file_switched_on(section, keys):
    write({"base.yaml": f"data.train_files: train.parquet\n{section}: {keys}"})
    write({"job.yaml": f"defaults: [base, _self_]\n{section}: null"})
    assert load("-cn base").config != own_job().config
    assert load("-cn job").config == load(f"-cn base {section}=null").config == own_job().config


def test_a_users_ppo_trainer_is_read_and_that_of_a_verl_checkout_is_not():
    write({"conf/dapo.yaml": RECIPE, "verl/trainer/config/ppo_trainer.yaml": "trainer.seed: 1"})
    job = load("-cp conf -cn dapo")
    assert job.config.trainer.seed == 42 and "verl/trainer/config/ppo_trainer.yaml" in "".join(job.notes)
    write({"verl/trainer/config/ppo_trainer.yaml": "defaults: [_self_]\ntrainer.seed: 1"})
    with pytest.raises(InputError, match="verl's own defaults"):
        load("verl/trainer/config/ppo_trainer.yaml")
    write({"conf/ppo_trainer.yaml": "trainer.seed: 2"})
    assert load("-cp conf -cn dapo").config.trainer.seed == load("-cp conf").config.trainer.seed == 2
    write({"conf/ppo_trainer.yaml": "defaults: [ppo_trainer]\ntrainer.seed: 3"})
    assert load("conf/ppo_trainer.yaml").config.trainer.seed == 3


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        ("", "-cn absent rollout.name=trtllm", "(?s)2 problems.*--config-name=absent.*trtllm"),
        ("", "-cn ppo_megatron_trainer.yaml", "Megatron"),
        ("defaults: [ppo_trainer, override model_engine: megatron]", "-cn job", "Megatron"),
        ("defaults: [base]", "-cn job", "job.yaml needs base"),
        ("defaults: [job]", "-cn job", "includes itself"),
        ("defaults: ppo_trainer", "job.yaml", "must be a list"),
        ("defaults: [7]", "job.yaml", "defaults list of job.yaml"),
        ("defaults: [{size: '???'}]", "job.yaml", "must specify 'size'"),
        ("", "-cn job", "job.yaml is empty"),
        ("a: [", "-cn job", "job.yaml is not valid YAML"),
        ("a: 1", "job.yaml -cn job", "either the job file"),
        ("", "trainer.seed=1 --config-name", "needs a value"),
        ("", "--config-path= -cn job", "needs a value"),
    ],
)
def test_what_cannot_be_composed_is_refused_with_its_cause(text, arguments, words):
    write({"job.yaml": text})
    with pytest.raises(InputError, match=words):
        load(arguments)
