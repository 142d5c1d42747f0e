"""Start this same command on the nodes of a Ray cluster. Ray places the processes, and does nothing more."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.system.stopping import StopRequests
from tuner.launch.launcher import say
from tuner.launch.place import HOW_TO_START

_PLACE_SECONDS = 60
_END_SECONDS = 10  # for the other nodes to end by themselves, once one has


class _PlacedCommand:
    """A Ray actor that runs ``tuner`` as its child. Ray kills the child along with the actor."""

    def free_address(self) -> dict[str, str]:
        with socket.create_server(("", 0)) as probe:
            return {"MASTER_ADDR": ray.util.get_node_ip_address(), "MASTER_PORT": str(probe.getsockname()[1])}

    def start(self, arguments: list[str], folder: str, variables: dict[str, str]) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's one thread would starve an optimizer on the host
        command, variables = [sys.executable, "-P", "-m", "tuner", *arguments], os.environ | variables
        self._process = subprocess.Popen(
            command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        assert self._process.stdout
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)

    def poll(self) -> tuple[int | None, str]:
        """The exit status, if there is one yet, and the new output."""
        return self._process.poll(), (self._output.read() or b"").decode(errors="replace")

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)


def run_on_ray(load: Callable[[int], Config]) -> int:
    """Run the command on the job's nodes, and return its status. ``load`` reads the job for so many GPUs."""
    try:
        ray.init(address="auto", logging_level=logging.ERROR)
    except ConnectionError as error:
        raise InputError(f"trainer.nnodes is above 1. {HOW_TO_START}\nRay says: {error}") from error
    try:
        actors = _place(load)
        shared = {name: value for name, value in os.environ.items() if name.startswith(("TUNER_", "OMP_"))}
        shared |= ray.get(actors[0].free_address.remote())
        places = (shared | {"NODE_RANK": str(index)} for index in range(len(actors)))
        ray.get([actor.start.remote(sys.argv[1:], str(Path.cwd()), next(places)) for actor in actors])
        return _relay(actors)
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray could not run the command on a node: {error}") from error
    finally:
        ray.shutdown()


def _place(load: Callable[[int], Config]) -> list[Any]:
    """Make an actor on each of the job's nodes. The first is on this one, if it has the GPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    job = load(int(max(node.get("GPU", 0) for node in nodes))).trainer
    gpus = job.n_gpus_per_node if job.device == "cuda" else 0
    wanted = f"{job.nnodes} nodes{f' of {gpus} GPUs' if gpus else ''}"
    bundle = {"GPU": float(gpus)} if gpus else {"CPU": 1.0}
    suitable = [node for node in nodes if all(node.get(name, 0) >= need for name, need in bundle.items())]
    if len(suitable) < job.nnodes:
        raise InputError(f"The job needs {wanted}, and the Ray cluster has {len(suitable)}.")
    here = f"node:{ray.util.get_node_ip_address()}"
    first = bundle | ({here: 0.001} if any(here in node for node in suitable) else {})
    group = ray.util.placement_group([first, *[bundle] * (job.nnodes - 1)], strategy="STRICT_SPREAD")
    if not group.wait(_PLACE_SECONDS):
        raise RunError(f"The job needs {wanted}, which other Ray jobs have held for {_PLACE_SECONDS} s.")
    actor = ray.remote(num_cpus=0, num_gpus=gpus)(_PlacedCommand)
    strategies = (PlacementGroupSchedulingStrategy(group, index) for index in range(job.nnodes))
    return [actor.options(scheduling_strategy=strategy).remote() for strategy in strategies]


def _relay(actors: list[Any]) -> int:
    """Show the nodes' output, and pass signals on to node 0. Returns the status of the first node to end."""
    signals: list[int] = []
    ended: dict[int, int] = {}
    deadline = float("inf")
    with StopRequests(lambda: signals.append(signal.SIGTERM), lambda: signals.append(signal.SIGINT)):
        while len(ended) < len(actors) and time.monotonic() < deadline:
            time.sleep(0.1)
            if signals:
                actors[0].send_signal.remote(signals.pop(0))
            for index, (status, text) in enumerate(ray.get([actor.poll.remote() for actor in actors])):
                say("".join(f"[node {index}] " * bool(index) + line for line in text.splitlines(True)))
                if status is not None:
                    ended.setdefault(index, status)
                    deadline = min(deadline, time.monotonic() + _END_SECONDS)
    index, status = next(iter(ended.items()))
    if status < 0:
        raise RunError(f"Node {index} was killed by signal {-status}. The same command resumes.")
    return status
