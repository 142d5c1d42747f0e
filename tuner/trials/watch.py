"""Judging ranks from outside: whether they have failed, and what went wrong first."""

import re
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil
from pydantic import BaseModel

from trainer.config.schema import Config
from trainer.units import GIB
from tuner import hardware
from tuner.trials.ranks import Event, RankGroup

HANG_VARIABLE = "TUNER_HANG_SECONDS"
_HANG_SECONDS = 300.0
_BUSY_PATIENCE = 10  # times the limit, for ranks that compute or save without reporting progress
_BUSY_CORES = 0.05
_POLL_SECONDS = 0.05
_CENSUS_SECONDS = 1.0
_ECHO_SECONDS = 2.0  # how long a collective's error waits for its cause to show
_ECHO = re.compile(
    r"by peer|broken pipe|DistBackendError|DistNetworkError|DistStoreError|\bnccl|\bgloo\b", re.IGNORECASE
)

#: The event with which a rank's work ends.
Until = Literal["done", "exit"]


class Failure(BaseModel):
    kind: Literal["input", "oom", "host_oom", "timeout", "error"]
    phase: str
    message: str
    time: float
    rank: int | None = None

    @property
    def echo(self) -> bool:
        """Whether this is what a rank says when another has failed."""
        return self.kind == "error" and bool(_ECHO.search(self.message))

    def describe(self, world_size: int) -> str:
        return self.message if self.rank is None or world_size == 1 else f"rank {self.rank}: {self.message}"


def first_cause(failures: Iterable[Failure]) -> Failure | None:
    return min(failures, key=lambda failure: (failure.echo, failure.time), default=None)


class Watch:
    """Follows a group through one piece of work. Call ``poll`` until it is ``done`` or has a ``failure``."""

    def __init__(
        self, group: RankGroup, config: Config, show: Callable[[str], None], *, until: Until
    ) -> None:
        self.failure: Failure | None = None
        self.resident_gib = 0.0  # of the largest rank, at the last poll
        self.phases = dict.fromkeys(group.processes, "start")
        self._group, self._show, self._until = group, show, until
        self._on_cpu = config.trainer.device == "cpu"
        self._limit = hardware.positive_variable(HANG_VARIABLE) or _HANG_SECONDS
        self._host_gib = hardware.host_memory_gib()
        self._host_cap = hardware.positive_variable(hardware.HOST_LIMIT_VARIABLE) or float("inf")
        self._kernel_kills = _kernel_kills()
        self._failures: list[Failure] = []
        self._finished: set[int] = set()
        self._stopped: set[int] = set()  # left early because they were asked to
        self._last_line: dict[int, str] = {}
        now = time.monotonic()
        self._progress = dict.fromkeys(group.processes, now)
        self._busy_at = self._counted_at = self._checked_at = self._watched_since = now
        self._failed_at = float("inf")
        self._families = group.families()
        self._cpu_seconds = 0.0

    @property
    def done(self) -> bool:
        """Every rank has said so or, where the work ends with the process, has exited."""
        return not self._failures and len(self._finished) == len(self.phases)

    @property
    def starting(self) -> bool:
        return "start" in self.phases.values()

    @property
    def pids(self) -> set[int]:
        return {process.pid for family in self._families for process in family}

    def poll(self) -> list[Event]:
        events = self._group.poll(_POLL_SECONDS)
        for event in events:
            self._note(event)
        now = time.monotonic()
        if now > self._checked_at + self._limit / 2:  # the job was suspended, which is no hang
            self._watched_since = now
        if now >= self._checked_at + _POLL_SECONDS:  # events can come far more often
            self._checked_at = now
            self._take_census()
            self._check_host_memory()
            self._check_progress(now)
        first = first_cause(self._failures)
        for event in events:
            if event["event"] == "output" and (first is None or first.rank in (None, event["rank"])):
                self._show(f"[rank {event['rank']}] {event['text']}" if event["rank"] else event["text"])
        if first and (not first.echo or time.monotonic() > self._failed_at + _ECHO_SECONDS):
            self.failure = first
        return events

    def _note(self, event: Event) -> None:
        rank, name = event["rank"], event["event"]
        if name == "output":
            self._last_line[rank] = event["text"].strip() or self._last_line.get(rank, "")
        if name != "output" or self.phases[rank] == "start":
            self._progress[rank] = time.monotonic()
        if name == "beat":
            self.phases[rank] = event["phase"]
        elif name == "stopped":
            self._stopped.add(rank)
        elif name == self._until and (not event.get("code") or rank in self._stopped):
            self._finished.add(rank)
        elif name == "failure":
            self._fail(Failure.model_validate(event))
        elif name == "exit" and all(failure.rank != rank for failure in self._failures):
            self._note_exit(rank, event["code"])

    def _note_exit(self, rank: int, code: int) -> None:
        """A rank that ended without a word was seen late, so it goes before what its peers said."""
        failure = Failure(kind="error", phase=self.phases[rank], message="", time=0.0, rank=rank)
        if code == -signal.SIGKILL and _kernel_kills() > self._kernel_kills:
            failure.kind, failure.message = "host_oom", "killed by the kernel, for lack of host memory"
        elif code < 0:
            failure.message = f"killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            failure.message = f"exited with status {code}"
        if last := self._last_line.get(rank):
            failure.message += f"; its last output: {last[:300]}"
        self._fail(failure)

    def _fail(self, failure: Failure) -> None:
        self._failures.append(failure)
        self._failed_at = min(self._failed_at, time.monotonic())

    def _fail_group(self, kind: Literal["host_oom", "timeout"], message: str) -> None:
        """The phase is that of the rank silent for longest: its peers went on until they had to wait."""
        working = [rank for rank in self._progress if rank not in self._finished] or list(self._progress)
        phase = self.phases[min(working, key=self._progress.__getitem__)]
        self._fail(Failure(kind=kind, phase=phase, message=message, time=time.time()))

    def _take_census(self) -> None:
        now = time.monotonic()
        elapsed = now - self._counted_at
        if elapsed < min(_CENSUS_SECONDS, self._limit / 4):
            return
        self._families = self._group.families()
        cpu_seconds = self._group.cpu_seconds()
        if cpu_seconds - self._cpu_seconds > _BUSY_CORES * elapsed:
            self._busy_at = now
        self._cpu_seconds, self._counted_at = cpu_seconds, now

    def _check_host_memory(self) -> None:
        sizes = [_resident_gib(rank) for rank, *_ in self._families]
        self.resident_gib = max(sizes, default=0.0)
        reserve = min(max(0.03 * self._host_gib, 0.25), 4.0)
        if hardware.host_free_gib() < reserve or sum(sizes) > self._host_cap:
            held = f"the ranks held {sum(sizes):.1f} GiB of this node's {self._host_gib:.1f}"
            self._fail_group("host_oom", f"stopped before host memory ran out: {held}")

    def _check_progress(self, now: float) -> None:
        silent = now - max(self._watched_since, *self._progress.values())
        # On GPUs a rank that waits for a lost peer spins, so there a busy core proves nothing during a step.
        computing = (self._on_cpu or self.starting) and now - self._busy_at < self._limit
        saving = "save_checkpoint" in self.phases.values()  # a slow disk leaves the cores idle
        if silent > self._limit * (_BUSY_PATIENCE if computing or saving else 1):
            self._fail_group("timeout", f"no progress for {silent:.0f} s ({HANG_VARIABLE} sets the limit)")


def _resident_gib(process: psutil.Process) -> float:
    try:
        return process.memory_info().rss / GIB
    except psutil.Error:
        return 0.0


def _kernel_kills() -> int:
    """How many processes the kernel has killed for memory."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
