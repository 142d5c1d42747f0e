import json
import logging
import math
from dataclasses import replace

import pytest

from tests.support.jobs import own_job
from tests.support.tracker_logs import read_wandb, tracker_environment
from trainer.errors import InputError
from trainer.telemetry.generations import Generation, choose_shown, validation_folder, write_generations
from trainer.telemetry.loggers import check_loggers, open_loggers

ONE = Generation(3, 1, "sums", "1 + 1 = ?", "zwei ✓", "2", 0.5, {"acc": 0.0, "pred": "zwei", "output": "x"})
HOSTILE = replace(ONE, output="\x1b[2J<b>bold</b>\rstep:9 - loss:0\n# title")


def read(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.read_bytes().splitlines()]


def test_a_file_has_verls_fields_as_strict_json(tmp_path):
    write_generations(tmp_path / "new", 7, [ONE, replace(ONE, ground_truth={"a": [math.nan, b"x"]})])
    first, second = read(tmp_path / "new/7.jsonl")
    assert first == {
        **{"input": "1 + 1 = ?", "output": "zwei ✓", "gts": "2", "score": 0.5, "step": 7, "uid": "3_1"},
        **{"data_source": "sums", "acc": 0, "pred": "zwei"},
    }
    assert second["gts"] == {"a": [None, "b'x'"]}


def test_a_step_that_runs_again_keeps_each_earlier_file_that_differs(tmp_path):
    for output in "aabc":
        write_generations(tmp_path, 1, [replace(ONE, output=output)])
    kept = {str(file.relative_to(tmp_path)): read(file)[0]["output"] for file in tmp_path.rglob("*.jsonl")}
    assert kept == {"1.jsonl": "c", "previous/1.jsonl": "a", "previous/1.1.jsonl": "b"}


def test_a_bad_folder_is_refused_at_the_start_and_only_warned_of_later(tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"trainer\.rollout_data_dir=.*file is not a folder"):
        check_loggers(own_job(f"trainer.rollout_data_dir={tmp_path}/file/rollouts").config)
    write_generations(tmp_path / "file", 4, [ONE])
    assert "step 4 are not saved" in caplog.text


def test_validation_never_shares_the_rollouts_folder(tmp_path):
    both = (f"trainer.rollout_data_dir={tmp_path}", f"trainer.validation_data_dir={tmp_path}/")
    assert validation_folder(own_job(*both).config.trainer) == tmp_path / "validation"
    assert validation_folder(own_job(both[1]).config.trainer) == tmp_path
    assert validation_folder(own_job("trainer.validation_data_dir=''").config.trainer) is None


def test_every_validation_shows_the_same_different_prompts():
    def shown(output, count):
        batch = [replace(ONE, place=id // 4, number=id % 4, output=output) for id in range(40)]
        return [each.place for each in choose_shown(batch, count)]

    assert shown("early", 5) == shown("late", 5) and len(set(shown("late", 10))) == 10
    assert len(shown("", -1)) == len(shown("", 99)) == 40


def test_the_console_shows_a_response_as_plain_text(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trainer")
    with open_loggers(own_job(f"trainer.default_local_dir={tmp_path}").config, 0) as loggers:
        loggers.log_generations(2, [HOSTILE])
    assert caplog.messages[0].endswith("score 0.5:\n\n    \\x1b[2J<b>bold</b>\\rstep:9 - loss:0\n    # title")


@pytest.mark.slow
def test_wandb_and_tensorboard_get_the_responses(tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in tracker_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    config = own_job(f"trainer.default_local_dir={tmp_path}", "trainer.logger=[wandb,tensorboard]").config
    with open_loggers(config, 0) as loggers:
        loggers.log_generations(0, [ONE])
        loggers.log_generations(5, [HOSTILE])
    wandb.teardown()
    [run] = tmp_path.glob("wandb/offline-run-*")
    assert [row["training/global_step"] for row in read_wandb(next(run.glob("*.wandb"))).values()] == [0, 5]
    tables = [
        json.loads(file.read_text())["data"] for file in run.glob("files/media/table/val/generations_*")
    ]
    assert max(tables, key=len) == [[0, ONE.input, ONE.output, 0.5], [5, ONE.input, HOSTILE.output, 0.5]]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("val/generations/text_summary")
    assert [event.step for event in events] == [0, 5]
    assert "\n    zwei ✓" in events[0].tensor_proto.string_val[0].decode()
