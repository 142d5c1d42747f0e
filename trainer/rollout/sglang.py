"""SGLang in child processes, asleep while the models train.

The first rank of each engine starts a server process, which starts one scheduler for each of the engine's
GPUs. Every rank has a connection to the server and one to its own GPU's scheduler. No rank imports SGLang,
which patches torch and transformers, takes over signals, and kills its caller when a scheduler fails.
"""

import copy
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing import current_process
from multiprocessing.connection import Client, Connection, Listener, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.config.keys import ROLLOUT
from trainer.config.schema import Config, Rollout, Sampling
from trainer.errors import InputError, RunError
from trainer.models.source import ModelSource
from trainer.parallel.world import World
from trainer.rollout import sglang_server
from trainer.rollout.engine import Engine, GenerationRequest, Response
from trainer.rollout.sglang_arguments import context_length, environment, sampling_arguments, server_arguments
from trainer.rollout.sglang_folder import EngineFolder, SchedulerState
from trainer.rollout.sglang_weights import open_buffer, send_weights


class SglangEngine(Engine):
    """Runs SGLang beside this rank, and hands it the actor's weights in GPU memory."""

    def __init__(
        self, config: Config, source: ModelSource, world: World, dtype: torch.dtype, gpu_fraction: float
    ) -> None:
        self.ranks = config.actor_rollout_ref.rollout.tensor_model_parallel_size
        if self.ranks > 1 and world.emulated:
            raise InputError(f"--emulate needs {ROLLOUT}.tensor_model_parallel_size=1.")
        self._device, self._is_first = world.device, world.rank % self.ranks == 0
        self._heartbeat: Callable[[], None] = lambda: None
        self._buffer: Tensor | None = None
        arguments = server_arguments(config, world, dtype, gpu_fraction)
        self._folder = _shared_folder(world, self.ranks)
        with Listener(self._folder.address(world.rank % self.ranks), backlog=2) as listener:
            world.barrier()
            if self._is_first:
                _save_model_config(source, self._folder.path)
                self._process = _start_server(self._folder, world.device, self.ranks)
            self._server = listener.accept()
            with self._watching():
                started = self._call("start", arguments)
                self._scheduler = listener.accept()  # it has connected by the time that it is ready
                self._scheduler.send_bytes(current_process().authkey)
                self.processes = (self._scheduler.recv(), *[started.server_pid] * self._is_first)
        self.recorder.cache_tokens = started.cache_tokens
        if started.cache_tokens < context_length(config):  # SGLang would cut responses short
            raise RunError(
                f"SGLang's KV cache is too small for one sequence: it holds {started.cache_tokens} tokens, "
                f"of {context_length(config)}. Raise {ROLLOUT}.gpu_memory_utilization."
            )
        self.sleep()

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        torch.cuda.empty_cache()
        with self._watching():
            self._ask("load")
            if self._buffer is None:
                self._buffer = open_buffer(self._receive(self._scheduler), self._device)
        send_weights(weights, self._buffer, self._hand_over)
        with self._watching():
            self._receive(self._server)

    def generate(
        self,
        requests: Sequence[GenerationRequest],
        sampling: Sampling,
        settings: Rollout,
        heartbeat: Callable[[], None],
    ) -> list[Response]:
        torch.cuda.empty_cache()
        if not requests:
            return []
        prompts = [request.prompt for request in requests]
        parameters = [sampling_arguments(request, sampling) for request in requests]
        self._heartbeat = heartbeat
        with self._watching():
            outputs = self._call(
                "generate", prompts, parameters, settings.calculate_log_probs, requests[0].seed
            )
        self.recorder.note(0, 0, 0, preempted=sum(output.preemptions for output in outputs))
        return [
            Response(np.array(output.tokens, dtype=np.int64), np.array(output.log_probs, dtype=np.float32))
            for output in outputs
        ]

    def sleep(self) -> None:
        with self._watching():
            self._call("sleep")

    def _ask(self, method: str, *arguments: Any) -> None:
        if self._is_first:
            self._server.send((method, arguments))

    def _call(self, method: str, *arguments: Any) -> Any:
        """Run a method of the server, which answers to all of the engine's ranks."""
        self._ask(method, *arguments)
        return self._receive(self._server)

    def _hand_over(self, message: object) -> None:
        with self._watching():
            self._scheduler.send(message)
            self._receive(self._scheduler)

    def _receive(self, connection: Connection) -> Any:
        """The next answer on a connection. Meanwhile the scheduler's states are recorded."""
        scheduler = getattr(self, "_scheduler", connection)
        while True:
            message = (scheduler if scheduler in wait({scheduler, connection}) else connection).recv()
            if not isinstance(message, SchedulerState):
                return message
            self.recorder.note(*message)
            self._heartbeat()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Turn the end of one of SGLang's processes into the error that caused it."""
        try:
            yield
        except (EOFError, ConnectionError):
            raise self._folder.failure() from None


def _shared_folder(world: World, ranks: int) -> EngineFolder:
    """A new folder for each engine, which all of its ranks learn of."""
    group = world.neighbours(ranks)
    made = dict.fromkeys(group, tempfile.mkdtemp(prefix="sglang-")) if world.rank == group[0] else {}
    return EngineFolder(Path(world.exchange(made)[group[0]]))


def _save_model_config(source: ModelSource, folder: Path) -> None:
    config = copy.deepcopy(source.config)
    config.eos_token_id = None  # SGLang would stop there, whatever a request's own stop tokens are
    config.save_pretrained(folder)


def _start_server(folder: EngineFolder, device: torch.device, ranks: int) -> "subprocess.Popen[bytes]":
    """Start the server with its connections open, so that the ranks notice even its earliest failure."""
    connections = [Client(folder.address(rank)) for rank in range(ranks)]
    descriptors = [connection.fileno() for connection in connections]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", sglang_server.__name__, folder.path, *map(str, descriptors)],
        env=environment(folder, device, ranks) | {"PYTHONPATH": os.pathsep.join(sys.path)},
        pass_fds=descriptors,
        stdin=subprocess.PIPE,  # its end tells the server that this rank has ended
        stdout=sys.__stderr__,
        process_group=0,
    )
    for connection in connections:
        connection.close()
    return process
