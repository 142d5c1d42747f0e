import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.tracker_logs import _records, read_tensorboard, read_wandb, tracker_environment
from trainer.config.keys import REWARD_ARGUMENTS
from trainer.config.schema import Config
from trainer.telemetry.loggers import open_loggers
from trainer.telemetry.metrics_file import STEP

pytestmark = pytest.mark.slow


def test_a_resumed_run_continues_its_logs_and_a_new_one_does_not(tmp_path, monkeypatch):
    for name, value in tracker_environment(tmp_path).items():
        monkeypatch.setenv(name, value)

    def run(trackers, losses):
        config = Config().with_values(
            {
                "trainer.default_local_dir": str(tmp_path),
                "trainer.logger": trackers,
                REWARD_ARGUMENTS: {"api_key": "hunter2", "strictness": 2},
            }
        )
        monkeypatch.setenv("WANDB_DIR", str(folder := tmp_path / f"part {len(losses)}"))
        folder.mkdir()
        with open_loggers(config, min(losses) - 1) as loggers:
            for step, loss in losses.items():
                loggers.log(step, {"actor/pg_loss": loss})
        wandb.teardown()
        [file] = folder.glob("wandb/offline-run-*/*.wandb")
        assert {row[STEP]: row["actor/pg_loss"] for row in read_wandb(file).values()} == losses
        assert b"hunter2" not in file.read_bytes() and b"strictness" in file.read_bytes()
        records = map(Record.FromString, _records(file.read_bytes()))
        assert ("*", STEP) in {(each.metric.glob_name, each.metric.step_metric) for each in records}
        return file.name

    (tmp_path / "wandb_run_id").write_text("the user's note")
    first = run(["wandb", "tensorboard"], {1: 1.0, 2: 2.0, 3: 3.0})
    assert run(["wandb", "tensorboard"], {2: 0.5}) == first
    assert read_tensorboard(tmp_path) == {1: {"actor/pg_loss": 1.0}, 2: {"actor/pg_loss": 0.5}}
    assert run(["wandb"], {1: 1.0, 2: 2.0}) != first
    assert (tmp_path / "wandb_run_id.previous.1").read_text() == "the user's note"
