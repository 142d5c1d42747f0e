"""Whole runs through the real commands: validation, warm-up, checkpoints and two nodes.

One unbroken run on two ranks is the yardstick for those that resume.
"""

import shutil
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.hosts import NAMES
from tests.support.layouts import A, fsdp, tokens, ulysses
from tests.support.models import make_model, make_parquet
from tests.support.plain_ppo import classifier_scores
from tests.support.processes import Python
from tests.support.training import computed, metrics, train, write_job

pytestmark = pytest.mark.slow

STEPS, RESPONSE_LENGTH = 5, 6
QUESTIONS = {"letters": ["abc", "hello there", "x"], "sums": ["1+1=?", "20*3=?"]}
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return sum(map(ord, solution_str)) % 101 / 100
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Everything that a checkpoint must carry is in play, and an epoch ends after step 3."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "reward.py").write_text(REWARD)
    held_out = [
        {"data_source": source, "prompt": question, "reward_model": {"ground_truth": ""}}
        for source, questions in QUESTIONS.items()
        for question in questions
    ]
    values = {
        "data.train_files": str(make_parquet(folder / "train.parquet", 19)),
        "data.val_files": str(make_parquet(folder / "val.parquet", held_out)),
        "data.train_batch_size": 6,
        "data.max_prompt_length": 16,
        "data.max_response_length": RESPONSE_LENGTH,
        A + "model.path": str(make_model(folder / "model", tied=True, vocab_size=67, initializer_range=0.3)),
        A + "rollout.n": 2,
        A + "actor.ppo_mini_batch_size": 3,
        A + "actor.shuffle": True,
        A + "actor.optim.lr": 4e-3,
        A + "actor.optim.lr_warmup_steps": 4,
        "critic.optim.lr": 1e-3,
        "algorithm.use_kl_in_reward": True,
        "algorithm.kl_ctrl": {"type": "adaptive", "kl_coef": 0.1, "horizon": 20},
        "reward.custom_reward_function.path": str(folder / "reward.py"),
        "trainer.total_training_steps": STEPS,
        "trainer.critic_warmup": 2,
        "trainer.test_freq": 3,
        "trainer.save_freq": 1,
        "trainer.max_actor_ckpt_to_keep": 3,
    }
    return write_job(folder, values)


@pytest.fixture(scope="module")
def unbroken(job):
    train(job, job.parent / "unbroken", "--device", "cpu", "--gpus", "2")
    return job.parent / "unbroken"


def cut_after_step_3(unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "resumed")
    for step in (4, 5):
        shutil.rmtree(out / f"global_step_{step}")
    return out


def final_state(out, scratch):
    """The last checkpoint's weights and optimizer moments, read by torch's own tool."""
    state = {}
    for role in ("actor", "critic"):
        dcp_to_torch_save(out / f"global_step_{STEPS}" / role, scratch / "state.pt")
        state[role] = torch.load(scratch / "state.pt")
    return state


def learning(row):
    """A step's metrics without those that follow the ranks: the bytes sent, and each engine's cache."""
    return {key: row[key] for key in row if not key.startswith(("communication/", "rollout/kv_cache"))}


def assert_same_within_rounding(out, unbroken, scratch):
    for row, expected in zip(computed(out), computed(unbroken), strict=True):
        assert learning(row) == pytest.approx(learning(expected), rel=1e-3, abs=1e-4)
    torch.testing.assert_close(
        final_state(out, scratch), final_state(unbroken, scratch), rtol=1e-3, atol=1e-4
    )


def greedy_answers(folder, questions):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        PreTrainedTokenizerFast.from_pretrained(folder),
    )
    for question in questions:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, do_sample=False, max_new_tokens=RESPONSE_LENGTH)
        yield tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_validation_is_by_data_source_and_agrees_with_transformers_on_the_exported_actor(job, unbroken):
    exec(REWARD, scope := {})
    rows = metrics(unbroken)
    assert [row["training/global_step"] for row in rows if "val-core/sums/reward/mean@1" in row] == [3, 5]
    moments = [
        ("val-before", rows[0], job.parent / "model"),
        ("val-core", rows[2], unbroken / "global_step_3/actor/huggingface"),
        ("val-core", rows[4], unbroken / "global_step_5/actor/huggingface"),
    ]
    seen = set()
    for prefix, row, folder in moments:
        for source, questions in QUESTIONS.items():
            mean = fmean(
                scope["compute_score"]("", text, "", {}) for text in greedy_answers(folder, questions)
            )
            assert row[f"{prefix}/{source}/reward/mean@1"] == pytest.approx(mean)
            seen.add(mean)
    assert len(seen) > len(QUESTIONS)  # training changed the answers


def test_the_actor_waits_for_the_critic_and_then_starts_its_own_warm_up(unbroken):
    rows = metrics(unbroken)
    assert [row.get("actor/lr") for row in rows] == [None, 0, 1e-3, 2e-3, 3e-3]
    assert ["actor/grad_norm" in row for row in rows] == [False, True, True, True, True]
    assert all(row["critic/grad_norm"] > 0 for row in rows)


def test_only_the_newest_checkpoints_are_kept(unbroken):
    assert sorted(path.name for path in unbroken.glob("global_step_*")) == [
        f"global_step_{n}" for n in (3, 4, 5)
    ]


def test_the_exported_folder_holds_the_checkpoints_weights(job, unbroken, tmp_path):
    folder = unbroken / f"global_step_{STEPS}/actor/huggingface"
    exported, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    trained = final_state(unbroken, tmp_path)["actor"]["model"]
    torch.testing.assert_close(dict(exported.named_parameters()), trained, rtol=0, atol=0)
    start = load_file(job.parent / "model/model.safetensors")
    assert not any(torch.equal(start[name], trained[name]) for name in trained)


def test_a_resumed_run_ends_bit_for_bit_where_the_unbroken_one_does(job, unbroken, tmp_path):
    out = cut_after_step_3(unbroken, tmp_path)
    assert "Resuming after step 3" in train(job, out, "--device", "cpu", "--gpus", "2")
    assert computed(out) == computed(unbroken)
    torch.testing.assert_close(final_state(out, tmp_path), final_state(unbroken, tmp_path), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ranks", "knobs"),
    [
        (1, fsdp(offload_policy=True)),
        (4, fsdp(fsdp_size=2, param_offload=True, optimizer_offload=True) | ulysses(2) | tokens(22)),
    ],
    ids=["one rank", "four ranks"],
)
def test_a_run_resumes_on_other_ranks_with_other_knobs(job, unbroken, tmp_path, ranks, knobs):
    out, overrides = cut_after_step_3(unbroken, tmp_path), [f"{key}={value}" for key, value in knobs.items()]
    assert "Resuming after step 3" in train(job, out, "--device", "cpu", "--gpus", ranks, *overrides)
    assert_same_within_rounding(out, unbroken, tmp_path)


def test_validating_an_early_checkpoint_adds_a_row_and_changes_nothing_else(job, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    early = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={out}/global_step_3"]
    train(job, out, "trainer.val_only=true", *early)
    *rows, added = metrics(out)
    assert rows == metrics(unbroken)
    scores = {key: value for key, value in rows[2].items() if key.startswith("val-core/")}
    assert scores and {key: added[key] for key in scores} == scores
    assert {path.name for path in out.iterdir()} == {path.name for path in unbroken.iterdir()}


def test_a_run_that_starts_over_destroys_nothing_of_the_earlier_one(job, unbroken, tmp_path):
    out = shutil.copytree(unbroken, tmp_path / "run")
    over = ["trainer.resume_mode=disable", "trainer.save_freq=-1", "trainer.total_training_steps=3"]
    trained = "global_step_3/actor/huggingface"
    assert "trainer.default_local_dir" in train(job, out, *over, f"{A}model.path={out / trained}", status=2)

    assert str(out / "previous_1") in train(job, out, *over, f"{A}actor.optim.lr=0.1")
    assert [path.name for path in out.glob("global_step_*")] == ["global_step_3"]
    assert metrics(out / "previous_1") == metrics(unbroken)
    new, kept, old = (
        (folder / trained / "model-00001.safetensors").read_bytes()
        for folder in (out, out / "previous_1", unbroken)
    )
    assert new != kept == old


def test_another_model_data_set_and_algorithm_are_refused(job, unbroken, tmp_path):
    out = cut_after_step_3(unbroken, tmp_path)
    other = make_model(tmp_path / "other", tied=True, vocab_size=67, seed=1)
    data = make_parquet(tmp_path / "train.parquet", 20)
    changes = [f"{A}model.path={other}", f"data.train_files={data}", "algorithm.adv_estimator=grpo"]
    printed = train(job, out, *changes, status=2)
    for difference in ("actor.weights", "data.train_files", "algorithm.adv_estimator"):
        assert difference in printed
    assert "Traceback" not in printed
    assert metrics(out) == metrics(unbroken)


def test_a_run_does_not_resume_under_a_new_reward_model(job, unbroken, tmp_path):
    classifier = make_model(tmp_path / "classifier", "qwen3", classifier=True, seed=1)
    scorer = ["reward.reward_model.enable=true", f"reward.reward_model.model_path={classifier}"]
    printed = train(job, cut_after_step_3(unbroken, tmp_path), *scorer, status=2)
    assert "reward.reward_model.enable: False then, True now" in printed
    assert "trainer.resume_mode=resume_path" in printed


def test_a_reward_model_scores_validation_where_there_is_no_function(job, tmp_path):
    classifier = str(make_model(tmp_path / "classifier", "qwen3", classifier=True, seed=1))
    scorer = {"enable": True, "model_path": classifier, "max_length": 64, "fsdp_config.param_offload": True}
    overrides = [f"reward.reward_model.{key}={value}" for key, value in scorer.items()]
    overrides += ["reward.custom_reward_function.path=null", "trainer.total_training_steps=1"]
    train(job, tmp_path / "run", *overrides)
    [row] = metrics(tmp_path / "run")
    for source, questions in QUESTIONS.items():
        pairs = zip(questions, greedy_answers(job.parent / "model", questions), strict=True)
        chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs]
        expected = fmean(classifier_scores(classifier, chats, 64))
        assert row[f"val-before/{source}/reward/mean@1"] == pytest.approx(expected, abs=1e-5)


def train_on_two_nodes(hosts, job, out, steps):
    def node(number):
        meeting = ["--nnodes=2", f"--node-rank={number}", f"--master-addr={NAMES[0]}"]
        values = [
            "trainer.nnodes=2",
            f"trainer.default_local_dir={out}",
            f"trainer.total_training_steps={steps}",
        ]
        command = [
            "-m",
            "torch.distributed.run",
            *meeting,
            "--nproc-per-node=1",
            "-m",
            "trainer",
            job,
            *values,
        ]
        return Python(command, out.with_suffix(f".{number}.log"), host=hosts[number], OMP_NUM_THREADS="1")

    with node(0) as first, node(1) as second:
        assert (first.wait(), second.wait()) == (0, 0), first.output + second.output
    return first.output


def test_two_torchrun_nodes_train_save_and_resume(hosts, job, unbroken, tmp_path):
    out = tmp_path / "nodes"
    train_on_two_nodes(hosts, job, out, steps=3)
    assert "Resuming after step 3" in train_on_two_nodes(hosts, job, out, steps=STEPS)
    assert_same_within_rounding(out, unbroken, tmp_path)
