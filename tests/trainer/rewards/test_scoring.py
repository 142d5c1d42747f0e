import json
from contextlib import ExitStack

import pytest

from tests.support.processes import Python

TWO_RANKS = """
import json, sys
from datetime import timedelta

import torch

from trainer.rewards import scoring
from trainer.config.schema import Config
from trainer.rewards.function import RewardProcess
from trainer.data.rows import Example
from trainer.errors import RewardError
from trainer.parallel.world import World, start_process_group

start_process_group(torch.device("cpu"), timedelta(minutes=5))
world = World(torch.device("cpu"), timedelta(minutes=5))
outcomes = []
with RewardProcess(Config(reward={"custom_reward_function": {"path": "reward.py"}})) as scorer:
    for texts in (["1", "bad"], ["worse", "bad"], ["1", "2"]):
        scorer.submit([Example([], "sums", "", {}, f"row {world.rank + 1}")], [texts[world.rank]])
        try:
            results = scoring.collect_scores(scorer, [world.rank], world, heartbeat=int)
            outcomes.append([results[world.rank].score])
        except RewardError as error:
            outcomes.append(str(error))
    outcomes.append(scoring.mean_by_name(result.extras for result in results.values()))
print(json.dumps(outcomes))
"""


@pytest.mark.slow
def test_a_failure_on_one_rank_is_raised_on_all_and_all_see_every_ranks_extra_keys(tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, **_): return {'score': float(solution_str), solution_str: 7}"
    )
    shared = {"WORLD_SIZE": "2", "TRAINER_STORE": str(tmp_path / "store"), "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(Python(["-c", TWO_RANKS], tmp_path / f"{rank}.log", RANK=rank, **shared))
            for rank in "01"
        ]
        for rank in ranks:
            assert rank.wait() == 0, rank.output
    first, second = (json.loads(rank.output.splitlines()[-1]) for rank in ranks)
    assert first[:2] == second[:2]
    assert first[0].startswith("On row 2, ") and "'bad'" in first[0]
    assert first[1].startswith("On row 1, ") and "'worse'" in first[1]
    assert (first[2], second[2]) == ([1], [2])
    assert first[3] == second[3] == {"score": 1.5, "1": 7, "2": 7}
