"""The launcher of searches and runs. Node 0 gives the orders, and every node's ranks carry them out."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from trainer.config.rehearsal import Rehearsal
from trainer.config.schema import Config
from trainer.system.stopping import StopRequests, interrupt
from tuner.launch.cluster import Cluster, LeaderFinished
from tuner.launch.node import Node, NodeReport, Order, Task
from tuner.launch.ranks import Event
from tuner.space.knobs import DECLARED

if TYPE_CHECKING:
    from torch.distributed import TCPStore

#: The only keys that node 0 sends, and the only ones that another node lets it change.
_SENT_KEYS = (*(knob.key for knob in DECLARED), "trainer.resume_mode")
_REPORT_SECONDS = 300  # for a node to end its ranks, which may have much pinned memory to give up


def say(text: str) -> None:
    """Write to stderr, ignoring errors."""
    with suppress(OSError):  # a closed or full stderr must not end a long run
        sys.stderr.write(text)
        sys.stderr.flush()


class Launcher:
    """Node 0 calls ``run`` for each task, and every other node calls ``follow`` once."""

    def __init__(self, cluster: Cluster, program: Callable[[Config], Sequence[str]]) -> None:
        self.cluster, self._node = cluster, Node(cluster.place, program)
        self._stores: list[TCPStore] = []

    def run(
        self,
        config: Config,
        rehearsal: Rehearsal,
        show: Callable[[str], None],
        give_up: Callable[[Task, list[Event]], bool],
        request: dict[str, Any] | None = None,
        fresh: bool = False,
    ) -> list[NodeReport]:
        """Run the trainer, or else serve a ``request`` on workers, and return each node's report.

        ``give_up`` sees this node's events as they come. It can end the task, and so does any node's failure.
        The ranks hang only if no node makes progress, because some may be waiting for the others.
        """
        restart, cluster = fresh or not self._node.warm, self.cluster
        knobs = {key: config.value(key) for key in _SENT_KEYS}
        order = Order(knobs=knobs, request=request, restart=restart, ports=self._ports(restart))
        cluster.received["state"].clear()
        cluster.send("order", order.model_dump())
        task = self._node.begin(order, config, rehearsal, show)
        over = given_up = False
        while not (over or given_up):
            cluster.check()
            # Read before the poll, so that no event is missed that came before another node's failure.
            states = {cluster.received["state"].get(node) for node in cluster.place.peers}
            wanted = give_up(task, task.poll())
            states.add(task.watch.state)
            over = "failed" in states or states == {"idle"}
            given_up = wanted and not over
        cluster.send("finish")
        own = self._node.finish(order, task).model_copy(update={"given_up": given_up})
        others = cluster.gather("report", _REPORT_SECONDS, "Its ranks may be stuck in a driver or on a disk.")
        reports = [own, *map(NodeReport.model_validate, others)]
        if not (given_up or any(each.failure for each in reports) or all(each.done for each in reports)):
            own.failure = task.watch.group_failure("timeout", "a node resumed its work too late")
        return reports

    def follow(self, job: Config, rehearsal: Rehearsal) -> None:
        """Carry out node 0's orders until its command ends. A signal here asks node 0 to stop."""
        with StopRequests(lambda: self.cluster.send("stop"), interrupt), suppress(LeaderFinished):
            while True:
                self._obey(Order.model_validate(*self.cluster.gather("order")), job, rehearsal)

    def close(self) -> None:
        self._node.close()

    def _obey(self, order: Order, job: Config, rehearsal: Rehearsal) -> None:
        config = job.with_values({key: order.knobs[key] for key in _SENT_KEYS})
        task, state = self._node.begin(order, config, rehearsal, say), "busy"
        while not (state == "failed" or self.cluster.received["finish"]):
            self.cluster.check()
            task.poll()
            if state != task.watch.state:
                self.cluster.send("state", state := task.watch.state)
        report = self._node.finish(order, task)
        self.cluster.gather("finish")
        self.cluster.send("report", report.model_dump())

    def _ports(self, restart: bool) -> list[int]:
        """Host a store for each set of ranks, since an earlier set's keys would mislead the next."""
        if self.cluster.place.peers and restart:
            from torch.distributed import TCPStore

            # The store of the last set stays open until the next restart, by when its ranks are gone.
            new = [TCPStore("localhost", 0, is_master=True) for _ in range(1 if self._stores else 2)]
            self._stores = [*self._stores[-2:], *new]
        return [store.port for store in self._stores[-2:]]
