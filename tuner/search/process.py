"""Run a search in this process: lock its folder, start its workers, handle signals and report."""

import logging
import shlex
import time
from pathlib import Path

from trainer.config.rehearsal import Rehearsal
from trainer.config.sources import hydra_literal
from trainer.errors import RunError
from tuner.launch.cluster import Cluster
from tuner.records import BEST_FILE, Result, StudyRecord
from tuner.report.next_steps import first_next_step
from tuner.report.page import write_report
from tuner.report.settings import as_overrides, held_settings
from tuner.search.driver import Search, how_to_resume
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


def result_lines(study: StudyRecord, result: Result) -> list[str]:
    """What the terminal shows under the verdict."""
    lines = [
        f"  {key}: {hydra_literal(study.job.value(key))} -> {hydra_literal(value)}"
        for key, value in result.changed.items()
    ]
    if result.changed and result.baseline and result.gain:
        before, after = result.baseline.step_seconds, result.best.step_seconds
        lines.append(f"  The whole step: {before:.4g} s -> {after:.4g} s, which is {result.gain:.2f}×")
    if held := held_settings(study, result.changed):
        lines.append("If you copy these into your job, also set the keys that could move with them:")
        lines.append(f"  {as_overrides(held)}")
    if result.pooled_generation:
        lines.append(
            "Phases with no changed setting, such as generation, are given the same time in both steps."
        )
    if result.confirmed_fraction < 1:
        lines.append(
            f"A step is long, so the confirmation runs timed {result.confirmed_fraction:.1%} of each pass, "
            "and modelled generation from short timings. The times are scaled to the whole step."
        )
    if times := [phase.communication for phase in result.best.phases.values() if phase.communication]:
        exposed, step = sum(time.exposed_seconds for time in times), result.best.step_seconds
        lines.append(
            f"Communication that compute does not hide is {exposed / step:.1%} of a step ({times[0].basis})."
        )
    if result.host_need_gib and study.target_host_gib is None:
        lines.append(
            f"A node must have {result.host_need_gib:.1f} GiB of host memory. --host-memory sets a limit."
        )
    return lines


def train_command(path: Path) -> str:
    """The command that trains with a study's ``best.yaml``, ready to paste."""
    file = str(path / BEST_FILE)
    if file.startswith("-") or "=" in file.partition("/")[0]:  # it would be read as a flag or an override
        file = f"./{file}"
    return shlex.join(["tuner", "train", file])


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
