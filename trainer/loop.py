"""A full run: resume, then step, validate, log and save until the last step."""

import logging
import math
import time
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, NoReturn

from trainer.checkpoint import state
from trainer.checkpoint.folder import RunFolder, read_manifest
from trainer.config.rehearsal import Rehearsal
from trainer.config.roles import roles
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.inputs import Inputs
from trainer.metrics import step_metrics
from trainer.parallel.startup import compute_dtype, join
from trainer.rank import Rank
from trainer.step import Step
from trainer.stopping import StopRequests
from trainer.telemetry.events import Events
from trainer.telemetry.loggers import Loggers, check_loggers, open_loggers
from trainer.telemetry.profiler import profile_step
from trainer.validation import validate

log = logging.getLogger(__name__)


class Run:
    def __init__(self, config: Config, rehearsal: Rehearsal, events: Events) -> None:
        self.config, self.rehearsal, self.events = config, rehearsal, events
        check_loggers(config)
        world = join(config, emulate=rehearsal.emulate)
        inputs = Inputs.open(config, rehearsal)
        self.identity = state.identity(config, rehearsal, inputs)
        # Rank 0 alone has a part of each emulated model, and nobody wants a rehearsal's weights unasked.
        self.saves = not world.emulated and (config.trainer.save_freq > 0 or not rehearsal.active)
        self.folder = RunFolder(config) if world.rank == 0 else None
        self.checkpoint = world.from_first(lambda: self._prepare(inputs))
        self.rank = Rank(config, rehearsal, inputs, world, events)
        self.done = state.load(self.rank, self.checkpoint) if self.checkpoint else 0
        self._stops = StopRequests(on_at_once=_interrupt)

    def train(self) -> bool:
        """Returns whether the run reached its last step, rather than being stopped."""
        self._stops.listen()
        with closing(self.rank):
            if self.config.trainer.val_only:
                self._only_validate()
            elif self.done >= self.rank.total_steps:
                log.info("This run is already at step %d of %d.", self.done, self.rank.total_steps)
            else:
                return self._run_steps()
        return True

    def _prepare(self, inputs: Inputs) -> Path | None:
        """On rank 0: find what to resume, and see that the run can save."""
        assert self.folder is not None
        checkpoint = self.folder.to_resume(self.identity)
        if checkpoint:
            log.info("Resuming after step %d, from %s.", read_manifest(checkpoint).step, checkpoint)
        if self.saves and not self.config.trainer.val_only:
            _check_models_stay(self.config, self.folder.superseded(checkpoint))
            what = "a checkpoint" if self.config.trainer.save_freq > 0 else "the trained model"
            self.folder.check_space(_save_bytes(self.config, inputs), what)
        return checkpoint

    def _only_validate(self) -> None:
        if not self.checkpoint:
            log.info("No checkpoint is loaded: validating %s.", self.config.actor_rollout_ref.model.path)
        # Looking at an early checkpoint must not cost the run its later rows.
        with self._loggers(max(self.done, self.folder.newest_step()) if self.folder else 0) as loggers:
            self._log(loggers, {"training/global_step": self.done} | self._validate("val-core"))

    def _run_steps(self) -> bool:
        if self.folder and (saves := self.folder.superseded(self.checkpoint)):
            self.folder.set_aside(saves if self.saves else [])
        if self.folder and self.saves and (every := self.config.trainer.save_freq) > 0:
            coming = math.ceil(self.rank.total_steps / every) - self.done // every
            self.folder.warn_if_it_will_fill(_save_bytes(self.config, self.rank.inputs), coming)
        with self._loggers(self.done) as loggers:
            first = self.config.trainer.val_before_train and not self.done
            before = self._validate("val-before") if first else {}
            for name, value in before.items():
                log.info("%s: %.4g", name, value)
            while self.done < self.rank.total_steps:
                if self._step(loggers, before):
                    return False
                before = {}
        return True

    def _step(self, loggers: Loggers | None, earlier: dict[str, float]) -> bool:
        """Returns whether to stop short."""
        rank, settings = self.rank, self.config.trainer
        with profile_step(self.config, self.done + 1, rank.world.rank):
            rank.meter.sampler.take_utilization()
            start = time.perf_counter()
            step = Step(rank, self.done + 1)
            step.run()
            metrics: dict[str, Any] = step_metrics(step, time.perf_counter() - start) | earlier
        self.done += 1
        last, checkpoints = self.done == rank.total_steps, settings.save_freq > 0
        if self.saves and last and not checkpoints:  # first, or a failed validation would cost the whole run
            self._save(resumable=False)
        if last or _due(self.done, settings.test_freq):
            metrics |= self._validate("val-core")
        self._log(loggers, metrics)  # before saving, so that no checkpoint is ahead of the log
        stop = rank.world.any(self._stops.asked) and not last
        if self.saves and (stop or (last and checkpoints) or _due(self.done, settings.save_freq)):
            self._save(resumable=True)
        return stop

    def _loggers(self, last_step_kept: int) -> AbstractContextManager[Loggers | None]:
        return open_loggers(self.config, last_step_kept) if self.folder else nullcontext()

    def _log(self, loggers: Loggers | None, metrics: dict[str, Any]) -> None:
        if loggers:
            loggers.log(self.done, metrics | ({"rehearsal": True} if self.rehearsal.active else {}))

    def _validate(self, prefix: str) -> dict[str, float]:
        if not (prompts := self.rank.inputs.prompts.val):
            return {}
        with self.rank.meter.phase("testing") as cost:
            means = validate(self.rank, self.done, prompts)
        metrics = {f"{prefix}/{name}": value for name, value in means.items()}
        return metrics | ({"timing_s/testing": cost.seconds} if prefix == "val-core" else {})

    def _save(self, *, resumable: bool) -> None:
        with self.rank.meter.phase("save_checkpoint") as cost:
            saved = state.save(self.rank, self.folder, self.done, self.identity if resumable else None)
        if saved:
            log.info("Saved %s in %.1f s.", saved if resumable else saved / "actor/huggingface", cost.seconds)


def _interrupt() -> NoReturn:
    raise KeyboardInterrupt


def _check_models_stay(config: Config, leaving: list[Path]) -> None:
    for name, role in roles(config).items():
        path = Path(role.model.path).expanduser().resolve()
        if any(path.is_relative_to(save.resolve()) for save in leaving):
            raise InputError(
                f"The {name}'s model {role.model.path} was saved by an earlier run in this run's folder. "
                "Choose another trainer.default_local_dir."
            )


def _save_bytes(config: Config, inputs: Inputs) -> int:
    """The exported actor and, in a checkpoint, each learner's weights and two moments in fp32."""
    actor = inputs.sources["actor"].shape.parameters()
    critic = inputs.sources["critic"].shape.parameters(False) if "critic" in inputs.sources else 0
    exported = actor * compute_dtype(config).itemsize
    return exported + (12 * (actor + critic) if config.trainer.save_freq > 0 else 0)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
