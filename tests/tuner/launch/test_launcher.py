"""The launcher on two hosts, mostly over scripted ranks."""

import itertools
import json
import re
import signal
import sys
import time

import pytest

from tests.support.faults import family, logged_steps, make_job
from tests.support.hosts import INTERFACE, NAMES, by_hand
from tests.support.processes import Python, alive, wait_until
from tests.support.programs import program
from tests.support.trials import job, pids
from trainer.config.load import load_job
from tuner.trials.protocol import Outcome

pytestmark = pytest.mark.slow

LIMIT = "actor_rollout_ref.actor.ppo_max_token_len_per_gpu"
FOREVER = ["sleep", 600]
#: Copies all that crosses the cable to stdout.
CAPTURE = f"""
import os, socket
cable = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
cable.bind(({INTERFACE!r}, 0))
os.write(1, b"capturing")
while True:
    os.write(1, cable.recv(1 << 17))
"""


def two_nodes(*actions, values=None, ranks=1, **options):
    return job(actions, ranks=ranks, values={"trainer.nnodes": 2} | (values or {}), **options)


@pytest.fixture
def node(hosts, tmp_path):
    """Starts a node, which is killed after the test."""
    started, numbers = [], itertools.count()

    def node(index, config, kind="train", variables=None, **plan):
        file = tmp_path / f"node{next(numbers)}.json"
        file.write_text(json.dumps(plan | {"config": config.model_dump(mode="json")}))
        command, variables = ["-m", "tests.support.scripted_node", kind, file], variables or {}
        log = file.with_suffix(".log")
        started.append(Python(command, log, host=hosts[index], **by_hand(index) | variables))
        return started[-1]

    yield node
    for process in started:
        process.kill()
        process.wait()


def statuses(*nodes):
    return [node.wait(60) for node in nodes]


@pytest.mark.parametrize("device", ["cpu", "cuda"])  # GPUs restart from spare workers
def test_two_nodes_serve_fail_and_restart_together(node, tmp_path, device):
    def gen(**result):
        return ["phase", "gen", {"seconds": 1, "host_gib": 1} | result]

    def at(limit, *actions):
        return ["when", LIMIT, limit, actions]

    oom = [["heartbeat", "ref"], ["fail", "oom", "out of memory"]]
    config = two_nodes(
        *(["meet"], gen(), at(3000, FOREVER), at(4000, FOREVER)),
        rank0=[["meet"], gen(), at(3000, FOREVER), at(4000, ["crash"])],
        rank3=[["meet"], gen(seconds=9, host_gib=5), at(3000, *oom), at(4000, FOREVER)],
        ranks=2,
        device=device,
    )
    requests = [{LIMIT: limit} for limit in (1000, 2000, 3000, 4000, 5000)]
    first, second = (node(index, config, "search", requests=requests) for index in (0, 1))
    assert statuses(first, second) == [0, 0], first.output + second.output
    lines = [line for line in first.output.splitlines() if line.startswith("{")]
    cold, warm, far, near, again = map(Outcome.model_validate_json, lines)
    assert [outcome.status for outcome in (cold, warm, again)] == ["ok"] * 3
    merged = cold.steps[0]["gen"]
    assert (merged.seconds, merged.host_gib) == (9, 6)  # the host's memory is summed within a node
    assert (far.status, far.failed_phase, far.cause) == ("oom", "ref", "rank 3: out of memory")
    assert near.cause.startswith("rank 0: killed by signal")
    for log in (tmp_path / "trials.log", second.log):
        assert len(pids(log)) <= 6  # only a failure restarts them
        assert not any(map(alive, pids(log)))


def test_an_oom_on_one_node_steps_both_down(node, tmp_path):
    values = ["trainer.nnodes=2", f"trainer.default_local_dir={tmp_path}", "trainer.total_training_steps=1"]
    config = load_job(make_job(tmp_path), values).config
    command = [sys.executable, "-P", "-m", "tests.support.hungry_rank"]
    first, second = (node(i, config, variables={"OMP_NUM_THREADS": "1"}, command=command) for i in (0, 1))
    assert statuses(first, second) == [0, 0], first.output + second.output
    assert "ran out of memory in update_actor: rank 1: OutOfMemoryError" in first.output
    for each in (first, second):
        assert re.findall(r"updating with (\d+) tokens", each.output) == ["16384", "32"]
    assert logged_steps(tmp_path) == [1]


def test_a_node_that_waits_for_another_has_not_hung_until_both_are_silent(node):
    busy = [["heartbeat", "gen"], ["crawl", 3, "heartbeat"], ["say", "went on"], FOREVER]
    config = two_nodes(["heartbeat", "ref"], FOREVER, rank1=busy)
    first, second = (node(index, config, variables={"TUNER_HANG_SECONDS": "1"}) for index in (0, 1))
    assert statuses(first, second) == [1, 1]
    assert "went on" in second.output
    assert "The run hung" in first.output and "Node 0 has ended: The run hung" in second.output


def test_neither_the_config_nor_a_secret_crosses_the_network(node, hosts, tmp_path):
    secret, folder = "sk-4f9c2e7a1b", "private-rows"
    values = {
        "data.train_files": [folder],
        "reward.custom_reward_function.reward_kwargs": {"api_key": secret},
    }
    config = two_nodes(FOREVER, rank1=[["say", folder], ["fail", "error", f"bad {secret}"]], values=values)
    with Python(["-c", CAPTURE], tmp_path / "cable", host=hosts[0]) as capture:
        capture.until(lambda: capture.log.stat().st_size)
        assert statuses(node(0, config), node(1, config)) == [1, 1]
        capture.until(lambda: b'"end"' in capture.log.read_bytes())
    traffic = capture.log.read_bytes()
    assert LIMIT.encode() in traffic and b"bad ********" in traffic
    assert secret.encode() not in traffic and folder.encode() not in traffic


@pytest.mark.parametrize(
    ("values", "plan", "words"),
    [
        ({"trainer.seed": 7}, {}, "its digest of the trainer settings is"),
        ({}, {"patch": {"cluster.__version__": "0.0.1"}}, "its version of tuner is 0.0.1"),
        ({}, {"kind": "search", "requests": []}, "its command is search, and node 0's is train"),
    ],
)
def test_a_node_that_differs_is_refused_by_name(node, values, plan, words):
    first = node(0, two_nodes(), patch={"store._LINGER_SECONDS": 0.5})  # a refused node reads no more
    second = node(1, two_nodes(values=values), **plan)
    assert statuses(first, second) == [2, 2]
    for each in (first, second):
        assert f"Node 1 ({NAMES[1]}) is refused: {words}" in each.output
        assert not pids(each.log)


def test_a_second_node_with_the_same_index_is_refused_and_the_run_goes_on(node, tmp_path):
    config = two_nodes(["wait_for", str(tmp_path / "go")])
    first, second = node(0, config), node(1, config)
    second.until(lambda: pids(second.log))
    late = node(1, config)
    assert late.wait(60) == 2 and "another node has that index" in late.output
    (tmp_path / "go").touch()
    assert statuses(first, second) == [0, 0]


def test_two_nodes_with_one_index_end_a_job_that_is_still_gathering(node):
    config = two_nodes(values={"trainer.nnodes": 3})
    nodes = [node(index, config) for index in (0, 1, 1)]
    assert statuses(*nodes) == [2, 2, 2]
    assert all("another node has that index" in each.output for each in nodes)


def test_a_node_that_never_joins_is_named(node):
    config = two_nodes(values={"trainer.nnodes": 3})
    second = node(1, config)
    first = node(0, config, patch={"cluster._JOIN_SECONDS": 2})
    assert statuses(first, second) == [1, 1]
    assert all("Node 2 did not join" in each.output for each in (first, second))


def test_a_node_that_cannot_end_its_ranks_is_not_waited_for_forever(node, tmp_path):
    config = two_nodes(["wait_for", str(tmp_path / "go")])
    first, second = node(0, config, patch={"launcher._REPORT_SECONDS": 0.5}), node(1, config)
    second.until(lambda: pids(second.log))
    (reaper,) = (member for member in family(second) if member.pid not in pids(second.log))
    reaper.suspend()  # the node waits for it as for a rank in a driver, and its heartbeats go on
    try:
        (tmp_path / "go").touch()
        assert first.wait(60) == 1
    finally:
        reaper.resume()
    assert second.wait(60) == 1
    assert all("Node 1 did not report" in each.output for each in (first, second))


def test_a_signal_that_also_kills_a_nodes_workers_is_not_recorded_as_their_failure(node):
    config = two_nodes(FOREVER)
    first, second = (node(index, config, "search", requests=[{}]) for index in (0, 1))
    wait_until(lambda: pids(second.log))
    workers = family(second)
    first.send_signal(signal.SIGSTOP)  # so that it learns of both at once
    for process in (second, *workers):
        process.terminate()
    wait_until(lambda: not any(alive(worker.pid) for worker in workers))
    first.send_signal(signal.SIGCONT)
    assert all(statuses(first, second))
    assert "KeyboardInterrupt" in first.output and '"status"' not in first.output


def test_a_signal_on_any_node_stops_a_search(node):
    config = two_nodes(FOREVER)
    first, second = (node(index, config, "search", requests=[{}]) for index in (0, 1))
    second.until(lambda: pids(second.log))
    second.send_signal(signal.SIGTERM)
    assert all(statuses(first, second))
    assert "KeyboardInterrupt" in first.output
    assert not any(map(alive, pids(second.log)))


def test_a_cut_cable_ends_both_nodes(node, hosts):
    """No connection is closed, just as when a node loses power."""
    sooner = {"cluster._LOST_SECONDS": 3, "cluster._LEAVE_SECONDS": 0.1, "store._HEARTBEAT_SECONDS": 0.2}
    first, second = (node(index, two_nodes(FOREVER), patch=sooner) for index in (0, 1))
    wait_until(lambda: pids(first.log) and pids(second.log))
    time.sleep(4)
    assert (first.poll(), second.poll()) == (None, None)
    hosts[1].run(f"{program('ip')} link set {INTERFACE} down")
    try:
        assert statuses(first, second) == [1, 1]
    finally:
        hosts[1].run(f"{program('ip')} link set {INTERFACE} up")
    assert "Lost node 1" in first.output and "Lost node 0" in second.output
    assert not any(map(alive, pids(first.log) | pids(second.log)))
