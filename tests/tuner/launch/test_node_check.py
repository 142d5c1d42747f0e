"""What a job is told before any worker starts. The GPUs and their driver are fakes."""

import sys
from collections import namedtuple
from functools import partial

import pytest

from tests.support import nvml
from tests.support.jobs import own_job, refusal
from trainer.errors import InputError
from trainer.pretrained.checks import checked_shapes
from tuner import __version__
from tuner.cli import job as job_options
from tuner.cli.main import main
from tuner.launch.node_check import check_node

Usage = namedtuple("Usage", "free")


@pytest.fixture
def node(monkeypatch, tmp_path):
    return partial(nvml.install_node, monkeypatch, tmp_path, 2)


def check(*overrides, gpus=2, emulate=False):
    check_node(own_job(*overrides, gpus=gpus).config, emulate=emulate)


@pytest.mark.parametrize(("driver", "torch_cuda"), [((13, 0), "13.0"), ((12, 4), "12.8"), ((13, 1), "12.6")])
def test_a_driver_of_the_same_or_a_later_major_version_will_do(node, driver, torch_cuda):
    node(driver=driver, torch_cuda=torch_cuda)
    check()
    node(driver=(11, 8), torch_cuda=torch_cuda)
    with pytest.raises(InputError, match=r"only CUDA 11\.8\. Install driver 5\d\d or later"):
        check()


def test_a_cpu_build_of_torch_is_named(node):
    node(torch_cuda=None)
    with pytest.raises(InputError, match="built without CUDA"):
        check()


def test_triton_needs_a_compiler_and_pythons_headers_only_if_the_job_uses_it(node, monkeypatch, tmp_path):
    node()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    with pytest.raises(InputError, match=r"(?s)gcc or clang was not found.*no Python\.h"):
        check()
    plain = "{use_liger:false,use_fused_kernels:false}"
    check("rollout.name=hf", f"actor_rollout_ref.model={plain}", f"critic.model={plain}")


def test_mig_is_refused_by_name(node, monkeypatch):
    node(mig=True)
    with pytest.raises(InputError, match="MIG"):
        check()
    node()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-0ba6,MIG-77c1")
    with pytest.raises(InputError, match="MIG"):
        check()


@pytest.mark.parametrize(
    ("mib", "emulate", "warns"), [(64, False, True), (64, True, False), (1024, False, False)]
)
def test_a_small_dev_shm_is_a_warning_where_nccl_needs_it(node, monkeypatch, caplog, mib, emulate, warns):
    node()
    monkeypatch.setattr("shutil.disk_usage", lambda path: Usage(mib << 20))
    check(emulate=emulate)
    assert ("--shm-size" in caplog.text) == warns


def test_a_job_that_asks_for_vllm_is_refused_without_it(node, monkeypatch):
    node()
    monkeypatch.setattr("trainer.rollout.settings.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\.\[vllm\]"):
        job_options.resolve_job(["rollout.name=vllm"], None, None, None)
    planned = job_options.resolve_job(["rollout.name=vllm"], None, None, None, runs=False)
    assert planned.config.actor_rollout_ref.rollout.name == "vllm"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["trainer.n_gpus_per_node=100000"], "is 100,000, and the limit is 256"),
        (["trainer.nnodes=100000"], "trainer.nnodes"),
        (["data.train_batch_size=1000000", "rollout.n=16"], "is 16,000,000"),
    ],
)
def test_sizes_past_a_limit_are_refused(overrides, words):
    assert words in refusal(*overrides)


def test_sequences_must_fit_in_each_models_positions():
    def shapes(*overrides):
        return checked_shapes(own_job("data.max_response_length=65536", *overrides, model="qwen3-8b").config)

    with pytest.raises(InputError, match=r"(?s)actor .* 40,960 positions.*critic"):
        shapes()
    assert shapes("+actor_rollout_ref.model.override_config.max_position_embeddings=131072")


def test_version(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tuner", "--version"])
    with pytest.raises(SystemExit) as end:
        main()
    assert (end.value.code, capsys.readouterr().out) == (0, f"tuner {__version__}\n")
