"""Write a study's trials to ``study.db``, which ``optuna.load_study`` and Optuna's dashboards open."""

import json
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import optuna
from optuna.distributions import distribution_to_json
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.pool import NullPool

from trainer.errors import RunError
from tuner.records import StudyRecord, without_secrets
from tuner.space.parameters import Parameters
from tuner.space.space import Space
from tuner.storage.optuna_trials import frozen

#: The user attribute by which the search knows its own trials from any that the user has added.
_OWN_ATTRIBUTE = "memory_kind"
_OWN_TRIALS = """SELECT trial_id FROM trials JOIN studies USING (study_id)
    JOIN trial_user_attributes USING (trial_id) WHERE study_name = ? AND key = ? ORDER BY number"""
_TABLES = ("trial_params", "trial_values", "trial_user_attributes", "trial_system_attributes", "trials")
_RENUMBER = """UPDATE trials SET number = (SELECT COUNT(*) FROM trials AS earlier
    WHERE earlier.study_id = trials.study_id AND earlier.trial_id < trials.trial_id)"""
_ATTRIBUTE = "REPLACE INTO trial_{}_attributes (trial_id, key, value_json) VALUES (?, ?, ?)"
_PARAMETER = (
    "REPLACE INTO trial_params (trial_id, param_name, param_value, distribution_json) VALUES (?, ?, ?, ?)"
)


def sync_database(file: Path, study: StudyRecord, space: Space, first: int = 0) -> None:
    """Bring the search's own trials up to date from number ``first`` on, and leave all else as it is.

    A later check changes a trial's constraints, and Optuna's API cannot change a finished trial. So each
    trial is added bare, and its parameters and attributes are written in SQL. That also updates old studies.
    """
    study, parameters = without_secrets(study), Parameters(space)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        if not file.exists():
            _create(file, study.name)
        stored = _open(file, study.name)
        with closing(sqlite3.connect(file)) as connection, connection:
            connection.execute("PRAGMA secure_delete = ON")  # a cause that is replaced may quote a secret
            if not study.trials:  # it may be starting anew
                _delete_own_trials(connection, study.name)
            known = len(connection.execute(_OWN_TRIALS, (study.name, _OWN_ATTRIBUTE)).fetchall())
            trials = {t.number: frozen(t, study, parameters) for t in study.trials[min(first, known) :]}
            for record in study.trials[known:]:
                trial, mark = trials[record.number], {_OWN_ATTRIBUTE: study.hardware.memory_kind}
                bare = optuna.trial.create_trial(
                    state=trial.state, value=trial.value, user_attrs=mark, constraints=trial.constraints
                )
                bare.datetime_start = datetime.now() - timedelta(seconds=record.seconds)
                stored.add_trial(bare)
            ids = [row[0] for row in connection.execute(_OWN_TRIALS, (study.name, _OWN_ATTRIBUTE))]
            for number, trial in trials.items():
                for kind, fields in (("user", trial.user_attrs), ("system", trial.system_attrs)):
                    rows = [(ids[number], key, json.dumps(value)) for key, value in fields.items()]
                    connection.executemany(_ATTRIBUTE.format(kind), rows)
                for key, shape in trial.distributions.items():
                    if space.active(key, study.trials[number].knobs):
                        value = shape.to_internal_repr(trial.params[key])
                        connection.execute(_PARAMETER, (ids[number], key, value, distribution_to_json(shape)))
    except (SQLAlchemyError, sqlite3.Error, optuna.exceptions.StorageInternalError) as error:
        reason = getattr(error.__cause__ or error, "orig", error.__cause__ or error)
        raise RunError(
            f"Cannot write {file}: {reason}. Every trial is safe in the study's other files; if this one is "
            "damaged, delete it and the same command rebuilds it."
        ) from error


def _delete_own_trials(connection: sqlite3.Connection, name: str) -> None:
    """Optuna cannot delete single trials, and expects those that are left to be numbered from 0."""
    ids = connection.execute(_OWN_TRIALS, (name, _OWN_ATTRIBUTE)).fetchall()
    for table in _TABLES:
        connection.executemany(f"DELETE FROM {table} WHERE trial_id = ?", ids)
    connection.execute(_RENUMBER)


def _create(file: Path, name: str) -> None:
    """Create the database atomically. Optuna makes its tables in several transactions."""
    draft = file.with_name(f".{file.name}.tmp")
    draft.unlink(missing_ok=True)
    _open(draft, name)
    draft.replace(file)


def _open(file: Path, name: str) -> optuna.Study:
    # Given a connection, SQLAlchemy never parses the path, and without a pool it keeps no file open.
    options = {"creator": lambda: sqlite3.connect(file), "poolclass": NullPool}
    storage = optuna.storages.RDBStorage("sqlite:///", engine_kwargs=options, skip_compatibility_check=True)
    return optuna.create_study(study_name=name, storage=storage, direction="maximize", load_if_exists=True)
