"""The interface of a rollout engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.batching.batch import Ints
from trainer.config.schema import Config, Rollout, Sampling
from trainer.models.source import ModelSource
from trainer.parallel.world import World
from trainer.telemetry.activity import ActivityRecorder


@dataclass(frozen=True)
class GenerationRequest:
    """One response to generate."""

    prompt: Ints
    max_tokens: int
    stop_tokens: frozenset[int]  # none: exactly ``max_tokens`` come back
    seed: int  # differs for every step and request


@dataclass(frozen=True)
class Response:
    """The tokens that an engine generated for one request."""

    tokens: Ints  # with the stop token, if one ended it
    log_probs: NDArray[np.float32]  # NaN where the engine was not asked for them


class Engine(ABC):
    """Generates responses with the actor's weights, on the same devices as the trainer.

    An engine starts asleep. Each step calls ``load``, then ``generate`` any number of times, then ``sleep``.
    Every rank makes these calls, and ``tests/trainer/rollout/test_contract.py`` checks what they must do.
    """

    #: How many neighbouring ranks form one engine. They are given the same requests.
    ranks = 1
    #: The ids of the engine's own processes whose host memory counts as this rank's.
    processes: tuple[int, ...] = ()

    @abstractmethod
    def __init__(
        self, config: Config, source: ModelSource, world: World, dtype: torch.dtype, gpu_fraction: float
    ) -> None:
        """``gpu_fraction`` is the size of the GPU that the job is meant for, over that of the real one."""

    @staticmethod  # noqa: B027
    def preload() -> None:
        """Import what starting the engine would, without touching the GPU."""

    @cached_property
    def recorder(self) -> ActivityRecorder:
        """Where ``generate`` notes each of its steps."""
        return ActivityRecorder()

    @abstractmethod
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up, and take every weight under its transformers name."""

    @abstractmethod
    def generate(
        self,
        requests: Sequence[GenerationRequest],
        sampling: Sampling,
        settings: Rollout,
        heartbeat: Callable[[], None],
    ) -> list[Response]:
        """Return one response to each request, in order."""

    @abstractmethod
    def sleep(self) -> None:
        """Give the memory back. The weights are lost."""

    def close(self) -> None:
        """While asleep, make way for another engine. Only one with ``rebuild_keys`` is asked to."""
        raise NotImplementedError
