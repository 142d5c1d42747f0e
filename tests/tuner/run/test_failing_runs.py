"""Real runs through ``tuner train`` that meet bad rewards, bad input, bad disks and too little memory."""

import json
import re

import pytest

from tests.support.faults import logged_steps, saved_step, start
from tests.support.models import make_model
from tests.support.processes import Python
from tests.support.training import metrics, train, write_job

FAULT = "+reward.custom_reward_function.reward_kwargs.fault"
slow = pytest.mark.slow

#: The command, without root's right to ignore permissions. The ranks are new programs, so they lack it.
UNPRIVILEGED = """
import ctypes
from tuner.cli.main import main
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1
ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE)
main()
"""


@slow
@pytest.mark.parametrize(
    ("fault", "ranks", "words"),
    [
        ("raises", 2, "no such answer"),
        ("sandbox", 1, "program ran out of memory"),
        ("hangs", 1, "reward.timeout"),
        ("undefined", 1, "nan"),
    ],
)
def test_a_broken_reward_names_the_row(tiny_job, tmp_path, fault, ranks, words):
    output = train(
        tiny_job, tmp_path / "run", f"{FAULT}={fault}", "reward.timeout=3", "--gpus", ranks, status=1
    )
    error = output.partition("Error: The run failed in ")[2]
    assert "train.parquet, row 6" in error, output
    assert words in error
    assert "by peer" not in output
    assert not (tmp_path / "run/step_downs.json").exists()


@slow
def test_a_gradient_that_is_not_finite_is_skipped_and_several_in_a_row_stop_the_run(tiny_job, tmp_path):
    out = tmp_path / "run"
    fault = (f"{FAULT}=huge", "reward.max_concurrent_calls=1")  # it counts its calls in a global
    output = train(tiny_job, out, *fault, "trainer.max_skipped_updates=3", "--gpus", 2, status=1)
    assert "SKIPPED on all ranks" in output
    assert "trainer.max_skipped_updates" in output.splitlines()[-1]
    assert logged_steps(out) == [1, 2, 3]
    assert 0 < metrics(out)[1]["critic/grad_norm"] < 1e3  # the first step left the weights sound
    manifest = json.loads((out / "global_step_2/checkpoint.json").read_text())
    assert manifest["progress"]["critic"]["optimizer_steps"] == 2  # of four updates


def test_a_cut_file_is_named_once_by_two_ranks(tiny_job, tmp_path):
    (cut := tmp_path / "cut.parquet").write_bytes(tiny_job.with_name("train.parquet").read_bytes()[:-100])
    output = train(tiny_job, tmp_path / "run", f"data.train_files={cut}", "--gpus", 2, status=2)
    assert output.count("cut.parquet") == 1
    assert "Traceback" not in output


@slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("reward.custom_reward_function.path=broken.py", "broken.py"),
        ("data.max_prompt_length=4", "data.max_prompt_length"),
        ("data.train_batch_size=100", "data.train_batch_size"),
        ("actor_rollout_ref.actor.ppo_max_token_len_per_gpu=8", "ppo_max_token_len_per_gpu"),
    ],
)
def test_bad_input_ends_the_run_before_it_begins(tiny_job, tmp_path, change, named):
    (tmp_path / "broken.py").write_text("import no_such_module")
    output = train(tiny_job, tmp_path / "run", change, status=2)
    assert named in output.partition("Error: ")[2]
    assert "Traceback" not in output
    assert not (tmp_path / "run").exists()


@slow
def test_a_models_own_code_runs_only_when_asked_for(tiny_job, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, mark = make_model(tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\nraise ValueError('enough')")
    for name, classes in (
        ("config.json", {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}),
        ("tokenizer_config.json", {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}),
    ):
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | {"auto_map": classes}))
    arguments = (tiny_job, tmp_path / "run", "--model", model, "trainer.total_training_steps=1")
    train(*arguments)
    assert not mark.exists()
    train(*arguments, "actor_rollout_ref.model.trust_remote_code=true", status=2)
    assert mark.exists()


@slow
def test_a_read_only_folder_is_a_clear_error(tiny_job, tmp_path):
    (out := tmp_path / "run").mkdir(mode=0o555)
    with start(tiny_job, out, python=("-c", UNPRIVILEGED)) as run:
        assert run.wait() == 1
    assert f"Cannot write to {out}: Permission denied" in run.output
    assert "Traceback" not in run.output


@slow
def test_a_run_whose_checkpoint_will_not_fit_does_not_start(tmp_path):
    model = {"path": "qwen2.5-32b", "override_config": {"intermediate_size": 2**30}}
    job = write_job(tmp_path, {"actor_rollout_ref.model": model, "trainer.save_freq": 1})
    output = train(job, tmp_path / "run", "--weights", "random", status=1)
    assert re.search("GiB free; a checkpoint needs", output)


@slow
def test_a_real_oom_steps_down_and_resumes_from_the_checkpoint(tmp_path):
    limit = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu"
    model = make_model(tmp_path / "model", intermediate_size=8192, num_hidden_layers=4)
    values = {
        "actor_rollout_ref.model": {"path": str(model), "enable_gradient_checkpointing": False},
        "actor_rollout_ref.rollout": {"log_prob_max_token_len_per_gpu": 256, "max_num_batched_tokens": 256},
        "algorithm": {"adv_estimator": "grpo"},
        "actor_rollout_ref.rollout.n": 2,
        "data": {"train_batch_size": 8, "max_prompt_length": 126, "max_response_length": 2},
        "actor_rollout_ref.model.share_prompts": False,
        "trainer": {"save_freq": 1, "val_before_train": False, "total_training_steps": 1},
        limit: 2048,
    }
    job, out = write_job(tmp_path, values), tmp_path / "run"
    train(job, out, "--lengths", "max")
    first = metrics(out)[0]
    others = max(peak for name, peak in first.items() if re.match("memory_gib/peak/(?!update_actor)", name))
    cap = others + 0.75 * (first["memory_gib/peak/update_actor"] - others)

    output = train(
        job, out, "--lengths", "max", "--gpu-memory", cap, "trainer.total_training_steps=2", status=1
    )
    assert "ran out of memory in update_actor" in output
    assert "did NOT fit" in output
    assert output.count("Resuming after step 1") >= 2
    assert json.loads((out / "step_downs.json").read_text())[0]["after"] == {limit: 1024}
    assert (logged_steps(out), saved_step(out)) == ([1, 2], 2)


#: ``python -m trainer``, with an engine whose error quotes the job's key.
LEAKING_ENGINE = """
import runpy, sys
from trainer.step import Step

def gen(step):
    arguments = step.config.actor_rollout_ref.rollout.engine_kwargs
    raise ValueError(f"{arguments} was refused; argv {sys.argv[1:]}")

Step.gen = gen
runpy.run_module("trainer", run_name="__main__")
"""


@pytest.mark.slow
def test_an_unsupervised_run_masks_secrets_and_hides_its_command_line_from_loggers(tiny_job, tmp_path):
    secret = "+actor_rollout_ref.rollout.engine_kwargs.vllm.hf_token=hunter2"
    with Python(["-c", LEAKING_ENGINE, tiny_job, secret], tmp_path / "log", OMP_NUM_THREADS="1") as run:
        assert run.wait() == 1
    assert "was refused; argv []" in run.output
    assert "hunter2" not in run.output
