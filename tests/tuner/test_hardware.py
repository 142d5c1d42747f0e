import psutil
import pynvml
import pytest

from tests.support import nvml
from trainer.errors import InputError
from trainer.units import GIB
from tuner import hardware

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-cc33"]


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
def test_cards_follow_cuda_visible_devices(monkeypatch, variable, expected):
    nvml.install(monkeypatch, [nvml.FakeCard(uuid, used) for used, uuid in enumerate(UUIDS)])
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert hardware.visible_cards() == [hardware.Card("Fake H100", UUIDS[i], 79, i) for i in expected]


def test_without_nvml_figures_are_missing(monkeypatch):
    def no_library():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_library)
    monkeypatch.setattr(hardware, "_nvml_works", hardware._nvml_works.__wrapped__)
    assert hardware.visible_cards() == []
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
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_CGROUP_ROOT", tmp_path)
    assert hardware.host_memory_gib() == 0.5
    assert hardware.host_free_gib() == 0.125  # the file cache can be dropped


def test_the_user_can_lower_the_host_limit_but_not_raise_it(monkeypatch):
    monkeypatch.setenv("TUNER_HOST_MEMORY_GIB", "0.25")
    assert hardware.host_memory_gib() == 0.25
    monkeypatch.setenv("TUNER_HOST_MEMORY_GIB", "1e9")
    assert hardware.host_memory_gib() <= psutil.virtual_memory().total / GIB
    monkeypatch.setenv("TUNER_HOST_MEMORY_GIB", "plenty")
    with pytest.raises(InputError, match="TUNER_HOST_MEMORY_GIB"):
        hardware.host_memory_gib()
