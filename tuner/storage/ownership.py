"""Tell the files that a search wrote from the user's own, which a search never replaces or deletes."""

import csv
import hashlib
import io
import os
from pathlib import Path

from trainer.config.load import dump_config, load_job
from trainer.config.schema import Config
from trainer.config.secrets import masked, secret_values
from trainer.config.yamlfile import dump_yaml, read_yaml
from trainer.errors import InputError
from trainer.system.files import replace_file
from tuner import records
from tuner.records import StudyRecord, foreign_file_error
from tuner.storage.files import trials_table

#: The checksums of the ``best.yaml`` that a search wrote last and, while it writes, of the one before.
_CHECKSUM_FILE = f".{records.BEST_FILE}.sha256"
_LOG_PATTERNS = ("trial-[0-9][0-9][0-9].log", "check-[0-9][0-9][0-9].log", "finals.log", "lengths.log")


def check_unused(path: Path) -> None:
    """Refuse a folder with no study in it if a study's files would replace one that is there."""
    names = (records.DATABASE_FILE, records.BEST_FILE, records.LENGTHS_FILE)
    files = [path / name for name in (*names, records.TRIALS_FILE, records.TABLE_FILE)]
    files += [file for pattern in _LOG_PATTERNS for file in path.glob(f"logs/{pattern}")]
    if not (path / "logs").is_dir():
        files.append(path / "logs")
    for file in filter(os.path.lexists, files):
        raise InputError(
            f"{path} has a {file.relative_to(path)} but no {records.SUMMARY_FILE}, so it is not a search's "
            "to write to. Move it away, or give another --out."
        )


def check_table(path: Path, study: StudyRecord) -> None:
    """Refuse a ``trials.csv`` with a row or a cell that the study's trials do not give."""
    file = path / records.TABLE_FILE
    if not os.path.lexists(file):
        return
    try:
        found = csv.DictReader(io.StringIO(file.read_text(encoding="utf-8-sig")))
        own = csv.DictReader(io.StringIO(trials_table(study)))
        columns = set(found.fieldnames or ()) <= set(own.fieldnames or ())
        # Later trials and later releases only add rows and columns.
        ours = columns and all(row.items() <= next(own, {}).items() for row in found)
    except (OSError, ValueError, csv.Error):
        ours = False
    if not ours:
        raise foreign_file_error(file)


def check_best(path: Path, study: StudyRecord) -> None:
    """Refuse a ``best.yaml`` that is not as a search left it. A folder may lack the checksums."""
    file, checksums = path / records.BEST_FILE, path / _CHECKSUM_FILE
    if not os.path.lexists(file):
        return
    try:
        if checksums.exists():
            ours = _checksum(file.read_bytes()) in checksums.read_text().split()
        else:
            ours = _is_plain_dump(file, study)
    except (OSError, ValueError, InputError):
        ours = False
    if not ours:
        raise foreign_file_error(file)
    if not checksums.exists():  # the study's job may be about to change, and would then no longer match
        replace_file(checksums, _checksum(file.read_bytes()) + "\n", private=True)


def write_best(path: Path, config: Config | None) -> None:
    """Replace a ``best.yaml`` that has passed ``check_best``, or delete it if there is no config."""
    file = path / records.BEST_FILE
    if config is None:
        file.unlink(missing_ok=True)
        return
    content, private = dump_config(config).encode(), bool(secret_values(config))
    versions = [content, file.read_bytes()] if file.exists() else [content]
    # The checksums come first, so that a kill leaves either version known. They could confirm a guessed
    # secret, so they are as private as the file.
    replace_file(path / _CHECKSUM_FILE, "\n".join(map(_checksum, versions)) + "\n", private=private)
    replace_file(file, content, private=private)


def _is_plain_dump(file: Path, study: StudyRecord) -> bool:
    """Whether the file holds one of the study's configs and nothing else, not even a comment."""
    # A study that is being extended has no result, and keeps the file of one that passed its check.
    passed = [study.trials[check.trial].knobs for check in study.checks if check.status == "ok"]
    configs = [study.job.with_values(knobs) for knobs in ([study.result.knobs] if study.result else passed)]
    plain = file.read_text(encoding="utf-8") == dump_yaml(read_yaml(file))
    found = load_job(file, []).config
    return plain and (found in configs or masked(found) in configs)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
