import statistics

import pytest

from benchmarks.replay import Replay, Table, compare, record
from tests.support.simulated_pool import SimulatedPool, make_space
from tuner.records import Hardware
from tuner.space.knobs import KEYS


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    space = make_space("ppo-7b")
    card = Hardware(
        device="cuda",
        name="Simulated",
        count=1,
        memory_kind="nvml",
        card_gib=79,
        headroom_gib=4,
        host_gib=128,
    )
    pool, file = SimulatedPool(space), tmp_path_factory.mktemp("replay") / "table.json"
    record(Table(job=space.job, hardware=card, shares=[0.1, 0.3, 0.5, 0.9]), file, pool)
    return Table.model_validate_json(file.read_text()), pool


def test_a_recorded_table_replays_with_no_workers(recorded):
    table, pool = recorded
    assert {request.rehearsal.gpu_memory_gib for request in pool.requests} == {79}
    assert len(pool.requests) < len(table.results) / 3
    assert pool.starts == len(table.starts) == 2  # 0.1 starves the engine, and 0.9 cannot fit
    spent = {name: statistics.median(seconds) for name, seconds in compare(table, seeds=2).items()}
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
