"""Start one node's rank processes, exchange messages with them, and clean up after them."""

import getpass
import json
import os
import secrets
import selectors
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import psutil

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.errors import RunError
from trainer.telemetry.events import EVENTS_VARIABLE
from tuner.launch import reaper

#: A rank's own event, or ``output`` {text} or ``exit`` {code}, with its ``rank`` added.
Event = dict[str, Any]


@dataclass(frozen=True)
class Topology:
    """Which of a job's ranks run on this node."""

    ranks: int
    nodes: int = 1
    node: int = 0
    store: tuple[str, int] | None = None  # where the ranks of several nodes meet
    on_cpu: bool = False

    @classmethod
    def of(cls, config: Config, rehearsal: Rehearsal) -> Self:
        shape = (1, 1) if rehearsal.emulate else (config.trainer.n_gpus_per_node, config.trainer.nnodes)
        return cls(*shape, on_cpu=config.trainer.device == "cpu")


def module_command(module: str, *arguments: str) -> list[str]:
    """The command that runs a module. ``-P`` keeps a user's ``trainer.py`` from hiding the package."""
    return [sys.executable, "-P", "-m", module, *arguments]


class RankGroup:
    """The rank processes of one node, and the pipes to them.

    Each rank has its own session, so that the terminal's Ctrl-C reaches only the launcher. One thread serves
    all pipes without blocking. ``multiprocessing.Connection`` would wait for a rank that stops in the middle
    of a message, and with a thread per pipe a failure could overtake the traceback printed before it.
    """

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.scratch = Path(tempfile.gettempdir()) / f"tuner-{secrets.token_hex(6)}"
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self._selector = selectors.DefaultSelector()
        self._unread: dict[int, bytes] = {}  # by descriptor: a line's start
        self._unsent: dict[int, bytes] = {}  # by rank
        self._exited: set[int] = set()
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", reaper.__file__, str(self.scratch)],  # needs no package on its path
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        try:
            self.scratch.mkdir(mode=0o700)
        except OSError as error:
            self.close()
            raise RunError(f"Cannot make a scratch folder: {error}. Set TMPDIR to another place.") from error

    def start(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        """Start ``command`` once per rank, with ``variables`` added to its environment."""
        shared = self._environment() | dict(variables or {})
        for local in range(self.topology.ranks):
            rank = self.topology.node * self.topology.ranks + local
            self._start_rank(rank, command, shared | {"RANK": str(rank), "LOCAL_RANK": str(local)})

    def send(self, line: str) -> None:
        """Queue a line for every rank. ``poll`` delivers it, so a rank that is stuck blocks nobody."""
        for rank in self.processes:
            self._unsent[rank] = self._unsent.get(rank, b"") + line.encode() + b"\n"

    def poll(self, seconds: float) -> list[Event]:
        """Return the new events, waiting up to ``seconds`` for one. A rank's ``exit`` is its last event."""
        self._deliver()
        codes = {rank: process.poll() for rank, process in self.processes.items() if rank not in self._exited}
        events = [event for key, _ in self._selector.select(seconds) for event in self._read(key)]
        for rank, code in codes.items():
            if code is not None:
                self._exited.add(rank)
                events.append({"event": "exit", "rank": rank, "code": code})
        return events

    @property
    def all_alive(self) -> bool:
        return all(process.poll() is None for process in self.processes.values())

    def process_trees(self) -> list[list[psutil.Process]]:
        """For each living rank, its process followed by all its descendants."""
        found = []
        for process in self.processes.values():
            if process.returncode is None:
                with suppress(psutil.Error):
                    rank = psutil.Process(process.pid)
                    found.append([rank, *rank.children(recursive=True)])
        return found

    def cpu_seconds(self) -> float:
        """The processor time used so far by the living ranks and their descendants."""
        total = 0.0
        for tree in self.process_trees():
            for process in tree:
                with suppress(psutil.Error):
                    total += sum(process.cpu_times()[:4])  # with that of the children it has reaped
        return total

    def ask_to_stop(self) -> None:
        """Send SIGTERM, on which a rank finishes its step and saves."""
        for process in self.processes.values():
            process.terminate()

    def close(self) -> None:
        """Kill the ranks and their descendants, and wait until they are gone."""
        if self._reaper.returncode is None:
            self._tell_reaper("")
        while self._reaper.poll() is None:
            for process in self.processes.values():
                process.poll()  # reaped, it no longer looks alive to the reaper
            time.sleep(0.005)
        for process in self.processes.values():
            if process.poll() is None:  # only if somebody killed the reaper
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for process in (self._reaper, *self.processes.values()):
            assert process.stdin
            process.stdin.close()
        for descriptor in self._unread:
            os.close(descriptor)
        self._unread.clear()
        self._selector.close()

    def _environment(self) -> dict[str, str]:
        topology = self.topology
        inherited = ("MASTER_", "TORCHELASTIC_", "TRAINER_STORE", "TRAINER_REHEARSAL")
        variables = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
        root = Path(__file__).resolve().parents[2]
        if root != Path(sysconfig.get_path("purelib")).resolve():
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), variables.get("PYTHONPATH")]))
        # Temporary files go where the reaper removes them, but compiled kernels must outlast the ranks.
        variables.setdefault("TORCHINDUCTOR_CACHE_DIR", str(self.scratch.parent / f"torchinductor_{_user()}"))
        if topology.on_cpu:  # every large tensor is fresh memory, which huge pages fault in far faster
            variables.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
        variables |= {
            "TMPDIR": str(self.scratch),
            reaper.MARK_VARIABLE: str(self.scratch),
            "PYTHONUNBUFFERED": "1",
            "WORLD_SIZE": str(topology.nodes * topology.ranks),
            "LOCAL_WORLD_SIZE": str(topology.ranks),
        }
        if topology.store:  # the launcher on node 0 hosts it, as torchrun's agent does
            address = {"MASTER_ADDR": topology.store[0], "MASTER_PORT": str(topology.store[1])}
            return variables | address | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        return variables | loopback | {"TRAINER_STORE": str(self.scratch / "store")}

    def _start_rank(self, rank: int, command: Sequence[str], variables: dict[str, str]) -> None:
        events, output = self._pipe(rank, "events"), self._pipe(rank, "output")
        try:
            process = subprocess.Popen(
                command,
                env=variables | {EVENTS_VARIABLE: str(events)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[events],
                bufsize=0,
                start_new_session=True,
            )
        finally:
            os.close(events)
            os.close(output)
        self.processes[rank] = process
        self._tell_reaper(str(process.pid))
        assert process.stdin
        os.set_blocking(process.stdin.fileno(), False)

    def _pipe(self, rank: int, kind: str) -> int:
        """Open a pipe from a rank, and return the end that the rank writes to."""
        ours, theirs = os.pipe()
        self._unread[ours] = b""
        self._selector.register(ours, selectors.EVENT_READ, (rank, kind))
        return theirs

    def _tell_reaper(self, line: str) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(line.encode() + b"\n")

    def _deliver(self) -> None:
        """Write as much of the queued input as each rank's pipe takes now."""
        for rank, data in self._unsent.items():
            stdin = self.processes[rank].stdin
            if data and stdin:
                with suppress(BlockingIOError, BrokenPipeError):
                    self._unsent[rank] = data[os.write(stdin.fileno(), data) :]

    def _read(self, key: selectors.SelectorKey) -> list[Event]:
        """Turn a pipe's complete lines into events. An event that a dying rank cut short is dropped."""
        rank, kind = key.data
        data = os.read(key.fd, 1 << 20)
        if not data:
            self._selector.unregister(key.fd)
        lines = (self._unread[key.fd] + data).splitlines(keepends=True)
        unfinished = lines and not lines[-1].endswith((b"\n", b"\r")) and (data or kind == "events")
        self._unread[key.fd] = lines.pop() if unfinished else b""
        if kind == "events":
            return [json.loads(line) | {"rank": rank} for line in lines]
        return [{"event": "output", "rank": rank, "text": line.decode(errors="replace")} for line in lines]


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
