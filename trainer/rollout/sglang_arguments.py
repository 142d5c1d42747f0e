"""A job's settings in SGLang's words."""

import os
import sysconfig
from typing import Any

import torch

from trainer.config.keys import ROLLOUT
from trainer.config.roles import round_size
from trainer.config.schema import Config, Sampling
from trainer.config.secrets import engine_arguments
from trainer.errors import RunError
from trainer.parallel.world import World
from trainer.rollout.engine import GenerationRequest
from trainer.rollout.settings import is_greedy
from trainer.rollout.sglang_folder import EngineFolder
from trainer.telemetry.events import EVENTS_VARIABLE
from trainer.units import GIB

#: SGLang keeps up to this many tokens of its context back from a request.
_RESERVED_TOKENS = 8
#: The variables that describe this process as a rank of the trainer, and its allocator's settings. SGLang
#: can neither sleep with expandable segments, nor share them.
_NOT_INHERITED = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_", EVENTS_VARIABLE),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
)


def context_length(config: Config) -> int:
    return config.max_sequence_length + _RESERVED_TOKENS


def server_arguments(config: Config, world: World, dtype: torch.dtype, gpu_fraction: float) -> dict[str, Any]:
    """The arguments that SGLang is built with. The job's ``engine_kwargs`` win over ours.

    Every rank must call this together.
    """
    rollout = config.actor_rollout_ref.rollout
    arguments: dict[str, Any] = {
        "dtype": str(dtype).removeprefix("torch."),
        "device": world.device.type,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "sampling_defaults": "openai",  # the job's sampling settings, not the model's
        "random_seed": rollout.seed % 2**32,
        "log_level": "error",
        "nccl_port": 0,  # unused beside a file store, but SGLang would look for a free one on every interface
        "tp_size": rollout.tensor_model_parallel_size,
        "context_length": context_length(config),
        "max_running_requests": rollout.max_num_seqs,
        "chunked_prefill_size": rollout.max_num_batched_tokens,
        "max_prefill_tokens": rollout.max_num_batched_tokens,
        "disable_radix_cache": not rollout.enable_prefix_caching,
        "disable_cuda_graph": rollout.enforce_eager or world.device.type == "cpu",
        "disable_prefill_cuda_graph": True,  # prefill is bound by the GPU, and graphs stay there during sleep
        "disable_flashinfer_autotune": True,
        "sleep_on_idle": True,  # a scheduler would otherwise keep a core busy while the models train
    }
    arguments |= _on_gpu(config, world, gpu_fraction) if world.device.type == "cuda" else _on_cpu(config)
    return arguments | engine_arguments(config)


def static_fraction(utilization: float, gpu_bytes: float, free_bytes: float) -> float:
    """SGLang's ``mem_fraction_static``, a fraction of the free memory, for this fraction of the whole GPU."""
    wanted = utilization * gpu_bytes
    if wanted >= free_bytes:
        raise RunError(
            f"SGLang's fraction of the GPU is not free: {ROLLOUT}.gpu_memory_utilization={utilization:g} "
            f"asks for {wanted / GIB:.1f} GiB, and {free_bytes / GIB:.1f} GiB are free."
        )
    return wanted / free_bytes


def _on_gpu(config: Config, world: World, gpu_fraction: float) -> dict[str, Any]:
    rollout = config.actor_rollout_ref.rollout
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(world.device)
    # SGLang goes by the engine's GPU with the least free memory.
    group = world.neighbours(rollout.tensor_model_parallel_size)
    free = min(world.exchange(dict.fromkeys(group, free)).values())
    return {
        "mem_fraction_static": static_fraction(rollout.gpu_memory_utilization, gpu_fraction * total, free),
        "enable_memory_saver": True,
        "cuda_graph_max_bs_decode": rollout.max_num_seqs,
        # Their buffers would stay on the GPU while the engine sleeps.
        "disable_custom_all_reduce": True,
        "enforce_disable_flashinfer_allreduce_fusion": True,
    }


def _on_cpu(config: Config) -> dict[str, Any]:
    """On a CPU the cache holds what can be generated at once, and only torch's own kernels are used."""
    rollout = config.actor_rollout_ref.rollout
    sequences = min(rollout.max_num_seqs, max(config.data.train_batch_size, round_size(config)) * rollout.n)
    return {
        "attention_backend": "torch_native",
        "mem_fraction_static": 0.9,
        "max_total_tokens": sequences * context_length(config),
    }


def environment(folder: EngineFolder, device: torch.device, ranks: int) -> dict[str, str]:
    """The variables of SGLang's processes. An engine stays within a node, so they listen only on loopback."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    defaults = {"PYTHONWARNINGS": "ignore::UserWarning"}  # each process would list the kernels that it lacks
    if device.type == "cpu":  # SGLang would want a NUMA node for each scheduler
        cores = ",".join(map(str, os.sched_getaffinity(0)))
        defaults |= {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * ranks)}
    fixed = {
        # SGLang builds kernels with the ninja that it installs, also if the environment is not activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")]),
        "CUDA_VISIBLE_DEVICES": _gpus_from(device, ranks),  # so that no stray context lands on another GPU
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder.path}/store",  # not a TCP store
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # for the reserved tokens, which are never used
    }
    return defaults | inherited | fixed


def _gpus_from(device: torch.device, count: int) -> str:
    """This GPU and those that follow it, as ``CUDA_VISIBLE_DEVICES`` names them."""
    if device.type != "cuda":
        return ""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
    return ",".join(visible.split(",")[device.index : device.index + count])


def sampling_arguments(request: GenerationRequest, sampling: Sampling) -> dict[str, Any]:
    """Translate a request and the job's sampling settings for SGLang."""
    return {
        "temperature": 0.0 if is_greedy(sampling) else sampling.temperature,
        "top_k": sampling.top_k if sampling.top_k > 0 else -1,
        "top_p": sampling.top_p,
        "max_new_tokens": request.max_tokens,
        "stop_token_ids": sorted(request.stop_tokens),
    }
