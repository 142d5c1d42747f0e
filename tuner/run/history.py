"""The step-downs of a run, kept in its folder so that the same command does not meet the same OOM again."""

import hashlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from trainer.config.keys import FIELDS
from trainer.config.rehearsal import Rehearsal
from trainer.config.rules import problems
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.system.files import replace_file

FILE_NAME = "step_downs.json"


class StepDown(BaseModel):
    """A change to settings that use less memory, made after a run ran out of it."""

    phase: str
    cause: str
    before: dict[str, Any]
    after: dict[str, Any]
    setting: str  # a digest of the model, the ranks and the rehearsal that ran out of memory

    def __str__(self) -> str:
        changes = ", ".join(f"{key} {self.before[key]} -> {value}" for key, value in self.after.items())
        return f"{changes} (out of memory in {self.phase})"


_FILE = TypeAdapter(list[StepDown])


class History:
    """A run's recorded step-downs. ``config`` is the user's config with the ``applied`` ones."""

    def __init__(self, config: Config, rehearsal: Rehearsal) -> None:
        self.path = Path(config.trainer.default_local_dir).expanduser() / FILE_NAME
        self.config = config
        self.applied: list[StepDown] = []
        setting = (config.actor_rollout_ref.model.path, config.trainer.device, config.world_size, rehearsal)
        self._setting = hashlib.sha256(repr(setting).encode()).hexdigest()[:12]
        for step in self._read() if config.trainer.max_oom_restarts else []:
            if self._still_holds(step):
                self._apply(step)

    def add(self, phase: str, cause: str, changes: dict[str, Any]) -> StepDown:
        """Apply a new step-down and record it in the run's folder."""
        before = {key: self.config.value(key) for key in changes}
        step = StepDown(phase=phase, cause=cause, before=before, after=changes, setting=self._setting)
        self._apply(step)
        recorded = [*self._read(), step]  # read again, so as never to replace a file of the user's
        self.path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(self.path, _FILE.dump_json(recorded, indent=2))
        return step

    def _apply(self, step: StepDown) -> None:
        self.config = self.config.with_values(step.after)
        self.applied.append(step)

    def _still_holds(self, step: StepDown) -> bool:
        """Whether a recorded step-down applies to this job. A knob that the user has changed wins."""
        if step.setting != self._setting or not step.after.keys() == step.before.keys() <= FIELDS.keys():
            return False
        unchanged = all(self.config.value(key) == value for key, value in step.before.items())
        return unchanged and not problems(self.config.with_values(step.after))

    def _read(self) -> list[StepDown]:
        try:
            return _FILE.validate_json(self.path.read_bytes()) if self.path.is_file() else []
        except ValidationError as error:
            raise InputError(
                f"{self.path} is damaged, or no run wrote it: {error.errors()[0]['msg']}. "
                "Move it away, or choose another trainer.default_local_dir."
            ) from error
