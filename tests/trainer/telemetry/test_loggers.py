import json
import logging
import math
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import program
from trainer.config.keys import FIELDS
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.telemetry.loggers import check_loggers, open_loggers

STEP = "training/global_step"


def job(folder, **settings):
    values = {f"trainer.{name.replace('__', '.')}": value for name, value in settings.items()}
    return Config().with_values({"trainer.default_local_dir": str(folder), **values})


def run(config, steps, resume_step=0):
    with open_loggers(config, resume_step) as loggers:
        for step, metrics in enumerate(steps, resume_step + 1):
            loggers.log(step, metrics)


def rows(file):
    return [json.loads(line, parse_constant=pytest.fail) for line in file.read_text().splitlines()]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_metrics_are_strict_json_and_reach_the_console(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trainer")
    run(job(tmp_path), [{"a": math.nan, "b": [-math.inf], "c": 0.5, "rehearsal": True}])
    assert rows(tmp_path / "metrics.jsonl") == [
        {STEP: 1, "a": None, "b": [None], "c": 0.5, "rehearsal": True}
    ]
    assert caplog.messages == ["step:1 - a:nan - c:0.5 - rehearsal:True"]


@pytest.mark.parametrize("damage", [b"", b'{"training/global_step": 4, "a', b"\0\0\0\n[]\n"])
@pytest.mark.parametrize("after_line", [1, 3])
def test_resuming_drops_damage_and_repeated_steps(tmp_path, damage, after_line):
    file = tmp_path / "metrics.jsonl"
    run(job(tmp_path), [{"a": "old"}] * 3)
    lines = file.read_bytes().splitlines(keepends=True)
    lines.insert(after_line, damage + b"\n" * (after_line == 1))
    file.write_bytes(b"".join(lines))
    run(job(tmp_path), [{"a": "new"}], resume_step=2)
    assert [(row[STEP], row["a"]) for row in rows(file)] == [(1, "old"), (2, "old"), (3, "new")]


def test_resuming_keeps_a_whole_last_row_that_lost_its_newline(tmp_path):
    file = tmp_path / "metrics.jsonl"
    run(job(tmp_path), [{}, {}])
    file.write_bytes(file.read_bytes().rstrip())
    run(job(tmp_path), [{}], resume_step=2)
    assert [row[STEP] for row in rows(file)] == [1, 2, 3]


def test_earlier_metrics_survive_any_number_of_fresh_starts(tmp_path):
    for start in range(4):
        run(job(tmp_path), [{"a": start}])
    names = ("metrics.previous", "metrics.previous.1", "metrics.previous.2", "metrics")
    assert [rows(tmp_path / f"{name}.jsonl")[0]["a"] for name in names] == [0, 1, 2, 3]


@pytest.mark.parametrize("resume_step", [0, 3])
@pytest.mark.parametrize("content", [b'{"mine": 1}\n', b'{"training/global_step": 1}\nmy note\n'])
def test_a_users_own_metrics_file_is_kept(tmp_path, resume_step, content):
    (tmp_path / "metrics.jsonl").write_bytes(content)
    run(job(tmp_path), [{}], resume_step)
    assert (tmp_path / "metrics.previous.jsonl").read_bytes() == content


def test_a_write_that_runs_out_of_room_names_the_file_and_leaves_whole_lines(tmp_path):
    script = """
import pathlib, resource, sys
from trainer.telemetry.metrics_file import MetricsFile
file = MetricsFile(pathlib.Path(sys.argv[1]), 0)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
for step in (1, 2, 3):
    file.log(step, {"loss": 0.25})
"""
    ended = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert f"RunError: Cannot write {tmp_path}/metrics.jsonl" in ended.stderr
    assert [row[STEP] for row in rows(tmp_path / "metrics.jsonl")] == [1, 2]


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match=r"file/run/metrics\.jsonl"):
        open_loggers(job(tmp_path / "file" / "run"), 0)


def test_a_missing_library_is_bad_input(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    check_loggers(job(tmp_path, logger=["console", "tensorboard"]))
    with pytest.raises(InputError, match="pip install wandb`"):
        check_loggers(job(tmp_path, logger=["wandb", "tensorboard"]))


def test_a_broken_dashboard_does_not_stop_the_run(tmp_path, caplog):
    class Broken:
        def log(self, step, metrics):
            raise ConnectionError("gone")

        def close(self):
            pass

    with open_loggers(job(tmp_path), 0) as loggers:
        loggers.add(Broken())
        loggers.log(1, {})
        loggers.log(2, {})
    assert warnings(caplog) == ["Broken failed and gets no more metrics: gone"]
    assert len(rows(tmp_path / "metrics.jsonl")) == 2


@pytest.mark.parametrize(
    ("metrics", "knob"),
    [
        ({"actor/reward_kl_penalty": 0.11}, "algorithm.kl_ctrl.kl_coef"),
        ({"actor/kl_loss": 0.11}, "actor_rollout_ref.actor.kl_loss_coef"),
        ({"actor/ppo_kl": 0.11}, "actor_rollout_ref.actor.optim.lr"),
        ({"actor/grad_norm": 10_001.0}, "actor_rollout_ref.actor.optim.lr"),
        ({"critic/grad_norm": math.nan}, "critic.optim.lr"),
        (
            {"perf/gpu_utilization": 0.84, "timing_s/gen": 1, "timing_s/values": 2},
            "critic.forward_max_token_len_per_gpu",
        ),
    ],
)
def test_a_warning_names_a_real_knob_and_repeats_rarely(tmp_path, caplog, metrics, knob):
    run(job(tmp_path), [{}] + [metrics] * 21)
    first, second = warnings(caplog)
    assert (first[:7], second[:8]) == ("Step 2:", "Step 22:")
    assert knob in first and knob in FIELDS


def test_thresholds_can_be_set_and_the_first_step_may_idle(tmp_path, caplog):
    metrics = {"actor/kl_loss": 0.2, "actor/grad_norm": 2e4, "perf/gpu_utilization": 0.5}
    config = job(tmp_path, alerts__kl=0.2, alerts__grad_norm=1e5, alerts__gpu_utilization=0.5)
    run(config, [{"perf/gpu_utilization": 0.1}, metrics])
    assert warnings(caplog) == []


def test_the_endpoint_serves_the_last_step_on_loopback_until_the_run_ends(tmp_path):
    with open_loggers(job(tmp_path), 0):
        assert not (tmp_path / "prometheus.json").exists()
    with open_loggers(job(tmp_path, prometheus__enable=True, alerts__kl=0.3), 0) as loggers:
        loggers.log(1, {"timing_s/gen": 2.0, "timing_s/testing": 9.0})
        loggers.log(2, {"timing_s/gen": 3.0, "timing_s/step": 5.0, "memory_gib/need/gen": 2.0})
        [address] = json.loads((tmp_path / "prometheus.json").read_text())[0]["targets"]
        assert address.startswith("127.0.0.1:")
        text = build_opener(ProxyHandler({})).open(f"http://{address}/metrics").read().decode()
    served = {
        (
            sample.name,
            *(v for k, v in sorted(sample.labels.items()) if k not in ("project", "experiment")),
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert served["trainer_step",] == 2
    assert [key for key in served if key[0] == "trainer_phase_seconds"] == [("trainer_phase_seconds", "gen")]
    assert served["trainer_memory_bytes", "need", "gen"] == 2 * 2**30
    assert served["trainer_rollout_latency_seconds_sum",] == 5.0
    assert served["trainer_alert_threshold", "kl"] == 0.3
    assert ("trainer_gpu_utilization_ratio",) not in served
    assert not (tmp_path / "prometheus.json").exists()


def test_a_taken_port_names_the_key(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        config = job(tmp_path, prometheus__enable=True, prometheus__port=taken.getsockname()[1])
        with pytest.raises(InputError, match=r"trainer\.prometheus\.port"):
            open_loggers(config, 0)


def test_the_alert_rules_pass_promtool():
    cases = Path(__file__).with_name("alert_cases.yml")
    ended = subprocess.run([program("promtool"), "test", "rules", cases], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
