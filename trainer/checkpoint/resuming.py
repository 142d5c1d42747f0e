"""Whether a job may resume a checkpoint, and the arguments that tell it to. Imports no torch."""

import logging
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config.interpolation import escaped
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.specs.formats import FEATURES_OFF

log = logging.getLogger(__name__)

DATA_KEY = "data.train_files"
#: With other values of these, the saved tensors or the saved place in the data would mean something else.
#: A change to any other part of the identity makes another experiment, which the user may still resume.
_FIXED = re.compile(
    r"(actor|critic|ref)\.(weights|shape\..+)|rehearsal\..+|data\.(train_files|train_batch_size|shuffle)"
    r"|algorithm\.adv_estimator|actor_rollout_ref\.rollout\.n|.+\.model\.(lora_.+|target_modules)"
)
_DATA_SEEDS = {"data.seed", "trainer.seed"}


def check_identity(checkpoint: Path, saved: dict[str, Any], now: dict[str, Any], *, named: bool) -> None:
    """Refuse another job's checkpoint, and another experiment's unless the user has ``named`` it."""
    changes = {key: f"\n  {key}: {then} then, {new} now" for key, then, new in _differences(saved, now)}
    if not changes:
        return
    listed = "".join(changes.values())
    fixed = {key for key in changes if _FIXED.fullmatch(key)}
    if changes.keys() & _DATA_SEEDS:  # the seed picks the rows of a sample and of the built-in task
        fixed.discard(DATA_KEY)
    new_run = (
        "To start a new run, and keep the old one's files in a subfolder, add:\n  trainer.resume_mode=disable"
    )
    if fixed:
        raise InputError(
            f"The checkpoint {checkpoint} belongs to another job:{listed}\n"
            f"Undo the change, or choose another trainer.default_local_dir.\n{new_run}"
        )
    if not named:
        raise InputError(
            f"The checkpoint {checkpoint} was trained with other settings:{listed}\n"
            f"To resume from it anyway, add:\n  {resume_arguments(checkpoint)}\n{new_run}"
        )
    log.warning("Resuming %s as asked, though it was trained with other settings:%s", checkpoint, listed)


def resume_arguments(checkpoint: Path) -> str:
    """The arguments that resume this checkpoint whatever its settings were, quoted for Hydra and a shell."""
    from hydra.core.override_parser.types import Quote, QuotedString

    path = str(checkpoint.absolute())
    if not re.fullmatch(r"[\w./-]+", path, re.ASCII):
        path = QuotedString(escaped(path), Quote.double).with_quotes()
    return shlex.join(["trainer.resume_mode=resume_path", f"trainer.resume_from_path={path}"])


def what_resumes(config: Config, has_saved: bool) -> str:
    """Name the command that resumes the run, as the start of a sentence.

    A command that chose its own starting point would choose it again, so it needs another argument.
    """
    same = config.trainer.resume_mode == "auto" or (config.trainer.resume_mode != "disable" and not has_saved)
    return "The same command" if same else "With trainer.resume_mode=auto added, the same command"


def how_to_resume(config: Config, checkpoint: Path, has_saved: bool) -> str:
    """What to tell the user of a run that has failed, and whose last checkpoint is this one."""
    return (
        f"The run's last checkpoint is {checkpoint}. {what_resumes(config, has_saved)} resumes from it.\n"
        "If you first edit the reward function or change a training setting, resume by adding:\n"
        f"  {resume_arguments(checkpoint)}"
    )


def _differences(saved: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """A setting that the checkpoint did not record is not compared, unless it is of a later feature."""
    for key, new in now.items():
        then = saved.get(key, FEATURES_OFF.get(key, new))
        if isinstance(new, dict) and isinstance(then, dict):
            for name in then | new:
                if then.get(name) != new.get(name):
                    yield f"{key}.{name}", then.get(name, "unset"), new.get(name, "unset")
        elif then != new:
            yield key, then, new
