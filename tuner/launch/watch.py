"""Watch ranks from outside for crashes, hangs and lack of host memory, and find the first cause."""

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
from trainer.config.secrets import redact
from trainer.specs.phases import Phase
from trainer.units import GIB
from tuner import hardware
from tuner.launch.ranks import Event, RankGroup

HANG_VARIABLE = "TUNER_HANG_SECONDS"
_HANG_SECONDS = 300.0
_BUSY_PATIENCE = 10  # times the limit, for ranks that compute or save without reporting progress
_BUSY_CORES = 0.05
_POLL_SECONDS = 0.05
_SCAN_SECONDS = 1.0
_SECONDARY_SECONDS = 2.0  # how long a collective's error waits for its cause to show
_SECONDARY = re.compile(
    r"by peer|broken pipe|DistBackendError|DistNetworkError|DistStoreError|\bnccl|\bgloo\b", re.IGNORECASE
)

#: The fields of events in which a rank may repeat a secret.
_FREE_TEXT = {"text", "message"}

#: The event with which a rank's work ends.
Until = Literal["done", "exit"]


class Failure(BaseModel):
    """Why a rank failed, or the whole group if ``rank`` is None."""

    kind: Literal["input", "oom", "host_oom", "timeout", "error"]
    phase: str
    message: str
    time: float
    rank: int | None = None

    @property
    def secondary(self) -> bool:
        """Whether this is the communication error that a rank gets when another has failed."""
        return self.kind == "error" and bool(_SECONDARY.search(self.message))

    def describe(self, world_size: int) -> str:
        return self.message if self.rank is None or world_size == 1 else f"rank {self.rank}: {self.message}"


def first_cause(failures: Iterable[Failure]) -> Failure | None:
    """The earliest failure, preferring any that is not a result of another rank's, as waiting may be too."""
    return min(failures, key=lambda each: (each.secondary, each.kind == "timeout", each.time), default=None)


class Watch:
    """Follows a group through one piece of work. Call ``poll`` until it is ``done`` or has a ``failure``.

    ``hang`` is set while the ranks make no progress. That is no failure if they wait for another node.
    """

    def __init__(
        self, group: RankGroup, config: Config, show: Callable[[str], None], *, until: Until
    ) -> None:
        self.failure: Failure | None = None
        self.hang: Failure | None = None
        self.resident_gib = 0.0  # of the largest rank, at the last poll
        self.phases = dict.fromkeys(group.processes, Phase.START)
        self._group, self._config, self._show, self.until = group, config, show, until
        self._on_cpu = config.trainer.device == "cpu"
        self._limit = hardware.positive_variable(HANG_VARIABLE) or _HANG_SECONDS
        self._host_gib = hardware.host_memory_gib()
        self._host_cap = hardware.positive_variable(hardware.HOST_LIMIT_VARIABLE) or float("inf")
        self._kernel_kills = _kernel_kills()
        self._failures: list[Failure] = []
        self._failing: dict[int, Failure] = {}  # of ranks that try to save before they end
        self._finished: set[int] = set()
        self._stopped: set[int] = set()  # left early because they were asked to
        self._last_line: dict[int, str] = {}
        self._held_back: list[Event] = []
        now = time.monotonic()
        self._progress = dict.fromkeys(group.processes, now)
        self._busy_at = self._scanned_at = self._checked_at = self._watched_since = now
        self._failed_at = float("inf")
        self._process_trees = group.process_trees()
        self._cpu_seconds = 0.0

    @property
    def done(self) -> bool:
        """Every rank has said so or, where the work ends with the process, has exited."""
        return not self._failures and len(self._finished) == len(self.phases)

    @property
    def state(self) -> str:
        """``failed``, ``busy``, or ``idle`` if the ranks are done or make no progress."""
        return "failed" if self.failure else "idle" if self.done or self.hang else "busy"

    @property
    def starting(self) -> bool:
        return Phase.START in self.phases.values()

    @property
    def pids(self) -> set[int]:
        return {process.pid for tree in self._process_trees for process in tree}

    def poll(self) -> list[Event]:
        """Show the ranks' output, check their health, and return their new events with secrets masked."""
        events = self._group.poll(_POLL_SECONDS)
        for event in events:
            event.update({name: redact(event[name], self._config) for name in event.keys() & _FREE_TEXT})
            self._note(event)
        now = time.monotonic()
        if now > self._checked_at + self._limit / 2:  # the job was suspended, which is no hang
            self._watched_since = now
        if now >= self._checked_at + _POLL_SECONDS:  # events can come far more often
            self._checked_at = now
            self._scan_processes()
            self._check_host_memory()
            self._check_progress(now)
        first = self.first_cause()
        self._show_output([event for event in events if event["event"] == "output"], first)
        if first and (not first.secondary or time.monotonic() > self._failed_at + _SECONDARY_SECONDS):
            self.failure = first
        return events

    def first_cause(self) -> Failure | None:
        """The failure to report. For a rank that died while saving after an error, it is that error."""
        others = [failure for failure in self._failures if failure.rank not in self._failing]
        return first_cause([*self._failing.values(), *others]) if self._failures else None

    def _show_output(self, lines: list[Event], first: Failure | None) -> None:
        """After a failure, show only its rank's output. Keep the rest, in case the first cause changes."""
        lines, self._held_back = [*self._held_back, *lines], []
        for line in lines:
            if first is None or first.rank in (None, line["rank"]):
                self._show(f"[rank {line['rank']}] {line['text']}" if line["rank"] else line["text"])
            else:
                self._held_back.append(line)

    def _note(self, event: Event) -> None:
        rank, name = event["rank"], event["event"]
        if name == "output":
            self._last_line[rank] = event["text"].strip() or self._last_line.get(rank, "")
        if name != "output" or self.phases[rank] == Phase.START:
            self._progress[rank] = time.monotonic()
        if name == "heartbeat":
            self.phases[rank] = event["phase"]
        elif name == "stopped":
            self._stopped.add(rank)
        elif name == self.until and (not event.get("code") or rank in self._stopped):
            self._finished.add(rank)
        elif name == "failing":
            self._failing[rank] = Failure.model_validate(event)
        elif name == "failure":
            self._fail(Failure.model_validate(event))
        elif name == "exit" and all(failure.rank != rank for failure in self._failures):
            self._note_exit(rank, event["code"])

    def _note_exit(self, rank: int, code: int) -> None:
        """Record an exit that the rank did not explain. It is noticed late, so it is dated first."""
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

    def group_failure(self, kind: Literal["host_oom", "timeout"], message: str) -> Failure:
        """A failure of the whole group, in the phase of the rank that has been silent longest."""
        working = [rank for rank in self._progress if rank not in self._finished] or list(self._progress)
        phase = self.phases[min(working, key=self._progress.__getitem__)]
        return Failure(kind=kind, phase=phase, message=message, time=time.time())

    def _scan_processes(self) -> None:
        """Refresh the list of the ranks' processes, and note whether they are using the CPU."""
        now = time.monotonic()
        elapsed = now - self._scanned_at
        if elapsed < min(_SCAN_SECONDS, self._limit / 4):
            return
        self._process_trees = self._group.process_trees()
        cpu_seconds = self._group.cpu_seconds()
        if cpu_seconds - self._cpu_seconds > _BUSY_CORES * elapsed:
            self._busy_at = now
        self._cpu_seconds, self._scanned_at = cpu_seconds, now

    def _check_host_memory(self) -> None:
        sizes = [_resident_gib(rank) for rank, *_ in self._process_trees]
        self.resident_gib = max(sizes, default=0.0)
        reserve = min(max(0.03 * self._host_gib, 0.25), 4.0)
        if hardware.host_free_gib() < reserve or sum(sizes) > self._host_cap:
            held = f"the ranks held {sum(sizes):.1f} GiB of this node's {self._host_gib:.1f}"
            self._fail(self.group_failure("host_oom", f"stopped before host memory ran out: {held}"))

    def _check_progress(self, now: float) -> None:
        """Note a hang if no rank has reported progress for too long."""
        silent = now - max(self._watched_since, *self._progress.values())
        # On GPUs a rank that waits for a lost peer spins, so there a busy core proves nothing during a step.
        computing = (self._on_cpu or self.starting) and now - self._busy_at < self._limit
        saving = Phase.SAVE_CHECKPOINT in self.phases.values()  # a slow disk leaves the cores idle
        hung = silent > self._limit * (_BUSY_PATIENCE if computing or saving else 1)
        message = f"no progress for {silent:.0f} s ({HANG_VARIABLE} sets the limit)"
        self.hang = self.group_failure("timeout", message) if hung else None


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
