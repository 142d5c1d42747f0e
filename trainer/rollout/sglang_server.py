"""The process that holds SGLang's ``Engine``: ``python -m trainer.rollout.sglang_server FOLDER FD...``.

It runs the methods that the engine's first rank asks for, and answers on every rank's descriptor. It leads a
process group, and kills all of it at the first error or when that rank ends.
"""

import inspect
import math
import os
import shutil
import signal
import sys
import threading
import traceback
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from trainer.errors import InputError, RunError
from trainer.rollout.sglang_folder import EngineFolder, FinishedRequest, StartedServer

#: Slurm sends these to every process of a job. The ranks then finish their step, and need the engine.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_WEIGHTS, _CACHE = "weights", "kv_cache"


class SglangServer:
    """The methods that a rank can ask for."""

    def __init__(self, folder: EngineFolder) -> None:
        self._folder = folder
        self._awake = {_WEIGHTS, _CACHE}

    def start(self, arguments: dict[str, Any]) -> StartedServer:
        from sglang.srt.entrypoints.engine import Engine
        from sglang.srt.server_args import ServerArgs

        class TokenEngine(Engine):  # type: ignore[misc]
            run_scheduler_process_func = staticmethod(partial(_run_scheduler, self._folder))

            @classmethod
            def _launch_detokenizer_subprocesses(cls, **_: Any) -> tuple[list[Any], list[str]]:
                return [], []  # without a tokenizer it would only take up memory

        if unknown := sorted(arguments.keys() - inspect.signature(ServerArgs).parameters.keys()):
            key = "actor_rollout_ref.rollout.engine_kwargs.sglang"
            raise InputError(f"SGLang has no argument {', '.join(unknown)} ({key}).")
        self._engine = TokenEngine(**{"model_path": str(self._folder.path)} | arguments)
        cache_tokens = self._engine.get_server_info()["max_total_num_tokens"]
        _take_signals()  # again, because SGLang sets its own handlers at its first request
        return StartedServer(os.getpid(), cache_tokens)

    def load(self) -> None:
        self._wake(_WEIGHTS)
        # Between these two calls, newer versions keep weights that they repack in their loadable form.
        repacks = hasattr(self._engine, "begin_weight_update")
        if repacks:
            self._engine.begin_weight_update()
        self._engine.collective_rpc("take_weights")
        if repacks:
            self._engine.end_weight_update()

    def generate(
        self, prompts: list[Any], parameters: list[dict[str, Any]], log_probs: bool, seed: int
    ) -> list[FinishedRequest]:
        self._wake(_CACHE)
        self._engine.collective_rpc("seed_sampler", seed=seed)
        outputs = self._engine.generate(
            input_ids=[prompt.tolist() for prompt in prompts],
            sampling_params=parameters,
            return_logprob=log_probs,
        )
        return [_finished(*pair, log_probs) for pair in zip(outputs, parameters, strict=True)]

    def sleep(self) -> None:
        """Releasing the cache also empties it. On a CPU that is all that happens."""
        if self._awake:  # SGLang would take no tags for all of them
            self._engine.collective_rpc("finish_step")
            self._engine.release_memory_occupation(tags=sorted(self._awake))
        self._awake.clear()

    def _wake(self, tag: str) -> None:
        if tag not in self._awake:
            with self._folder.waking():
                self._engine.resume_memory_occupation(tags=[tag])
            self._awake.add(tag)


def _finished(output: dict[str, Any], asked: dict[str, Any], log_probs: bool) -> FinishedRequest:
    tokens, facts = list(output["output_ids"]), output["meta_info"]
    if len(tokens) != asked["max_new_tokens"] and not (tokens and tokens[-1] in asked["stop_token_ids"]):
        raise RunError(f"a response ended early, after {len(tokens)} tokens: {facts['finish_reason']}")
    values = [entry[0] for entry in facts["output_token_logprobs"]] if log_probs else [math.nan] * len(tokens)
    return FinishedRequest(tokens, values, facts["num_retractions"])


def _run_scheduler(folder: EngineFolder, *arguments: Any, **options: Any) -> None:
    with folder.recording_failure():
        from trainer.rollout.sglang_scheduler import run_scheduler

        run_scheduler(folder, *arguments, **options)


def _end_all(*_: object) -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    raise AssertionError("unreachable")


def _take_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # the schedulers inherit this
    signal.signal(signal.SIGQUIT, _end_all)  # SGLang's word that a scheduler has failed


def _follow_rank(folder: EngineFolder) -> None:
    os.read(0, 1)
    shutil.rmtree(folder.path, ignore_errors=True)
    _end_all()


def main(path: str, *descriptors: str) -> None:
    folder, ranks = EngineFolder(Path(path)), [Connection(int(each)) for each in descriptors]
    _take_signals()
    follower = threading.Thread(target=_follow_rank, args=(folder,), daemon=True)
    follower.start()
    server = SglangServer(folder)
    try:
        with folder.recording_failure():
            while True:
                method, arguments = ranks[0].recv()
                answer = getattr(server, method)(*arguments)
                for rank in ranks:
                    rank.send(answer)
    except (EOFError, ConnectionError):  # the ranks have ended
        follower.join(timeout=5)
    except InputError:
        pass  # its message is all that the user needs
    except Exception:
        traceback.print_exc()
    _end_all()


if __name__ == "__main__":
    main(*sys.argv[1:])
