"""The scorers, DAPO's reward manager and validation's statistics against verl's recorded outputs.

The variable ALGORITHM_REFERENCE may name another file of the same form.
"""

import json
import os
from pathlib import Path

import pytest

from tests.support.scoring import rows, scored
from trainer.config.schema import Config
from trainer.rewards.function import RewardProcess
from trainer.telemetry.validation_metrics import validation_metrics

FILE = Path(os.environ.get("ALGORITHM_REFERENCE") or Path(__file__).parents[1] / "algorithm_reference.json")
REFERENCE = json.loads(FILE.read_text())


def cases(function):
    found = [case for case in REFERENCE["cases"] if case["function"] == function]
    assert found, f"{FILE} has no case of {function}"
    return pytest.mark.parametrize(
        ("inputs", "expected"),
        [pytest.param(case["inputs"], case["expected"], id=case["id"]) for case in found],
    )


def close_to(expected):
    return pytest.approx(expected, rel=REFERENCE["tolerance"]["rtol"], abs=REFERENCE["tolerance"]["atol"])


@pytest.fixture(scope="module")
def built_in():
    with RewardProcess(Config()) as process:
        yield process


@cases("default_compute_score")
def test_algorithm_reference_scorers(built_in, inputs, expected):
    built_in.submit(rows(1, inputs["data_source"], inputs["ground_truth"]), [inputs["solution_str"]])
    [score], [result] = built_in.collect(heartbeat=int), built_in.results
    assert (result.extras | result.texts if isinstance(expected["result"], dict) else score) == expected[
        "result"
    ]


@cases("DAPORewardManager.run_single")
def test_algorithm_reference_length_penalty(tmp_path, inputs, expected):
    (tmp_path / "reward.py").write_text("def compute_score(ground_truth, **_): return ground_truth")
    reward = {
        "custom_reward_function": {"path": str(tmp_path / "reward.py")},
        "reward_manager": {"name": "dapo"},
        "reward_kwargs": {name: inputs[name] for name in ("max_resp_len", "overlong_buffer_cfg")},
    }
    prompts = [row for score in inputs["score"] for row in rows(1, truth=score)]
    values, extras = scored(Config(reward=reward), prompts, inputs["valid_response_length"])
    found = {name: [each[name] for each in extras.values()] for name in extras[0]}
    assert found | {"reward_score": values.tolist()} == {
        name: close_to(list(map(float, numbers))) for name, numbers in expected.items()
    }


@cases("process_validation_metrics")
def test_algorithm_reference_validation(inputs, expected):
    columns, uids = inputs["infos_dict"], inputs["sample_uids"]
    sources = dict(zip(uids, inputs["data_sources"], strict=True))
    order = [index for uid in sources for index, each in enumerate(uids) if each == uid]
    responses = [{name: values[index] for name, values in columns.items()} for index in order]
    assert validation_metrics(list(sources.values()), responses, "val") == close_to(
        {
            f"val/{source}/{name}/{statistic}": value
            for source, names in expected.items()
            for name, statistics in names.items()
            for statistic, value in statistics.items()
        }
    )
