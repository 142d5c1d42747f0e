"""One real run, watched by a real Prometheus, wandb, TensorBoard and torch.profiler at once."""

import gzip
import json
import math
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from tests.support.models import make_model, make_parquet
from tests.support.programs import program
from tests.support.tracker_logs import read_tensorboard, read_wandb, tracker_environment

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
PHASES = [
    "update_weights",
    "gen",
    "old_log_prob",
    "ref",
    "values",
    "reward",
    "adv",
    "update_critic",
    "update_actor",
]
#: ``python -m trainer``, with a half-idle H100 standing by while the step's metrics are computed.
TRAINER_WITH_A_GPU = """
import runpy
from types import SimpleNamespace
from unittest.mock import patch

from trainer import loop, metrics

def step_metrics(step, seconds):
    meter = step.rank.meter
    with patch.object(meter, "gpu", SimpleNamespace(name="NVIDIA H100")):
        with patch.object(meter.sampler, "take_utilization", lambda: 0.5):
            return metrics.step_metrics(step, seconds)

loop.step_metrics = step_metrics
runpy.run_module("trainer", run_name="__main__")
"""


@contextmanager
def running(command, log, **options):
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def until(find, process, log):
    deadline = time.monotonic() + 180
    while not (found := find()):
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
        time.sleep(0.25)
    return found


def trainer_command(folder):
    return [
        *(sys.executable, "-c", TRAINER_WITH_A_GPU),
        f"actor_rollout_ref.model.path={make_model(folder / 'model')}",
        f"data.train_files={make_parquet(folder / 'data.parquet')}",
        *("data.train_batch_size=4", "data.max_prompt_length=24", "data.max_response_length=8"),
        *("algorithm.use_kl_in_reward=true", "actor_rollout_ref.rollout.name=hf", "trainer.device=cpu"),
        *(f"trainer.default_local_dir={folder / 'run'}", "trainer.total_epochs=100000"),
        *("trainer.logger=[console,wandb,tensorboard]", "trainer.prometheus.enable=true"),
        "trainer.alerts.grad_norm=1e-9",
        *("global_profiler.steps=[2]", f"global_profiler.save_path={folder / 'profile'}"),
    ]


def prometheus_command(folder):
    """The shipped config, in a hurry."""
    config = yaml.safe_load((ROOT / "monitoring/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(ROOT / "monitoring" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["file_sd_configs"][0]["files"] = [str(folder / "run/prometheus.json")]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    places = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"
    return [program("prometheus"), *places, "--web.listen-address=127.0.0.1:0"]


def query(address, expression):
    url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
    try:
        return json.load(build_opener(ProxyHandler({})).open(url))["data"]["result"]
    except HTTPError as error:
        assert error.code == 503, error.read()  # still starting
        return []


def dashboard_queries():
    panels = json.loads((ROOT / "monitoring/dashboard.json").read_text())["panels"]
    return [target["expr"].replace("$experiment", "run") for panel in panels for target in panel["targets"]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    watcher, environment = prometheus_command(folder), os.environ | tracker_environment(folder)
    run_log, server_log = folder / "run.log", folder / "prometheus.log"
    with running(trainer_command(folder), run_log, env=environment, cwd=ROOT) as trainer:
        until((folder / "run/prometheus.json").exists, trainer, run_log)
        with running(watcher, server_log) as server:
            listening = re.compile(r'"Listening on" address=(127\.0\.0\.1:[1-9]\d*)')
            address = until(lambda: listening.search(server_log.read_text()), server, server_log)[1]
            until(lambda: query(address, "changes(trainer_step[5m]) > 2"), trainer, run_log)
            expressions = [*dashboard_queries(), "ALERTS", "trainer_step"]
            answers = {expression: query(address, expression) for expression in expressions}
    rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return SimpleNamespace(folder=folder, answers=answers, rows=rows, console=run_log.read_text())


def test_every_dashboard_query_returns_data(run):
    values = {
        text: [float(series["value"][1]) for series in run.answers[text]] for text in dashboard_queries()
    }
    assert len(values) > 15
    assert [text for text, found in values.items() if not found or not all(map(math.isfinite, found))] == []
    assert 2 < float(run.answers["trainer_step"][0]["value"][1]) <= len(run.rows)


def test_prometheus_and_the_console_raise_the_same_alerts(run):
    alerts = {
        (series["metric"]["alertname"], series["metric"]["alertstate"]) for series in run.answers["ALERTS"]
    }
    assert alerts == {("TrainerGradientNormHigh", "firing"), ("TrainerGpuUnderused", "pending")}
    assert set(re.findall(r"trainer\.alerts\.(\w+)=", run.console)) == {"grad_norm", "gpu_utilization"}


def test_wandb_tensorboard_and_the_console_have_every_step(run):
    [wandb_file] = run.folder.glob("wandb/offline-run-*/*.wandb")
    in_wandb = {row["training/global_step"]: row for row in read_wandb(wandb_file).values()}
    for logged in (in_wandb, read_tensorboard(run.folder)):
        assert sorted(logged) == [row["training/global_step"] for row in run.rows]
        for row in (run.rows[0], run.rows[-1]):
            assert {name: logged[row["training/global_step"]][name] for name in row} == pytest.approx(row)
    assert len(re.findall(r"step:\d+ - .*perf/mfu/actor:", run.console)) == len(run.rows)


def test_the_trace_shows_each_phase_in_order(run):
    [file] = (run.folder / "profile").iterdir()
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    named = sorted((event for event in events if event.get("name") in PHASES), key=lambda event: event["ts"])
    assert [event["name"] for event in named] == PHASES
