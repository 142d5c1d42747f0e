"""Compare the generation that a trial models with a whole one, on this machine's GPU or CPU.

    python -m benchmarks.generation benchmarks/jobs/grpo-1.5b.yaml
    python -m benchmarks.generation benchmarks/jobs/grpo-8b-long.yaml --emulate

It takes a job as ``tuner search`` does, and runs it with random weights at typical lengths. It exits with
status 1 if the modelled time misses the whole one by more than 5%.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from trainer.config.rehearsal import Lengths, Rehearsal
from trainer.errors import RunError
from trainer.specs.phases import Phase
from tuner.cli.job import resolve_job
from tuner.trials.pool import WorkerPool
from tuner.trials.protocol import PhaseResult, TrialRequest

TARGET = 0.05
#: A part of a step so small that each pass runs only its first two micro-batches.
SMALLEST_PART = 1e-9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", nargs="+", help="a job file and overrides")
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--gpu-memory", type=float)
    parser.add_argument("--rounds", type=int, default=1, help="how often to time each, in turn")
    flags = parser.parse_args()
    config = resolve_job(flags.job, None, None, None, emulate=flags.emulate).config
    rehearsal = Rehearsal(
        random_weights=True,
        emulate=flags.emulate,
        gpu_memory_gib=flags.gpu_memory,
        lengths=Lengths.typical(config),
    )
    with WorkerPool() as pool, tempfile.TemporaryDirectory() as folder:

        def generation(part: float) -> PhaseResult:
            request = TrialRequest(kind="steps", config=config, rehearsal=rehearsal, part=part)
            outcome = pool.run(request, Path(folder) / "log")
            if outcome.status != "ok":
                raise RunError(f"{outcome.status} in {outcome.failed_phase}: {outcome.cause}")
            return outcome.steps[0][Phase.GEN]

        pairs = [(generation(SMALLEST_PART), generation(1.0)) for _ in range(flags.rounds)]
    print("| Modelled, s | Timing it took, s | Whole, s | Error |\n|--:|--:|--:|--:|")
    errors = [modelled.seconds / whole.seconds - 1 for modelled, whole in pairs]
    for (modelled, whole), error in zip(pairs, errors, strict=True):
        cost = modelled.seconds * modelled.share
        print(f"| {modelled.seconds:.2f} | {cost:.2f} | {whole.seconds:.2f} | {error:+.1%} |")
    print(f"\nThe median error is {median(errors):+.1%}, and the target is {TARGET:.0%}.")
    if (replayed := pairs[-1][0].generation) and replayed.speed:
        print(f"The last timings, in seconds: {replayed.speed}")
    return int(abs(median(errors)) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
