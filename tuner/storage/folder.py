"""A study's folder while a search writes to it: one writer, and nothing finished is ever lost."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from trainer.config.rehearsal import Lengths
from trainer.errors import InputError, RunError
from trainer.system.files import claim_folder, replace_file
from tuner import records
from tuner.records import StudyRecord, TrialRecord, load_study, without_secrets
from tuner.report.page import check_report
from tuner.space.definition import Definition
from tuner.space.space import Space
from tuner.storage.database import sync_database
from tuner.storage.files import save_study, save_summary
from tuner.storage.identity import differences
from tuner.storage.ownership import check_best, check_table, check_unused, write_best

log = logging.getLogger(__name__)

#: The running trial as it will be recorded if the search is killed.
_RUNNING_FILE = ".running.json"


class StudyFolder:
    """A study and its folder, which is locked. Each method leaves the files in a state that resumes."""

    def __init__(self, path: Path, study: StudyRecord, space: Space, elapsed: Callable[[], float]) -> None:
        self.path, self.study = path, study
        #: The space with the values that the study began with. A later release may compute others.
        self.space = Space(space.definition, space.ranges, study.space.values)
        now, then = space.values, self.space.values
        if keys := [key for key in then | now if then.get(key) != now.get(key)]:
            log.info("The study keeps the values that it began with for %s.", ", ".join(keys))
            log.info("To search the values that the space gives now, give another --out.")
        self._earlier_seconds, self._elapsed = study.seconds, elapsed

    def save(self) -> None:
        self.study.seconds = self._earlier_seconds + self._elapsed()
        check_table(self.path, without_secrets(self.study))  # it may have been edited meanwhile
        save_study(self.path, self.study)

    def sync(self, first: int = 0) -> None:
        sync_database(self.path / records.DATABASE_FILE, self.study, self.space, first)

    def begin(self, trial: TrialRecord) -> None:
        """Note that a trial is about to run, as it should be recorded if the search is killed."""
        replace_file(self.path / _RUNNING_FILE, trial.model_dump_json())

    def add(self, trial: TrialRecord) -> None:
        """Store a trial that has ended."""
        self.study.trials.append(trial)
        self.save()
        (self.path / _RUNNING_FILE).unlink(missing_ok=True)
        self.sync(trial.number)

    def add_interrupted(self) -> None:
        """Record the trial that was running, if one was. The baseline is run again instead."""
        file = self.path / _RUNNING_FILE
        if file.exists():
            trial = TrialRecord.model_validate_json(file.read_bytes())
            if 0 < trial.number == len(self.study.trials):
                self.add(trial)
            file.unlink(missing_ok=True)

    def load_lengths(self) -> Lengths | None:
        """The lengths that the trials so far were forced to."""
        file = self.path / records.LENGTHS_FILE
        if not self.study.method.tokens:
            return None
        try:
            return Lengths.model_validate_json(file.read_bytes())
        except (OSError, ValidationError) as error:
            raise InputError(f"The study cannot be resumed: {file} is missing or damaged.") from error

    def save_lengths(self, lengths: Lengths) -> None:
        replace_file(self.path / records.LENGTHS_FILE, lengths.model_dump_json() + "\n")
        self.study.method.tokens = lengths.tokens
        self.save()

    def save_outcome(self) -> None:
        """Store the result. ``best.yaml`` is written before the summary says that it is there."""
        check_best(self.path, self.study)
        write_best(self.path, self.study.best_config)
        self.save()
        self.sync()


@contextmanager
def open_folder(
    path: Path, new: StudyRecord, space: Space, elapsed: Callable[[], float]
) -> Iterator[StudyFolder]:
    """Start the study, or resume the one that is there if it has the same job, space and hardware."""
    try:
        lock = claim_folder(path, f"Another search is writing to {path}. Wait, or give another --out.")
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"--out {path} is not a folder.") from error
    except OSError as error:
        raise RunError(f"Cannot write to the study's folder {path}: {error.strerror}.") from error
    with lock:
        folder = StudyFolder(path, _study_to_run(path, new, space.definition), space, elapsed)
        folder.add_interrupted()
        folder.sync()
        yield folder


def _study_to_run(path: Path, new: StudyRecord, space: Definition) -> StudyRecord:
    """Check the folder before anything in it changes, and then save the study that is to run there."""
    if not os.path.lexists(path / records.SUMMARY_FILE):
        check_unused(path)
        check_report(path)
        save_summary(path, new)  # first, since it marks the other files as written by a search
        save_study(path, new)
        return new
    old = load_study(path)
    # A study that holds only errors starts anew, since the user may have fixed their cause.
    anew = not old.trials or (old.state == "failed" and all(t.step_seconds is None for t in old.trials))
    if not anew and (lines := differences(old, new, space)):
        heading = f"{path} holds a study of a different job, space or hardware. Give another --out."
        raise InputError("\n  ".join([heading, *lines]))
    check_report(path)
    check_table(path, old)
    check_best(path, old)
    if anew:
        (path / _RUNNING_FILE).unlink(missing_ok=True)
        study = new.model_copy(update={"name": old.name})
    else:
        current = {name: getattr(new, name) for name in ("job", "source", "command", "inputs")}
        study = without_secrets(old).model_copy(update=current)
        study.space.checksum = new.space.checksum
        if study.result:
            write_best(path, study.best_config)
    save_study(path, study)
    return study
