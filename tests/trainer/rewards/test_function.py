import os
import re
import signal
import subprocess
import sys
from itertools import product, takewhile

import psutil
import pytest

from tests.support.processes import ROOT, alive, wait_until
from tests.support.scoring import rows
from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.config.secrets import MASK
from trainer.errors import InputError, RunError
from trainer.rewards.function import RewardProcess
from trainer.rewards.resources import Usage
from trainer.runtime.preflight import check_inputs
from trainer.units import GIB

HEADER = "import os, re, signal, sys, time\n"
SIGNATURE = "def compute_score(data_source, solution_str, ground_truth, extra_info, **kwargs):\n    "


def job(folder, source, timeout=60, limit=64, file="reward.py", **kwargs):
    (folder / file).write_text(HEADER + source + "\n")
    function = {"path": str(folder / file), "reward_kwargs": kwargs}
    return Config(
        reward={"custom_reward_function": function, "timeout": timeout, "max_concurrent_calls": limit}
    )


def score(scorer, texts, **row):
    scorer.submit(rows(len(texts), **row), texts)
    return scorer.collect(heartbeat=lambda: None)


def test_built_in_scorers():
    gsm8k = {
        "#### 1,200": 1,
        "#### 5 #### 1200 eggs": 1,
        "1200": 0,
        "#### 1200.": 0,
        "#### 1200" + " " * 300: 0,
    }
    starter = {"8 + 7 = 15": 1, "15.": 1, "15 + 1": 0, "115": 0, "": 0}
    with RewardProcess(Config()) as scorer:
        for truth in ("1200", 1200, 1200.0):
            assert score(scorer, list(gsm8k), source="openai/gsm8k", truth=truth) == list(gsm8k.values())
        assert score(scorer, list(starter), source="starter/arithmetic", truth="15") == list(starter.values())


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_users_function_gets_its_keywords_its_neighbours_and_a_main_thread(tmp_path, capfd, prefix):
    (tmp_path / "neighbour.py").write_text("HUNDRED = 100")
    body = """from neighbour import HUNDRED
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    assert "torch" not in sys.modules and data_source == "sums"
    print("chatter")
    return {"score": HUNDRED * extra_info["index"] + kwargs["bonus"] + (solution_str == ground_truth)}"""
    with RewardProcess(job(tmp_path, prefix + SIGNATURE + body, bonus=10)) as scorer:
        assert score(scorer, ["2", "3"]) == [11, 110]
    printed = capfd.readouterr()
    assert "chatter" in printed.err
    assert not printed.out


def test_a_large_batch_is_scored_while_the_caller_does_something_else(tmp_path):
    go, done = tmp_path / "go", tmp_path / "done"
    body = f"""while not os.path.exists({str(go)!r}): time.sleep(0.01)
    if extra_info["index"] == 4999: open({str(done)!r}, "w").close()
    return len(solution_str)"""
    with RewardProcess(job(tmp_path, SIGNATURE + body)) as scorer:
        scorer.submit(rows(5000), [f"{index:500}" for index in range(5000)])
        go.touch()
        wait_until(done.exists)
        assert scorer.collect(heartbeat=lambda: None) == [500] * 5000


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", r"raised ZeroDivisionError: division by zero \(line 3\)"),
        ("sys.exit(3)", "raised SystemExit"),
        ("os._exit(7)", "ended its process with status 7"),
        ("float('nan')", "returned nan"),
        ("{'score': float('inf')}", "returned {'score': inf}"),
        ("{'reward': 1}", "returned {'reward': 1}"),
        ("None", "returned None"),
        ("'1'", "returned '1'"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_failure_names_the_row_and_the_scorer_recovers(tmp_path, prefix, fault, message):
    source = prefix + SIGNATURE + f"return {fault} if solution_str == 'bad' else 1"
    with RewardProcess(job(tmp_path, source)) as scorer:
        with pytest.raises(RunError, match=f"sums.json, row 2, .*reward.py {message}"):
            score(scorer, ["good", "bad", "good"])
        assert score(scorer, ["good"]) == [1]


@pytest.mark.parametrize(("prefix", "hang"), [("", "time.sleep(99)"), ("async ", "await asyncio.sleep(99)")])
def test_a_hang_is_ended_while_the_caller_keeps_beating(tmp_path, prefix, hang):
    source = "import asyncio\n" + prefix + SIGNATURE + f"return {hang} if solution_str else os.getpid()"
    config = job(tmp_path, source, timeout=2)
    beats = []
    with RewardProcess(config) as scorer:
        [child] = score(scorer, [""])
        scorer.submit(rows(3), ["", "hang", ""])
        with pytest.raises(RunError, match=r"row 2, .* 2 seconds \(reward.timeout\)"):
            scorer.collect(heartbeat=lambda: beats.append(1))
        assert not psutil.pid_exists(int(child))
    assert beats


def test_the_timeout_is_for_one_call_and_not_for_the_batch(tmp_path):
    config = job(tmp_path, SIGNATURE + "return time.sleep(0.1) or 1", timeout=3, limit=1)
    with RewardProcess(config) as scorer:
        assert score(scorer, [""] * 35) == [1] * 35


def test_every_process_outlasts_a_request_to_stop(tmp_path):
    with RewardProcess(job(tmp_path, SIGNATURE + "return os.getpid()")) as scorer:
        [child] = score(scorer, [""])
        worker = psutil.Process(int(child))
        family = [worker, *takewhile(lambda parent: parent.pid != os.getpid(), worker.parents())]
        for process, number in product(
            family, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
        ):
            process.send_signal(number)
        assert score(scorer, [""]) == [child]


TERMINATES_AT_ONCE = """import multiprocessing
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
    child.start()
    child.terminate()
    child.join()
    return child.exitcode"""


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_child_can_be_terminated_as_soon_as_it_has_started(tmp_path, prefix):
    with RewardProcess(job(tmp_path, prefix + SIGNATURE + TERMINATES_AT_ONCE)) as scorer:
        for _ in range(20):
            assert score(scorer, [""]) == [-signal.SIGTERM]


#: Starts a program in a session of its own, as sandboxes do, names the processes, and never returns.
STUCK = """import subprocess
    sandbox = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(os.getppid(), os.getpid(), sandbox.pid)
    re.match("(a+)+b", "a" * 40)"""


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize("ending", ["close", "kill"])
def test_nothing_is_left_running(tmp_path, prefix, ending):
    config = job(tmp_path, prefix + SIGNATURE + STUCK)
    code = (
        "import sys; from trainer.rewards.function import *;"
        "scorer = RewardProcess(Config.model_validate_json(sys.argv[1]));"
        "scorer.submit([Example([], '', '', {}, '')], ['']);"
        "input(); scorer.close(); print(flush=True); input()"
    )
    command = [sys.executable, "-c", code, config.model_dump_json()]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, cwd=ROOT, **pipes) as rank:
        pids = list(map(int, rank.stderr.readline().split()))
        assert len(pids) == 3 and all(map(alive, pids))
        if ending == "close":
            rank.stdin.write(b"\n")
            rank.stdout.readline()
            assert not any(map(alive, pids))
        rank.kill()
    wait_until(lambda: not any(map(alive, pids)))


CHILDREN = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

def double(number):
    return 2 * number

def put(queue):
    queue.put(1)

def compute_score(solution_str, **_):
    context = multiprocessing.get_context(solution_str)
    queue = context.SimpleQueue()
    child = context.Process(target=put, args=(queue,))
    child.start()
    child.join()
    assert child.exitcode == 0
    with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        return queue.get() + pool.apply(double, [10]) + executor.submit(double, 100).result()
"""


@pytest.mark.parametrize("file", ["my reward-v1.2", "random.py"])
def test_the_functions_children_can_import_it_whatever_the_file_is_called(tmp_path, file):
    with RewardProcess(job(tmp_path, CHILDREN, file=file)) as scorer:
        assert score(scorer, ["spawn", "forkserver", "fork"]) == [221] * 3


#: Each call leaves a file, and then waits for the calls of its group of ``together``.
MEETING = """
import asyncio
from pathlib import Path

def has_met(place, index, together):
    Path(place, f"{index}.arrived").touch()
    first = index - index % together
    return all(Path(place, f"{other}.arrived").exists() for other in range(first, first + together))

def plain(extra_info, place, together, **_):
    signal.signal(signal.SIGALRM, lambda *_: alarms.append(1))
    alarms = []
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    while not (has_met(place, extra_info["index"], together) and alarms):
        time.sleep(0.05)
    return {"score": extra_info["index"], "process": os.getpid()}

running = 0

async def asynchronous(extra_info, place, together, **_):
    global running
    running += 1
    while not has_met(place, extra_info["index"], together):
        await asyncio.sleep(0.01)
    running -= 1
    return {"score": extra_info["index"], "running": running + 1}
"""


def meet(folder, source, calls, together):
    config = job(folder, MEETING + source, limit=together, place=str(folder), together=together)
    with RewardProcess(config) as scorer:
        assert score(scorer, [""] * calls) == list(range(calls))
        return [result.extras for result in scorer.results]


def test_plain_calls_run_at_once_up_to_the_limit_and_each_has_its_alarm(tmp_path, capfd):
    extras = meet(tmp_path, "print('<imported>'); compute_score = plain", calls=24, together=12)
    assert len({each["process"] for each in extras}) == 12
    assert capfd.readouterr().err.count("<imported>") == 1


def test_async_calls_share_a_process_up_to_the_limit(tmp_path):
    extras = meet(tmp_path, "compute_score = asynchronous", calls=64, together=32)
    assert max(each["running"] for each in extras) == 32


def test_a_plain_wrapper_around_an_async_function_is_concurrent_too(tmp_path):
    meet(tmp_path, "compute_score = lambda **call: asynchronous(**call)", calls=3, together=3)


@pytest.mark.parametrize(
    ("at_import", "in_call"),
    [
        ("pool = ThreadPoolExecutor(1); pool.submit(int).result()", "pool.submit(int).result()"),
        ("pool = ProcessPoolExecutor(1)", "assert pool.submit(os.getppid).result() == os.getpid()"),
        ("file = open(__file__)", "assert file.read()"),
    ],
    ids=["thread", "pool", "file"],
)
def test_what_a_fork_would_break_or_share_is_imported_by_each_worker(tmp_path, at_import, in_call):
    source = f"""
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
{at_import}
def compute_score(**call):
    {in_call}
    return plain(**call)"""
    meet(tmp_path, source, calls=3, together=3)


def test_workers_draw_different_random_numbers(tmp_path):
    source = """
import numpy.random, random
def compute_score(**call):
    return plain(**call) | {"numpy": numpy.random.rand(), "python": random.random()}"""
    first, second = meet(tmp_path, source, calls=2, together=2)
    assert first["numpy"] != second["numpy"] and first["python"] != second["python"]


def test_a_file_that_only_one_process_can_import_is_scored_by_that_one(tmp_path):
    source = f"""import fcntl
lock = open(__file__)
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    open({str(tmp_path / "refused")!r}, "w").close()
    raise
def compute_score(**_):
    while not os.path.exists({str(tmp_path / "refused")!r}):
        time.sleep(0.02)
    return os.getpid()"""
    with RewardProcess(job(tmp_path, source)) as scorer:
        assert len(set(score(scorer, [""] * 3))) == 1


def test_a_limit_of_one_keeps_the_calls_in_order_in_one_process(tmp_path):
    source = "calls = []\n" + SIGNATURE + "calls.append(time.sleep(0.05)); return len(calls)"
    with RewardProcess(job(tmp_path, source, limit=1)) as scorer:
        assert score(scorer, [""] * 6) + score(scorer, [""]) == [1, 2, 3, 4, 5, 6, 7]


def test_workers_that_fill_their_memory_are_not_multiplied(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.rewards.function.MAX_WORKER_BYTES", 50 << 20)
    source = (
        "model = open(__file__), b'w' * (40 << 20)\n" + SIGNATURE + "return time.sleep(0.1) or os.getpid()"
    )
    with RewardProcess(job(tmp_path, source)) as scorer:
        assert len(set(score(scorer, [""] * 6))) == 1


@pytest.mark.parametrize(
    ("usage", "warm", "room"),
    [
        (Usage(4, private_bytes=GIB // 50), False, 12),
        (Usage(4, private_bytes=2 * GIB), True, 4),
        (Usage(4, private_bytes=5 * GIB), True, 0),
        (Usage(4, computing=4), True, 4),
        (Usage(8, computing=8), True, 0),
        (Usage(1, computing=1), False, 0),
        (Usage(1, holds_gpu=True), True, 0),
    ],
)
def test_workers_are_added_only_while_cores_and_memory_are_free(usage, warm, room):
    assert usage.room(cores=8, memory_bytes=4 * GIB, warm=warm) == room


def test_a_child_that_computes_and_holds_a_gpu_is_noticed(monkeypatch):
    monkeypatch.setattr("trainer.rewards.resources.GPU_DEVICES", "/dev/zero")
    assert not Usage.measure(1).holds_gpu
    code = "gpu = open('/dev/zero'); print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        usage = Usage.measure(1)
        child.kill()
    assert usage.holds_gpu and usage.computing >= 1


def test_extra_info_has_verls_entries_and_the_row_is_unchanged(tmp_path):
    body = "return extra_info == {'index': 0, 'num_turns': 2, 'rollout_reward_scores': {}}"
    prompts = rows(1)
    with RewardProcess(job(tmp_path, SIGNATURE + body)) as scorer:
        scorer.submit(prompts, [""])
        assert scorer.collect(heartbeat=lambda: None) == [1]
    assert prompts[0].extra_info == {"index": 0}


def test_only_finite_numbers_and_texts_are_kept_of_a_results_other_entries(tmp_path):
    results = [
        "0.5",
        "{'score': -1, 'acc': np.bool_(True), 'steps': np.int64(3), 7: 2}",
        "{'score': 1, 'pred': '12', 'none': None, 'nan': np.nan, 'big': 10**400, 'two': np.ones(2)}",
    ]
    with RewardProcess(
        job(tmp_path, "import numpy as np\n" + SIGNATURE + "return eval(solution_str)")
    ) as scorer:
        assert score(scorer, results) == [0.5, -1, 1]
        assert [result.texts for result in scorer.results] == [{}, {}, {"pred": "12"}]
        assert [result.extras for result in scorer.results] == [
            {"acc": 0.5},
            {"score": -1, "acc": 1, "steps": 3, "7": 2},
            {"score": 1},
        ]


@pytest.mark.parametrize("fault", ["int(kwargs['api_key'])", "kwargs", "kwargs['judge'] * 200"])
def test_the_function_gets_its_secrets_and_no_message_quotes_them(tmp_path, monkeypatch, fault):
    monkeypatch.setenv("JUDGE", "from-the-environment")
    body = f"assert kwargs['judge'] == os.environ['JUDGE']; return {fault}"
    config = job(tmp_path, SIGNATURE + body, api_key="abc123", judge="${oc.env:JUDGE}")
    with RewardProcess(config) as scorer, pytest.raises(RunError) as caught:
        score(scorer, [""])
    assert MASK in str(caught.value)
    assert not re.search("abc|from-|ment", str(caught.value).replace(str(tmp_path), ""))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_library", "does not import: ModuleNotFoundError.*no_such_library"),
        ("def compute_score(:", "does not import: SyntaxError.*line 2"),
        ("def score(): ...", "has no function compute_score"),
        ("def compute_score(response): ...", "has a compute_score that cannot be called with data_source"),
        (None, ".*does not exist"),
    ],
)
def test_a_bad_reward_file_is_bad_input(tmp_path, source, message):
    config = job(tmp_path, source or "")
    if source is None:
        (tmp_path / "reward.py").unlink()
    with pytest.raises(InputError, match=f"reward.py {message}"):
        check_inputs(config, Rehearsal())
