"""Time whole steps beside verl, stock vLLM, SGLang and an earlier version of this trainer, all on one GPU.

    python -m benchmarks.steps FOLDER --verl ./time_verl.sh --earlier /path/to/checkout

The --verl command enters verl's own environment. It takes JOB.yaml, LENGTHS.json, any overrides, --steps N
and optionally --expert. It trains that job at those lengths, and prints each step's metrics as a line of
JSON. FOLDER keeps every run's metrics, so the same command goes on where it was stopped, and --only with no
names just prints the table. Both runs of a ratio must be from one GPU. Make the runs that are named
sglang from SGLang's environment.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths
from trainer.errors import RunError
from trainer.system.files import replace_file
from tuner.export import export_verl
from tuner.records import BEST_FILE, LENGTHS_FILE

ROOT = Path(__file__).parents[1]
JOBS = ROOT / "benchmarks" / "jobs"
STEPS = 3  # the first one warms up
FLAGS = ("--weights", "random", "--gpu-memory", "79")
SMALL_JOBS = ("grpo-1.5b", "ppo-1.5b")
#: The tokens in a sequence, half of them its prompt, and the target for the 7B's update.
SEQUENCE_TARGETS = {8192: "≥ 1.08", 1024: "≥ 0.99"}
TOKENS_PER_RANK = 49152
SGLANG = "rollout.name=sglang"
#: The keys of an export that the --verl command sets itself: its own model, data and run.
OF_THE_COMMAND = ("actor_rollout_ref.model.path", "critic.model.path", "data.", "trainer.")

Metrics = list[dict[str, float]]


@dataclass(frozen=True)
class Runner:
    """Makes the runs that the table compares. Each returns the metrics of its steps."""

    folder: Path
    verl: list[str]
    verl_overrides: list[str]
    earlier: Path | None

    def runs(self) -> Iterator[tuple[str, Callable[[], Metrics]]]:
        for job in SMALL_JOBS:
            yield f"{job}-best", partial(self._best, job)
            if self.verl:
                yield f"{job}-verl", partial(self._in_verl, job)
                yield f"{job}-expert", partial(self._in_verl, job, "--expert")
                yield f"{job}-exported", partial(self._exported, job)
                yield f"{job}-exported-max", partial(self._exported, job, longest=True)
        yield "grpo-1.5b-sglang-best", partial(self._best, "grpo-1.5b", "sglang", SGLANG)
        for job in ("ppo-1.5b", "ppo-7b"):
            yield f"{job}-bursts", partial(self._typical, job)
            yield f"{job}-stock", partial(self._typical, job, "rollout.decode_burst=1")
            yield f"{job}-sglang", partial(self._typical, job, SGLANG)
        yield "ppo-1.5b-policy", partial(self._typical, "ppo-1.5b", "actor.fsdp_config.offload_policy=true")
        for tokens in SEQUENCE_TARGETS:
            yield f"{tokens}-now", partial(self._equal_lengths, tokens, ROOT)
            if self.earlier:
                yield f"{tokens}-earlier", partial(self._equal_lengths, tokens, self.earlier)

    def _study(self, job: str, variant: str = "", *arguments: str) -> Path:
        """The folder of the job's search, which is run first unless FOLDER has it."""
        study = self.folder / (f"{job}-{variant}" if variant else job)
        if not (study / BEST_FILE).exists():
            _tuner(ROOT, "search", JOBS / f"{job}.yaml", *arguments, "--out", study)
        return study

    def _best(self, job: str, *variant: str) -> Metrics:
        return _train(ROOT, self._study(job, *variant) / BEST_FILE, self._lengths(job))

    def _exported(self, job: str, *, longest: bool = False) -> Metrics:
        """verl at the settings of a search for verl: at typical lengths, or for one step at the longest."""
        exported = shlex.split(" ".join(export_verl(self._study(job, "for-verl", "--space", "verl"))[0]))
        overrides = [each for each in exported if not each.lstrip("+").startswith(OF_THE_COMMAND)]
        lengths, steps = self._lengths(job), STEPS
        if longest:
            config = load_job(JOBS / f"{job}.yaml", []).config
            lengths, steps = self._stored(f"{job}-max", Lengths.maximum(config)), 1
        return self._run_verl(job, lengths, steps, overrides)

    def _typical(self, job: str, *overrides: str) -> Metrics:
        return _train(ROOT, JOBS / f"{job}.yaml", self._lengths(job), *overrides)

    def _equal_lengths(self, tokens: int, checkout: Path) -> Metrics:
        count, half = 8 * TOKENS_PER_RANK // tokens, tokens // 2
        lengths = self._stored(str(tokens), Lengths(prompts=(half,) * count, responses=(half,) * count))
        sizes = [f"data.max_{kind}_length={half}" for kind in ("prompt", "response")]
        sizes += [f"data.train_batch_size={count}", f"actor.ppo_mini_batch_size={count}", "rollout.n=1"]
        return _train(checkout, JOBS / "grpo-7b.yaml", lengths, *sizes, "actor.use_kl_loss=false")

    def _in_verl(self, job: str, *flags: str) -> Metrics:
        return self._run_verl(job, self._lengths(job), STEPS, [*self.verl_overrides, *flags])

    def _run_verl(self, job: str, lengths: Path, count: int, arguments: list[str]) -> Metrics:
        files = JOBS / f"{job}.yaml", lengths / LENGTHS_FILE
        command = [*self.verl, *map(str, files), *arguments, "--steps", str(count)]
        lines = subprocess.check_output(command, text=True).splitlines()
        steps = [json.loads(line) for line in lines if line.startswith("{")]
        if len(steps) != count or not all(step.get("lengths_ok", True) for step in steps):
            raise RunError(f"verl did not run {count} steps at the given lengths.")
        return steps

    def _lengths(self, job: str) -> Path:
        return self._stored(job, Lengths.typical(load_job(JOBS / f"{job}.yaml", []).config))

    def _stored(self, name: str, lengths: Lengths) -> Path:
        folder = self.folder / "lengths" / name
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / LENGTHS_FILE, lengths.model_dump_json())
        return folder


def _tuner(checkout: Path, verb: str, job: Path, *arguments: object) -> None:
    emulate = ["--emulate"] * (load_job(job, []).config.world_size > 1)
    command = [sys.executable, "-m", "tuner", verb, job, *arguments, *FLAGS, *emulate]
    subprocess.run(list(map(str, command)), cwd=checkout, stdout=sys.stderr, check=True)


def _train(checkout: Path, job: Path, lengths: Path, *overrides: str) -> Metrics:
    with tempfile.TemporaryDirectory() as run:
        keys = {"total_training_steps": STEPS, "max_oom_restarts": 0, "val_before_train": False}
        settings = [f"trainer.{key}={value}" for key, value in (keys | {"default_local_dir": run}).items()]
        _tuner(checkout, "train", job, "--lengths", lengths, *overrides, *settings)
        return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def table(results: dict[str, Metrics], machines: dict[str, str]) -> str:
    """The measures and their targets. A ratio is of speed unless it says time."""

    def figure(run: str, metric: str) -> float:
        return median(step[metric] for step in results[run][1:])

    def ratio(phase: str, slower: str, faster: str) -> str:
        if not {slower, faster} <= results.keys():
            return "not measured"
        if len({machines[run].partition(", torch")[0] for run in (slower, faster)}) > 1:
            return "not measured on one machine"
        above, below = (figure(run, f"timing_s/{phase}") for run in (slower, faster))
        return f"{above / below:.2f} ({above:.2f} s against {below:.2f} s)"

    def ran(run: str) -> str:
        return "every step ran" if run in results else "not measured"

    rows = [("Measure", "Result", "Target"), ("---",) * 3]
    for job in SMALL_JOBS:
        best = f"{job}-best"
        for run, name, target in (("verl", "example", "≥ 2.2"), ("expert", "expert", "≥ 1.8")):
            measure = f"Whole step of `{job}` ÷ verl at its {name} settings"
            rows.append((measure, ratio("step", f"{job}-{run}", best), target))
        used = f"{figure(best, 'perf/gpu_utilization'):.0%}" if best in results else "not measured"
        rows.append((f"GPU utilisation over a step of `{job}`", used, "≥ 85%"))
        measure = f"Step of `{job}` in verl, tuned by `--space verl` ÷ at its example settings"
        rows.append((measure, ratio("step", f"{job}-verl", f"{job}-exported"), "≥ 1.05"))
        rows.append(("The same export at the maximum lengths", ran(f"{job}-exported-max"), "no OOM"))
    rows.append(("The best config of `grpo-1.5b` on SGLang", ran("grpo-1.5b-sglang-best"), "runs"))
    for job, target in (("ppo-1.5b", "≥ 1.8"), ("ppo-7b", "≥ 1.0")):
        rows.append(
            (f"Generation of `{job}` ÷ stock vLLM", ratio("gen", f"{job}-stock", f"{job}-bursts"), target)
        )
        for run, name in (("stock", "stock vLLM"), ("bursts", "vLLM in bursts")):
            measure = f"Generation of `{job}` on SGLang ÷ {name}"
            rows.append((measure, ratio("gen", f"{job}-{run}", f"{job}-sglang"), "none"))
    for tokens, target in SEQUENCE_TARGETS.items():
        measure = f"The 7B's update on {tokens:,}-token sequences ÷ the earlier version's"
        rows.append((measure, ratio("update_actor", f"{tokens}-earlier", f"{tokens}-now"), target))
    measure = "Time of the 1.5B's update under `offload_policy` ÷ a resident one's"
    rows.append((measure, ratio("update_actor", "ppo-1.5b-policy", "ppo-1.5b-bursts"), "≤ 2"))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _machine() -> str:
    """The GPU and the versions. The GPU's id tells two machines of one model apart."""
    query = ["nvidia-smi", "--query-gpu=name,uuid", "--format=csv,noheader", "--id=0"]
    packages = filter(find_spec, ("torch", "vllm", "sglang", "transformers"))
    versions = (f"{package} {version(package)}" for package in packages)
    return ", ".join((subprocess.check_output(query, text=True).strip(), *versions))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--verl", default="", help="the command that times verl")
    parser.add_argument("--verl-overrides", nargs="*", default=[], help="settings that verl needs to fit")
    parser.add_argument("--earlier", type=Path, help="a checkout of the version to compare updates with")
    parser.add_argument("--only", nargs="*", help="make just the runs of these names")
    options = parser.parse_args()
    folder = options.folder.resolve()
    runs = dict(Runner(folder, shlex.split(options.verl), options.verl_overrides, options.earlier).runs())
    if unknown := set(options.only or ()) - runs.keys():
        parser.error(f"There is no run {min(unknown)}. With these options there are {', '.join(runs)}.")
    file = folder / "steps.json"
    stored: dict[str, Any] = json.loads(file.read_text()) if file.exists() else {"machines": {}, "runs": {}}
    failed = []
    for name in runs if options.only is None else options.only:
        if name in stored["runs"]:
            continue
        print(f"Running {name}", file=sys.stderr, flush=True)
        try:
            stored["runs"][name], stored["machines"][name] = runs[name](), _machine()
        except (subprocess.CalledProcessError, RunError) as error:
            failed.append(f"{name} failed: {error}")
            continue
        replace_file(file, json.dumps(stored))
    print(*sorted(set(stored["machines"].values())), "", table(stored["runs"], stored["machines"]), sep="\n")
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
