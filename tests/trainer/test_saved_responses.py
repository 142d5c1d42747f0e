"""A real run on two ranks, with a batch reward function, that saves its responses and resumes."""

import json
import shutil
from statistics import fmean

import pytest

from tests.support.layouts import A
from tests.support.models import make_model, make_parquet
from tests.support.training import metrics, train, write_job

pytestmark = pytest.mark.slow

REWARD = """
def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
    return [
        {"score": sum(map(ord, text)) % 8 / 8, "place": place, "of": len(solution_strs), "pred": text[:1]}
        for place, text in enumerate(solution_strs)
    ]
"""
QUESTIONS = ["abc", "hello there", "x"]


def read(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    (folder / "reward.py").write_text(REWARD)
    held_out = [
        {"data_source": "val", "prompt": each, "reward_model": {"ground_truth": each}} for each in QUESTIONS
    ]
    values = {
        "data.train_files": str(make_parquet(folder / "train.parquet", 8)),
        "data.val_files": str(make_parquet(folder / "val.parquet", held_out)),
        "data": {"train_batch_size": 4, "max_prompt_length": 16, "max_response_length": 6},
        A + "model.path": str(make_model(folder / "model", initializer_range=0.3)),
        A + "rollout": {"n": 2, "val_kwargs": {"n": 2, "do_sample": True, "temperature": 1}},
        "algorithm.adv_estimator": "grpo",
        "reward.custom_reward_function.path": str(folder / "reward.py"),
        "reward.reward_manager.name": "batch",
        "trainer": {
            "total_training_steps": 2,
            "save_freq": 1,
            "n_gpus_per_node": 2,
            "log_val_generations": 1,
        },
        "trainer.rollout_data_dir": str(folder / "responses"),
        "trainer.validation_data_dir": str(folder / "responses"),
    }
    return write_job(folder, values)


@pytest.fixture(scope="module")
def printed(job):
    return train(job, job.parent / "run")


def test_every_response_of_every_rank_is_saved_in_order_with_the_score_that_was_trained_on(job, printed):
    saved = job.parent / "responses"
    assert set(files(saved)) == {"1.jsonl", "2.jsonl", "validation/0.jsonl", "validation/2.jsonl"}
    for step, row in enumerate(metrics(job.parent / "run"), 1):
        records = read(saved / f"{step}.jsonl")
        assert [record["uid"] for record in records] == [f"{id // 2}_{id % 2}" for id in range(8)]
        assert [(record["place"], record["of"]) for record in records] == [(id, 8) for id in range(8)]
        assert all(record["score"] == sum(map(ord, record["output"])) % 8 / 8 for record in records)
        assert fmean(record["score"] for record in records) == row["critic/score/mean"] > 0


def test_validation_is_saved_shown_and_put_to_a_vote(job, printed):
    records, row = read(job.parent / "responses/validation/2.jsonl"), metrics(job.parent / "run")[-1]
    assert [record["gts"] for record in records] == [question for question in QUESTIONS for _ in range(2)]
    assert all(
        record["gts"] in record["input"] and record["pred"] == record["output"][:1] for record in records
    )
    assert row["val-core/val/reward/mean@2"] == pytest.approx(fmean(record["score"] for record in records))
    worst = row["val-aux/val/reward/worst@2/mean"]
    assert worst < row["val-core/val/reward/maj@2/mean"] < row["val-core/val/reward/best@2/mean"]
    assert [printed.count(f"Validation sample 1 at step {step}.") for step in (0, 1, 2)] == [1, 0, 1]
    before = [line for line in printed.splitlines() if line.startswith("val-before/")]
    assert before and all("/mean@2: " in line for line in before)
    assert "val-before/val/reward/best@2/mean" in metrics(job.parent / "run")[0]


def test_a_resumed_run_leaves_the_same_files(job, printed, tmp_path):
    out = shutil.copytree(job.parent / "run", tmp_path / "run")
    saved = shutil.copytree(job.parent / "responses", tmp_path / "responses")
    shutil.rmtree(out / "global_step_2")
    (saved / "validation/2.jsonl").unlink()
    train(job, out, f"trainer.rollout_data_dir={saved}", f"trainer.validation_data_dir={saved}")
    assert files(saved) == files(job.parent / "responses")
