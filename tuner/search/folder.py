"""A study's folder while a search writes to it: one writer, and nothing finished is ever lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer.config.keys import FIELDS
from trainer.config.load import dump_config
from trainer.config.rehearsal import Lengths
from trainer.errors import InputError, RunError
from trainer.files import claim_folder, replace_file
from tuner import records
from tuner.records import Contents, StudyRecord, TrialRecord, load_study, save_study
from tuner.search.database import sync_database

#: The running trial as it will be recorded if the search is killed.
_RUNNING_FILE = ".running.json"


class StudyFolder:
    def __init__(self, path: Path, study: StudyRecord, elapsed: Callable[[], float]) -> None:
        self.path, self.study = path, study
        self._earlier_seconds, self._elapsed = study.seconds, elapsed

    def save(self) -> None:
        self.study.seconds = self._earlier_seconds + self._elapsed()
        save_study(self.path, self.study)

    def begin(self, trial: TrialRecord) -> None:
        replace_file(self.path / _RUNNING_FILE, trial.model_dump_json())

    def add(self, trial: TrialRecord) -> None:
        self.study.trials.append(trial)
        self.save()
        (self.path / _RUNNING_FILE).unlink(missing_ok=True)
        sync_database(self.path / records.DATABASE_FILE, self.study)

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
        """``best.yaml`` is written before the summary says that it is there."""
        if config := self.study.best_config:
            replace_file(self.path / records.BEST_FILE, dump_config(config))
        else:
            (self.path / records.BEST_FILE).unlink(missing_ok=True)
        self.save()
        if self.study.unsafe:  # Optuna cannot change a finished trial's constraint
            (self.path / records.DATABASE_FILE).unlink(missing_ok=True)
            sync_database(self.path / records.DATABASE_FILE, self.study)


@contextmanager
def open_folder(path: Path, new: StudyRecord, elapsed: Callable[[], float]) -> Iterator[StudyFolder]:
    """Start the study, or resume the one that is there if it is of the same thing."""
    try:
        lock = claim_folder(path, f"Another search is writing to {path}. Wait, or give another --out.")
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"--out {path} is not a folder.") from error
    except OSError as error:
        raise RunError(f"Cannot write to the study's folder {path}: {error.strerror}.") from error
    with lock:
        old = _resumable(path, new)
        folder = StudyFolder(path, old or new, elapsed)
        if old:
            old.command, old.inputs = new.command, new.inputs
            folder.add_interrupted()
        else:
            for name in (records.DATABASE_FILE, _RUNNING_FILE):
                (path / name).unlink(missing_ok=True)
        folder.save()
        sync_database(path / records.DATABASE_FILE, folder.study)
        yield folder


def _resumable(path: Path, new: StudyRecord) -> StudyRecord | None:
    """The study in the folder, unless all that it holds is errors, which the user may since have fixed."""
    if not (path / records.SUMMARY_FILE).exists():
        for name in (records.DATABASE_FILE, records.BEST_FILE, records.LENGTHS_FILE):  # all come after it
            if (path / name).exists():
                raise InputError(f"{path} has a {name} but no {records.SUMMARY_FILE}. Give another --out.")
        return None
    old = load_study(path)
    if not old.trials or (old.state == "failed" and all(trial.step_seconds is None for trial in old.trials)):
        return None
    was, now = _identity(old), _identity(new)
    if old.inputs and new.inputs:
        was, now = was | _contents(old.inputs), now | _contents(new.inputs)
    differing = [name for name in was | now if was.get(name) != now.get(name)]
    # The grids follow the job, so they differ whenever it does.
    causes = [name for name in differing if not name.startswith("the space's")] or differing
    if causes:
        lines = [f"{name}: {was.get(name, 'none')} there, {now.get(name, 'none')} now" for name in causes]
        heading = f"{path} holds a study of a different job, space or hardware. Give another --out."
        raise InputError("\n  ".join([heading, *lines]))
    return old


def _identity(study: StudyRecord) -> dict[str, Any]:
    """All that must stay the same for old and new trials to compare."""
    hardware, method = study.hardware, study.method
    return {
        **{key: study.job.value(key) for key in FIELDS},
        **{f"the space's {key}": values for key, values in study.space.values.items()},
        "the space's response_length": study.space.response_length,
        "the hardware": hardware.name,
        "the ranks that run": hardware.count,
        "the card's GiB (--gpu-memory)": hardware.card_gib,
        "the headroom in GiB": hardware.headroom_gib,
        "--weights": "random" if method.random_weights else "real",
        "--emulate": method.emulated,
    }


def _contents(inputs: Contents) -> dict[str, Any]:
    sizes = {
        f"the {role}'s {key}": value for role, shape in inputs.shapes.items() for key, value in shape.items()
    }
    return sizes | {"the data's content": inputs.data[:12] or "none"}
