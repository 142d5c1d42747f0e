"""Read this node's place among a job's nodes from the variables that the user or Slurm has set."""

import os
import re
from dataclasses import dataclass

from trainer.errors import InputError

HOW_TO_START = (
    "Start this command once on each node, with srun or with NODE_RANK, MASTER_ADDR and MASTER_PORT set. Or "
    "start it on the head of a Ray cluster, with the ray extra installed. With one GPU, add --emulate."
)


@dataclass(frozen=True)
class Place:
    """This node's index among the job's nodes, and where node 0 listens."""

    index: int = 0
    nodes: int = 1
    host: str = ""
    port: int = 0

    @property
    def peers(self) -> list[int]:
        """Node 0 talks to all the others, and they talk only to node 0."""
        return [0] if self.index else list(range(1, self.nodes))


def srun_nodes() -> int:
    """The number of nodes on which srun started this command. It is 1 without srun."""
    return _number("SLURM_STEP_NUM_NODES") or 1


def find_place(nodes: int) -> Place | None:
    """This node's place in a job of several nodes, or None if the variables do not give one."""
    given = [name for name in ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID") if os.environ.get(name)]
    host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    if srun_nodes() > 1:
        tasks = _number("SLURM_STEP_NUM_TASKS") or srun_nodes()
        if given == ["SLURM_NODEID"] and not nodes == tasks == srun_nodes():
            raise InputError(
                f"trainer.nnodes is {nodes}, but srun started {tasks} tasks on {srun_nodes()} nodes. "
                f"Give srun --nodes={nodes} --ntasks-per-node=1."
            )
        # The first name in a list such as gpu[07-09,12],login1
        host = host or re.sub(r"\[(\d+).*?\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "")).split(",")[0]
        # Jobs and steps that share a node get different ports, below those that Linux hands out.
        port = port or 20000 + (10 * (_number("SLURM_JOB_ID") or 0) + (_number("SLURM_STEP_ID") or 0)) % 10000
    if not (given and host and port):
        return None
    if (index := _number(given[0]) or 0) >= nodes:
        raise InputError(f"This is node {index} ({given[0]}), but trainer.nnodes is {nodes}. Count from 0.")
    if port >= 2**16:
        raise InputError(f"MASTER_PORT is {port}, and the highest port is 65535.")
    return Place(index, nodes, host, port + ("TORCHELASTIC_RUN_ID" in os.environ))  # torchrun has the port


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise InputError(f"The variable {name} must be a whole number, not {text!r}.")
    return int(text) if text else None
