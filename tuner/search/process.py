"""Run a search in this process: lock its folder, start its workers, handle signals and report."""

import logging
import shlex
import time
from pathlib import Path

from trainer.config.rehearsal import Rehearsal
from trainer.errors import RunError
from tuner.launch.cluster import Cluster
from tuner.records import StudyRecord
from tuner.report.next_steps import first_next_step
from tuner.report.page import write_report
from tuner.report.terminal import how_to_resume, result_lines, train_command
from tuner.search.driver import Search
from tuner.search.interrupts import Interrupts
from tuner.search.runner import TrialRunner
from tuner.search.trials import Goal
from tuner.space.space import Space
from tuner.storage.folder import StudyFolder, open_folder
from tuner.trials.pool import WorkerPool

log = logging.getLogger(__name__)


def launch(
    path: Path,
    new: StudyRecord,
    space: Space,
    rehearsal: Rehearsal,
    goal: Goal,
    began: float,
    cluster: Cluster,
) -> None:
    """Run or resume the study and write its report. Raises ``RunError`` if it ends with no ``best.yaml``."""
    with (
        Interrupts() as interrupts,
        open_folder(path, new, space, lambda: time.monotonic() - began) as folder,
    ):
        try:
            with WorkerPool(cluster=cluster) as pool, interrupts.allowed():
                runner = TrialRunner(pool, path, rehearsal, time.monotonic, interrupts.check)
                with runner.progress.shown():
                    Search(folder, runner, goal).run()
        except KeyboardInterrupt:
            _record_interrupt(folder)
        report, advice = write_report(path), first_next_step(path)
    study = folder.study
    if study.result is None:
        raise RunError(f"{study.message}\nReport: {report}")
    log.info("%s", "\n".join([study.message, *result_lines(study, study.result), f"Report: {report}"]))
    if study.space.tune_for == "verl":
        log.info("Export with: %s", shlex.join(["tuner", "export", str(path), "--format", "verl"]))
    log.info("Train with: %s", train_command(path))
    if cluster.place.peers:
        log.info("Start that command on the %d nodes in the same way as this one.", cluster.place.nodes)
    if advice:
        log.info("%s", advice)


def _record_interrupt(folder: StudyFolder) -> None:
    folder.add_interrupted()
    study = folder.study
    if study.result is None:
        study.state = "interrupted"
        study.message = f"Interrupted after {len(study.trials)} trials. {how_to_resume(study)}"
        folder.save()
    else:
        study.state = "finished"
        folder.save_outcome()
