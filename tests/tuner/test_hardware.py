import psutil
import pynvml
import pytest

from tests.support import nvml
from trainer.errors import InputError
from trainer.system import container
from trainer.units import GIB
from tuner import hardware

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-cc33"]


def install_cgroups(monkeypatch, root, line, files):
    for name, text in (files | {"own": line}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr(container, "_OWN_CGROUPS", root / "own")
    monkeypatch.setattr(container, "_CGROUP_ROOT", root)


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, [0, 1, 2]),
        ("2,0", [2, 0]),
        ("GPU-cc33, GPU-aa1", [2, 0]),
        ("1,-1,0", [1]),
        ("1,7,0", [1]),
        ("GPU-aa", []),
        ("", []),
    ],
)
def test_gpus_follow_cuda_visible_devices(monkeypatch, variable, expected):
    nvml.install(monkeypatch, [nvml.FakeGpu(uuid, used) for used, uuid in enumerate(UUIDS)])
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert hardware.list_gpus() == [hardware.GpuInfo("Fake H100", UUIDS[i], 79, i) for i in expected]


def test_without_nvml_figures_are_missing(monkeypatch):
    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    monkeypatch.setattr(hardware, "_nvml_works", hardware._nvml_works.__wrapped__)
    assert hardware.list_gpus() == []
    assert hardware.used_gib("GPU-aa11") is None
    assert hardware.utilization("GPU-aa11") is None


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/job/memory.max": "max",
                "pod/memory.max": GIB // 2,
                "pod/memory.current": GIB // 2,
                "pod/memory.stat": f"anon 1\nactive_file {GIB // 16}\ninactive_file {GIB // 16}",
            },
        ),
        (
            "4:cpu,memory:/a/path/of/the/host",
            {
                "memory/memory.limit_in_bytes": GIB // 2,
                "memory/memory.usage_in_bytes": GIB // 2,
                "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {GIB // 8}",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_host_memory_respects_the_container(monkeypatch, tmp_path, line, files):
    install_cgroups(monkeypatch, tmp_path, line, files)
    assert hardware.host_memory_gib() == 0.5
    assert hardware.host_free_gib() == 0.125  # the file cache can be dropped


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/pod/job", {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "750000 100000"}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 96),
        ("3:cpu,cpuacct:/host/path", {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 96),
    ],
)
def test_threads_respect_the_containers_cpu_quota(monkeypatch, tmp_path, line, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(192))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 96)
    install_cgroups(monkeypatch, tmp_path, line, files)
    assert container.usable_cores() == cores


def test_the_user_can_lower_the_host_limit_but_not_raise_it(monkeypatch):
    monkeypatch.setenv("TUNER_HOST_MEMORY_GIB", "0.25")
    assert hardware.host_memory_gib() == 0.25
    monkeypatch.setenv("TUNER_HOST_MEMORY_GIB", "1e9")
    assert hardware.host_memory_gib() <= psutil.virtual_memory().total / GIB
    monkeypatch.setenv("TUNER_HOST_MEMORY_GIB", "plenty")
    with pytest.raises(InputError, match="TUNER_HOST_MEMORY_GIB"):
        hardware.host_memory_gib()
