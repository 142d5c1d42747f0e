"""Sends each step's metrics to every place that the job asks for."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

from trainer.config.schema import Config
from trainer.config.secrets import masked
from trainer.errors import InputError
from trainer.telemetry.alerts import ConsoleAlerts
from trainer.telemetry.generations import Generation, check_folders
from trainer.telemetry.metrics_file import MetricsFile
from trainer.telemetry.trackers import Console, TensorBoard, Wandb

logger = logging.getLogger(__name__)


class Sink(Protocol):
    """Somewhere that a step's metrics go."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class GenerationSink(Protocol):
    """A sink that can also show responses."""

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None: ...


_TRACKERS: dict[str, Callable[[Config, int], Sink]] = {
    "console": Console,
    "wandb": Wandb,
    "tensorboard": TensorBoard,
}


class Loggers:
    """Sends metrics to all of a run's sinks.

    Only ``metrics.jsonl`` can stop a run. A dashboard that fails is dropped, with a warning.
    """

    def __init__(self, file: MetricsFile) -> None:
        self._file = file
        self._sinks: list[Sink] = []

    def add(self, sink: Sink) -> None:
        self._sinks.append(sink)

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        self._file.log(step, metrics)
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        for sink in list(self._sinks):
            with self._dropped_on_failure(sink):
                sink.log(step, numbers)

    def log_generations(self, step: int, generations: Sequence[Generation]) -> None:
        """Show some of a validation's responses."""
        for sink in list(self._sinks):
            with self._dropped_on_failure(sink):
                if isinstance(sink, GenerationSink):
                    sink.log_generations(step, generations)

    def withdraw(self, step: int) -> None:
        """Remove the last step's row from ``metrics.jsonl``, to log it again in full."""
        self._file.withdraw(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for sink in list(self._sinks):
            self._close(sink)
        self._file.close()

    @contextmanager
    def _dropped_on_failure(self, sink: Sink) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the libraries' errors share no base class
            logger.warning("%s failed and gets no more metrics: %s", type(sink).__name__, error)
            self._close(sink)

    def _close(self, sink: Sink) -> None:
        self._sinks.remove(sink)
        try:
            sink.close()
        except Exception as error:
            logger.warning("%s did not close: %s", type(sink).__name__, error)


def check_loggers(config: Config) -> None:
    """Refuse a logger whose library is missing, or a folder for responses that cannot be written."""
    if os.environ.get("RANK", "0") == "0":  # other nodes need not have the folders
        check_folders(config.trainer)
    missing = [
        name for name in ("wandb", "tensorboard") if name in config.trainer.logger and not find_spec(name)
    ]
    if missing:
        raise InputError(
            f"trainer.logger asks for {' and '.join(missing)}, which this environment lacks. "
            f"Run `pip install {' '.join(missing)}`, or set trainer.logger=console."
        )


def open_loggers(config: Config, resume_step: int) -> Loggers:
    """Open the job's loggers, on rank 0. ``resume_step`` is the last step kept: 0 for a new run."""
    check_loggers(config)
    settings = config.trainer
    loggers = Loggers(MetricsFile(Path(settings.default_local_dir).expanduser(), resume_step))
    try:
        if settings.prometheus.enable:
            from trainer.telemetry.prometheus import PrometheusEndpoint

            loggers.add(PrometheusEndpoint(settings))
        for name in dict.fromkeys(settings.logger):
            loggers.add(_TRACKERS[name](masked(config), resume_step))
        loggers.add(ConsoleAlerts(settings.alerts))
    except BaseException:
        loggers.__exit__()
        raise
    return loggers
