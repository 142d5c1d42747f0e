import gzip
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support.models import make_model, make_parquet
from tests.support.processes import ROOT
from trainer.config.schema import Config
from trainer.specs.families import shape_of
from trainer.telemetry.flops import forward_flops, mfu, peak_flops
from trainer.telemetry.profiler import named_range, profile_step

FIELDS = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
}
SHAPE = shape_of(FIELDS | {"model_type": "llama"})


def job(folder, device, tool):
    profiler = {"steps": [2], "save_path": str(folder), "tool": tool}
    return Config.model_validate({"trainer": {"device": device}, "global_profiler": profiler})


def three_steps(config):
    for step in (1, 2, 3):
        with profile_step(config, step, rank=1), named_range(f"phase {step}"):
            torch.ones(2).sum()


def test_only_the_chosen_step_is_traced(tmp_path):
    three_steps(job(tmp_path, "cpu", "torch"))
    [file] = tmp_path.iterdir()
    names = {event.get("name") for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]}
    assert file.name == "step2_rank1.pt.trace.json.gz"
    assert names & {"phase 1", "phase 2", "phase 3"} == {"phase 2"}


def test_a_trace_that_cannot_be_written_costs_no_step(tmp_path, caplog):
    (tmp_path / "file").touch()
    three_steps(job(tmp_path / "file", "cpu", "torch"))
    assert "Cannot write the trace" in caplog.text


def test_nsys_captures_the_chosen_step_and_its_nvtx_range(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda.profiler, "start", lambda: calls.append("start"))
    monkeypatch.setattr(torch.cuda.profiler, "stop", lambda: calls.append("stop"))
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", calls.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", nullcontext)
    three_steps(job(tmp_path, "cuda", "nsys"))
    assert calls == ["phase 1", "start", "phase 2", "stop", "phase 3"]


def test_nsys_on_a_cpu_says_that_it_captures_nothing(tmp_path, caplog):
    three_steps(job(tmp_path, "cpu", "nsys"))
    assert "nsys needs a GPU" in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nsys"), reason="Nsight Systems is not installed")
def test_a_real_nsys_capture_holds_each_phase_of_the_chosen_step(tmp_path):
    options = ("--trace=cuda,nvtx", "--capture-range=cudaProfilerApi", "--capture-range-end=repeat")
    job = (
        f"actor_rollout_ref.model.path={make_model(tmp_path / 'model', head_dim=64)}",
        f"data.train_files={make_parquet(tmp_path / 'data.parquet')}",
        *("data.train_batch_size=4", "data.max_prompt_length=24", "data.max_response_length=8"),
        *("actor_rollout_ref.rollout.name=hf", "trainer.total_training_steps=3", "trainer.n_gpus_per_node=1"),
        *(
            "global_profiler.tool=nsys",
            "global_profiler.steps=[2]",
            f"trainer.default_local_dir={tmp_path}/run",
        ),
    )
    profile = ["nsys", "profile", *options, "--export=sqlite", "-o", tmp_path / "step"]
    subprocess.run([*profile, sys.executable, "-m", "trainer", *job], cwd=ROOT, check=True)
    [file] = tmp_path.glob("step*.sqlite")
    with closing(sqlite3.connect(file)) as capture:
        names = [name for (name,) in capture.execute("SELECT text FROM NVTX_EVENTS ORDER BY start")]
        assert capture.execute("SELECT COUNT(*) FROM CUPTI_ACTIVITY_KIND_KERNEL").fetchone()[0] > 0
    phases = ["update_weights", "gen", "values", "reward", "adv", "update_critic", "update_actor"]
    assert [name for name in names if name in phases] == phases


@pytest.mark.slow
def test_flops_agree_with_torchs_count_of_a_real_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**FIELDS, attn_implementation="eager"))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 100, dtype=torch.long))
    masked_half = 2 * SHAPE.layers * SHAPE.hidden * 100**2  # eager attention computes it too
    assert forward_flops(SHAPE, [100]) == pytest.approx(counter.get_total_flops() - masked_half, rel=0.01)


def test_mfu_is_a_share_of_all_gpus():
    seconds = 3 * forward_flops(SHAPE, [10, 20]) / 989e12
    assert mfu(SHAPE, [10, 20], seconds, "NVIDIA H100 80GB HBM3", 4) == pytest.approx(0.25)
    assert mfu(SHAPE, [10, 20], seconds, "cpu", 1) is None


def test_gpus_with_similar_names_are_told_apart():
    names = ("NVIDIA H200", "NVIDIA H20", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA L40S")
    assert [peak_flops(name) for name in names] == [989e12, 148e12, 756e12, 312e12, 362e12]
    assert peak_flops("NVIDIA RTX A4000") is peak_flops("NVIDIA H100 80GB HBM3 MIG 1g.10gb") is None
