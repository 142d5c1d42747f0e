"""One node's ranks: those at work, and in a search on GPUs a spare set that has done its imports."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from trainer.config.load import dump_config
from trainer.config.rehearsal import REHEARSAL_VARIABLE, Rehearsal
from trainer.config.schema import Config
from tuner.launch.gpus import GpuMonitor
from tuner.launch.place import Place
from tuner.launch.ranks import Event, RankGroup, Topology
from tuner.launch.watch import Failure, Watch

_FOREIGN_PROCESS_SECONDS = 1.0
_IMPORTING_CPU_SECONDS = 0.05  # between two looks for foreign processes
_RESULTS = ("phase", "step", "lengths")


class Order(BaseModel):
    """A task for the ranks of every node."""

    knobs: dict[str, Any]
    request: dict[str, Any] | None  # for a search's workers, less its config. None starts a run.
    restart: bool  # on new ranks
    ports: list[int]  # on several nodes, where this set of ranks meets and where the next one will


class NodeReport(BaseModel):
    """What one node's ranks measured in a task, and what the launcher saw from outside."""

    results: dict[int, list[Event]]  # by rank
    done: bool = False
    failure: Failure | None = None
    peak_gib: float | None = None
    start_seconds: float = 0.0
    disturbed: bool = False
    given_up: bool = False  # by the launcher's caller


class Task:
    """Follows the ranks through one order, and samples their memory meanwhile."""

    def __init__(self, group: RankGroup, watch: Watch, gpus: GpuMonitor, spare: RankGroup | None) -> None:
        self.group, self.watch, self._gpus, self._spare = group, watch, gpus, spare
        self._spare_seconds = spare.cpu_seconds() if spare else 0.0
        self._results: dict[int, list[Event]] = {rank: [] for rank in group.processes}
        self._began = self._looked = time.monotonic()
        self._ready: dict[int, float] = {}
        self._resident_gib = 0.0
        gpus.begin()

    def poll(self) -> list[Event]:
        """Wait briefly, and return the ranks' new events."""
        events = self.watch.poll()
        for event in events:
            self._note(event)
        if self.watch.until == "done":  # a run's ranks report their own memory
            self._gpus.sample()
        self._resident_gib = max(self._resident_gib, self.watch.resident_gib)
        if self._spare and time.monotonic() > self._looked + _FOREIGN_PROCESS_SECONDS:
            self._looked = time.monotonic()
            before, self._spare_seconds = self._spare_seconds, self._spare.cpu_seconds()
            importing = self._spare_seconds - before > _IMPORTING_CPU_SECONDS
            self._gpus.look_for_foreign_processes(self.watch.pids, importing)
        return events

    def report(self) -> NodeReport:
        watch = self.watch
        waited = time.monotonic() - self._began if watch.starting and not watch.done else 0.0
        return NodeReport(
            results=self._results,
            done=watch.done,
            failure=None if watch.done else watch.first_cause() or watch.hang,
            peak_gib=self._resident_gib or None if self.group.topology.on_cpu else self._gpus.peak_gib,
            start_seconds=max(self._ready.values(), default=waited),
        )

    def _note(self, event: Event) -> None:
        rank = event["rank"]
        if event["event"] in _RESULTS:
            self._results[rank].append(event)
        elif event["event"] == "gpu":
            self._gpus.place(rank % len(self._results), event["uuid"], event["withheld_gib"])
        elif event["event"] == "ready":
            self._ready[rank] = time.monotonic() - self._began
            if len(self._ready) == len(self._results):
                self._gpus.settle()


class Node:
    """Starts and ends this node's ranks. ``program`` gives the command that each one runs."""

    def __init__(self, place: Place, program: Callable[[Config], Sequence[str]]) -> None:
        self._place, self._program = place, program
        self._active: RankGroup | None = None
        self._spare: RankGroup | None = None
        self._gpus: GpuMonitor | None = None

    @property
    def warm(self) -> bool:
        """Whether there are ranks alive from an earlier task."""
        return self._active is not None and self._active.all_alive

    def begin(self, order: Order, config: Config, rehearsal: Rehearsal, show: Callable[[str], None]) -> Task:
        """Set the ranks to work. ``show`` gets their output."""
        if order.restart:
            self.retire()
        topology = replace(Topology.of(config, rehearsal), node=self._place.index)
        now, later = [replace(topology, store=(self._place.host, p)) for p in order.ports] or [topology] * 2
        self._gpus = self._gpus or GpuMonitor(0 if topology.on_cpu else topology.ranks)
        if order.request is None:
            group = self._start_run(now, config, rehearsal)
        else:
            group = self._ready_workers(now, later, self._program(config))
            group.send(json.dumps(order.request | {"config": config.model_dump(mode="json")}))
        watch = Watch(group, config, show, until="exit" if order.request is None else "done")
        return Task(group, watch, self._gpus, self._spare)

    def finish(self, order: Order, task: Task) -> NodeReport:
        """Report on the task. Only workers that have completed theirs are still alive afterwards."""
        report = task.report()
        if order.request is None:
            task.group.close()  # only a restart needs to wait for the memory
            return report
        if not report.done:
            self.retire()
        report.disturbed = self._gpus is not None and self._gpus.disturbed()
        return report

    def retire(self) -> None:
        """Kill the ranks, and wait until the GPUs have their memory back."""
        if self._active:
            self._active.close()
            self._active = None
            if self._gpus:
                self._gpus.wait_for_release()

    def close(self) -> None:
        for group in filter(None, (self._active, self._spare)):
            group.close()
        self._active = self._spare = self._gpus = None

    def _start_run(self, topology: Topology, config: Config, rehearsal: Rehearsal) -> RankGroup:
        group = self._active = RankGroup(topology)
        job, settings = group.scratch / "job.yaml", group.scratch / "rehearsal.json"
        job.write_text(dump_config(config), encoding="utf-8")
        settings.write_text(rehearsal.model_dump_json())
        variables = {REHEARSAL_VARIABLE: str(settings)} if rehearsal.active else {}
        group.start([*self._program(config), str(job)], variables)
        return group

    def _ready_workers(self, now: Topology, later: Topology, command: Sequence[str]) -> RankGroup:
        """Return the warm workers, or else the spare ones if they suit, or else new ones."""
        if not self._active and self._spare:
            self._active, self._spare = self._spare, None
            if not (self._active.all_alive and self._active.topology == now):
                self._active.close()
                self._active = None
        if not self._active:
            self._active = RankGroup(now)
            self._active.start(command)
        if not (now.on_cpu or self._spare):  # on CPU its imports would slow the trial down
            self._spare = RankGroup(later)
            self._spare.start(command)
        return self._active
