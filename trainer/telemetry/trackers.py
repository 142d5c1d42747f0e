"""The choices of ``trainer.logger``."""

import logging
import os
import re
import textwrap
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from trainer.config.schema import Config
from trainer.errors import InputError, RunError
from trainer.system.files import unused_path
from trainer.telemetry.generations import Generation
from trainer.telemetry.metrics_file import STEP

logger = logging.getLogger(__name__)

GENERATIONS = "val/generations"


class Console:
    """A line per step, in the form that scripts written for verl's log expect."""

    def __init__(self, config: Config, resume_step: int) -> None:
        pass

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        shown = (
            f"{name}:{value}" if isinstance(value, int) else f"{name}:{value:.6g}"
            for name, value in metrics.items()
        )
        logger.info("%s", " - ".join([f"step:{step}", *shown]))

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None:
        logger.info("%s", _as_text(step, generations))

    def close(self) -> None:
        pass


class Wandb:
    """A resumed run continues the same wandb run. wandb's own variables apply.

    wandb drops a row whose own step is not new, so the training step is a metric, and the charts' x-axis.
    """

    def __init__(self, config: Config, resume_step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        settings = config.trainer
        run_id = os.environ.get("WANDB_RUN_ID") or _run_id(Path(settings.default_local_dir), resume_step)
        try:
            self._run = wandb.init(
                project=settings.project_name,
                name=settings.experiment_name,
                id=run_id,
                resume="allow" if resume_step else None,
                config=config.model_dump(mode="json"),
            )
        except wandb.Error as error:
            raise InputError(
                f"wandb did not start: {error}\n"
                "Run `wandb login`, set WANDB_MODE=offline, or remove wandb from trainer.logger."
            ) from error
        self._run.define_metric(STEP)
        self._run.define_metric("*", step_metric=STEP)
        self._generations: list[Iterable[object]] = []

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, STEP: step})

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None:
        """A panel shows only the newest table, so each one also holds the rows of those before it."""
        import wandb

        self._generations += [[step, each.input, each.output, each.score] for each in generations]
        table = wandb.Table(columns=["step", "input", "output", "score"], data=self._generations)
        self._run.log({GENERATIONS: table, STEP: step})

    def close(self) -> None:
        self._run.finish()


def _run_id(folder: Path, resume_step: int) -> str:
    file = folder.expanduser() / "wandb_run_id"
    try:
        stored = file.read_text(errors="replace").strip() if file.is_file() else ""
        if resume_step and re.fullmatch(r"[\w-]+", stored):
            return stored
        if os.path.lexists(file):
            file.rename(unused_path(file.parent, "wandb_run_id.previous.{}"))
        file.write_text(new := uuid.uuid4().hex[:12])
        return new
    except OSError as error:
        raise RunError(f"Cannot write {file}: {error.strerror}.") from error


class TensorBoard:
    """Writes where verl does. A resumed run hides the steps that it repeats."""

    def __init__(self, config: Config, resume_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        default = f"tensorboard_log/{config.trainer.project_name}/{config.trainer.experiment_name}"
        folder = os.environ.get("TENSORBOARD_DIR", default)
        try:
            self._writer = SummaryWriter(folder, purge_step=resume_step + 1 if resume_step else None)
        except OSError as error:
            raise RunError(f"Cannot write TensorBoard's log in {folder}: {error.strerror}.") from error

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None:
        self._writer.add_text(GENERATIONS, _as_text(step, generations), step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _as_text(step: int, generations: Sequence[Generation]) -> str:
    """Indented blocks, which Markdown shows as they are, and which no script takes for a line of metrics."""
    blocks = []
    for number, each in enumerate(generations, 1):
        blocks += [f"Validation sample {number} at step {step}. Prompt:", _block(each.input)]
        blocks += [f"Response, with the score {each.score:.6g}:", _block(each.output)]
    return "\n\n".join(blocks)


def _block(text: str) -> str:
    """A model may write control characters, which a terminal would obey."""
    shown = "".join(sign if sign.isprintable() or sign in "\n\t" else ascii(sign)[1:-1] for sign in text)
    return textwrap.indent(shown, "    ")
