"""The limits that a container or a scheduler puts on this process, read from its cgroups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
#: For each version of cgroups: the limit's file, the usage's file, and the prefix of the statistics.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
#: For each version: the files that hold the CPU time allowed in a period, and then the period.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def usable_cores() -> int:
    """How many threads can compute at once. More than a CPU quota allows would all be throttled."""
    physical = max(2, psutil.cpu_count(logical=False) or 1)
    return min([len(os.sched_getaffinity(0)), physical, *map(math.ceil, _cpu_quotas())])


def memory_limits() -> Iterator[tuple[int, int]]:
    """The limit and the usage of each limited cgroup around us. File caches can be dropped, so are free."""
    for folder, version in _cgroup_folders("memory"):
        limit_file, usage_file, prefix = _MEMORY_FILES[version]
        try:
            limit = int((folder / limit_file).read_text())
            if limit >= 2**60:  # version 1's "no limit"; version 2's is a word
                continue
            usage = int((folder / usage_file).read_text())
        except (OSError, ValueError):
            continue
        stats = dict(line.split() for line in _lines(folder / "memory.stat"))
        yield limit, usage - sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))


def _cpu_quotas() -> Iterator[float]:
    """The quota, in cores, of each limited cgroup around us. An unlimited one says max or -1."""
    for folder, version in _cgroup_folders("cpu"):
        words = " ".join(line for name in _QUOTA_FILES[version] for line in _lines(folder / name)).split()
        if len(words) == 2 and words[0].isdecimal():
            yield int(words[0]) / int(words[1])


def _cgroup_folders(controller: str) -> Iterator[tuple[Path, int]]:
    """The folder and the version of this process's cgroup, and of each one above it."""
    for line in _lines(_OWN_CGROUPS):
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, version = (_CGROUP_ROOT / controller, 1) if controllers else (_CGROUP_ROOT, 2)
        own = Path(name.lstrip("/"))
        for path in (own, *own.parents):
            yield root / path, version


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
