"""When a run saves: every ``save_freq`` steps, by the clock, at its end, on request and after an error."""

import logging
import math
import time
from pathlib import Path
from typing import Any

from trainer.checkpoint import state
from trainer.checkpoint.contents import ADAPTER_FOLDER, MODEL_FOLDER
from trainer.checkpoint.folder import Manifest, RunFolder
from trainer.checkpoint.rescue import Rescue
from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import roles
from trainer.config.schema import Config
from trainer.errors import RunError
from trainer.pretrained.adapter import parameter_counts
from trainer.runtime.inputs import Inputs
from trainer.runtime.rank import Rank
from trainer.runtime.startup import compute_dtype
from trainer.specs.phases import Phase
from trainer.telemetry.events import Events

log = logging.getLogger(__name__)


def saves(config: Config, rehearsal: Rehearsal) -> bool:
    """Whether the run saves at all.

    A rehearsal's meaningless weights are saved only on request, and never under emulation, where one rank has
    only a part of them.
    """
    emulated = rehearsal.emulate and config.world_size > 1
    return not emulated and (config.trainer.save_freq > 0 or rehearsal.trains_for_real)


def save_bytes(config: Config, inputs: Inputs, *, resumable: bool) -> int:
    """The size of a save: the exported actor and, in a checkpoint, fp32 weights and Adam's moments."""
    trained = {
        name: parameter_counts(role, inputs.sources[name].shape).trained
        for name, role in roles(config).items()
    }
    sizes = {
        MODEL_FOLDER: inputs.sources["actor"].shape.parameters() * compute_dtype(config).itemsize,
        ADAPTER_FOLDER: 4 * trained["actor"],
    }
    return sum(sizes[name] for name in state.result_folders(config)) + 12 * sum(trained.values()) * resumable


class Saver:
    """Decides when to save, and does so. Every rank makes the same calls, and rank 0 has the ``folder``.

    For each step, ``step_trained`` comes before its validation and logging, and ``step_reported`` after.
    """

    def __init__(
        self, rank: Rank, folder: RunFolder | None, identity: dict[str, Any], events: Events
    ) -> None:
        self._rank, self._folder, self._identity, self._events = rank, folder, identity, events
        self._settings = rank.config.trainer
        self.enabled = saves(rank.config, rank.rehearsal)
        self.latest: Path | None = None  # the last checkpoint that was saved or resumed
        self.has_saved = False
        self._rescue = Rescue(rank) if self.enabled else None
        self._finished: Manifest | None = None  # as the last step left it, before the next one's KL update
        self._resumed_step = 0
        self._step_in_folder = 0  # of ``latest``, if that is in this run's own folder
        self._failed_to_save = False
        self._clock = time.monotonic()

    def resume(self, checkpoint: Path) -> Manifest:
        manifest = state.load(self._rank, checkpoint)
        own = self._rank.world.from_first(lambda: bool(self._folder and self._folder.holds(checkpoint)))
        self._resumed_step, self._step_in_folder = manifest.step, manifest.step if own else 0
        self._announce(checkpoint)
        return manifest

    def start(self) -> None:
        """Warn now of a disk that will be too small later."""
        if not (self.enabled and self._folder):
            return
        if (every := self._settings.save_freq) > 0:
            coming = math.ceil(self._rank.total_steps / every) - self._resumed_step // every
            self._folder.warn_if_it_will_fill(self._bytes(resumable=True), coming)
        if self._settings.recovery_save_minutes:
            try:
                self._check_space_for_recovery()
            except RunError as error:
                _warn_of_no_recovery(error)

    def step_trained(self, step: int, metrics: dict[str, Any]) -> None:
        self._finished = state.describe(self._rank, step, self._identity)
        only_the_model = step == self._rank.total_steps and self._settings.save_freq <= 0
        if self.enabled and only_the_model and step != self._step_in_folder:
            self._write(step, None)  # before validation, which may fail in a way that prevents a save
        self._finished.unreported = dict(metrics)

    def step_reported(self, *, stopping: bool) -> None:
        """Called once a step is validated and logged. Saves if a checkpoint is due."""
        if not self.enabled:
            return
        assert self._finished is not None
        self._finished.unreported, step = None, self._finished.step
        last = step == self._rank.total_steps
        if step == self._step_in_folder:  # the run resumed to report it
            if self._folder:
                self._folder.mark_reported(step)
        elif stopping or self._is_scheduled(step):
            self._save_finished()
        elif not last and self._rank.world.from_first(self._recovery_is_due):
            self._renew_recovery()
        if last and self._folder:
            self._folder.drop_recovery(step)

    def save_after(self, error: Exception) -> None:
        """Save the last finished step, if the error has left it whole and all ranks can take part."""
        finished = self._finished
        if not (self._rescue and finished) or self._failed_to_save:
            return
        if finished.step in (self._resumed_step, self._step_in_folder):
            return
        self._events.failure(error, final=False)
        obstacle = self._rescue.obstacle(error, finished)
        if obstacle is None:
            try:
                self._rescue.abandon_step(error)
                self._save_finished()
            except Exception as second:  # the first error is the one to report
                obstacle = str(second).rstrip(".")
        if finished.step != self._step_in_folder:
            log.warning("Step %d could not be saved after the error: %s.", finished.step, obstacle)

    def _is_scheduled(self, step: int) -> bool:
        every = self._settings.save_freq
        return every > 0 and (step % every == 0 or step == self._rank.total_steps)

    def _recovery_is_due(self) -> bool:
        return 0 < 60 * self._settings.recovery_save_minutes <= time.monotonic() - self._clock

    def _renew_recovery(self) -> None:
        """Save a recovery checkpoint. A disk that cannot hold it does not end the run."""
        try:
            state.on_first_rank(self._rank.world, self._check_space_for_recovery)
            self._save_finished()
        except RunError as error:
            _warn_of_no_recovery(error)
            self._clock, self._failed_to_save = time.monotonic(), False

    def _check_space_for_recovery(self) -> None:
        assert self._folder is not None
        next_save = self._bytes(resumable=self._settings.save_freq > 0)
        self._folder.check_space_for_recovery(self._bytes(resumable=True), next_save)

    def _bytes(self, *, resumable: bool) -> int:
        return save_bytes(self._rank.config, self._rank.inputs, resumable=resumable)

    def _save_finished(self) -> None:
        assert self._finished is not None
        self._finished.recovery = not self._is_scheduled(self._finished.step)
        self._write(self._finished.step, self._finished)

    def _write(self, step: int, manifest: Manifest | None) -> None:
        self._failed_to_save = True
        with self._rank.meter.phase(Phase.SAVE_CHECKPOINT) as cost:
            saved = state.save(self._rank, self._folder, step, manifest)
            if manifest:
                self._step_in_folder, self.has_saved, self._clock = step, True, time.monotonic()
                self._announce(saved)
        self._failed_to_save = False
        what = "the recovery checkpoint " if manifest and manifest.recovery else ""
        results = " and ".join(str(saved / name) for name in state.result_folders(self._rank.config))
        log.info("Saved %s%s in %.1f s.", what, saved if manifest else results, cost.seconds)

    def _announce(self, checkpoint: Path) -> None:
        self.latest = checkpoint
        self._events.send("checkpoint", path=str(checkpoint), new=self.has_saved)


def _warn_of_no_recovery(error: RunError) -> None:
    log.warning(
        "Warning: %s\nThe run goes on without a new recovery checkpoint, so a crash would lose more "
        "steps. To stop trying, set trainer.recovery_save_minutes=0.",
        error,
    )
