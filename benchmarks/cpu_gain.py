"""Search from poor settings on CPU, and then train with both configs to check that the gain is real.

    python -m benchmarks.cpu_gain [--model NAME] [--steps 4] [--rounds 2]

Run it on an idle machine. The runs are seeded, so both configs train on the same tokens, up to rounding.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from trainer.config.load import dump_config
from trainer.specs.phases import BATCHING_KEYS, Phase
from tuner.records import BEST_FILE, load_study
from tuner.search.verification import running_order

#: One sequence at a time in every pass, with the default of recomputing every layer.
POOR = [
    override
    for phase, (dynamic, _, size) in BATCHING_KEYS.items()
    if phase != Phase.REWARD
    for override in (f"{dynamic}=false", f"{size}=1")
]


def tuner(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "tuner", *map(str, arguments)], check=True)


def train(job: Path, folder: Path, steps: int) -> list[float]:
    """The throughput of each step but the first, which warms up."""
    quiet = ("trainer.val_before_train=false", "trainer.test_freq=-1", "trainer.save_freq=-1")
    tuner(
        "train",
        job,
        f"trainer.default_local_dir={folder}",
        f"trainer.total_training_steps={steps + 1}",
        *quiet,
    )
    rows = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(row)["perf/throughput"] for row in rows[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4, help="timed steps per run")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each config, in turn")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tuner("search", "--device", "cpu", "--model", args.model, "--out", folder / "study", *POOR)
        study = load_study(folder / "study")
        jobs = [folder / "poor.yaml", folder / "study" / BEST_FILE]
        jobs[0].write_text(dump_config(study.job))
        speeds: list[list[float]] = [[], []]
        for run, which in enumerate(running_order([0, 1], args.rounds)):
            speeds[which] += train(jobs[which], folder / f"run-{run}", args.steps)
    print(f"{args.model} on {os.cpu_count()} {platform.machine()} cores, torch {study.versions['torch']}.")
    print(f"The search took {study.seconds:.0f} s and {len(study.trials)} trials. {study.message}\n")
    print("| `tuner train` with | Tokens/s, median | Least | Most | Steps |\n|---|---|---|---|---|")
    for name, each in zip(("the poor settings", "best.yaml"), speeds, strict=True):
        print(f"| {name} | {statistics.median(each):.1f} | {min(each):.1f} | {max(each):.1f} | {len(each)} |")
    gain = statistics.median(speeds[1]) / statistics.median(speeds[0])
    print(f"\nbest.yaml trains at {gain:.2f} times the speed.")
    if gain <= 1:
        raise SystemExit("The tuned config did not train faster.")


if __name__ == "__main__":
    main()
