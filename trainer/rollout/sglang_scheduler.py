"""SGLang's scheduler, with a connection to the rank on the same GPU. No other process imports this."""

import os
import time
import traceback
from functools import partial
from multiprocessing import current_process
from multiprocessing.connection import Client
from typing import Any

import torch
from sglang.srt.managers import scheduler as schedulers

from trainer.rollout.sglang_folder import EngineFolder, SchedulerState
from trainer.rollout.sglang_weights import BUFFER_BYTES, load_all, receive_weights, share_buffer

_REPORT_SECONDS = 0.02


class ConnectedScheduler(schedulers.Scheduler):  # type: ignore[misc]
    """Takes weights from its rank, and tells it of its progress and of its errors."""

    def __init__(self, folder: EngineFolder, index: int, *arguments: Any, **options: Any) -> None:
        self._folder, self._reported_at = folder, 0.0
        self._weights_buffer: torch.Tensor | None = None
        with folder.recording_failure():
            super().__init__(*arguments, **options)
            self._trainer = Client(folder.address(index))
            self._trainer.send(os.getpid())

    def run_event_loop(self) -> None:
        with self._folder.recording_failure():
            super().run_event_loop()

    def run_batch(self, batch: Any, *arguments: Any, **options: Any) -> Any:
        if (now := time.monotonic()) - self._reported_at > _REPORT_SECONDS:
            self._reported_at = now
            running = {id(request) for request in (*self.running_batch.reqs, *batch.reqs)}
            cached, _ = self.pool_stats_observer.get_pool_stats().get_kv_token_stats()
            self._trainer.send(SchedulerState(len(running), len(self.waiting_queue), cached))
        return super().run_batch(batch, *arguments, **options)

    def seed_sampler(self, seed: int) -> None:
        """SGLang ignores a request's own seed outside its slow, deterministic mode."""
        torch.manual_seed(seed)

    def finish_step(self) -> None:
        """Do nothing, so that the caller's next request arrives in a later turn of the event loop.

        The loop runs a step ahead. It is still busy for one turn after its last response, and SGLang fails
        if it is asked to sleep then.
        """

    def take_weights(self) -> None:
        try:
            self._take_weights()
        except Exception:  # SGLang would carry on, and leave the rank waiting with the next weights
            traceback.print_exc()
            os._exit(1)

    def _take_weights(self) -> None:
        with self._folder.recording_failure():
            model = self.tp_worker.model_runner.model
            if self._weights_buffer is None:
                # torch shares host memory only between processes that have the same key.
                current_process().authkey = self._trainer.recv_bytes()
                device = next(model.parameters()).device
                self._weights_buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)
                self._trainer.send(share_buffer(self._weights_buffer))
            load_all(model, receive_weights(self._trainer, self._weights_buffer))
        torch.cuda.empty_cache()


def run_scheduler(
    folder: EngineFolder, server_args: Any, ports: Any, gpu: int, index: int, *others: Any, **options: Any
) -> None:
    """Stand in for SGLang's ``run_scheduler_process``. ``index`` is the scheduler's tensor-parallel rank."""
    schedulers.Scheduler = partial(ConnectedScheduler, folder, index)
    schedulers.run_scheduler_process(server_args, ports, gpu, index, *others, **options)
