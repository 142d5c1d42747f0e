"""A tiny real job whose reward function misbehaves on cue, and ways to look into its run."""

import json
from contextlib import suppress

import psutil

from tests.support.models import make_model, make_parquet
from tests.support.processes import Python
from tests.support.training import write_job

REWARD = """
import time

calls = 0


def compute_score(data_source, solution_str, ground_truth, extra_info, fault=None):
    global calls
    calls += 1
    if fault == "raises" and extra_info["index"] == 5:
        raise ValueError("no such answer")
    if fault == "sandbox" and extra_info["index"] == 5:
        raise RuntimeError("the answer's program ran out of memory")
    if fault == "hangs" and extra_info["index"] == 5:
        time.sleep(600)
    if fault == "undefined" and extra_info["index"] == 5:
        return float("nan")
    if fault == "huge" and not 4 < calls <= 8:  # on two ranks, in every step but the second
        return 3e38
    time.sleep(0.01)
    return sum(map(ord, solution_str)) % 7 / 7
"""


def make_job(folder):
    """PPO with all the state that a checkpoint must keep: two optimizers, a schedule and a KL controller."""
    (folder / "reward.py").write_text(REWARD)
    return write_job(
        folder,
        {
            "actor_rollout_ref.model.path": str(make_model(folder / "model")),
            "actor_rollout_ref.actor.optim": {"lr": 1e-3, "lr_warmup_steps": 4},
            "actor_rollout_ref.actor.ppo_mini_batch_size": 4,
            "algorithm": {"use_kl_in_reward": True, "kl_ctrl": {"type": "adaptive", "horizon": 20}},
            "data.train_files": str(make_parquet(folder / "train.parquet", 24)),
            "data": {"train_batch_size": 8, "max_prompt_length": 24, "max_response_length": 8},
            "reward.custom_reward_function.path": str(folder / "reward.py"),
            "trainer": {"total_training_steps": 12, "save_freq": 2, "max_actor_ckpt_to_keep": 2},
        },
    )


def start(job, out, *arguments, python=("-m", "tuner"), **variables):
    command = [*python, "train", job, f"trainer.default_local_dir={out}", *arguments]
    return Python(command, out.with_suffix(".log"), OMP_NUM_THREADS="1", **variables)


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def ranks(process):
    """The launcher's ranks, in order. A forked rank has its number in its name, not in its environment."""
    found = {}
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            if child.name().startswith("rank "):
                found[int(child.name().removeprefix("rank "))] = child
            elif "RANK" in child.environ():
                found[int(child.environ()["RANK"])] = child
    return [found[rank] for rank in sorted(found)]


def saved_step(out):
    pointer = out / "latest_checkpointed_iteration.txt"
    return int(pointer.read_text()) if pointer.exists() else 0


def logged_steps(out):
    file = out / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line)["training/global_step"] for line in lines]
