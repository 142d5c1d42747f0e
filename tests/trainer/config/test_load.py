import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scripts.config_reference import pages
from tests.support.jobs import DATA, job_from_text, own_job, refusal
from trainer.config.keys import FIELDS, nest
from trainer.config.load import dump_config, load_job
from trainer.config.sources import split_arguments
from trainer.config.yamlfile import dump_yaml
from trainer.errors import InputError

DOCS = Path(__file__).parents[3] / "docs"
NAME = "trainer.experiment_name"
KWARGS = "data.apply_chat_template_kwargs"
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        (["+trainer.seed=1", "++trainer.seed=2"], "trainer.seed", 2),
        (["trainer.seed=1", "~trainer.seed"], "trainer.seed", 42),
        (["trainer.logger=['console', \"wandb\"]"], "trainer.logger", ("console", "wandb")),
        (["trainer.logger=[console,mlflow]"], "trainer.logger", ("console",)),
        (["trainer.logger=wandb"], "trainer.logger", ("wandb",)),
        (["data.seed=1", "data.seed=null"], "data.seed", None),
        (["trainer.resume_from_path=None"], "trainer.resume_from_path", None),
        (["global_profiler.steps=null", "global_profiler.tool=null"], "global_profiler.steps", ()),
        (["data.val_files=~/lr=1/café.json"], "data.val_files", ("~/lr=1/café.json",)),
        (["hydra.run.dir=out/${now:%Y}"], NAME, "run"),
        (
            ["critic.model.path=~nobody-has-this-name/model"],
            "critic.model.path",
            "~nobody-has-this-name/model",
        ),
        ([f"{NAME}=1.10"], NAME, "1.10"),
        ([f"{NAME}='a, b=é'"], NAME, "a, b=é"),
        (["trainer.total_training_steps=1e3"], "trainer.total_training_steps", 1000),
        (
            [f"+{KWARGS}.a.b=1", f"{KWARGS}={{a:{{c:2}},d:x}}", f"~{KWARGS}.d"],
            KWARGS,
            {"a": {"b": 1, "c": 2}},
        ),
        (["critic.optim={lr:0.5}"], "critic.optim.lr", 0.5),
        (
            ["critic.grad_clip=2", "critic.optim.clip_grad=3", "critic.grad_clip=4"],
            "critic.optim.clip_grad",
            4,
        ),
        (["critic.model.fsdp_config.param_offload=True"], "critic.fsdp.param_offload", True),
        (["custom_reward_function.path=r.py"], "reward.custom_reward_function.path", "r.py"),
        (["reward_model.model.path=a/b"], "reward.reward_model.model_path", "a/b"),
        (["reward_model.model.fsdp_config.fsdp_size=1"], "reward.reward_model.fsdp_config.fsdp_size", 1),
        (["critic.strategy=fsdp"], "critic.strategy", "fsdp2"),
        ([NAME + "=b${data.train_batch_size}", "data.train_batch_size=7"], NAME, "b7"),
        ([NAME + "=${critic.ppo_mini_batch_size}", "data.train_batch_size=${trainer.seed}"], NAME, "42"),
        ([NAME + "=${.project_name}-${oc.select:nothing,x}"], NAME, "tuner-x"),
        ([NAME + "=${oc.env:RUN_NAME}"], "trainer.default_local_dir", "checkpoints/tuner/from-env"),
        ([NAME + "='\\${kept}'"], NAME, "${kept}"),
        (["data.val_files=[${trainer.project_name}.json]"], "data.val_files", ("tuner.json",)),
        (["critic.optim=${actor_rollout_ref.actor.optim}", "actor.optim.lr=0.25"], "critic.optim.lr", 0.25),
    ],
)
def test_overrides(monkeypatch, overrides, key, expected):
    monkeypatch.setenv("RUN_NAME", "from-env")
    assert own_job(*overrides).config.value(key) == expected


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("trainer.seed=1,2", "sweep"),
        ("trainer.seed=[1", "Hydra's grammar"),
        ("trainer=3", "section"),
        ("lr=1", "optim.lr"),
        ("critic.ppo_micro_batch=1", "nearest is critic.ppo_micro_batch_size_per_gpu"),
        ("model.path=x", "nearest is actor_rollout_ref.model.path"),
        ("rollout.free_cache_engin=1", "nearest is actor_rollout_ref.rollout.free_cache_engine"),
        pytest.param("data.seed=" + "[" * 500 + "]" * 500, "32 levels", id="deep"),
        ("data.train_batch_size=true", "data.train_batch_size=true"),
        ("data.train_batch_size=null", "data.train_batch_size=null"),
        ("data.train_files=", "empty"),
        ("actor.optim.lr=nan", "finite"),
        ("actor.optim.betas=[0.9]", "too short"),
        ("actor.clip_ratio_c=1", "greater than 1"),
        ("actor.fsdp_config.fsdp_size=0", "-1, or at least 1"),
        ("actor.ppo_micro_batch_size=0", "actor.ppo_micro_batch_size=0"),
        ("trainer.logger=[consol]", "'console'"),
        ("actor.ppo_mini_batch_size_per_gpu=4", r"actor.ppo_mini_batch_size .*ppo_micro_batch_size_per_gpu"),
        ("trainer.seed=${data.nothing}", "data.nothing"),
        ("trainer.seed=${trainer.seed}", "itself"),
        ("trainer.seed=${data.seed} data.seed=${trainer.seed}", "trainer.seed=.*\n.*data.seed="),
        ("data.seed=${trainer.nnodes}0 trainer.nnodes=${data.nothing}", "data.nothing"),
        ("actor.ppo_epochs=${critic.ppo_epochs}1", "circle"),
        (NAME + "=${now:%Y}", "now"),
    ],
)
def test_bad_overrides(overrides, words):
    assert re.search(words, refusal(*overrides.split()))


def test_one_message_names_every_fault():
    message = refusal(
        *("data.train_bach_size=8", "trainer.n_gpu_per_node=2", "rollout.gpu_memory_utilization=60"),
        *("rollout.name=trtllm", "critic.model.lora.rank=8", "actor.fsdp_config.fsdp_size=3", "oops=["),
    )
    assert message.startswith("The job has 7 problems")
    for words in (
        "data.train_batch_size",
        "trainer.n_gpus_per_node.",
        "=60",
        "trtllm",
        "lora.rank",
        "size=3",
    ):
        assert words in message


def test_a_bad_value_does_not_break_rules_through_its_default():
    assert "problems" not in refusal("data.train_batch_size=many", "actor.ppo_mini_batch_size=2048")


def test_references_cannot_grow_without_limit(tmp_path):
    lines = ["skip.k0: x", *(f"skip.k{n + 1}: ${{skip.k{n}}}${{skip.k{n}}}" for n in range(60))]
    with pytest.raises(InputError, match="256 KiB"):
        job_from_text(tmp_path, "\n".join(lines))
    with pytest.raises(InputError, match="1,000"):
        job_from_text(tmp_path, "skip.k: " + "${trainer.seed}" * 1001)


def test_a_file_may_mix_nested_dotted_and_short_keys(tmp_path):
    text = "actor:\n  optim.lr: 3e-6\ndata.train_files: train.parquet\ncritic:\ntrainer: {experiment_name: 7}"
    expected = own_job("actor_rollout_ref.actor.optim.lr=0.000003", f"{NAME}=7", "trainer.seed=1").config
    assert job_from_text(tmp_path, text, "trainer.seed=1").config == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        pytest.param(f"? {KWARGS}{'.a' * 50_000}\n: 1", "32 levels", id="deep key"),
        ("- a", "keys and values"),
        ("data.seed: 1\ndata: {seed: 2}", "data.seed is set twice"),
        ("critic: {grad_clip: 2, optim.clip_grad: 3}", "are one key"),
        (f"{NAME}: 1.10", "quotes"),
        ("defaults: [ppo_megatron_trainer]", "Megatron"),
        ("format_version: 2\nnew_key: 1", "format_version 2.*upgrade"),
    ],
)
def test_ambiguous_files(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        job_from_text(tmp_path, text)


def test_a_file_in_format_1_still_opens():
    config = load_job(DATA / "best_v1.yaml", []).config
    assert (config.world_size, config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu) == (8, 12288)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("algorithm.kl_ctrl.kl_coef=0.1", "use_kl_in_reward is off: algorithm.kl_ctrl.kl_coef"),
        ("algorithm.adv_estimator=grpo critic.optim.lr=1", "no critic: critic.optim.lr"),
        ("algorithm.adv_estimator=grpo", "only one"),
        ("actor.use_dynamic_bsz=true actor.ppo_micro_batch_size_per_gpu=2", "dynamically: .*size_per_gpu"),
        ("rollout.name=hf rollout.tensor_model_parallel_size=2", "only for vLLM: .*parallel_size"),
        ("critic.fsdp.offload_policy=true critic.fsdp.param_offload=true", "host: critic.fsdp.param_offload"),
        ("trainer.resume_from_path=old", "not resume_path: trainer.resume_from_path"),
        ("trainer.prometheus.port=9100", "enable is off: trainer.prometheus.port"),
        ("actor.strategy=fsdp", "runs as fsdp2"),
        ("trainer.logger=[mlflow]", "mlflow left out"),
    ],
)
def test_notes(overrides, words):
    assert re.search(words, "\n".join(own_job(*overrides.split()).notes))


def test_a_follower_that_the_file_pins_is_noted(tmp_path):
    job = job_from_text(tmp_path, dump_config(own_job().config), model="qwen2-7b")
    assert job.notes == ["critic.model.path stays HuggingFaceTB/SmolLM2-135M-Instruct, as the file sets it."]
    job = job_from_text(tmp_path, dump_config(own_job().config), "trainer.experiment_name=second")
    assert "default_local_dir stays checkpoints/tuner/run" in job.notes[0]


def test_the_job_file_is_told_from_overrides():
    assert split_arguments(["a=b.yaml", "runs/lr=1/job.yaml", "", "~c"]) == (
        Path("runs/lr=1/job.yaml"),
        ["a=b.yaml", "~c"],
    )
    with pytest.raises(InputError, match="one job file"):
        split_arguments(["a.yaml", "trainer.seed"])


TEXT = st.text(min_size=1).filter(str.strip) | st.text("${}\\a.1e-'\"", min_size=1)
CHOICES = st.fixed_dictionaries(
    {},
    optional={
        "data.train_batch_size": st.integers(1, 5000),
        "data.max_response_length": st.integers(1, 100_000),
        "actor_rollout_ref.actor.optim.lr": st.floats(0, 1),
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": st.integers(1, 64),
        "critic.ppo_micro_batch_size_per_gpu": st.integers(1, 64),
        "algorithm.adv_estimator": st.sampled_from(["gae", "grpo"]),
        "algorithm.use_kl_in_reward": st.booleans(),
        "trainer.device": st.sampled_from(["cpu", "cuda"]),
    },
)


@seeded
@given(CHOICES, st.randoms())
def test_arguments_and_files_agree_in_any_order(tmp_path_factory, values, random):
    overrides = [f"{random.choice(['', '+', '++'])}{key}={value}" for key, value in values.items()]
    random.shuffle(overrides)
    config = own_job(*overrides).config
    assert {key: config.value(key) for key in values} == values
    values = values | {"data.train_files": "train.parquet"}
    for tree in (values, nest(values)):
        assert job_from_text(tmp_path_factory.getbasetemp(), dump_yaml(tree)).config == config


@settings(seeded, max_examples=25)
@given(CHOICES, TEXT, TEXT)
def test_the_dump_round_trips(tmp_path_factory, values, name, text):
    config = load_job(None, [f"{key}={value}" for key, value in values.items()]).config
    config = config.with_values({NAME: name, KWARGS: {"a.b": [text, 1e-9], "c": {1: None}}})
    assert job_from_text(tmp_path_factory.getbasetemp(), dump_config(config)).config == config


@settings(seeded, max_examples=200)
@given(
    st.sampled_from(["", "+", "~"]),
    st.sampled_from(sorted(FIELDS)) | st.sampled_from(["data", "actor", "defaults", "critic.enable", "a@b"]),
    st.lists(st.sampled_from([*"[]{}:,'0-1.a/ ", "null", "true", "inf", "${", "${data}", "int(", ")"])),
)
def test_any_override_loads_or_is_an_input_error(prefix, key, pieces):
    with contextlib.suppress(InputError):
        assert dump_config(own_job(f"{prefix}{key}={''.join(pieces)}").config)


def test_every_key_is_described_and_the_manual_is_current():
    assert [key for key, field in FIELDS.items() if not field.description] == []
    for page, text in pages(DOCS).items():
        assert page.read_text(encoding="utf-8") == text, "run: python -m scripts.config_reference"


def test_the_manuals_example_loads(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", (DOCS / "config.md").read_text(encoding="utf-8"), re.DOTALL)
    assert job_from_text(tmp_path, example[1]).config.trainer.experiment_name == "batch-256"
