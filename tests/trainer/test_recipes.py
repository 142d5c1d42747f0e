"""On two ranks, each recipe teaches a tiny random model to repeat the prompt's digit, and resumes exactly."""

from statistics import fmean

import pytest

from tests.support.layouts import A, under
from tests.support.models import make_model, make_parquet
from tests.support.recordings import run_ranks
from tests.support.training import computed, metrics
from trainer.config.rules import problems
from trainer.config.schema import Config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # the first test waits for all the runs

STEPS, SAVED = 30, 26
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info, weight=0.5):
    return weight * solution_str.count(ground_truth)
"""
ACTOR, FILTER = A + "actor", "algorithm.filter_groups"
JOB = {
    **under(["data"], train_batch_size=8, max_prompt_length=8, max_response_length=2),
    **under([A + "rollout"], name="hf", n=16),
    **under([ACTOR], ppo_mini_batch_size=4, entropy_coeff=0.05, **{"optim.lr": 3e-3}),
    **under(["trainer"], device="cpu", n_gpus_per_node=2, total_training_steps=STEPS, save_freq=SAVED),
    A + "model.enable_gradient_checkpointing": False,
    "algorithm.adv_estimator": "grpo",
}
DAPO = {
    **under([FILTER], enable=True, metric="acc"),
    **under(["reward.reward_kwargs.overlong_buffer_cfg"], enable=True, len=1, penalty_factor=0.01),
    "reward.reward_manager.name": "dapo",
    "data.gen_batch_size": 12,
    ACTOR + ".clip_ratio_high": 0.28,
}
RECIPES = {
    "dapo": DAPO,
    "gspo": under([ACTOR], loss_agg_mode="seq-mean-token-mean", **{"policy_loss.loss_mode": "gspo"}),
    "rloo": {"algorithm.adv_estimator": "rloo", ACTOR + ".entropy_coeff": 0.01},
    "remax": {"algorithm.adv_estimator": "remax", ACTOR + ".entropy_coeff": 0.01},
}
NO_SIGNAL = {"reward.custom_reward_function.reward_kwargs": {"weight": 0}, A + "rollout.n": 2}
SHORT_RUNS = {
    "limited": DAPO | NO_SIGNAL | {FILTER + ".max_num_gen_batches": 3},
    "unlimited": DAPO | NO_SIGNAL | {"data.gen_batch_size": 64},
    "mistyped": DAPO | {FILTER + ".metric": "accuracy"},
    "random": DAPO | NO_SIGNAL | {"data.gen_batch_size": 6, "trainer.total_training_steps": 2},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder that holds each run's folder or error."""
    folder = tmp_path_factory.mktemp("recipes")
    rows = [{"data_source": "echo", "prompt": d, "reward_model": {"ground_truth": d}} for d in "1234" * 16]
    (folder / "reward.py").write_text(REWARD)
    out = folder / "out"
    files = {
        "data.train_files": [str(make_parquet(folder / "echo.parquet", rows))],
        A + "model.path": str(make_model(folder / "model")),
        "reward.custom_reward_function.path": str(folder / "reward.py"),
    }
    jobs = RECIPES | SHORT_RUNS
    for name, recipe in RECIPES.items():
        checkpoint = str(out / name / f"global_step_{SAVED}")
        jobs[f"{name} resumed"] = recipe | under(
            ["trainer"], resume_mode="resume_path", resume_from_path=checkpoint
        )
    configs = {
        name: [Config().with_values(JOB | files | values | {"trainer.default_local_dir": str(out / name)})]
        for name, values in jobs.items()
    }
    assert not any(problems(config) for (config,) in configs.values())
    print(run_ranks("tests.support.training_rank", configs, out, ranks=2))
    return out


@pytest.mark.parametrize("name", RECIPES)
def test_the_reward_rises(runs, name):
    scores = [row["critic/score/mean"] for row in metrics(runs / name)]
    assert len(scores) == STEPS
    assert fmean(scores[:2]) < 0.1
    assert fmean(scores[-5:]) > 0.5, scores  # a policy that ignores the prompt gets at most 0.25


@pytest.mark.parametrize("name", RECIPES)
def test_a_resumed_run_is_the_unbroken_one(runs, name):
    assert computed(runs / f"{name} resumed") == computed(runs / name)[SAVED:]
    unbroken, resumed = (
        runs / run / f"global_step_{STEPS}/actor/huggingface/model-00001.safetensors"
        for run in (name, f"{name} resumed")
    )
    assert resumed.read_bytes() == unbroken.read_bytes()


def test_dynamic_sampling_goes_through_the_data_a_round_at_a_time(runs):
    rows, drawn = metrics(runs / "dapo"), 0
    assert len({row["train/num_gen_batches"] for row in rows[:SAVED]}) > 1
    for row in rows:
        assert row["training/epoch"] == drawn // (64 // 12)
        drawn += row["train/num_gen_batches"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("limited", "filtered out all 36 groups of step 1, in 3 rounds"),
        ("unlimited", "filtered out all 512 groups of step 1, in 8 rounds"),
        ("mistyped", "algorithm.filter_groups.metric names accuracy, but on"),
    ],
)
def test_a_batch_that_cannot_be_filled_stops_the_run(runs, name, message):
    assert message in (runs / f"{name}.error").read_text()


def test_a_rehearsal_runs_the_same_rounds_whatever_the_scores(runs):
    rows = metrics(runs / "random")
    assert [row["train/num_gen_batches"] for row in rows] == [3, 3]
    assert all(row["actor/grad_norm"] > 0 and row["training/rollout_probs_diff_max"] < 1e-5 for row in rows)
