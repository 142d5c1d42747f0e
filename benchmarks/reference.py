"""Search a reference job with the default options, and compare the result with baselines and real runs.

    python -m benchmarks.reference run benchmarks/jobs/ppo-7b.yaml FOLDER [--gpu-memory 79]   # on a GPU
    python -m benchmarks.reference table reports/published/*/                                 # anywhere

``run`` searches into FOLDER, adds reference.json to it, and resumes if it is stopped. Times are compared
only within one model of GPU. If the baselines run on another model than the search, best.yaml is timed again.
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

from trainer.config.keys import ACTOR, MODEL, ROLLOUT
from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.schema import Config
from trainer.specs.phases import Phase
from trainer.system.files import replace_file
from tuner.records import BEST_FILE, LENGTHS_FILE, SUMMARY_FILE, Knobs, Result, StudyRecord, load_study
from tuner.space.definition import Settings
from tuner.storage.describe import find_hardware
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import Outcome, PhaseResult, TrialRequest

FILE = "reference.json"
STAGES = ("search", "rehearsal", "baselines", "longest")
CHECKLIST: Knobs = {
    f"{ACTOR}.fsdp_config.offload_policy": True,
    f"{MODEL}.enable_activation_offload": True,
    f"{ROLLOUT}.gpu_memory_utilization": 0.6,
}
#: What a hand-tuned baseline that runs out of memory is given, in this order
OFFLOADS = (
    "critic.fsdp.optimizer_offload",
    f"{ACTOR}.fsdp_config.optimizer_offload",
    "critic.fsdp.param_offload",
    f"{ACTOR}.fsdp_config.param_offload",
)
BASELINE_STEPS = 2
#: After its first step, a rehearsal times as many as fit into these seconds, from one to three.
REHEARSED_SECONDS = 60.0
OVER_HAND_TUNED = "Speed-up over hand-tuned"
OWN_TIME = "The same with each step's own generation time"


class Reference(BaseModel):
    """The measurements that are made beside a reference job's search, stored in its folder."""

    rehearsal: list[dict[str, float]] = []  # the seconds of each step of `tuner train` after the first
    longest: Outcome | None = None  # a whole step of best.yaml with every sequence at its maximum
    checklist: Outcome | None = None
    offloaded: dict[int, Outcome] = {}  # the hand-tuned baseline with the first N of OFFLOADS, by N
    offload_prefetch: bool | None = None  # the setting that those baselines ran with
    offloaded_longest: Outcome | None = None  # the one with the least offload that runs, at maximum lengths
    other_card: str = ""  # the GPU that the baselines ran on, if it is not the search's
    best: Outcome | None = None  # best.yaml on that GPU

    @classmethod
    def of(cls, folder: Path) -> "Reference":
        return cls.model_validate_json((folder / FILE).read_bytes()) if (folder / FILE).exists() else cls()

    @property
    def least_offload(self) -> int | None:
        return min((count for count, each in self.offloaded.items() if each.status == "ok"), default=None)


class ReferenceRun:
    """Measures one reference job. Each method skips what the folder already holds."""

    def __init__(self, job: Path, folder: Path, gpu: str, gib: float, pool: WorkerPool) -> None:
        self._job, self._folder, self._gpu, self._gib, self._pool = job, folder, gpu, gib, pool
        self._emulate = load_job(job, []).config.world_size > 1
        self.figures = Reference.of(folder)

    def save(self) -> None:
        replace_file(self._folder / FILE, self.figures.model_dump_json() + "\n")

    def search(self) -> None:
        if not (self._folder / SUMMARY_FILE).exists() or not load_study(self._folder).result:
            self._tuner("search", self._job, "--out", self._folder)

    def rehearsal(self) -> None:
        """Time real steps of the emitted config with ``tuner train``."""
        if self.figures.rehearsal:
            return
        study = load_study(self._folder)
        self._require(study.hardware.name, "The search")
        steps = min(3, max(1, int(REHEARSED_SECONDS / _result(study).predicted_step_seconds)))
        with tempfile.TemporaryDirectory() as run:
            keys = {"total_training_steps": 1 + steps, "max_oom_restarts": 0}
            settings = keys | {"default_local_dir": run, "val_before_train": False}
            overrides = [f"trainer.{key}={value}" for key, value in settings.items()]
            self._tuner("train", self._folder / BEST_FILE, "--lengths", self._folder, *overrides)
            rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()[1:])
        self.figures.rehearsal = [
            {key.removeprefix("timing_s/"): row[key] for key in row if key.startswith("timing_s/")}
            for row in rows
        ]

    def longest(self) -> None:
        """Run a step of the emitted config with every sequence at its maximum length."""
        self.figures.longest = self.figures.longest or self._steps(self._best(), longest=True)

    def baselines(self) -> None:
        """Time the checklist baseline and, if the hand-tuned one does not fit, that one with offloading."""
        study, figures = load_study(self._folder), self.figures
        if figures.checklist or figures.best:
            self._require(figures.other_card or study.hardware.name, "An earlier baseline")
        elif self._gpu != study.hardware.name:
            figures.best, figures.other_card = self._steps(self._best()), self._gpu
        figures.checklist = figures.checklist or self._steps(study.job.with_values(CHECKLIST))
        if study.trials[0].status == "oom":
            self._find_least_offload(study.job)

    def _find_least_offload(self, job: Config) -> None:
        """Find the fewest of ``OFFLOADS`` with which the hand-tuned settings run."""
        figures = self.figures
        if figures.offload_prefetch is None:
            figures.offload_prefetch = self._best().trainer.offload_prefetch

        def offloaded(count: int) -> Config:
            prefetch = {"trainer.offload_prefetch": figures.offload_prefetch}
            return job.with_values(dict.fromkeys(OFFLOADS[:count], True) | prefetch)

        for count in range(len(OFFLOADS), 0, -1):  # from the most, because each OOM costs a start
            outcome = figures.offloaded.get(count) or self._steps(offloaded(count))
            if outcome.status != "ok" and count == len(OFFLOADS) and figures.offload_prefetch:
                figures.offload_prefetch = False
                outcome = self._steps(offloaded(count))
            figures.offloaded[count] = outcome
            if outcome.status != "ok":
                break
        if figures.least_offload and not figures.offloaded_longest:
            figures.offloaded_longest = self._steps(offloaded(figures.least_offload), longest=True)

    def _require(self, gpu: str, what: str) -> None:
        if gpu != self._gpu:
            raise SystemExit(f"{what} ran on an {gpu}, so a time from this {self._gpu} would not compare.")

    def _best(self) -> Config:
        return load_job(self._folder / BEST_FILE, []).config

    def _steps(self, config: Config, *, longest: bool = False) -> Outcome:
        """Time whole steps of the config, at the study's lengths or at the ``longest`` ones."""
        self.save()  # so that a stop costs only this measurement
        typical = Lengths.model_validate_json((self._folder / LENGTHS_FILE).read_bytes())
        steps, lengths = (1, Lengths.maximum(config)) if longest else (BASELINE_STEPS, typical)
        rehearsal = Rehearsal(
            random_weights=True, emulate=self._emulate, gpu_memory_gib=self._gib, lengths=lengths
        )
        request = TrialRequest(kind="steps", config=config, rehearsal=rehearsal, steps=steps)
        outcome = self._pool.run(request, self._folder / "reference.log")
        if outcome.status not in ("ok", "oom"):
            raise SystemExit(f"{outcome.status} in {outcome.failed_phase}: {outcome.cause}")
        return outcome

    def _tuner(self, *arguments: object) -> None:
        flags = ["--weights", "random", "--gpu-memory", self._gib, *["--emulate"] * self._emulate]
        if status := subprocess.call([sys.executable, "-m", "tuner", *map(str, [*arguments, *flags])]):
            raise SystemExit(status)


def column(study: StudyRecord, figures: Reference) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each cell in one job's column of the results table."""
    result = _result(study)

    def over(baseline: Outcome) -> str:
        if baseline.status != "ok":
            return f"it runs out of memory in `{baseline.failed_phase}`"
        best = median(figures.best.step_seconds) if figures.best else result.best.step_seconds
        where = f", both on an {figures.other_card}" if figures.other_card else ""
        return f"{median(baseline.step_seconds) / best:.2f}{where}"

    yield "GPU", f"{study.hardware.name}, {study.hardware.card_gib:.0f} GiB"
    yield "Search", f"{study.seconds / 60:.1f} min, {len(study.trials)} trials"
    yield "Tokens/s per GPU", f"{result.best.throughput:,.0f}"
    if result.gain is not None:
        yield OVER_HAND_TUNED, f"{result.gain:.3f} ± {result.spread:.3f}"
        clock = {record.trial: record.seconds for record in study.finals if record.status == "ok"}
        if winner := result.best.trial:
            yield OWN_TIME, f"{clock[0] / clock[winner]:.3f}"
    elif figures.offloaded:
        least = figures.least_offload or len(OFFLOADS)
        yield OVER_HAND_TUNED, f"{over(figures.offloaded[least])} (with {least} offloads)"
        yield OWN_TIME, over(figures.offloaded[least])
    if figures.checklist:
        yield "Speed-up over the checklist", over(figures.checklist)
    if figures.rehearsal:
        predicted = result.predicted_step_seconds - sum(map(_projected, result.best.phases.values()))
        yield "Predicted step against rehearsed", _against(predicted, figures.rehearsal, "step")
        if (gen := study.trials[result.best.trial].phases[Phase.GEN]).generation and gen.share < 1:
            modelled = _against(gen.seconds - _projected(gen), figures.rehearsal, Phase.GEN)
            yield "Modelled generation against rehearsed", modelled
    if figures.longest:
        yield "A step at maximum lengths", _at_maximum(figures.longest)
    if figures.offloaded_longest:
        yield "The same with hand-tuned settings", _at_maximum(figures.offloaded_longest)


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
