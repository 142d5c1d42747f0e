"""Small jobs for the real training commands."""

import json

import yaml

from tests.support.processes import Python


def write_job(folder, values):
    file = folder / "job.yaml"
    file.write_text(
        yaml.safe_dump({"trainer.device": "cpu", "actor_rollout_ref.rollout.name": "hf"} | values)
    )
    return file


def train(job, out, *arguments, status=0):
    """Run ``tuner train`` into the folder ``out``. Returns what it printed."""
    command = ["-m", "tuner", "train", job, f"trainer.default_local_dir={out}", *arguments]
    with Python(command, out.with_suffix(".log"), OMP_NUM_THREADS="1") as process:
        assert process.wait() == status, process.output
    return process.output


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def computed(out):
    """All that a run logged, except what depends on the clock or the machine."""
    measured = ("timing_s/", "perf/", "memory_gib/", "communication/share/", "communication/hidden/")
    return [{key: row[key] for key in row if not key.startswith(measured)} for row in metrics(out)]
