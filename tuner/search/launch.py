"""A search as a process: its folder, its workers, its signals and its report."""

import logging
import time
from pathlib import Path

from trainer.config.rehearsal import Rehearsal
from trainer.errors import RunError
from tuner.records import BEST_FILE, StudyRecord
from tuner.report.page import write_report
from tuner.search.bench import Bench
from tuner.search.driver import Goal, Search
from tuner.search.folder import StudyFolder, open_folder
from tuner.search.interrupts import Interrupts
from tuner.space.space import Space
from tuner.trials.pool import WorkerPool

log = logging.getLogger(__name__)


def launch(
    path: Path, new: StudyRecord, space: Space, rehearsal: Rehearsal, goal: Goal, began: float
) -> None:
    """Raises ``RunError`` unless the search ends with a ``best.yaml``."""
    with Interrupts() as interrupts, open_folder(path, new, lambda: time.monotonic() - began) as folder:
        try:
            with WorkerPool() as pool, interrupts.allowed():
                bench = Bench(pool, path, rehearsal, time.monotonic, interrupts.check)
                Search(folder, space, bench, goal).run()
        except KeyboardInterrupt:
            _record_interrupt(folder, new.command)
        report = write_report(path)
    study = folder.study
    if study.result is None:
        raise RunError(f"{study.message}\nReport: {report}")
    lines = [f"  {key}: {study.job.value(key)} -> {value}" for key, value in study.result.changed.items()]
    if study.result.pooled_generation:
        lines.append("Generation does the same work under both, so both steps count it at one median.")
    if study.hardware.count > 1:
        lines.append(
            f"Ranks wait for each other for {study.result.best.wait_share:.0%} of a step, "
            "not counting the collectives inside FSDP2, Ulysses and vLLM."
        )
    log.info("%s", "\n".join([study.message, *lines, f"Report: {report}"]))
    log.info("Train with: tuner train %s", path / BEST_FILE)


def _record_interrupt(folder: StudyFolder, command: str) -> None:
    folder.add_interrupted()
    study = folder.study
    if study.result is None:
        study.state = "interrupted"
        study.message = f"Interrupted after {len(study.trials)} trials. To resume, run it again:\n  {command}"
        folder.save()
    else:
        study.state = "finished"
        folder.save_outcome()
