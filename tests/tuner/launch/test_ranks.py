import signal
import sys
from contextlib import closing

from tuner.launch.ranks import RankGroup, Topology

PRELUDE = """
import os, signal, subprocess, sys
from trainer.telemetry.events import EVENTS_VARIABLE, Events
rank, events = int(os.environ["RANK"]), Events()
"""


def start(program, ranks=1):
    group = RankGroup(Topology(ranks))
    group.start([sys.executable, "-c", PRELUDE + program])
    return closing(group)


def until(group, name):
    events = []
    while not any(event["event"] == name for event in events):
        events += group.poll(0.05)
    return events


def test_a_rank_that_stops_in_the_middle_of_an_event_blocks_nobody():
    program = """
if rank == 0:
    os.write(int(os.environ[EVENTS_VARIABLE]), b'{"event": "cut')
    print("stopping")
    os.kill(os.getpid(), signal.SIGSTOP)
events.send("read", sizes=[len(sys.stdin.readline()) for _ in range(2)])
sys.stdin.readline()
"""
    with start(program, ranks=2) as group:
        until(group, "output")
        group.send("x" * 1_000_000)  # more than a pipe holds
        group.send("y")
        read = until(group, "read")[-1]
        assert (read["rank"], read["sizes"]) == (1, [1_000_001, 2])
        group.processes[0].kill()
        events = [event for event in until(group, "exit") if event["event"] != "output"]
        assert events == [{"event": "exit", "rank": 0, "code": -signal.SIGKILL}]


def test_all_that_a_rank_sent_precedes_its_exit_though_its_child_holds_the_pipes():
    program = """
subprocess.Popen(["sleep", "600"], close_fds=False)
os.write(1, b"10%\\rcaf\\xe9\\r\\n" + b"line\\n" * 30_000)
events.send("last", text="x" * 1_000_000)
os._exit(3)
"""
    with start(program) as group:
        *events, last = until(group, "exit")
    assert last == {"event": "exit", "rank": 0, "code": 3}
    output = [event["text"] for event in events if event["event"] == "output"]
    assert output == ["10%\r", "caf\ufffd\r\n", *["line\n"] * 30_000]
    assert [len(event["text"]) for event in events if event["event"] == "last"] == [1_000_000]


def test_an_event_never_overtakes_the_output_before_it():
    program = """
for line in sys.stdin:
    print(line, end="")
    events.send("done")
"""
    with start(program) as group:
        for number in range(200):
            group.send(str(number))
            assert [event["text"] for event in until(group, "done") if "text" in event] == [f"{number}\n"]
