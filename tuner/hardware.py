"""The GPUs and the host memory that this process may use, read without torch."""

import ctypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import psutil
import pynvml

from trainer.errors import InputError
from trainer.system.container import memory_limits
from trainer.units import GIB

HOST_LIMIT_VARIABLE = "TUNER_HOST_MEMORY_GIB"


@dataclass(frozen=True)
class GpuInfo:
    """A GPU as NVML reports it."""

    name: str
    uuid: str
    total_gib: float  # less what the driver reserves
    used_gib: float


def list_gpus() -> list[GpuInfo]:
    """The GPUs in the order of ``CUDA_VISIBLE_DEVICES``; none where NVML is missing."""
    gpus = _ask(lambda: [_gpu(handle) for handle in _visible_handles()])
    return gpus or []


def count_gpus() -> int:
    """The number of visible GPUs, from the CUDA driver if NVML is missing."""
    return len(list_gpus()) or _count_with_cuda()


def uses_mig(count: int) -> bool:
    """Whether any of the first ``count`` visible GPUs is a MIG instance, or is split into some."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[:count]
    if any(entry.strip().startswith("MIG-") for entry in named):
        return True
    handles = _ask(lambda: list(_visible_handles())) or []
    # A GPU without the feature answers with an error.
    modes = (_ask(partial(pynvml.nvmlDeviceGetMigMode, handle)) for handle in handles[:count])
    return any(mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE for mode in modes)


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver's library supports. A container may bring a library of its own."""
    cuda, version = _driver_library(), ctypes.c_int()
    if cuda is None or cuda.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def used_gib(uuid: str) -> float | None:
    """The memory that all processes use on the GPU, or None if NVML cannot tell."""
    return _ask(lambda: _memory(_handle(uuid)).used / GIB)


def utilization(uuid: str) -> float | None:
    """The fraction of NVML's last sample period, at most a second, in which the GPU ran a kernel."""
    return _ask(lambda: pynvml.nvmlDeviceGetUtilizationRates(_handle(uuid)).gpu / 100)


def process_ids(uuid: str) -> set[int]:
    """The ids of the processes on the GPU. A container may see none, or ids from outside it."""
    users = _ask(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(_handle(uuid)))
    return {user.pid for user in users or ()}


def host_memory_gib() -> float:
    """The least of the machine's memory, the container's limit and the user's."""
    limits = [psutil.virtual_memory().total, *(limit for limit, _ in memory_limits())]
    return min(min(limits) / GIB, positive_variable(HOST_LIMIT_VARIABLE) or float("inf"))


def host_free_gib() -> float:
    """What can still be allocated before the kernel must kill something."""
    left = [psutil.virtual_memory().available, *(limit - used for limit, used in memory_limits())]
    return min(left) / GIB


def positive_variable(name: str) -> float | None:
    """Read a positive number from an environment variable. Return None if it is unset or empty."""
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


def _gpu(handle: Any) -> GpuInfo:
    memory = _memory(handle)
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    return GpuInfo(name, uuid, (memory.total - memory.reserved) / GIB, memory.used / GIB)


def _visible_handles() -> Iterator[Any]:
    """Yield the GPUs of ``CUDA_VISIBLE_DEVICES`` as CUDA reads it: up to the first entry that names none."""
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
    """Ask the driver itself, which takes no memory on any GPU."""
    cuda, count = _driver_library(), ctypes.c_int()
    return 0 if cuda is None or cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _driver_library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
