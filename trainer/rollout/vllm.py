"""vLLM inside the training process, asleep while the models train."""

import copy
import dataclasses
import gc
import importlib
import operator
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import vllm
from numpy.typing import NDArray
from torch import Tensor, nn
from vllm import LLM, EngineArgs, SamplingParams
from vllm.model_executor.models import registry
from vllm.sampling_params import RequestOutputKind

from trainer.config.roles import wants_cut_log_probs
from trainer.config.schema import Config, Rollout, Sampling
from trainer.config.secrets import engine_arguments
from trainer.errors import InputError, RunError
from trainer.models.source import ModelSource
from trainer.parallel.world import World
from trainer.rollout.engine import Engine, GenerationRequest, Response
from trainer.rollout.settings import is_greedy, temperature_of
from trainer.rollout.vllm_activity import EngineCollectives, cache_tokens, watching
from trainer.rollout.vllm_decoding import burst_arguments, graph_sizes
from trainer.rollout.vllm_emulation import mirrored_peers
from trainer.rollout.vllm_shutdown import drop_other_groups, shut_down

#: Features that some versions of vLLM have and switch on.
_SWITCHED_OFF = {
    "enable_extensible_kv_cache",  # it would cap torch's allocator for the trainer too
    "enable_flashinfer_autotune",  # it tunes quantised and expert kernels, with collectives over all ranks
}


class VllmEngine(Engine):
    """Runs vLLM in this process, and hands it the actor's weights in GPU memory."""

    def __init__(
        self, config: Config, source: ModelSource, world: World, dtype: torch.dtype, gpu_fraction: float
    ) -> None:
        self.ranks = config.actor_rollout_ref.rollout.tensor_model_parallel_size
        self._on_gpu = world.device.type == "cuda"  # the CPU build cannot sleep
        # vLLM may repack weights, or derive others from them, as for experts and latent attention.
        self._repacks = not (self._on_gpu and source.shape.fast)
        self._requests = 0
        arguments = _arguments(config, world, dtype, gpu_fraction)
        steps = 1 if source.shape.lacks("decode_burst") else config.actor_rollout_ref.rollout.decode_burst
        bursts = burst_arguments(steps, vllm.__version__, arguments, source.config)
        self._in_bursts = bool(bursts)
        drop_other_groups(self.ranks)
        with tempfile.TemporaryDirectory() as folder, mirrored_peers() if world.emulated else nullcontext():
            copy.deepcopy(source.config).save_pretrained(folder)
            # On a new machine, vLLM would import itself again in a child, only to inspect the model's class.
            with patch.object(registry, "_run_in_subprocess", operator.call, create=True):
                self.llm = LLM(folder, **arguments, **bursts)
        self._scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        self._collectives = EngineCollectives(world, source.shape, dtype)
        self.recorder.cache_tokens = cache_tokens(self._scheduler)
        self.llm.apply_model(_require_all_weights)
        # Every sleep runs the garbage collector, which need not walk the libraries' objects each time.
        gc.collect()
        gc.freeze()
        self.sleep()

    @staticmethod
    def preload() -> None:
        """Import what starting an engine would, without touching the GPU."""
        for module in ("v1.worker.gpu_worker", "v1.worker.gpu_model_runner", "model_executor.models.qwen2"):
            with suppress(ImportError):
                importlib.import_module(f"vllm.{module}")

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        if self._on_gpu:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
        if self._repacks:
            self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
            if not self._on_gpu:
                self.llm.apply_model(_pack_experts)
        else:
            self.llm.apply_model(lambda model: model.load_weights(weights))

    def generate(
        self,
        requests: Sequence[GenerationRequest],
        sampling: Sampling,
        settings: Rollout,
        heartbeat: Callable[[], None],
    ) -> list[Response]:
        engine = self.llm.llm_engine
        if self._on_gpu and engine.is_sleeping():
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["kv_cache"])
        if requests and not self._on_gpu:
            # The CPU build crashes on a seeded request whose prompt is prefilled in chunks. So its requests
            # draw from the global generator, which gets a new seed for every batch of every engine.
            torch.manual_seed(requests[0].seed)
        names = [str(self._requests + index) for index in range(len(requests))]
        self._requests += len(requests)
        inner_names = []  # vLLM adds a suffix of its own
        for name, request in zip(names, requests, strict=True):
            prompt = {"type": "token", "prompt_token_ids": request.prompt.tolist()}
            parameters = sampling_parameters(request, sampling, settings.calculate_log_probs, self._on_gpu)
            inner_names.append(engine.add_request(name, prompt, parameters))
        outputs = self._finish(settings, heartbeat)
        kept = self.llm.collective_rpc("take_log_probs")[0] if self._in_bursts else {}
        return [
            _response(outputs[name], kept.get(inner)) for name, inner in zip(names, inner_names, strict=True)
        ]

    def sleep(self) -> None:
        if self._on_gpu:
            self.llm.sleep(level=2)
        else:
            self.llm.reset_prefix_cache()

    def close(self) -> None:
        shut_down(self.llm)
        gc.unfreeze()  # or this engine could never be collected

    def _finish(self, settings: Rollout, heartbeat: Callable[[], None]) -> dict[str, Any]:
        """Step until every request has ended, and return their outputs by name."""
        engine = self.llm.llm_engine
        outputs: dict[str, Any] = {}
        if self._in_bursts:
            self._scheduler.set_burst(settings.decode_burst)
        with watching(self._scheduler, self.recorder) as steps:
            while engine.has_unfinished_requests():
                outputs |= {out.request_id: out.outputs[0] for out in engine.step() if out.finished}
                heartbeat()
        self._collectives.log(steps)
        return outputs


def _arguments(config: Config, world: World, dtype: torch.dtype, gpu_fraction: float) -> dict[str, Any]:
    """The arguments that vLLM is built with. The job's ``engine_kwargs`` win over ours."""
    rollout, on_gpu = config.actor_rollout_ref.rollout, world.device.type == "cuda"
    processed = temperature_of(rollout) != 1 or wants_cut_log_probs(config)
    arguments: dict[str, Any] = {
        "dtype": dtype,
        "load_format": "dummy",
        "use_tqdm_on_load": False,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # the job's sampling settings, not the model's
        "seed": rollout.seed,
        "distributed_executor_backend": "uni" if world.emulated else "external_launcher",
        "tensor_parallel_size": rollout.tensor_model_parallel_size,
        "disable_custom_all_reduce": True,  # it cannot share expandable segments
        "enable_sleep_mode": on_gpu,
        "gpu_memory_utilization": rollout.gpu_memory_utilization * gpu_fraction,
        "max_model_len": config.max_sequence_length,
        "max_num_seqs": rollout.max_num_seqs,
        "max_num_batched_tokens": max(rollout.max_num_batched_tokens, rollout.max_num_seqs),
        "enable_chunked_prefill": True,
        "enable_prefix_caching": rollout.enable_prefix_caching,
        "logprobs_mode": "processed_logprobs" if processed else "raw_logprobs",
        "enforce_eager": rollout.enforce_eager or not on_gpu,
    }
    if not arguments["enforce_eager"]:
        # CUDA graphs without torch.compile: as fast, and ready in a third of the time.
        arguments["compilation_config"] = {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": graph_sizes(rollout.max_num_seqs),
        }
    known = {field.name for field in dataclasses.fields(EngineArgs)}
    arguments |= dict.fromkeys(known & _SWITCHED_OFF, False)
    extra = engine_arguments(config)
    if unknown := sorted(extra.keys() - known):
        raise InputError(
            f"vLLM has no argument {', '.join(unknown)} (actor_rollout_ref.rollout.engine_kwargs.vllm)."
        )
    return arguments | copy.deepcopy(extra)


def _require_all_weights(model: Any) -> None:
    """Make each later load raise if it skips a weight, since sleep has discarded the old value."""
    load_weights = model.load_weights

    def load_all(weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        wanted = [name for name, _ in model.named_parameters()]
        loaded = load_weights(weights)
        if missed := [name for name in wanted if name not in (loaded or ())]:
            raise RunError(f"vLLM took no value for {', '.join(missed[:5])}.")
        return loaded

    model.load_weights = load_all


def _pack_experts(model: nn.Module) -> None:
    """The CPU build packs its experts' weights for its kernel at the first load, and not at later ones."""
    for module in model.modules():
        if kernel := getattr(getattr(module, "quant_method", None), "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(module)


def sampling_parameters(
    request: GenerationRequest, sampling: Sampling, log_probs: bool, seeded: bool = True
) -> SamplingParams:
    """Translate a request and the job's sampling settings for vLLM."""
    return SamplingParams(
        temperature=0.0 if is_greedy(sampling) else sampling.temperature,
        top_k=max(0, sampling.top_k),
        top_p=sampling.top_p,
        seed=request.seed if seeded else None,
        max_tokens=request.max_tokens,
        ignore_eos=True,
        stop_token_ids=sorted(request.stop_tokens),
        logprobs=0 if log_probs else None,
        flat_logprobs=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _response(output: Any, kept_log_probs: NDArray[np.float32] | None) -> Response:
    """A finished request, with the log-probs that the burst worker kept for it, or else with vLLM's own."""
    tokens = np.array(output.token_ids, dtype=np.int64)
    if kept_log_probs is not None:
        return Response(tokens, kept_log_probs[: len(tokens)])
    if output.logprobs is None:
        return Response(tokens, np.full(len(tokens), np.nan, dtype=np.float32))
    return Response(
        tokens, np.array(output.logprobs.logprobs, dtype=np.float32)[output.logprobs.start_indices]
    )
