"""A node's link to the job's other nodes: who has joined, what they send, and how they end."""

import json
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from queue import SimpleQueue
from threading import Thread
from typing import Any

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.config.secrets import masked, redact
from trainer.errors import InputError, RunError, RunStopped
from tuner import __version__
from tuner.launch.place import HOW_TO_START, Place, find_place

log = logging.getLogger(__name__)

_JOIN_SECONDS = 600
_LOST_SECONDS = 30
_LEAVE_SECONDS = 5
_POLL_SECONDS = 0.02


class LeaderFinished(Exception):
    """Node 0's command has succeeded, so this node has nothing left to do."""


_ENDINGS = {0: LeaderFinished} | {error.exit_status: error for error in (RunError, InputError, RunStopped)}


class Cluster:
    """Sends JSON values to this node's peers, and keeps the last that each has sent of each kind."""

    def __init__(self, place: Place | None = None) -> None:
        self.place = place or Place()
        self.outbox: SimpleQueue[tuple[str, Any]] = SimpleQueue()
        self.received: dict[str, dict[int, Any]] = defaultdict(dict)  # by kind and sender
        self._silence: dict[int, float] = {}  # seconds, for each peer that has joined
        self._checked_at = time.monotonic()

    def send(self, kind: str, value: Any = True) -> None:
        """Send a value to every peer. A signal's handler may call this."""
        if self.place.peers:
            self.outbox.put((kind, value))

    def check(self) -> None:
        """Raise if a peer has ended or is lost."""
        for status, reason in list(self.received["end"].values()):
            raise _ENDINGS[status](reason)
        before, self._checked_at = self._checked_at, time.monotonic()
        for node in self.place.peers:
            if self.received["heartbeat"].pop(node, False):
                self._silence[node] = 0.0
            elif node in self._silence:
                self._silence[node] += min(self._checked_at - before, 1.0)  # a suspended job loses no node
                if self._silence[node] > _LOST_SECONDS:
                    raise RunError(f"Lost node {node}: no heartbeat for {_LOST_SECONDS} s.")

    def gather(self, kind: str, seconds: float = math.inf, advice: str = "") -> list[Any]:
        """Wait for a value of this kind from every peer, and take them. Those that are late are named."""
        deadline = time.monotonic() + seconds
        while missing := [str(node) for node in self.place.peers if node not in self.received[kind]]:
            self.check()
            if time.monotonic() > deadline:
                raise RunError(f"Node {', '.join(missing)} did not {kind} in {seconds} s. {advice}")
            time.sleep(_POLL_SECONDS)
        return [self.received[kind].pop(node) for node in self.place.peers]


@contextmanager
def join_nodes(command: str, job: Config, rehearsal: Rehearsal) -> Iterator[Cluster]:
    """Meet the nodes that run the same command, and afterwards tell them how it has ended here."""
    if job.trainer.nnodes == 1 or rehearsal.emulate:
        yield Cluster()
        return
    if not (place := find_place(job.trainer.nnodes)):
        raise InputError(f"trainer.nnodes is {job.trainer.nnodes}. {HOW_TO_START}")
    from tuner.launch.store import carry  # imports torch

    log.info("Node %d of %d meets the others at %s:%d.", place.index, place.nodes, place.host, place.port)
    # A digest of a secret could confirm a guess, so secrets are masked first.
    sections = masked(job).model_dump(mode="json") | {"rehearsal": rehearsal.model_dump(mode="json")}
    identity = {"version of tuner": __version__, "command": command}
    for name, values in sections.items():
        identity[f"digest of the {name} settings"] = sha256(json.dumps(values).encode()).hexdigest()[:12]
    cluster, status, reason = Cluster(place), 0, ""
    thread = Thread(target=carry, args=(place, identity, cluster.outbox, cluster.received), daemon=True)
    thread.start()
    try:
        cluster.send("join")
        cluster.gather("join", _JOIN_SECONDS, HOW_TO_START)
        yield cluster
    except BaseException as error:
        status = getattr(error, "exit_status", 1)
        reason = redact(str(error), job).partition("\n")[0] or type(error).__name__
        raise
    finally:
        cluster.send("end", (status, f"Node {place.index} has ended: {reason}"))
        thread.join(_LEAVE_SECONDS)
