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
    #: The keys that it obeys beside the sampling settings.
    keys: tuple[str, ...] = ()
    #: Of those, the ones whose change takes a new engine in the same process, and a new process.
    rebuild_keys: tuple[str, ...] = ()
    restart_keys: tuple[str, ...] = ()
    uses_triton: bool = False
    #: Whether an emulated rank can run its slice of a tensor-parallel engine alone.
    emulates_slice: bool = False
    #: Whether one engine's GPUs may be on several nodes.
    spans_nodes: bool = True
    #: Whether it can give the log-probs after the cut by ``top_k`` and ``top_p``.
    cuts_log_probs: bool = True

    #: Whether its memory is claimed at start. On a GPU, ``gpu_memory_utilization`` says how much.
    preallocates: bool = False
    #: In bytes: the host memory that it adds to a rank, and what its buffers and graphs keep during sleep.
    host_bytes: float = 0.0
    buffer_bytes: float = 0.0
    graph_bytes: float = 0.0
    #: In bytes: what its graphs also keep for each logit of their largest batch, if they include the head.
    graph_logit_bytes: int = 0
    #: Whether it measures its working memory and its graphs at start, and takes them out of its fraction.
    profiles_memory: bool = False
    #: In bytes: what its sampler keeps beside the weights for each logit, and what it makes of one in a step.
    kept_logit_bytes: int = 0
    sampled_logit_bytes: int = 0
    #: How many whole tensors it holds beside its weights while it takes them.
    copies_of_a_tensor: int = 0
    #: Those of its ``engine_kwargs`` that fix the size of its cache in bytes, or cap it in tokens.
    cache_bytes_argument: str | None = None
    cache_tokens_argument: str | None = None

    #: The engine that an export to verl names in its place, if verl lacks it.
    verl_substitute: str | None = None
    #: Those of its keys that verl does not pass on to it.
    ignored_in_verl: tuple[str, ...] = ()
    #: Whether verl gives it ``gpu_memory_utilization`` of the free memory, and not of the whole GPU.
    verl_counts_free_memory: bool = False
    #: The sampling switches that verl does not pass on to it, so that a job with one cannot be exported.
    lacking_in_verl: tuple[str, ...] = ()
    #: The largest LoRA rank that it can serve in verl as an adapter, and still sleep without its weights.
    verl_adapter_rank: int = 0
    #: Whether in verl it refuses to start unless its cache holds ``max_model_len`` tokens.
    verl_needs_model_length: bool = False

    #: Lower-case parts of its errors when its fraction of the GPU is too small, and when that is not free.
    too_small_messages: tuple[str, ...] = ()
    not_free_messages: tuple[str, ...] = ()


#: What vLLM and SGLang size their weights, their cache, their buffers and their CUDA graphs by, once.
_SIZING_KEYS = (
    "gpu_memory_utilization",
    "max_num_batched_tokens",
    "max_num_seqs",
    "enforce_eager",
    "enable_prefix_caching",
    "tensor_model_parallel_size",
)

#: By the value of ``actor_rollout_ref.rollout.name``.
ENGINES = {
    "vllm": EngineSpec(
        "vLLM",
        "trainer.rollout.vllm:VllmEngine",
        package="vllm",
        keys=(*_SIZING_KEYS, "engine_kwargs.vllm", "decode_burst", "calculate_log_probs"),
        rebuild_keys=_SIZING_KEYS,
        restart_keys=("engine_kwargs.vllm",),
        uses_triton=True,
        emulates_slice=True,
        preallocates=True,
        host_bytes=2.0 * GIB,
        buffer_bytes=0.15 * GIB,
        graph_bytes=0.3 * GIB,
        profiles_memory=True,
        kept_logit_bytes=4,  # a table that counts each sequence's tokens
        cache_bytes_argument="kv_cache_memory_bytes",
        verl_adapter_rank=512,
        verl_needs_model_length=True,
        too_small_messages=(
            "no available memory for the cache blocks",
            "larger than the available kv cache memory",
        ),
        not_free_messages=("less than desired gpu memory utilization",),
    ),
    "sglang": EngineSpec(
        "SGLang",
        "trainer.rollout.sglang:SglangEngine",
        package="sglang",
        keys=(*_SIZING_KEYS, "engine_kwargs.sglang", "calculate_log_probs"),
        restart_keys=(*_SIZING_KEYS, "engine_kwargs.sglang"),
        uses_triton=True,
        spans_nodes=False,
        cuts_log_probs=False,
        preallocates=True,
        host_bytes=4.0 * GIB,  # a server and a scheduler, which are each about as large as a rank
        buffer_bytes=1.5 * GIB,  # the scheduler's own CUDA context and workspaces, and the weights' buffer
        graph_bytes=0.5 * GIB,
        graph_logit_bytes=6,  # the head's output in bf16, and the buffer in fp32 that it is copied to
        sampled_logit_bytes=12,  # in fp32: the logit, its probability's logarithm, and the sampler's noise
        copies_of_a_tensor=2,
        cache_tokens_argument="max_total_tokens",
        ignored_in_verl=("max_num_batched_tokens", "enable_prefix_caching"),
        lacking_in_verl=("ignore_eos",),
        verl_counts_free_memory=True,
        too_small_messages=(
            "leave no gpu memory for the kv cache",
            "please try to increase --mem-fraction-static",
            "kv cache is too small for one sequence",
        ),
        not_free_messages=("fraction of the gpu is not free",),
    ),
    "hf": EngineSpec(
        "transformers",
        "trainer.rollout.hf:TransformersEngine",
        keys=("max_num_seqs", "max_num_batched_tokens"),
        verl_substitute="vllm",
    ),
}

#: The engines that take further arguments, each under ``engine_kwargs.NAME``.
ENGINES_WITH_ARGUMENTS = tuple(name for name, spec in ENGINES.items() if f"engine_kwargs.{name}" in spec.keys)

DEFAULT_ENGINE = "vllm"
#: The engine of a job that names none, on a CPU or where the default one is not installed.
FALLBACK_ENGINE = "hf"
