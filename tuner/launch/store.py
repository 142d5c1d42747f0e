"""Meet a job's other nodes at torch's elastic rendezvous, and carry messages through its store.

The rendezvous is the static one, because the dynamic one keeps its state in the store as a pickle.
"""

import json
import socket
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from torch.distributed import Store
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from trainer.errors import InputError, RunError
from tuner.launch.place import Place

_POLL_SECONDS = 0.02
_HEARTBEAT_SECONDS = 1.0
_LINGER_SECONDS = 2.0  # for the other nodes to read node 0's last message
_TIMEOUT_SECONDS = 3600  # the caller gives up sooner, and can say which node is missing


def carry(place: Place, identity: dict[str, str], outbox: SimpleQueue[Any], received: dict[str, Any]) -> None:
    """Join, then send the outbox to the peers and note what they send, until this node or node 0 ends.

    Run it in a thread: a call to the store never returns if node 0 has lost power. An error is an ``end``.
    """
    try:
        # With a size of 1 the rendezvous does not count nodes, so that each can be refused or missed by name.
        rendezvous = StaticTCPRendezvous(place.host, place.port, place.index, 1, "tuner", _TIMEOUT_SECONDS)
        store = rendezvous.next_rendezvous().store
        if problem := _check_in(store, place, identity):
            end = InputError.exit_status, f"Node {place.index} ({socket.gethostname()}) is refused: {problem}"
            if not store.check(["complete"]):  # a stray node does not end a job that has all its nodes
                store.queue_push("inbox/0", json.dumps([place.index, "end", end]))
            received["end"][place.index] = end
        else:
            _exchange(store, place, outbox, received)
    except RuntimeError as error:
        what = f"{'Lost node 0' if place.index else 'Cannot listen'} at {place.host}:{place.port}"
        received["end"][0] = RunError.exit_status, f"{what}: {str(error).splitlines()[0]}"


def _check_in(store: Store, place: Place, identity: dict[str, str]) -> str | None:
    """Take this node's index, or return why it may not join."""
    first = store.get("identity") if place.index else store.compare_set("identity", "", json.dumps(identity))
    for name, value in json.loads(first).items():
        if identity.get(name) != value:
            return f"its {name} is {identity.get(name)}, and node 0's is {value}."
    if store.add(f"joined/{place.index}", 1) > 1:
        return "another node has that index."
    if store.add("joined", 1) == place.nodes:
        store.set("complete", "")
    return None


def _exchange(store: Store, place: Place, outbox: SimpleQueue[Any], received: dict[str, Any]) -> None:
    """Each node reads a queue of its own, in which a message is its sender, its kind and its value."""
    ours, theirs = f"inbox/{place.index}", [f"inbox/{node}" for node in place.peers]
    sent, heartbeat_at = "", -_HEARTBEAT_SECONDS
    while sent != "end":
        while store.check([ours]):  # unlike queue_len, it lets other threads run while it waits
            node, kind, value = json.loads(store.queue_pop(ours))
            received["heartbeat"][node], received[kind][node] = True, value
            if place.index and kind == "end":  # the store is about to close
                return
        if time.monotonic() > heartbeat_at + _HEARTBEAT_SECONDS:
            heartbeat_at = time.monotonic()
            outbox.put(("heartbeat", True))
        with suppress(Empty):
            sent, value = outbox.get(timeout=_POLL_SECONDS)
            for queue in theirs:
                store.queue_push(queue, json.dumps([place.index, sent, value]))
    deadline = time.monotonic() + _LINGER_SECONDS
    while place.index == 0 and time.monotonic() < deadline and any(store.check([each]) for each in theirs):
        time.sleep(_POLL_SECONDS)
