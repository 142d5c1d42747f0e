"""Real one-rank runs, in this process, that meet an error and go on from what they saved."""

import errno
import logging
import os
import shutil
import signal
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.support.faults import logged_steps, make_job, saved_step
from tests.support.training import computed
from trainer import loop
from trainer.checkpoint.folder import read_manifest
from trainer.config.load import load_job
from trainer.config.rehearsal import Rehearsal
from trainer.errors import RunError
from trainer.loop import Run
from trainer.models.decoder import Decoder
from trainer.parallel import optimizer
from trainer.step import Step
from trainer.telemetry.events import Events
from trainer.telemetry.metrics_file import MetricsFile

pytestmark = pytest.mark.slow

STEPS = 3
EVERY_STEP = "trainer.recovery_save_minutes=1e-9"
MODEL = f"global_step_{STEPS}/actor/huggingface"


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    job = make_job(tmp_path_factory.mktemp("job"))
    common = [f"trainer.total_training_steps={STEPS}", "trainer.save_freq=-1", "trainer.test_freq=2"]
    common += [f"data.val_files={job.with_name('train.parquet')}", "data.val_max_samples=2"]

    def train(out, *overrides, **rehearsal):
        config = load_job(job, [*common, f"trainer.default_local_dir={out}", *overrides]).config
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            with (
                patch.dict(os.environ, OMP_NUM_THREADS="1"),
                patch.object(signal, "signal"),
                closing(Run(config, Rehearsal(**rehearsal), Events())) as run,
            ):
                assert run.train()
        finally:
            dist.destroy_process_group()
            torch.set_num_threads(threads)

    return train


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    train(out := tmp_path_factory.mktemp("unbroken"))
    return outcome(out)


def outcome(out):
    """The run's saved files, its trained weights, and all that it logged except what depends on the clock."""
    rows = [{name: row[name] for name in row if not name.startswith("rehearsal")} for row in computed(out)]
    files = {str(file.relative_to(out)) for file in [*out.glob("global_step_*/**/*"), *out.glob("latest*")]}
    return files, [file.read_bytes() for file in (out / MODEL).glob("*.safetensors")], rows


def failing(owner, name, when, error=None):
    """Make a real function raise whenever ``when`` is true of its arguments."""
    real = getattr(owner, name)

    def replacement(*arguments, **options):
        if when(*arguments):
            raise error or torch.OutOfMemoryError("injected")
        return real(*arguments, **options)

    return patch.object(owner, name, replacement)


def in_step_3(step):
    return step.number == 3


def in_the_critics_update(owner, name):
    """In step 3, after the KL coefficient has moved."""
    real = Step.update_critic

    def update_critic(step):
        with failing(owner, name, lambda *_: in_step_3(step)):
            real(step)

    return patch.object(Step, "update_critic", update_critic)


def in_validation_after(step):
    return failing(loop, "validate", lambda _rank, done, *_: done == step)


FAULTS = {
    "generation": (lambda: failing(Step, "gen", in_step_3), 2),
    "a forward pass, with gathered weights": (lambda: in_the_critics_update(Decoder, "forward"), 2),
    "validation": (lambda: in_validation_after(2), 2),
    "the last validation": (lambda: in_validation_after(3), 3),
    "logging": (lambda: failing(MetricsFile, "log", lambda _, step, __: step == 1, RunError("injected")), 1),
    "the actor's update, after the critic's": (lambda: failing(Step, "update_actor", in_step_3), 0),
    "an optimizer step": (lambda: in_the_critics_update(optimizer, "adamw"), 0),
}


@pytest.mark.parametrize("place", FAULTS)
def test_an_error_saves_the_last_step_if_it_is_whole(train, unbroken, tmp_path, place):
    fault, step = FAULTS[place]
    with fault(), pytest.raises((torch.OutOfMemoryError, RunError), match="injected"):
        train(tmp_path)
    assert saved_step(tmp_path) == step
    if step:
        train(tmp_path)
        assert outcome(tmp_path) == unbroken
        assert not list(tmp_path.glob("previous_*"))


def test_the_clock_renews_one_recovery_checkpoint(train, unbroken, tmp_path):
    with failing(Step, "update_actor", in_step_3), pytest.raises(torch.OutOfMemoryError):
        train(tmp_path, EVERY_STEP)
    assert [path.name for path in tmp_path.glob("global_step_*")] == ["global_step_2"]
    train(tmp_path, EVERY_STEP)
    assert outcome(tmp_path) == unbroken


def test_a_scheduled_checkpoint_is_saved_though_its_validation_fails(train, tmp_path):
    with in_validation_after(2), pytest.raises(torch.OutOfMemoryError):
        train(tmp_path, "trainer.save_freq=2")
    assert logged_steps(tmp_path) == [1, 2]
    train(tmp_path, "trainer.save_freq=2")
    assert read_manifest(tmp_path / "global_step_2").unreported is None


@pytest.mark.parametrize("limit", ["free space", "quota"])
def test_a_disk_that_holds_only_the_model_does_not_stop_the_run(train, unbroken, tmp_path, caplog, limit):
    small = shutil.disk_usage(tmp_path)._replace(free=2 * sum(map(len, unbroken[1])))
    disk = {
        "free space": patch.object(shutil, "disk_usage", lambda _: small),
        "quota": patch("torch.distributed.checkpoint.save", side_effect=OSError(errno.EDQUOT, "Over quota")),
    }
    with disk[limit], caplog.at_level(logging.WARNING, "trainer"):
        train(tmp_path, EVERY_STEP)
    assert "Free some space" in caplog.text and "recovery_save_minutes=0" in caplog.text
    assert outcome(tmp_path) == unbroken


def test_a_run_under_a_memory_limit_saves_its_model(train, unbroken, tmp_path):
    train(tmp_path, gpu_memory_gib=1000)
    assert outcome(tmp_path) == unbroken


def test_random_weights_are_not_saved(train, tmp_path):
    with failing(Step, "gen", in_step_3), pytest.raises(torch.OutOfMemoryError):
        train(tmp_path, EVERY_STEP, random_weights=True)
    assert not list(tmp_path.glob("global_step_*"))
