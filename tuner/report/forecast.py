"""Estimate the best config's step under other settings, from its measurements and the search's own models.

Each measured phase is scaled by the ratio of its modelled times, so the models' own level does not matter.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainer.config.rehearsal import Lengths
from trainer.config.roles import phases
from trainer.config.rules import problems, shape_problems
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.specs.families import Shape
from trainer.specs.formats import restored_shape
from trainer.specs.phases import Phase, RoleName
from tuner.estimate.memory.model import MemoryModel
from tuner.estimate.time.model import TimeModel
from tuner.estimate.time.rates import rates_of
from tuner.estimate.time.work import PhaseTime
from tuner.records import LENGTHS_FILE, Measured, StudyRecord
from tuner.report.margins import node_host_gib
from tuner.report.series import worst_case
from tuner.space.ranges import Ranges

#: Full config keys and their values, which need not be knobs.
Overrides = dict[str, Any]


def load_lengths(folder: Path, study: StudyRecord) -> Lengths | None:
    """The lengths that the study's trials were forced to. A folder without them gets a shorter report."""
    try:
        lengths = Lengths.model_validate_json((folder / LENGTHS_FILE).read_bytes())
    except (OSError, ValidationError):
        return None
    same_batch = len(lengths.prompts) == study.job.data.train_batch_size
    return lengths if same_batch and lengths.tokens == study.method.tokens else None


def _shapes(study: StudyRecord) -> dict[RoleName, Shape]:
    stored: dict[Any, Any] = study.inputs.shapes
    shapes = {role: shape for role, sizes in stored.items() if (shape := restored_shape(sizes))}
    return shapes if len(shapes) == len(stored) else {}


class Forecast:
    """A study's best config, with the models of time and memory rebuilt from the study's files."""

    def __init__(self, study: StudyRecord, best: Measured, lengths: Lengths | None) -> None:
        self.study, self.best, self.lengths = study, best, lengths
        self.config = study.job.with_values(study.trials[best.trial].knobs)
        self.rates = rates_of(study.hardware.device, study.hardware.name, study.hardware.links)
        self._gpu_gib = study.hardware.card_gib or study.hardware.host_gib
        self._shapes = _shapes(study)
        #: The best config's phases at the device's peak rates, without any that the model says cannot run.
        self.modelled: dict[str, PhaseTime] = {}
        self._time: TimeModel | None = None  # without it, only a dropped phase or a wait can be estimated
        if lengths and self._shapes:
            with suppress(InputError):  # the models read a saved adapter, which may be on another machine
                time = self._time_model(lengths)
                found = time.phases(self.config).items()
                self._time, self.modelled = time, {n: p for n, p in found if math.isfinite(p.seconds)}
        self.ranges = Ranges(study.job, self._shapes, study.method.emulated) if self._time else None

    def seconds(self, *names: str) -> float:
        """The measured time of these phases together."""
        return sum(phase.seconds for name, phase in self.best.phases.items() if name in names)

    def gain_of(self, saved_seconds: float) -> float:
        """The fraction by which throughput rises if a step takes this much less."""
        return saved_seconds / (self.best.step_seconds - saved_seconds)

    def runs(self, overrides: Overrides) -> bool:
        """Whether both the user's job and the best config accept these settings."""
        configs = [config.with_values(overrides) for config in (self.study.job, self.config)]
        return not any(problems(config) or shape_problems(config, self._shapes) for config in configs)

    def gain(self, overrides: Overrides, lengths: Lengths | None = None) -> float:
        """The fraction by which throughput per GPU rises with these settings, and with any other lengths."""
        config = self.config.with_values(overrides)
        if not self.runs(overrides) or not set(phases(config)) <= self.best.phases.keys():
            return 0.0  # it cannot run, or has a phase that nothing has measured
        seconds = self.best.step_seconds - self.seconds(*self.best.phases)
        seconds += sum(self.phase_seconds(overrides, lengths).values())
        return self._tokens_per_gpu(config, lengths) * self.best.step_seconds / seconds - 1

    def phase_seconds(self, overrides: Overrides, lengths: Lengths | None = None) -> dict[str, float]:
        """The time of each phase with these settings, and with any other lengths."""
        config, found = self.config.with_values(overrides), {}
        model = self._time_model(lengths) if self._time and lengths else self._time
        per_gpu = self._tokens_per_gpu(config, lengths)
        for name in phases(config):
            # The model has no time for work on the host, which goes with a rank's tokens.
            old = self.modelled[name].seconds if name in self.modelled else 0.0
            ratio = model.phase(config, name).seconds / old if model and old else per_gpu
            found[name] = ratio * self.seconds(name)
        return found

    def fits(self, overrides: Overrides) -> bool:
        """Whether the measured memory, moved by as much as the model moves, stays within the limits."""
        if self._time is None:
            return False
        memory, config = MemoryModel(self._shapes, self._gpu_gib), self.config.with_values(overrides)
        measured = self.best.phases | worst_case(self.study, self.best.trial)
        old, usable = memory.phases(self.config), self.study.hardware.usable_gib
        for name, new in memory.phases(config).items():
            known = measured[name].need_gib if name in measured else None
            more = new.need_gib - old[name].need_gib
            if usable and more > 0 and (known or old[name].need_gib) + more > usable:
                return False
        on_host = node_host_gib(self.study, measured.values()) or 0.0
        more, size = memory.host_gib(config) - memory.host_gib(self.config), self.study.target_host_gib
        return not (memory.engine_problem(config) or (size and more > 0 and on_host + more > size))

    def _tokens_per_gpu(self, config: Config, lengths: Lengths | None) -> float:
        """How many times the best config's tokens a GPU gets in a step."""
        tokens = lengths.tokens / self.lengths.tokens if self._time and self.lengths and lengths else 1.0
        return tokens * self.config.world_size / config.world_size

    def _time_model(self, lengths: Lengths) -> TimeModel:
        model = TimeModel(self._shapes, lengths, self.rates, self._gpu_gib)
        for trial in (*self.study.trials, self.study.trials[self.best.trial]):
            if Phase.GEN in trial.phases:
                config = self.study.job.with_values(trial.knobs)
                model.observe(config, trial.phases[Phase.GEN].generation)
        return model
