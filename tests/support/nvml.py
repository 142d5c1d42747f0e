"""GPUs for machines that have none: NVML's functions, answering from plain objects."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from tuner import hardware
from tuner.launch import node_check


@dataclass
class FakeGpu:
    uuid: str
    used_gib: object = 0.0  # this and the next two may be functions, to change as a test goes on
    pids: object = field(default_factory=list)
    percent: object = 0
    mig: bool = False


def install(monkeypatch, gpus):
    def now(value):
        return value() if callable(value) else value

    def by_uuid(uuid):
        for gpu in gpus:
            if gpu.uuid == uuid:
                return gpu
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    def memory(gpu, version):
        return SimpleNamespace(total=80 * 2**30, reserved=2**30, used=int(now(gpu.used_gib) * 2**30))

    answers = {
        "Count": lambda: len(gpus),
        "HandleByIndex": gpus.__getitem__,
        "HandleByUUID": by_uuid,
        "Name": lambda gpu: "Fake H100",
        "UUID": lambda gpu: gpu.uuid,
        "MigMode": lambda gpu: [int(gpu.mig)] * 2,  # the current mode and the pending one
        "MemoryInfo": memory,
        "UtilizationRates": lambda gpu: SimpleNamespace(gpu=now(gpu.percent)),
        "ComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in now(gpu.pids)],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
    monkeypatch.setattr(hardware, "_nvml_works", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def install_node(monkeypatch, folder, gpus, *, driver=(13, 0), torch_cuda="13.0", mig=False):
    """A whole GPU machine, as the checks before a start see it: GPUs, a driver and a CUDA build of torch."""
    install(monkeypatch, [FakeGpu(f"GPU-{index}", mig=mig) for index in range(gpus)])
    monkeypatch.setattr(hardware, "_driver_library", lambda: None)
    monkeypatch.setattr(hardware, "driver_cuda_version", lambda: driver)
    (folder / "version.py").write_text(f"__version__ = '2.13.0'\ncuda = {torch_cuda!r}\n")
    monkeypatch.setattr(node_check, "find_spec", lambda name: SimpleNamespace(origin=folder / "__init__.py"))
