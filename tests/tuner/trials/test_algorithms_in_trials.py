"""Every kind of request works for what an estimator or a loss declares, and no trial skips a response.

Run as a module, this file is a rank that serves the requests, and writes down the work that each one did.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support.layouts import A, tokens, under
from tests.support.models import make_model, make_parquet
from tests.support.recordings import run_ranks
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.roles import phases
from trainer.config.rules import problems
from trainer.config.schema import Config
from trainer.runtime.inputs import Inputs
from trainer.runtime.passes import Pass
from trainer.runtime.process import run_rank
from trainer.runtime.rank import Rank
from trainer.runtime.startup import join
from tuner.trials.engine_timer import EngineTimer
from tuner.trials.measure import TrialExecutor
from tuner.trials.protocol import TrialRequest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ESTIMATOR, LOSS = "algorithm.adv_estimator", A + "actor.policy_loss.loss_mode"
CORRECTION = ["algorithm.rollout_correction"]
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"score": len(solution_str), "acc": sum(map(ord, solution_str)) % 7 == 1}
"""
JOB = {
    **under(["data"], train_batch_size=4, max_prompt_length=16, max_response_length=6),
    **under([A + "rollout"], name="hf", n=3),
    **tokens(32),
    A + "actor.ppo_mini_batch_size": 2,
    "trainer.device": "cpu",
}
JOBS = {
    "dapo": {
        ESTIMATOR: "gdpo",
        "algorithm.gdpo_reward_keys": ["acc"],
        LOSS: "kl_cov",
        "data.gen_batch_size": 3,
    }
    | under(["algorithm.filter_groups"], enable=True, metric="acc"),
    "remax": {ESTIMATOR: "remax", "reward.reward_model.enable": True, "algorithm.use_kl_in_reward": True}
    | under(
        CORRECTION,
        bypass_mode=True,
        loss_type="reinforce",
        rollout_is="token",
        rollout_is_batch_normalize=True,
    ),
    "otb": {ESTIMATOR: "optimal_token_baseline", LOSS: "clip_cov"}
    | under(CORRECTION, rollout_is="token", rollout_rs="seq_mean_k3", rollout_rs_threshold=0.1),
    "passk": {ESTIMATOR: "grpo_passk"},  # which gives most responses no advantage, whatever the scores
}
REQUESTS = {
    "trial": {"kind": "trial"},
    "update": {"kind": "trial", "phases": ("update_actor",)},
    "check": {"kind": "check"},
    "steps": {"kind": "steps"},
    "warm steps": {"kind": "steps"},
    "part": {"kind": "steps", "part": 0.5},  # as if the step were long
}


def serve_all(config, rank):
    """The events and the work of each request, at the lengths of one real rollout."""
    events, engine, found = mock.Mock(), rank.engine, {}
    executor = TrialExecutor(rank, events)
    executor.serve(TrialRequest(kind="lengths", config=config, rehearsal=Rehearsal()))
    found["lengths"] = events.send.call_args.kwargs["lengths"]
    for name, fields in REQUESTS.items():
        events.reset_mock()
        with (
            mock.patch.object(engine, "generate", wraps=engine.generate) as generate,
            mock.patch.object(EngineTimer, "cheaper_than_the_step", return_value=name == "part"),
            mock.patch.object(engine, "load", wraps=engine.load) as load,
            mock.patch.object(Pass, "accumulate", autospec=True, side_effect=Pass.accumulate) as accumulate,
        ):
            rehearsal = Rehearsal(lengths=Lengths(**found["lengths"]))
            executor.serve(TrialRequest(config=config, rehearsal=rehearsal, **fields))
        plans = [call.args[1] for call in accumulate.call_args_list]
        found[name] = {
            "seconds": {
                c.kwargs["name"]: c.kwargs["result"]["seconds"]
                for c in events.send.call_args_list
                if c.args == ("phase",)
            },
            "generated": [
                [request.max_tokens for request in call.args[0]] for call in generate.call_args_list
            ],
            "wakes": load.call_count,
            "trained": sum(len(unit) for plan in plans for micro_batch in plan for unit in micro_batch),
        }
    return found


def main(events):
    world = None
    for name, (fields,) in json.loads(Path(sys.argv[1]).read_text()).items():
        config = Config.model_validate(fields)
        world = world or join(config)
        rank = Rank(config, Rehearsal(), Inputs.open(config, Rehearsal()), world, events)
        found = serve_all(config, rank) | {"phases": phases(config)}
        (Path(sys.argv[2]) / f"{name}.json").write_text(json.dumps(found))
        rank.close()
    return 0


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trials")
    (folder / "reward.py").write_text(REWARD)
    files = {
        A + "model.path": str(make_model(folder / "model", eos_token_id=[3, *range(52, 64)])),
        "reward.reward_model.model_path": str(make_model(folder / "classifier", classifier=True)),
        "reward.custom_reward_function.path": str(folder / "reward.py"),
        "data.train_files": [str(make_parquet(folder / "train.parquet"))],
    }
    jobs = {name: [Config().with_values(JOB | files | values)] for name, values in JOBS.items()}
    validating = {"data.val_files": files["data.train_files"], A + "rollout.max_num_seqs": 20}
    validating |= under([A + "rollout.val_kwargs"], do_sample=True, temperature=1.0, top_p=0.7, n=2)
    jobs["passk"] = [jobs["passk"][0].with_values(validating)]
    assert not any(problems(config) for (config,) in jobs.values())
    print(run_ranks("tests.tuner.trials.test_algorithms_in_trials", jobs, folder / "out", ranks=1))
    return {name: json.loads((folder / "out" / f"{name}.json").read_text()) for name in jobs}


@pytest.mark.parametrize("name", JOBS)
def test_every_phase_is_timed_and_every_response_is_trained_on(served, name):
    found = served[name]
    assert list(found["trial"]["seconds"]) == list(found["steps"]["seconds"]) == found["phases"]
    assert list(found["part"]["seconds"]) == found["phases"]
    assert set(found["phases"]) < found["check"]["seconds"].keys()
    assert found["update"]["seconds"]["update_actor"] > 0
    assert found["warm steps"]["trained"] == 12


def test_every_trial_runs_the_rounds_of_the_real_rollout_on_one_wake(served):
    lengths, trial, steps = (served["dapo"][key] for key in ("lengths", "trial", "warm steps"))
    assert len(trial["generated"]) == lengths["rounds"] > 2
    assert trial["generated"] == steps["generated"]
    assert [length for each in trial["generated"] for length in each][:12] == lengths["responses"]
    assert trial["wakes"] == 1


def test_remax_generates_its_greedy_responses_in_a_trial_too(served):
    assert list(map(len, served["remax"]["trial"]["generated"])) == [12, 4]


def test_the_check_samples_as_many_sequences_at_once_as_a_whole_validation_does(served):
    assert list(map(len, served["passk"]["check"]["generated"])) == [12, 20, 8]


if __name__ == "__main__":
    run_rank(main)
