"""The memory model's error in each phase, against the required memory that finished studies measured.

    python -m benchmarks.memory_accuracy reports/published/*/

"Prior" is what `tuner plan` says. "Corrected" has seen every trial of the study but the one it predicts.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from trainer.config.roles import phases
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.pretrained.checks import checked_shapes
from tuner.estimate.memory.correction import CorrectedMemory
from tuner.estimate.memory.model import MemoryModel
from tuner.records import StudyRecord, load_study

Trial = tuple[Config, dict[str, float]]  # with each measured phase's required memory


def measurements(study: StudyRecord) -> list[Trial]:
    """Each trial's config, with the required memory of the phases that it did not reuse."""
    found = []
    for trial in study.trials:
        config = study.job.with_values(trial.knobs)
        own = (name for name in phases(config) if name in trial.phases and name not in trial.reused)
        found.append((config, {name: need for name in own if (need := trial.phases[name].need_gib)}))
    return found


def errors(study: StudyRecord) -> dict[str, list[tuple[float, float]]]:
    """For each measurement of each phase, the relative errors of the prior and of the corrected model."""
    shapes = checked_shapes(study.job)
    gpu_gib, trials = study.hardware.card_gib or study.hardware.host_gib, measurements(study)
    model, found = MemoryModel(shapes, gpu_gib), defaultdict(list)
    for at, (config, needs) in enumerate(trials):
        others = trials[:at] + trials[at + 1 :]
        corrected = CorrectedMemory(
            (name, model.phase(other, name), need) for other, each in others for name, need in each.items()
        )
        for name, need in needs.items():
            prior = model.phase(config, name)
            found[name].append((prior.need_gib / need - 1, corrected.predict(name, prior)[0] / need - 1))
    return found


def summary(fractions: tuple[float, ...]) -> str:
    return f"{statistics.mean(map(abs, fractions)):.1%} | {max(fractions, key=abs):+.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="+", type=Path, metavar="STUDY")
    try:
        studies = [load_study(folder) for folder in parser.parse_args().studies]
        results = [(study, errors(study)) for study in studies]
    except InputError as error:
        parser.error(str(error))
    print("| Study | Phase | Measurements | Prior, mean | worst | Corrected, mean | worst |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for study, found in results:
        if not found:
            print(f"{study.name} has no memory measurements.", file=sys.stderr)
        for name, pairs in found.items():
            prior, corrected = zip(*pairs, strict=True)
            print(f"| {study.name} | {name} | {len(pairs)} | {summary(prior)} | {summary(corrected)} |")


if __name__ == "__main__":
    main()
