"""Check that nothing leaks or gets lost over many trials, steps and kills. Exits 1 if something does.

    python -m benchmarks.soak [JOB] [--trials 50] [--steps 200] [--kills 30]

JOB is a file and overrides, as for ``tuner``; without one, a small model on this machine's GPUs or CPU.
Weights are random and lengths forced, so that every trial and step does the same work. A count of 0
leaves that part out.
"""

import argparse
import csv
import json
import os
import platform
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from trainer.config.load import dump_config
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.schema import Config
from trainer.units import GIB
from tuner import hardware
from tuner.cli.job import resolve_job
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import TrialRequest

SMALL_JOB = [
    "actor_rollout_ref.model.path=smollm2-135m",
    "+actor_rollout_ref.model.override_config={num_hidden_layers:1,vocab_size:2048}",
    *("data.train_batch_size=4", "data.max_prompt_length=32", "data.max_response_length=8"),
    "rollout.gpu_memory_utilization=0.03",  # for one layer, half a GPU would be millions of cache blocks
]
#: The knobs that the trials cycle through. The last shards the critic anew, coming and going.
KNOBS: list[dict[str, Any]] = [
    {},
    {"actor_rollout_ref.model.enable_gradient_checkpointing": False},
    {"actor_rollout_ref.model.enable_activation_offload": True},
    {"critic.fsdp.param_offload": True, "critic.fsdp.optimizer_offload": True},
    {"critic.fsdp.offload_policy": True},
]
#: The most that each reading may grow and still count as flat. What malloc keeps swings by up to 9%.
FLAT = {"host GiB": 0.1, "GPU GiB": 0.02, "descriptors": 0.0, "seconds": 0.15}

Readings = list[dict[str, float]]
Command = subprocess.Popen[bytes]


def read_process_tree(pid: int, seconds: float) -> dict[str, float]:
    """Read the memory and open descriptors of a process and its descendants."""
    reading = {"host GiB": 0.0, "descriptors": 0.0, "seconds": seconds}
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.Error):
            reading["host GiB"] += process.memory_info().rss / GIB
            reading["descriptors"] += process.num_fds()
    if gpus := hardware.list_gpus():
        reading["GPU GiB"] = max(gpu.used_gib for gpu in gpus)
    return reading


def drift(name: str, readings: Readings) -> Iterator[str]:
    """Report growth between the minima of the second and the last fifth of the readings, which hide noise."""
    size = max(1, len(readings) // 5 // len(KNOBS)) * len(KNOBS)  # so that both hold the same trials
    if len(readings) < 3 * size:
        yield f"{name}: {len(readings)} readings are too few to compare; it takes {3 * size}"
        return
    for key in readings[-1]:
        values = [reading[key] for reading in readings]
        early, late = min(values[size : 2 * size]), min(values[-size:])
        print(f"| {name} | {key} | {early:.4g} | {late:.4g} | {late / early - 1:+.1%} |", flush=True)
        if late > early * (1 + FLAT[key]):
            yield f"{name}: {key} grew from {early:.4g} to {late:.4g}"


def soak_trials(config: Config, folder: Path, count: int) -> Iterator[str]:
    """Run ``count`` trials in the same workers, and yield a line for each fault or growth."""
    rehearsal, readings = Rehearsal(random_weights=True, lengths=Lengths.maximum(config)), []
    with WorkerPool() as pool:
        for index in range(count):
            knobbed, start = config.with_values(KNOBS[index % len(KNOBS)]), time.monotonic()
            outcome = pool.run(
                TrialRequest(kind="trial", config=knobbed, rehearsal=rehearsal), folder / "trial.log"
            )
            if outcome.status != "ok":
                log = (folder / "trial.log").read_text(errors="replace")
                yield f"trial {index} ended as {outcome.status}:\n{log[-1500:]}"
                return  # every further failure would cost a start
            readings.append(read_process_tree(os.getpid(), time.monotonic() - start))
    yield from drift(f"{count} trials", readings)


@contextmanager
def launch(folder: Path, command: str, *arguments: object) -> Iterator[Command]:
    """A ``tuner`` command as a shell's job, which does not outlive the block."""
    words = [sys.executable, "-m", "tuner", command, folder / "job.yaml", "--weights", "random", *arguments]
    environment = os.environ | {"TMPDIR": str(folder)}
    with (
        (folder / "output.log").open("w") as log,
        subprocess.Popen(
            [str(word) for word in words], stdout=log, stderr=log, env=environment, process_group=0
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def train(folder: Path, name: str, steps: int, *arguments: str) -> AbstractContextManager[Command]:
    place = f"trainer.default_local_dir={folder / name}"
    return launch(
        folder, "train", "--lengths=max", place, f"trainer.total_training_steps={steps}", *arguments
    )


def describe_exit(process: Command, folder: Path) -> str:
    return f"a command ended with status {process.returncode}:\n{(folder / 'output.log').read_text()[-1500:]}"


def finish(command: AbstractContextManager[Command], folder: Path) -> Iterator[str]:
    with command as process:
        if process.wait():
            yield describe_exit(process, folder)


def rows(run: Path) -> list[dict[str, Any]]:
    """Read a run's metrics. Raise if a complete line is not JSON."""
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def soak_steps(folder: Path, count: int) -> Iterator[str]:
    """Train for ``count`` steps, and yield a line for each fault or growth."""
    readings, seen = [], 0
    with train(folder, "long", count) as run:
        while run.poll() is None:
            if seen < len(logged := rows(folder / "long")) < count:
                seen = len(logged)
                readings.append(read_process_tree(run.pid, logged[-1]["timing_s/step"]))
                peaks = [value for name, value in logged[-1].items() if name.startswith("memory_gib/peak/")]
                if "GPU GiB" in readings[-1]:  # it swings within a step, so take the step's own peak
                    readings[-1]["GPU GiB"] = max(peaks)
            time.sleep(0.1)
    if run.returncode:
        yield describe_exit(run, folder)
    else:
        yield from drift(f"{count} steps", readings)


def runs(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE  # in a container, orphans may never be reaped
    return False


def kill_after(process: Command, seconds: float, folder: Path) -> Iterator[str]:
    """Kill the command after ``seconds``, and yield a line for each process or folder that it leaves."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
        yield f"before it could be killed, {describe_exit(process, folder)}"
        return
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while (left := [*filter(runs, family), *folder.glob("tuner-*")]) and time.monotonic() < deadline:
        time.sleep(0.05)
    yield from (f"{each} survived its launcher" for each in left)


def saved_step(run: Path) -> int:
    pointer = run / "latest_checkpointed_iteration.txt"
    return int(pointer.read_text()) if pointer.exists() else 0


def kill_runs(config: Config, folder: Path, count: int, moments: random.Random) -> Iterator[str]:
    """Kill a run ``count`` times, and check that it resumes and ends as an unbroken one does.

    Each kill falls between the command and about its fifth save. Saving fills much of that time.
    """
    saving, broken = ("trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=2"), folder / "broken"
    start = time.monotonic()
    yield from finish(train(folder, "broken", 2, *saving), folder)
    span, saved, in_a_save = 1.3 * (time.monotonic() - start), saved_step(broken), 0
    for _ in range(count):
        with train(folder, "broken", 10**6, *saving) as run:
            yield from kill_after(run, span * moments.random() ** 0.5, folder)  # start-up gets fewer of them
        in_a_save += any(broken.glob("*.partial"))
        before, saved = saved, saved_step(broken)
        if saved < before or len(rows(broken)) < saved:
            yield f"after step {before} was saved, a kill left step {saved} and {len(rows(broken))} rows"
    steps = saved + 2
    for name in ("broken", "unbroken"):
        yield from finish(train(folder, name, steps, *saving), folder)
    if [row["training/global_step"] for row in rows(broken)] != list(range(1, steps + 1)):
        yield "metrics.jsonl does not hold each step once"
    resumed, unbroken = (
        [file.read_bytes() for file in sorted((folder / name).glob(f"global_step_{steps}/*/*.distcp"))]
        for name in ("broken", "unbroken")
    )
    same = bool(resumed) and resumed == unbroken
    if config.trainer.device == "cpu" and not same:
        yield "the killed run ended with other weights than the unbroken one"
    print(f"{count} kills of a run ({in_a_save} left a partial save), {steps} steps; bit for bit: {same}")


def finished_trials(study: Path) -> list[tuple[str, str]]:
    if not (study / "trials.csv").exists():
        return []
    with (study / "trials.csv").open(newline="") as file:
        return [
            (row["status"], row["seconds"]) for row in csv.DictReader(file) if row["status"] != "interrupted"
        ]


def kill_searches(folder: Path, count: int, moments: random.Random) -> Iterator[str]:
    """Kill a search ``count`` times, and check that it keeps every finished trial.

    Each kill falls between the command and a little after its first trial.
    """
    study, start = folder / "study", time.monotonic()
    with launch(folder, "search", "--out", study, "--trials", 10**4) as search:
        while search.poll() is None and not finished_trials(study):
            time.sleep(0.1)
        span, kept = 1.2 * (time.monotonic() - start), finished_trials(study)
        yield from kill_after(search, 0, folder)
    for _ in range(count - 1):
        with launch(folder, "search", "--out", study, "--trials", 10**4) as search:
            yield from kill_after(search, span * moments.random() ** 0.5, folder)
        before, kept = kept, finished_trials(study)
        if kept[: len(before)] != before:
            yield f"a kill lost some of {len(before)} finished trials"
    yield from finish(launch(folder, "search", "--out", study, "--trials", len(kept) + 1), folder)
    if finished_trials(study)[: len(kept)] != kept:
        yield "the search did not finish with all its trials after the kills"
    print(f"{count} kills of a search, {len(kept)} finished trials")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", nargs="*", default=SMALL_JOB)
    for name, default in (("--trials", 50), ("--steps", 200), ("--kills", 30), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    config = resolve_job(options.job, None, None, None).config
    gpus = ", ".join(gpu.name for gpu in hardware.list_gpus()) or "no GPU"
    print(
        f"{config.world_size} rank(s); {gpus}; {os.cpu_count()} cores; Python {platform.python_version()}\n"
    )
    faults: list[str] = []
    with tempfile.TemporaryDirectory() as name:
        folder, moments = Path(name), random.Random(options.seed)
        (folder / "job.yaml").write_text(dump_config(config))
        if options.trials or options.steps:
            print("| Soak | Reading | Early | Late | Change |\n|---|---|---|---|---|")
        if options.trials:
            faults += soak_trials(config, folder, options.trials)
        if options.steps:
            faults += soak_steps(folder, options.steps)
        if options.kills:
            of_searches = max(1, options.kills // 3)
            faults += kill_runs(config, folder, options.kills - of_searches, moments)
            faults += kill_searches(folder, of_searches, moments)
    print("\n".join(faults) or "Nothing grew, and nothing was lost.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
