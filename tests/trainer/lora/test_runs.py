"""Whole LoRA runs: they learn, resume exactly, and leave an adapter that peft loads."""

import json
import shutil
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint import FileSystemReader
from transformers import AutoModelForCausalLM

from tests.support.layouts import A, fsdp, model
from tests.support.models import make_model, make_other_model, make_parquet
from tests.support.recordings import run_ranks
from tests.support.training import metrics, train, write_job
from tests.trainer.test_learning import DIGITS, GRPO, REWARD
from trainer.checkpoint.folder import read_manifest
from trainer.checkpoint.identity import identity
from trainer.checkpoint.resuming import check_identity
from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.runtime.inputs import Inputs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

STEPS = 3
#: Transposed weights; experts beside dense and shared MLPs; and a family that runs padded.
FAMILIES = ("gpt2", "deepseek_v3", "lfm2")
ADAPTER, WEIGHTS = f"global_step_{STEPS}/actor/lora_adapter", "adapter_model.safetensors"
RANDOM_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return sum(map(ord, solution_str)) % 101 / 100
"""


def ppo(folder, run, changes=()):
    values = {
        "data.train_files": [str(folder / "train.parquet")],
        "data.train_batch_size": 4,
        "data.max_prompt_length": 16,
        "data.max_response_length": 6,
        A + "rollout.name": "hf",
        A + "rollout.n": 2,
        A + "actor.ppo_mini_batch_size": 2,
        A + "actor.optim.lr": 1e-2,
        "critic.ppo_mini_batch_size": 2,
        "critic.optim.lr": 1e-2,
        "algorithm.use_kl_in_reward": True,
        "reward.custom_reward_function.path": str(folder / "reward.py"),
        "trainer.device": "cpu",
        "trainer.n_gpus_per_node": 2,
        "trainer.total_training_steps": STEPS,
        "trainer.save_freq": 1,
        "trainer.default_local_dir": str(folder / run),
        **model(path=str(folder / "model"), lora_rank=3),
    }
    return Config().with_values(values | dict(changes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An unbroken run, one that was resumed with offload on, and an adapter that peft saved."""
    folder = tmp_path_factory.mktemp("lora_runs")
    base = AutoModelForCausalLM.from_pretrained(make_model(folder / "model", tied=True))
    settings = {"r": 4, "lora_alpha": 2, "use_rslora": True, "init_lora_weights": False}
    foreign = get_peft_model(base, LoraConfig(target_modules=["q_proj", "up_proj"], **settings))
    foreign.save_pretrained(folder / "foreign")
    make_parquet(folder / "train.parquet", 12)
    (folder / "reward.py").write_text(RANDOM_REWARD)
    merged = {"trainer.save_merged_model": True, "trainer.save_freq": -1}
    offloaded = fsdp(param_offload=True, optimizer_offload=True)
    from_foreign = {A + "model.lora_adapter_path": str(folder / "foreign"), A + "actor.optim.lr": 0}
    jobs = {
        "unbroken": [ppo(folder, "unbroken")],
        "resumed": [
            ppo(folder, "resumed", {"trainer.total_training_steps": 1}),
            ppo(folder, "resumed", offloaded),
        ],
        "merged": [ppo(folder, "merged", merged)],
        "continued": [ppo(folder, "continued", from_foreign | {"trainer.save_freq": -1})],
    }
    for kind in FAMILIES:
        path = str(make_other_model(folder / f"{kind}-base", kind))
        jobs[kind] = [ppo(folder, kind, merged | model(path=path))]
    printed = run_ranks("tests.support.training_rank", jobs, folder / "ranks", 2)
    assert all((folder / name / ADAPTER).exists() for name in jobs), printed
    return folder


@torch.no_grad()
def log_probs(model):
    return model.eval()(torch.tensor([[5, 9, 30, 7, 41, 12, 8]])).logits.log_softmax(-1)


def test_a_run_resumes_exactly(folder):
    runs = [folder / name for name in ("unbroken", "resumed")]
    torch.testing.assert_close(*(load_file(run / ADAPTER / WEIGHTS) for run in runs), rtol=0, atol=0)
    for name in ("critic/vf_loss", "actor/grad_norm", "actor/reward_kl_penalty"):
        unbroken, resumed = ([row[name] for row in metrics(run)] for run in runs)
        assert unbroken == resumed and unbroken[-1] != 0


def test_a_checkpoint_holds_no_frozen_weights(folder):
    saved = folder / "unbroken/global_step_1"
    for role, others in (("actor", set()), ("critic", {"model.score.weight", "model.score.bias"})):
        names = FileSystemReader(saved / role).read_metadata().state_dict_metadata
        assert {name for name in names if ".lora." not in name and name.startswith("model.")} == others
        assert sum(".lora." in name for name in names) == 3 * 28  # with Adam's two moments
    assert not (saved / "actor/huggingface").exists()


@pytest.mark.parametrize("run", ["merged", *FAMILIES])
def test_peft_and_the_merged_model_give_the_log_probs_that_the_run_generates_with(folder, run):
    in_peft = AutoPeftModelForCausalLM.from_pretrained(folder / run / ADAPTER)
    merged = AutoModelForCausalLM.from_pretrained(folder / run / ADAPTER / "../huggingface")
    torch.testing.assert_close(log_probs(in_peft), log_probs(merged), rtol=0, atol=1e-5)
    # The engine has the same merged weights, and its log-probs are compared with the trainer's.
    assert metrics(folder / run)[-1]["training/rollout_probs_diff_max"] < 1e-5
    with in_peft.disable_adapter():
        assert (log_probs(in_peft) - log_probs(merged)).abs().max() > 0.01


def test_an_adapter_from_peft_is_trained_on_and_its_reference_is_the_base(folder):
    models = map(
        AutoPeftModelForCausalLM.from_pretrained, (folder / "foreign", folder / "continued" / ADAPTER)
    )
    torch.testing.assert_close(*map(log_probs, models), rtol=0, atol=0)
    first = metrics(folder / "continued")[0]
    assert abs(first["actor/reward_kl_penalty"]) > 1e-3 and first["actor/grad_norm"] > 0


def test_another_base_model_or_adapter_is_refused_even_when_named(folder, tmp_path):
    checkpoint, other = folder / "unbroken/global_step_1", make_model(tmp_path, tied=True, seed=1)
    saved = read_manifest(checkpoint).identity

    def resume(changes, saved=saved):
        config = ppo(folder, "unbroken", changes)
        now = identity(config, Rehearsal(), Inputs.open(config, Rehearsal()))
        check_identity(checkpoint, saved, now, named=True)

    resume({A + "model.target_modules": r".*_proj"})  # the same modules
    for key, value, named in [
        (A + "model.path", str(other), "actor.weights"),
        (A + "model.lora_rank", 0, "lora_rank: 3 then, 0 now"),
        (A + "model.lora_alpha", 17, "lora_alpha"),
        (A + "model.exclude_modules", ["q_proj"], "target_modules: 14 modules"),
        (A + "model.lora_adapter_path", str(folder / "unbroken" / ADAPTER), "lora_adapter_path"),
        ("critic.model.lora_rank", 4, "critic.model.lora_rank"),
    ]:
        with pytest.raises(InputError, match=f"(?s)belongs to another job.*{named}"):
            resume({key: value})
    with pytest.raises(InputError, match="lora_rank: 0 then, 3 now"):  # as the first release saved it
        resume({}, {key: value for key, value in saved.items() if ".model." not in key})


def test_an_adapter_that_lacks_a_tensor_is_refused(folder, tmp_path):
    damaged = shutil.copytree(folder / "foreign", tmp_path / "adapter")
    tensors = load_file(damaged / WEIGHTS)
    lost = tensors.popitem()[0]
    save_file(tensors, damaged / WEIGHTS)
    config = ppo(folder, "unused", {A + "model.lora_adapter_path": str(damaged)})
    with pytest.raises(InputError, match=f"{lost} is missing"):
        Inputs.open(config, Rehearsal())


def test_the_reward_rises(tmp_path):
    rows = [{"data_source": "echo", "prompt": d, "reward_model": {"ground_truth": d}} for d in DIGITS * 16]
    (tmp_path / "reward.py").write_text(REWARD)
    values = {
        "data.train_files": str(make_parquet(tmp_path / "echo.parquet", rows)),
        "data.max_prompt_length": 8,
        "data.max_response_length": 2,
        # The head stays frozen, so it must be large enough to make a token likely.
        A + "model.path": str(make_model(tmp_path / "model", initializer_range=0.2)),
        A + "model.lora_rank": 8,
        A + "model.enable_gradient_checkpointing": False,
        A + "actor.optim.lr": 1e-2,
        A + "actor.entropy_coeff": 0.05,
        "reward.custom_reward_function.path": str(tmp_path / "reward.py"),
        "trainer.total_training_steps": 50,
    }
    printed = train(write_job(tmp_path, values | GRPO), tmp_path / "run")

    scores = [row["critic/score/mean"] for row in metrics(tmp_path / "run")]
    assert fmean(scores[:2]) < 0.1
    assert fmean(scores[-5:]) > 0.5, scores  # a policy that ignores the prompt gets at most 0.25
    result = tmp_path / "run/global_step_50/actor/lora_adapter"
    assert str(result) in printed and json.loads((result / "adapter_config.json").read_text())["r"] == 8
