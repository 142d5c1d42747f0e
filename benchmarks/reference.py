"""Search a reference job with the default options, and compare the result with real runs of it.

    python -m benchmarks.reference run benchmarks/jobs/ppo-7b.yaml FOLDER [--gpu-memory 79]   # on a GPU
    python -m benchmarks.reference table reports/published/*/                                 # anywhere

``run`` searches into FOLDER, adds reference.json to it, and resumes if it is stopped. A rehearsal needs the
model of GPU that the search ran on.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from pydantic import BaseModel

from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.specs.phases import Phase
from trainer.system.files import replace_file
from tuner.records import BEST_FILE, SUMMARY_FILE, Result, StudyRecord, load_study
from tuner.space.definition import Settings
from tuner.storage.describe import find_hardware
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import Outcome, PhaseResult, TrialRequest

FILE = "reference.json"
STAGES = ("search", "rehearsal", "longest")
#: After its first step, a rehearsal times as many as fit into these seconds, up to three. If none fits, it
#: times the first, of which warming up is then a small part.
REHEARSED_SECONDS = 60.0
SPEED_UP = "Speed-up over the job file"


class Reference(BaseModel):
    """The measurements that are made beside a reference job's search, stored in its folder."""

    rehearsal: list[dict[str, float]] = []  # the seconds of each timed step of `tuner train`
    longest: Outcome | None = None  # a whole step of best.yaml with every sequence at its maximum

    @classmethod
    def of(cls, folder: Path) -> "Reference":
        return cls.model_validate_json((folder / FILE).read_bytes()) if (folder / FILE).exists() else cls()


class ReferenceRun:
    """Measures one reference job. Each method skips what the folder already holds."""

    def __init__(self, job: Path, folder: Path, gpu: str, gib: float, pool: WorkerPool) -> None:
        self._job, self._folder, self._gpu, self._gib, self._pool = job, folder, gpu, gib, pool
        self._emulate = load_job(job, []).config.world_size > 1
        self.figures = Reference.of(folder)

    def save(self) -> None:
        replace_file(self._folder / FILE, self.figures.model_dump_json(exclude_defaults=True) + "\n")

    def search(self) -> None:
        if not (self._folder / SUMMARY_FILE).exists() or not load_study(self._folder).result:
            self._tuner("search", self._job, "--out", self._folder)

    def rehearsal(self) -> None:
        """Time real steps of the emitted config with ``tuner train``."""
        if self.figures.rehearsal:
            return
        study = load_study(self._folder)
        if (gpu := study.hardware.name) != self._gpu:
            raise SystemExit(
                f"The search ran on an {gpu}, so a time from this {self._gpu} would not compare."
            )
        steps = min(3, int(REHEARSED_SECONDS / _result(study).predicted_step_seconds))
        with tempfile.TemporaryDirectory() as run:
            keys = {"total_training_steps": 1 + steps, "max_oom_restarts": 0}
            settings = keys | {"default_local_dir": run, "val_before_train": False}
            overrides = [f"trainer.{key}={value}" for key, value in settings.items()]
            self._tuner("train", self._folder / BEST_FILE, "--lengths", self._folder, *overrides)
            rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()[-max(1, steps) :])
        self.figures.rehearsal = [
            {key.removeprefix("timing_s/"): row[key] for key in row if key.startswith("timing_s/")}
            for row in rows
        ]

    def longest(self) -> None:
        """Run a step of the emitted config with every sequence at its maximum length."""
        if self.figures.longest:
            return
        config = load_job(self._folder / BEST_FILE, []).config
        rehearsal = Rehearsal(
            random_weights=True,
            emulate=self._emulate,
            gpu_memory_gib=self._gib,
            lengths=Lengths.maximum(config),
        )
        request = TrialRequest(kind="steps", config=config, rehearsal=rehearsal)
        outcome = self._pool.run(request, self._folder / "reference.log")
        if outcome.status not in ("ok", "oom"):
            raise SystemExit(f"{outcome.status} in {outcome.failed_phase}: {outcome.cause}")
        self.figures.longest = outcome

    def _tuner(self, *arguments: object) -> None:
        flags = ["--weights", "random", "--gpu-memory", self._gib, *["--emulate"] * self._emulate]
        if status := subprocess.call([sys.executable, "-m", "tuner", *map(str, [*arguments, *flags])]):
            raise SystemExit(status)


def column(study: StudyRecord, figures: Reference) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each cell in one job's column of the results table."""
    result, own = _result(study), study.trials[0]
    yield "GPU", f"{study.hardware.name}, {study.hardware.card_gib:.0f} GiB"
    yield "Search", f"{study.seconds / 60:.1f} min, {len(study.trials)} trials"
    yield "Tokens/s per GPU", f"{result.best.throughput:,.0f}"
    if result.gain is not None:
        yield SPEED_UP, f"{result.gain:.3f} ± {result.spread:.3f}"
    elif own.status == "oom":
        yield SPEED_UP, f"it runs out of memory in `{own.failed_phase}`"
    yield "The worst-case check", f"needs {result.worst_case_need_gib:.1f} GiB"
    if figures.longest:
        yield "A step at maximum lengths", _at_maximum(figures.longest)
    if figures.rehearsal:
        predicted = result.predicted_step_seconds - sum(map(_projected, result.best.phases.values()))
        yield "Predicted step against rehearsed", _against(predicted, figures.rehearsal, "step")
        gen = study.trials[result.best.trial].phases[Phase.GEN]
        modelled = _against(gen.seconds - _projected(gen), figures.rehearsal, Phase.GEN)
        yield "Modelled generation against rehearsed", "generated whole" if gen.share == 1 else modelled


def _result(study: StudyRecord) -> Result:
    if study.result is None:
        raise SystemExit(f"The search of {study.name} has not finished.")
    return study.result


def _projected(phase: PhaseResult) -> float:
    """What a trial adds for the ranks that emulation leaves out, and a rehearsal therefore lacks."""
    if phase.communication is None or phase.communication.basis != "projected":
        return 0.0
    return phase.communication.exposed_seconds + phase.wait_seconds


def _against(predicted: float, rehearsal: list[dict[str, float]], name: str) -> str:
    real = median(row[name] for row in rehearsal)
    return f"{predicted:.1f} s, {real:.1f} s: {predicted / real - 1:+.1%}"


def _at_maximum(outcome: Outcome) -> str:
    needs = [phase.need_gib or 0.0 for step in outcome.steps for phase in step.values()]
    return f"runs, and needs {max(needs):.1f} GiB" if outcome.status == "ok" else "runs out of memory"


def table(folders: list[Path]) -> str:
    """The results of these studies as a Markdown table, with one column per job."""
    columns = {each.name: dict(column(load_study(each), Reference.of(each))) for each in sorted(folders)}
    rows = [["", *(f"`{name}`" for name in columns)], ["---"] * (1 + len(columns))]
    for name in dict.fromkeys(name for cells in columns.values() for name in cells):
        rows.append([name, *(cells.get(name, "not measured") for cells in columns.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("table").add_argument("folders", type=Path, nargs="+")
    running = commands.add_parser("run")
    running.add_argument("job", type=Path)
    running.add_argument("folders", type=Path, nargs=1, metavar="folder")
    running.add_argument("--gpu-memory", type=float, default=79)
    running.add_argument("--only", nargs="+", choices=STAGES, default=STAGES)
    args = parser.parse_args()
    if args.command == "run":
        one_gpu = Rehearsal(emulate=True, gpu_memory_gib=args.gpu_memory)
        gpu = find_hardware(load_job(args.job, []).config, one_gpu, Settings()).name
        with WorkerPool() as pool:
            run = ReferenceRun(args.job, args.folders[0], gpu, args.gpu_memory, pool)
            for stage in (stage for stage in STAGES if stage in args.only):
                getattr(run, stage)()
                run.save()
    print(table(args.folders))


if __name__ == "__main__":
    main()
