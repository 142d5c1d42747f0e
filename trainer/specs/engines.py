"""The registry of rollout engines: each one's keys, its memory, and its words for running out of it."""

from dataclasses import dataclass

from trainer.units import GIB


@dataclass(frozen=True)
class EngineSpec:
    """What the rest of the program may know of an engine. Keys are under ``actor_rollout_ref.rollout``."""

    title: str
    #: The class that implements ``trainer.rollout.engine.Engine``, as ``module:name``.
    adapter: str
    #: The package that it imports, which is also the name of our extra. None if it is always installed.
    package: str | None = None
    #: The keys that it obeys beside the sampling settings, and those that only a new process can change.
    keys: tuple[str, ...] = ()
    restart_keys: tuple[str, ...] = ()
    uses_triton: bool = False

    #: Whether its memory is claimed at start. On a GPU, ``gpu_memory_utilization`` says how much.
    preallocates: bool = False
    #: In bytes: what it adds to a rank's process, and what its buffers and CUDA graphs keep during sleep.
    host_bytes: float = 0.0
    buffer_bytes: float = 0.0
    graph_bytes: float = 0.0

    #: Lower-case parts of its errors when its fraction of the GPU is too small, and when that is not free.
    too_small_messages: tuple[str, ...] = ()
    not_free_messages: tuple[str, ...] = ()


_VLLM_RESTART_KEYS = (
    "gpu_memory_utilization",
    "max_num_batched_tokens",
    "max_num_seqs",
    "decode_burst",
    "enforce_eager",
    "enable_prefix_caching",
    "tensor_model_parallel_size",
    "engine_kwargs.vllm",
)

#: By the value of ``actor_rollout_ref.rollout.name``.
ENGINES = {
    "vllm": EngineSpec(
        "vLLM",
        "trainer.rollout.vllm:VllmEngine",
        package="vllm",
        keys=(*_VLLM_RESTART_KEYS, "calculate_log_probs"),
        restart_keys=_VLLM_RESTART_KEYS,  # a destroyed engine does not give its weights back
        uses_triton=True,
        preallocates=True,
        host_bytes=2.0 * GIB,
        buffer_bytes=0.15 * GIB,
        graph_bytes=0.3 * GIB,
        too_small_messages=(
            "no available memory for the cache blocks",
            "larger than the available kv cache memory",
        ),
        not_free_messages=("less than desired gpu memory utilization",),
    ),
    "hf": EngineSpec(
        "transformers",
        "trainer.rollout.hf:TransformersEngine",
        keys=("max_num_seqs", "max_num_batched_tokens"),
    ),
}

DEFAULT_ENGINE = "vllm"
#: The engine of a job that names none, on a CPU or where the default one is not installed.
FALLBACK_ENGINE = "hf"
