"""The product works outside the checkout, from a built wheel and from a git URL."""

import os
import subprocess
import sys

import pytest

from tests.support.models import make_model, make_parquet
from tests.support.processes import ROOT
from trainer.config.yamlfile import read_yaml

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    """Into a folder of its own. The dependencies are those of this environment."""
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", requirement)
    variables = os.environ | {"PYTHONPATH": str(folder / "site"), "OMP_NUM_THREADS": "1"}
    where = run(sys.executable, "-c", "import trainer; print(trainer.__file__)", cwd=folder, env=variables)
    assert where.startswith(str(folder))
    return lambda *arguments: run(folder / "site/bin/tuner", *arguments, cwd=folder, env=variables)


def files(folder):
    found = (path for package in ("trainer", "tuner") for path in (folder / package).rglob("*"))
    return {path.relative_to(folder) for path in found if path.is_file() and path.suffix != ".pyc"}


def test_a_wheel_searches_and_trains(tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    tuner = install(next(tmp_path.glob("*.whl")), tmp_path)
    assert files(ROOT) <= files(tmp_path / "site")
    job = [f"data.train_files={make_parquet(tmp_path / 'rows.parquet')}", "data.train_batch_size=4"]
    job += ["data.max_prompt_length=24", "data.max_response_length=8", "trainer.total_training_steps=1"]
    job += ["--model", make_model(tmp_path / "model"), "--device", "cpu"]
    tuner("search", *job, "--space", "quick", "--trials", 1, "--out", "study")
    assert (tmp_path / "study/report.html").stat().st_size > 1e6
    tuner("train", "study/best.yaml")
    assert list(tmp_path.glob("checkpoints/**/actor/huggingface/config.json"))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_a_git_url_installs_the_commands_presets_and_spaces(tmp_path):
    tuner = install(f"git+{ROOT.as_uri()}", tmp_path)
    assert '"update_actor"' in tuner("plan", "--model", "qwen2-7b", "--gpus", 8, "--json")
    assert read_yaml(tmp_path / "site/tuner/space/shipped/default.yaml")["knobs"]
    tuner("report", "--help")
