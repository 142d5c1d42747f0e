"""The real commands on two hosts, started by hand, by srun's variables and by Ray."""

import os
import re
import secrets
import shlex
import signal
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.support.faults import family, logged_steps, make_job, saved_step
from tests.support.hosts import ADDRESSES, by_hand
from tests.support.processes import Python, alive, wait_until

pytestmark = pytest.mark.slow

SEARCH = ("trainer.nnodes=2", "trainer.default_local_dir=run", "--space", "quick", "--trials", 1)
ENDLESS = "trainer.total_training_steps=100000"


def srun(index):
    step = {"ID": "0", "NODELIST": "gpu[07-08]", "NUM_NODES": "2", "NUM_TASKS": "2"}
    job = {"SLURM_JOB_ID": "4817263", "SLURM_NODEID": str(index)}
    return job | {f"SLURM_STEP_{name}": value for name, value in step.items()}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return make_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(autouse=True)
def no_interface_is_named(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)


def printed_command(output):
    program, *arguments = shlex.split(re.search("Train with: (.*)", output)[1])
    assert program == "tuner"
    return arguments


def test_a_search_finishes_and_its_command_trains_through_a_stop_and_the_loss_of_each_node(
    hosts, job, tmp_path
):
    out = tmp_path / "run"

    @contextmanager
    def start(place, *arguments):
        def node(index):
            log = tmp_path / f"node{index}.log"
            return Python(["-m", "tuner", *arguments], log, host=hosts[index], **place(index))

        with node(0) as first, node(1) as second:
            yield first, second

    def until_it_saves(nodes):
        saved = saved_step(out)
        nodes[0].until(lambda: saved_step(out) > saved)
        return [member for node in nodes for member in family(node)]

    with start(by_hand, "search", job, *SEARCH) as nodes:
        assert [node.wait() for node in nodes] == [0, 0], nodes[0].output + nodes[1].output
    train = printed_command(nodes[0].output)

    with start(srun, *train, ENDLESS) as nodes:
        for process in (*until_it_saves(nodes), *nodes):  # Slurm signals every process of a job
            process.send_signal(signal.SIGUSR1)
        assert [node.wait() for node in nodes] == [75, 75], nodes[0].output + nodes[1].output
    assert saved_step(out) == logged_steps(out)[-1]

    with start(by_hand, *train, ENDLESS) as nodes:
        until_it_saves(nodes)
        nodes[1].terminate()
        assert [node.wait() for node in nodes] == [75, 75], nodes[0].output + nodes[1].output

    for lost in (0, 1):
        with start(by_hand, *train, ENDLESS) as nodes:
            members = until_it_saves(nodes)
            nodes[lost].kill()
            assert nodes[1 - lost].wait(60) == 1
        assert f"Lost node {lost}" in nodes[1 - lost].output.splitlines()[-1]
        assert not any(alive(member.pid) for member in members)

    last = saved_step(out) + 2
    with start(by_hand, *train, f"trainer.total_training_steps={last}") as nodes:
        assert [node.wait() for node in nodes] == [0, 0], nodes[0].output + nodes[1].output
    assert f"Resuming after step {last - 2}" in nodes[0].output
    assert logged_steps(out) == list(range(1, last + 1))


def test_without_variables_or_a_cluster_the_command_says_how_to_start(hosts, job, tmp_path):
    command = ["-m", "tuner", "train", job, "trainer.nnodes=2"]
    with Python(command, tmp_path / "log", host=hosts[0], RAY_TMPDIR=str(tmp_path)) as run:
        assert run.wait(50) == 2
    assert "with srun or with NODE_RANK" in run.output


@pytest.fixture(scope="module")
def ray_cluster(hosts, tmp_path_factory):
    """Ray on both hosts, each said to have two GPUs. Yields the variables of a shell on the head."""
    if os.environ.get("CI") != "true":
        pytest.importorskip("ray")
    logs = tmp_path_factory.mktemp("ray")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # short, for the sake of Ray's sockets
        variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        head = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
        for index, role in enumerate((head, [f"--address={ADDRESSES[0]}:6379"])):
            command = ["-m", "ray.scripts.scripts", "start", "--block", *role, "--num-cpus=1", "--num-gpus=2"]
            command += [f"--node-ip-address={ADDRESSES[index]}", f"--object-store-memory={80 << 20}"]
            daemon = stack.enter_context(Python(command, logs / str(index), host=hosts[index], **variables))
            stack.callback(end_family, daemon)
            daemon.until(lambda daemon=daemon: "Ray runtime started" in daemon.output)
        yield variables


def end_family(process):
    members = family(process) if process.poll() is None else []
    process.terminate()  # on which Ray removes its shared memory
    psutil.wait_procs(members, timeout=10)
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def commands_in(folder):
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]


def test_one_command_on_rays_head_searches_and_its_command_trains(hosts, ray_cluster, job, tmp_path):
    def start(*arguments):
        command = ["-m", "tuner", *arguments]
        return Python(command, tmp_path / "log", host=hosts[0], OMP_NUM_THREADS="1", **ray_cluster)

    with start("search", job, *SEARCH) as search:
        assert search.wait() == 0, search.output
    assert "[node 1] Node 1 of 2" in search.output
    train = printed_command(search.output)
    with start(*train, ENDLESS) as run:
        run.until(lambda: logged_steps(tmp_path / "run"))
        run.press_ctrl_c()
        assert run.wait() == 75, run.output
    assert saved_step(tmp_path / "run") == logged_steps(tmp_path / "run")[-1]

    with start(*train, ENDLESS) as run:
        run.until(lambda: len(commands_in(tmp_path)) >= 7)  # on each node a launcher, a reaper and a rank
    wait_until(lambda: not commands_in(tmp_path), 60)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trainer.nnodes=4", "--device", "cpu"], "needs 4 nodes, and the Ray cluster has 2"),
        (["trainer.nnodes=2", "trainer.n_gpus_per_node=4"], "2 nodes of 4 GPUs, and the Ray cluster has 0"),
        (["trainer.nnodes=2", "--gpus", 2, "--model", "./missing"], "[node 1] Error"),  # once it is placed
    ],
)
def test_a_job_that_cannot_run_on_ray_is_refused(hosts, ray_cluster, tmp_path, arguments, words):
    with Python(["-m", "tuner", "train", *arguments], tmp_path / "log", host=hosts[0], **ray_cluster) as run:
        assert run.wait(50) == 2, run.output
    assert words in run.output
