"""The cards and the host memory that this process may use, read without torch."""

import ctypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import pynvml

from trainer.errors import InputError
from trainer.units import GIB

HOST_LIMIT_VARIABLE = "TUNER_HOST_MEMORY_GIB"

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
#: For each version of cgroups: the limit's file, the usage's file, and the prefix of the statistics.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("memory.max", "memory.current", "")


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    total_gib: float  # less what the driver reserves
    used_gib: float


def visible_cards() -> list[Card]:
    """The cards in the order of ``CUDA_VISIBLE_DEVICES``; none where NVML is missing."""
    cards = _ask(lambda: [_card(handle) for handle in _visible_handles()])
    return cards or []


def count_gpus() -> int:
    return len(visible_cards()) or _count_with_cuda()


def used_gib(uuid: str) -> float | None:
    return _ask(lambda: _memory(_handle(uuid)).used / GIB)


def utilization(uuid: str) -> float | None:
    """The share of the last moment, at most a second long, in which the card ran a kernel."""
    return _ask(lambda: pynvml.nvmlDeviceGetUtilizationRates(_handle(uuid)).gpu / 100)


def process_ids(uuid: str) -> set[int]:
    """Who uses the card. A container may see nobody, or ids that mean nothing in it."""
    users = _ask(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(_handle(uuid)))
    return {user.pid for user in users or ()}


def host_memory_gib() -> float:
    """The least of the machine's memory, the container's limit and the user's."""
    limits = [psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_memory())]
    return min(min(limits) / GIB, positive_variable(HOST_LIMIT_VARIABLE) or float("inf"))


def host_free_gib() -> float:
    """What can still be allocated before the kernel must kill something."""
    left = [psutil.virtual_memory().available, *(limit - used for limit, used in _cgroup_memory())]
    return min(left) / GIB


def positive_variable(name: str) -> float | None:
    text = os.environ.get(name)
    if not text:
        return None
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"The variable {name} must be a positive number, not {text!r}.")


@cache
def _nvml_works() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _ask(question: Callable[[], Any]) -> Any:
    """NVML's answer, or None if it has none."""
    try:
        return question() if _nvml_works() else None
    except pynvml.NVMLError:
        return None


def _handle(uuid: str) -> Any:
    return pynvml.nvmlDeviceGetHandleByUUID(uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}")


def _memory(handle: Any) -> Any:
    return pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)


def _card(handle: Any) -> Card:
    memory = _memory(handle)
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    return Card(name, uuid, (memory.total - memory.reserved) / GIB, memory.used / GIB)


def _visible_handles() -> Iterator[Any]:
    """As CUDA reads the variable: indices or the starts of UUIDs, up to the first that names no card."""
    handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted is None:
        yield from handles
        return
    for entry in map(str.strip, wanted.split(",")):
        if entry.startswith("GPU-"):
            named = [handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(entry)]
        elif entry.startswith("MIG-"):
            named = [_handle(entry)]
        else:
            named = handles[int(entry) : int(entry) + 1] if entry.isdecimal() else []
        if len(named) != 1:
            return
        yield named[0]


def _count_with_cuda() -> int:
    """Ask the driver itself, which takes no memory on any card."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """The limit and the usage of each limited cgroup around us. File caches can be dropped, so are free."""
    for folder, (limit_file, usage_file, prefix) in _cgroup_folders():
        try:
            limit = int((folder / limit_file).read_text())
            if limit >= 2**60:  # version 1's "no limit"; version 2's is a word
                continue
            usage = int((folder / usage_file).read_text())
        except (OSError, ValueError):
            continue
        stats = dict(line.split() for line in _lines(folder / "memory.stat"))
        yield limit, usage - sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))


def _cgroup_folders() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    for line in _lines(_OWN_CGROUPS):
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, files = (_CGROUP_ROOT / "memory", _CGROUP_V1) if controllers else (_CGROUP_ROOT, _CGROUP_V2)
        own = Path(name.lstrip("/"))
        for path in (own, *own.parents):
            yield root / path, files


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
