"""Real runs through ``tuner train``, ended by real signals."""

import ipaddress
import json
import os
import resource
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.support.faults import family, logged_steps, ranks, saved_step, start
from tests.support.processes import Python, alive, wait_until
from tests.support.training import computed, train
from trainer.checkpoint.folder import FORMAT_VERSION, read_manifest
from trainer.config.load import load_job
from trainer.config.rehearsal import Rehearsal
from trainer.errors import InputError, RunError
from tuner.run import supervisor

SAMPLE = Path(__file__).with_name("sample_run")
TWO_RANKS = ("--gpus", "2")


def tensors(checkpoint):
    files = sorted([*checkpoint.rglob("*.distcp"), *checkpoint.rglob("*.safetensors")])
    return {file.relative_to(checkpoint): file.read_bytes() for file in files}


def kill_and_see_nothing_left(run, scratch):
    members = family(run)
    os.killpg(run.pid, signal.SIGKILL)
    wait_until(lambda: not any(alive(member.pid) for member in members))
    assert list(scratch.glob("tuner-*")) == []


def freeze_during_a_save(run, out):
    def caught():
        if not list(out.glob("global_step_*[0-9].partial/actor/*.distcp")):
            return False
        for rank in workers:
            rank.suspend()
        if list(out.glob("global_step_*[0-9].partial")):
            return True
        for rank in workers:
            rank.resume()
        return False

    workers = run.until(lambda: len(ranks(run)) == 2 and ranks(run))
    run.until(caught)


@pytest.mark.slow
def test_a_run_broken_in_every_way_ends_bit_for_bit_where_an_unbroken_one_does(tiny_job, tmp_path):
    whole, broken, scratch = tmp_path / "whole", tmp_path / "broken", tmp_path / "scratch"
    scratch.mkdir()

    def again():
        return start(tiny_job, broken, *TWO_RANKS, TMPDIR=str(scratch))

    # Two jobs run side by side. The unbroken one has new interpreters, each with its own hash seed.
    with start(tiny_job, whole, *TWO_RANKS, fresh=True) as unbroken, again() as run:
        run.until(lambda: logged_steps(broken))
        sockets = [
            each for member in family(run) for each in member.net_connections() if each.status == "LISTEN"
        ]
        for member in (run, *family(run)):  # as a scheduler does
            member.terminate()
        assert run.wait() == 75
        assert unbroken.wait() == 0, unbroken.output
    assert sockets
    assert all(ipaddress.ip_address(each.laddr.ip).is_loopback for each in sockets)
    assert saved_step(broken) == logged_steps(broken)[-1], run.output
    assert f"after step {saved_step(broken)}, and saved" in run.output
    assert "Traceback" not in run.output

    with again() as run:
        freeze_during_a_save(run, broken)
        kill_and_see_nothing_left(run, scratch)
    assert list(broken.glob("*.partial"))

    with again() as run:
        reached = logged_steps(broken)[-1]
        run.until(lambda: logged_steps(broken)[-1] > reached)
        ranks(run)[1].kill()
        assert run.wait() == 1
    assert "rank 1: killed by signal 9" in run.output.splitlines()[-1]

    with again() as run:
        assert run.wait() == 0, run.output
    assert "Resuming after step" in run.output
    assert computed(broken) == computed(whole)
    assert logged_steps(broken) == list(range(1, 13))
    assert len(tensors(whole / "global_step_12")) == 5
    assert tensors(broken / "global_step_12") == tensors(whole / "global_step_12")
    assert not list(broken.glob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ranks_under_torchrun_save_on_a_signal(tiny_job, tmp_path, number):
    out = tmp_path / "run"
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    values = [f"default_local_dir={out}", "n_gpus_per_node=2", "save_freq=-1", "total_training_steps=1000"]
    command = ["-m", "torch.distributed.run", *meeting, "--nproc-per-node=2", "-m", "trainer", tiny_job]
    command += [f"trainer.{value}" for value in values]
    with Python(command, tmp_path / "log", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1") as run:
        run.until(lambda: logged_steps(out))
        os.killpg(run.pid, number)
        assert run.wait() != 0
    assert saved_step(out) == logged_steps(out)[-1], run.output
    assert f"Stopped after step {saved_step(out)}. The same command resumes." in run.output


@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_the_earlier_checkpoint_resumes(tiny_job, tmp_path):
    out = tmp_path / "run"
    endless = (f"trainer.total_training_steps={10**10}", "trainer.max_actor_ckpt_to_keep=null")
    with start(tiny_job, out, *TWO_RANKS, *endless) as run:
        run.until(lambda: saved_step(out))
        for rank in ranks(run):  # the kernel now refuses to let a file grow to a checkpoint's size
            rank.rlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
        assert run.wait() == 1
    assert "will stop when the disk is full" in run.output
    assert f"Cannot write to {out}" in run.output.splitlines()[-1]
    assert "Traceback" not in run.output
    assert not list(out.glob("*.partial"))

    step = saved_step(out)
    output = train(tiny_job, out, f"trainer.total_training_steps={step + 1}")
    assert f"Resuming after step {step}" in output
    assert logged_steps(out) == list(range(1, step + 2))


def test_the_sample_checkpoint_resumes(tmp_path):
    out = shutil.copytree(SAMPLE, tmp_path / "run")
    output = train(out / "job.yaml", out, "--weights", "random", "trainer.total_training_steps=2")
    assert "Resuming after step 1" in output
    old, new = (read_manifest(out / f"global_step_{step}") for step in (1, 2))
    assert new.progress["critic"].optimizer_steps == 2
    assert old.identity.items() <= new.identity.items()  # a renamed key would no longer be compared
    stored, added = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    assert stored == json.loads((SAMPLE / "metrics.jsonl").read_text())
    assert stored.keys() <= added.keys()


@pytest.mark.slow
def test_a_cut_checkpoint_is_named_and_left_alone(tmp_path):
    out = shutil.copytree(SAMPLE, tmp_path / "run")
    os.truncate(shard := out / "global_step_1/critic/__0_0.distcp", 1000)
    output = train(out / "job.yaml", out, "--weights", "random", "trainer.total_training_steps=2", status=2)
    assert f"Cannot read the checkpoint {shard.parent}" in output
    assert "Traceback" not in output
    assert saved_step(out) == 1


def test_a_checkpoint_of_a_newer_version_is_refused(tmp_path):
    fields = json.loads((SAMPLE / "global_step_1/checkpoint.json").read_text())
    (tmp_path / "checkpoint.json").write_text(json.dumps(fields | {"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match=f"format version {FORMAT_VERSION + 1}.*Upgrade"):
        read_manifest(tmp_path)


@pytest.mark.slow
def test_fixing_the_reward_function_that_stopped_a_run_leads_back_to_its_last_step(tiny_job, tmp_path):
    out, reward = tmp_path / "my run", tmp_path / "reward.py"
    good = "def compute_score(solution_str, extra_info, **_):\n    return len(solution_str) % 3\n"
    # Unshuffled, row 10 belongs to step 2, and only one of the ranks scores it.
    reward.write_text(good.replace("return", "assert extra_info['index'] != 9\n    return"))
    job = (f"reward.custom_reward_function.path={reward}", "data.shuffle=false", "trainer.save_freq=-1")
    job += ("trainer.total_training_steps=3",)
    stopped = train(tiny_job, out, *job, *TWO_RANKS, status=1)
    assert "The run failed in reward" in stopped.splitlines()[-1]
    assert saved_step(out) == 1

    reward.write_text(good)
    [arguments] = [line for line in stopped.splitlines() if "resume_from_path" in line]
    refused = train(tiny_job, out, *job, status=2)
    assert "reward.custom_reward_function.content" in refused and arguments in refused
    assert "Resuming after step 1" in train(tiny_job, out, *job, *shlex.split(arguments))
    assert logged_steps(out) == [1, 2, 3]
    assert [path.name for path in out.glob("global_step_*")] == ["global_step_3"]


#: A rank of two. Rank 0's disk refuses one recovery checkpoint's model, and then rank 1 alone fails.
UNEVEN_FAULTS = """
import os, runpy
from trainer.runtime.process import prepare_process
prepare_process()
from trainer.checkpoint import pretrained
from trainer.step import Step

def save_file(tensors, file, metadata, real=pretrained.save_file):
    if "global_step_2" in str(file):
        raise OSError(122, "Disk quota exceeded")
    real(tensors, file, metadata)

def gen(step, real=Step.gen):
    assert (step.number, os.environ["RANK"]) != (3, "1"), "the engine broke"
    real(step)

pretrained.FILE_BYTES, pretrained.save_file, Step.gen = 1, save_file, gen
runpy.run_module("trainer", run_name="__main__")
"""


@pytest.mark.slow
def test_faults_on_one_rank_leave_no_peer_stuck(tiny_job, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    values = [f"default_local_dir={tmp_path}", "save_freq=-1", "recovery_save_minutes=1e-9"]
    config = load_job(tiny_job, [f"trainer.{value}" for value in values], gpus=2).config
    with pytest.raises(RunError, match="failed in gen: rank 1: AssertionError: the engine broke"):
        supervisor.train(config, Rehearsal(), [sys.executable, "-c", UNEVEN_FAULTS])
    output = capsys.readouterr().err
    assert "Disk quota exceeded" in output
    assert f"last checkpoint is {tmp_path}/global_step_1" in output
    assert [path.name for path in tmp_path.glob("global_step_*")] == ["global_step_1"]
