"""A full run: resume, then step, validate, log and save until the last step."""

import logging
import time
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Any, NoReturn

from trainer.checkpoint.folder import RunFolder, read_manifest
from trainer.checkpoint.identity import identity
from trainer.checkpoint.saver import Saver, save_bytes, saves
from trainer.checkpoint.state import on_first_rank
from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import roles
from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.metrics import step_metrics
from trainer.runtime.inputs import Inputs
from trainer.runtime.rank import Rank
from trainer.runtime.sources import step_sources
from trainer.runtime.startup import join
from trainer.runtime.transcripts import save_rollouts
from trainer.specs.phases import Phase
from trainer.step import Step
from trainer.system.stopping import StopRequests
from trainer.telemetry.events import Events
from trainer.telemetry.loggers import Loggers, check_loggers, open_loggers
from trainer.telemetry.profiler import profile_step
from trainer.validation import report_validation, validate

log = logging.getLogger(__name__)


class Run:
    """One rank's part of a whole training run."""

    def __init__(self, config: Config, rehearsal: Rehearsal, events: Events) -> None:
        self.config, self.rehearsal, self.events = config, rehearsal, events
        check_loggers(config)
        world = join(config, emulate=rehearsal.emulate)
        inputs = Inputs.open(config, rehearsal)
        self.identity = identity(config, rehearsal, inputs)
        with ExitStack() as opened:
            self.folder = opened.enter_context(closing(RunFolder(config))) if world.rank == 0 else None
            self.checkpoint = world.from_first(lambda: self._prepare(inputs))
            self.rank = opened.enter_context(closing(Rank(config, rehearsal, inputs, world, events)))
            self.saver = Saver(self.rank, self.folder, self.identity, events)
            resumed = self.saver.resume(self.checkpoint) if self.checkpoint else None
            self._opened = opened.pop_all()
        self.done = resumed.step if resumed else 0
        self._unreported = resumed.unreported if resumed else None
        self._stops = StopRequests(on_at_once=_interrupt)

    def train(self) -> bool:
        """Returns whether the run reached its last step, rather than being stopped."""
        self._stops.listen()
        total = self.rank.total_steps
        if self.config.trainer.val_only:
            self._only_validate()
        elif self.done > total or (self.done == total and not self._unreported):
            log.info("This run is already at step %d of %d.", self.done, total)
        else:
            return self._run_steps()
        return True

    def close(self) -> None:
        self._opened.close()

    def _prepare(self, inputs: Inputs) -> Path | None:
        """On rank 0: find what to resume, and see that the run can save."""
        assert self.folder is not None
        checkpoint = self.folder.to_resume(self.identity)
        if checkpoint:
            log.info("Resuming after step %d, from %s.", read_manifest(checkpoint).step, checkpoint)
        if saves(self.config, self.rehearsal) and not self.config.trainer.val_only:
            _check_models_stay(self.config, self.folder.superseded(checkpoint))
            resumable = self.config.trainer.save_freq > 0
            what = "a checkpoint" if resumable else "the trained model"
            self.folder.check_space(save_bytes(self.config, inputs, resumable=resumable), what)
        return checkpoint

    def _only_validate(self) -> None:
        if not self.checkpoint:
            log.info("No checkpoint is loaded: validating %s.", self.config.actor_rollout_ref.model.path)
        # Looking at an early checkpoint must not cost the run its later rows.
        with self._loggers(max(self.done, self.folder.newest_step()) if self.folder else 0) as loggers:
            self._log(loggers, {"training/global_step": self.done} | self._validate(loggers, "val-core"))

    def _run_steps(self) -> bool:
        if self.folder and (earlier := self.folder.superseded(self.checkpoint)):
            self.folder.set_aside(earlier if self.saver.enabled else [])
        self.saver.start()
        with self._loggers(self.done) as loggers:
            try:
                return self._steps(loggers)
            except Exception as error:
                self.saver.save_after(error)
                raise

    def _steps(self, loggers: Loggers | None) -> bool:
        first = self.config.trainer.val_before_train and not self.done
        before = self._validate(loggers, "val-before") if first else {}
        for name, value in before.items():
            if "/mean@" in name:  # the first step's row has all the statistics
                log.info("%s: %.4g", name, value)
        stop = False
        if self._unreported:
            if loggers:
                loggers.withdraw(self.done)
            stop = self._finish_step(loggers, self._unreported)
        while self.done < self.rank.total_steps and not stop:
            metrics = self._train_step() | before
            self.done, before = self.done + 1, {}
            stop = self._finish_step(loggers, metrics)
        return not stop

    def _train_step(self) -> dict[str, float]:
        with profile_step(self.config, self.done + 1, self.rank.world.rank):
            self.rank.meter.sampler.take_utilization()
            start = time.perf_counter()
            number = self.done + 1
            step = Step(self.rank, number, *step_sources(self.rank, number))
            step.run()
            self.rank.untrained_prompts += step.untrained_prompts
            metrics = step_metrics(step, time.perf_counter() - start)
        save_rollouts(self.rank, number, step.prompts, step.batch, step.scores, step.extras)
        return metrics

    def _finish_step(self, loggers: Loggers | None, metrics: dict[str, Any]) -> bool:
        """Validate, log and save, in that order. Returns whether to stop short."""
        last, every = self.done == self.rank.total_steps, self.config.trainer.test_freq
        self.saver.step_trained(self.done, metrics)
        try:
            due = last or (every > 0 and self.done % every == 0)
            scores = self._validate(loggers, "val-core") if due else {}
        except Exception:
            with suppress(RunError):
                self._log(loggers, metrics)
            raise
        on_first_rank(self.rank.world, lambda: self._log(loggers, metrics | scores))
        stop = self.rank.world.any(self._stops.asked) and not last
        self.saver.step_reported(stopping=stop)
        return stop

    def _loggers(self, last_step_kept: int) -> AbstractContextManager[Loggers | None]:
        if not self.folder:
            return nullcontext()
        self.folder.clear_names()
        return open_loggers(self.config, last_step_kept)

    def _log(self, loggers: Loggers | None, metrics: dict[str, Any]) -> None:
        if loggers:
            loggers.log(self.done, metrics | ({"rehearsal": True} if self.rehearsal.active else {}))

    def _validate(self, loggers: Loggers | None, prefix: str) -> dict[str, float]:
        if not (prompts := self.rank.inputs.prompts.val):
            return {}
        with self.rank.meter.phase(Phase.TESTING) as cost:
            validation = validate(self.rank, self.done, prompts)
            metrics = (
                report_validation(self.rank, self.done, validation, prefix, loggers) if validation else {}
            )
        return metrics | ({"timing_s/testing": cost.seconds} if prefix == "val-core" else {})


def _interrupt() -> NoReturn:
    raise KeyboardInterrupt


def _check_models_stay(config: Config, leaving: list[Path]) -> None:
    for name, role in roles(config).items():
        for kind, stated in (("model", role.model.path), ("adapter", role.model.lora_adapter_path)):
            path = Path(stated).expanduser().resolve() if stated else None
            if path and any(path.is_relative_to(save.resolve()) for save in leaving):
                raise InputError(
                    f"The {name}'s {kind} {stated} was saved by an earlier run in this run's folder. "
                    "Choose another trainer.default_local_dir."
                )
