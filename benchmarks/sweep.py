"""Time one phase of a finished search's best.yaml with other settings, to see whether the search missed any.

    python -m benchmarks.sweep FOLDER --phase gen KEY=VALUE "KEY=VALUE KEY=VALUE" ...

Each argument after the phase is one trial, and holds its overrides of best.yaml. The unchanged best.yaml is
timed first. The trials have the search's lengths, memory limit and headroom. ``--phase`` can be repeated.
"""

import argparse
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainer.config.load import load_job
from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.config.roles import phases
from tuner.records import BEST_FILE, LENGTHS_FILE, load_study
from tuner.search.observations import judge
from tuner.search.runner import Pool
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import Outcome, TrialRequest

HEADER = "| Phase | Change from `best.yaml` | Seconds | Required GiB |\n|---|---|--:|--:|"


def requests(folder: Path, phase: str, changes: Sequence[str]) -> Iterator[tuple[str, str, TrialRequest]]:
    """Yield the phase, the change and the request of each trial, starting with no change."""
    study = load_study(folder)
    if phase not in phases(study.job):
        raise SystemExit(f"The job has no phase {phase}. Its phases are {', '.join(phases(study.job))}.")
    rehearsal = Rehearsal(
        random_weights=study.method.random_weights,
        emulate=study.method.emulated,
        gpu_memory_gib=study.method.gpu_memory_gib,
        lengths=Lengths.model_validate_json((folder / LENGTHS_FILE).read_bytes()),
    )
    for change in ["", *changes]:
        request = TrialRequest(
            kind="trial",
            config=load_job(folder / BEST_FILE, shlex.split(change)).config,
            rehearsal=rehearsal,
            headroom_gib=study.hardware.headroom_gib,
            links=study.hardware.links,
            phases=(phase,),
        )
        yield phase, change, request


def row(phase: str, change: str, outcome: Outcome) -> str:
    status, cause, failed_phase = judge(outcome)
    if status not in ("ok", "oom"):
        raise SystemExit(f"{status} in {failed_phase}: {cause}")
    figures = "out of memory | "
    if status == "ok":
        result = outcome.steps[0][phase]
        figures = f"{result.seconds:.2f} | {result.need_gib:.1f}"
    return f"| `{phase}` | {f'`{change}`' if change else 'None'} | {figures} |"


def sweep(folder: Path, groups: Sequence[Sequence[str]], pool: Pool) -> Iterator[str]:
    """Yield the lines of a Markdown table as they are measured, once every override has been read."""
    trials = [trial for phase, *changes in groups for trial in requests(folder, phase, changes)]
    yield HEADER
    with tempfile.TemporaryDirectory() as logs:
        for phase, change, request in trials:
            yield row(phase, change, pool.run(request, Path(logs, "sweep.log")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--phase", action="append", nargs="+", required=True, metavar=("PHASE", "OVERRIDES"))
    args = parser.parse_args()
    with WorkerPool() as pool:
        for line in sweep(args.folder, args.phase, pool):
            print(line, flush=True)


if __name__ == "__main__":
    main()
