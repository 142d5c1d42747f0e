"""Mirror a study into an Optuna database, which ``optuna.load_study`` and Optuna's dashboards open."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.pool import NullPool

from trainer.errors import RunError
from tuner.records import StudyRecord, TrialRecord, without_secrets
from tuner.space.knobs import KNOBS

#: Running out of memory is a result: a complete trial that violates the constraint.
_STATES = {
    "ok": TrialState.COMPLETE,
    "oom": TrialState.COMPLETE,
    "host_oom": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
}
#: The user attribute by which the search knows its own trials from any that the user has added.
_OWN_ATTRIBUTE = "memory_kind"
_UPDATE = """
    UPDATE trial_{kind}_attributes SET value_json = :value
    WHERE key = :key AND value_json != :value AND trial_id = (
        SELECT trial_id FROM trials JOIN studies USING (study_id)
        WHERE study_name = :study AND number = :number
    )
"""


def sync_database(file: Path, study: StudyRecord) -> None:
    """Bring the search's own trials up to date, and leave all else in the file as it is.

    Trials that the database lacks are added, so a kill between the two writes loses nothing.
    """
    study = without_secrets(study)
    with _reported(file):
        if not file.exists():
            _create(file, study.name)
        stored = _open(_storage(file), study.name)
        numbers = [trial.number for trial in stored.trials if _OWN_ATTRIBUTE in trial.user_attrs]
        for trial in study.trials[len(numbers) :]:
            stored.add_trial(_frozen(trial, study))
        # A later check can change a trial's constraint, and Optuna's API cannot change a finished trial.
        with closing(sqlite3.connect(file)) as connection, connection:
            connection.execute("PRAGMA secure_delete = ON")  # a cause that is replaced may quote a secret
            for number, trial in zip(numbers, study.trials, strict=False):
                for kind, key, value in (
                    ("system", "constraints:fits", float(not _fits(trial, study))),
                    ("user", "cause", trial.cause),
                ):
                    row = {"study": study.name, "number": number, "key": key, "value": json.dumps(value)}
                    connection.execute(_UPDATE.format(kind=kind), row)


def forget_trials(file: Path, name: str) -> None:
    """Remove the search's own trials, for a study that starts anew. What the user has added stays."""
    if not file.exists():
        return
    with _reported(file):
        storage = _storage(file)
        old = _open(storage, name)
        attributes, others = old.user_attrs, [t for t in old.trials if _OWN_ATTRIBUTE not in t.user_attrs]
        if len(others) == len(old.trials):
            return
        notes = storage.get_study_system_attrs(storage.get_study_id_from_name(name))  # a dashboard's
        optuna.delete_study(study_name=name, storage=storage)  # Optuna cannot delete single trials
        new = _open(storage, name)
        for key, value in attributes.items():
            new.set_user_attr(key, value)
        for key, value in notes.items():
            storage.set_study_system_attr(storage.get_study_id_from_name(name), key, value)
        new.add_trials(others)


@contextmanager
def _reported(file: Path) -> Iterator[None]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    except (SQLAlchemyError, sqlite3.Error, optuna.exceptions.StorageInternalError) as error:
        reason = getattr(error.__cause__ or error, "orig", error.__cause__ or error)
        raise RunError(
            f"Cannot write {file}: {reason}. Every trial is safe in the study's other files; if this one is "
            "damaged, delete it and the same command rebuilds it."
        ) from error


def _open(storage: optuna.storages.RDBStorage, name: str) -> optuna.Study:
    return optuna.create_study(study_name=name, storage=storage, direction="maximize", load_if_exists=True)


def _create(file: Path, name: str) -> None:
    """Create the database atomically. Optuna makes its tables in several transactions."""
    draft = file.with_name(f".{file.name}.tmp")
    draft.unlink(missing_ok=True)
    _open(_storage(draft), name)
    draft.replace(file)


def _storage(file: Path) -> optuna.storages.RDBStorage:
    # Given a connection, SQLAlchemy never parses the path, and without a pool it keeps no file open.
    options = {"creator": lambda: sqlite3.connect(file), "poolclass": NullPool}
    return optuna.storages.RDBStorage("sqlite:///", engine_kwargs=options)


def _fits(trial: TrialRecord, study: StudyRecord) -> bool:
    usable = study.hardware.usable_gib
    crowded = trial.number == 0 and usable is not None and (trial.need_gib or 0) > usable
    return trial.status in ("ok", "pruned") and not crowded and trial.number not in study.unsafe


def _frozen(trial: TrialRecord, study: StudyRecord) -> FrozenTrial:
    """Convert a trial to Optuna's form, with only the knobs that had an effect in it."""
    state = _STATES.get(trial.status, TrialState.FAIL)
    own = {key: study.job.value(key) for key in KNOBS}
    params = {key: value for key, value in trial.knobs.items() if KNOBS[key].active(trial.knobs, own)}
    choices = {key: dict.fromkeys([*study.space.values[key], own[key]]) for key in params}
    frozen = optuna.trial.create_trial(
        state=state,
        value=None if state == TrialState.FAIL else trial.throughput or 0.0,
        params=params,
        distributions={key: CategoricalDistribution(list(values)) for key, values in choices.items()},
        constraints={"fits": float(not _fits(trial, study))},
        user_attrs=trial.model_dump(exclude={"number", "knobs", "phases", "predicted_gib"})
        | {_OWN_ATTRIBUTE: study.hardware.memory_kind},
    )
    frozen.datetime_start = (frozen.datetime_complete or datetime.now()) - timedelta(seconds=trial.seconds)
    return frozen
