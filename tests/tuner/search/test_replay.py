import math
import re
import statistics
from pathlib import Path

import pytest

from benchmarks.replay.record import record
from benchmarks.replay.samplers import Effort, Replay, compare, rows, tuner_effort
from benchmarks.replay.table import Table, pool_generation
from tests.support.simulated_pool import SimulatedPool, make_space
from tuner.records import Hardware
from tuner.space.knobs import KEYS

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    space = make_space("ppo-7b")
    gpu = Hardware(
        device="cuda",
        name="Simulated",
        count=1,
        memory_kind="nvml",
        card_gib=79,
        headroom_gib=4,
        host_gib=128,
    )
    pool, file = SimulatedPool(space), tmp_path_factory.mktemp("replay") / "table.json"
    record(Table(job=space.job, hardware=gpu, shares=[0.1, 0.3, 0.5, 0.9]), file, pool)
    return Table.model_validate_json(file.read_text()), pool


def test_a_recorded_table_replays_with_no_workers(recorded):
    table, pool = recorded
    assert {request.rehearsal.gpu_memory_gib for request in pool.requests} == {79}
    assert len(pool.requests) < len(table.results) / 3
    assert pool.starts == len(table.starts) == 2  # 0.1 starves the engine, and 0.9 cannot fit
    spent = {name: statistics.median_high(seeds) for name, seeds in compare(table, seeds=2).items()}
    assert spent["tuner"] < min(spent["plain TPE"], spent["random"])


def test_a_lucky_generation_does_not_make_its_engine_the_best(recorded):
    table = recorded[0].model_copy(deep=True)
    timed = {name: result for name, result in table.results.items() if name.startswith("gen ") and result}
    assert len(timed) == 2
    replays = []
    for times in ((6.0, 8.0), (8.0, 6.0)):
        for result, seconds in zip(timed.values(), times, strict=True):
            result.seconds = seconds
        replays.append(compare(table, seeds=1))
    assert replays[0] == replays[1]


def test_a_replay_charges_a_first_start_then_restarts_and_no_warm_up_for_generation(recorded):
    table = recorded[0].model_copy(deep=True, update={"starts": [30.0, 9.0], "wall_seconds": 1e6})
    for name, result in table.results.items():
        if name.startswith("gen ") and result:
            result.seconds = 6.0
    replay, spent = Replay(table, table.space(), 0), []
    for share in (0.5, 0.3, 0.3):
        replay.run(replay.space.own | {KEYS["gen", "gpu_memory_utilization"]: share}, ("gen",))
        spent.append(replay.spent)
    assert spent == [36, 51, 57]


def published():
    return Table.model_validate_json((ROOT / "reports/published/replay.json").read_bytes())


@pytest.mark.parametrize(("small", "expected"), [(5.0, [7.0, 7.0, 7.0]), (9.0, [9.0, 7.5, 7.5])])
def test_a_cache_too_small_for_the_batch_may_be_slower_but_never_faster(small, expected):
    table = published()
    names = [f"gen {KEYS['gen', 'gpu_memory_utilization']}={share}" for share in (0.1, 0.3, 0.5)]
    for name, seconds in zip(names, (small, 7.0, 8.0), strict=True):
        table.results[name].seconds = seconds
    pooled = pool_generation(table, table.space())
    assert [pooled.results[name].seconds for name in names] == expected


def test_a_sampler_that_gives_up_has_only_a_bound():
    plain = [Effort(300), Effort(2000, gave_up=True), Effort(3000, gave_up=True)]
    *_, row = rows({"tuner": [Effort(100)] * 3, "random": plain})
    assert row == "| random | 1 of 3 | over 2,000 | 300 | over 3,000 | under 0.05 |"
    *_, ours, row = rows({"tuner": [Effort(math.inf, gave_up=True)] * 3, "random": plain})
    assert ours == "| tuner | 0 of 3 | never | never | never | - |"
    assert row.endswith("| - |")


def test_the_phase_sampler_needs_under_a_third_of_tpes_time_on_the_published_table():
    table = published()
    effort = tuner_effort(Replay(pool_generation(table, table.space()), table.space(), seed=0))
    tpe = re.search(r"\| plain TPE \| \d+ of 20 \| ([\d,]+) \|", (ROOT / "docs/performance.md").read_text())
    assert effort.seconds < float(tpe[1].replace(",", "")) / 3
