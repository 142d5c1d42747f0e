"""The config keys, each with its type, default, bounds and description. See also ``algorithm.py``."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
)

from trainer.config.algorithm import ActorLoss, Algorithm
from trainer.config.reward_managers import ManagerSettings, RewardManager
from trainer.config.section import Fraction, Section, Seed, Text, setting
from trainer.specs.engines import DEFAULT_ENGINE, ENGINES, ENGINES_WITH_ARGUMENTS

FORMAT_VERSION = 1
ALL_LINEAR = "all-linear"

if TYPE_CHECKING:
    EngineName = str
else:  # a type checker cannot follow a Literal that is built from a registry
    EngineName = Literal[tuple(ENGINES)]


def _not_zero(size: int) -> int:
    if size == 0:
        raise ValueError("it should be -1, or at least 1")
    return size


Beta = Annotated[float, Field(ge=0, lt=1)]
GroupSize = Annotated[int, Field(ge=-1), AfterValidator(_not_zero)]
LossAggMode = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]


class Data(Section):
    """The prompts, their limits and their order."""

    train_files: tuple[Text, ...] = setting(
        (), "Parquet, JSON or JSON Lines files, folders or globs. Leave empty for the built-in task."
    )
    val_files: tuple[Text, ...] = setting((), "Files, folders or globs to validate on.")
    train_max_samples: int = setting(-1, "Train on this many rows at most; -1 for all.", ge=-1)
    val_max_samples: int = setting(-1, "Validate on this many rows at most; -1 for all.", ge=-1)
    prompt_key: Text = setting("prompt", "The column that holds the prompt.")
    reward_fn_key: Text = setting("data_source", "The column that names a row's data source.")
    max_prompt_length: PositiveInt = setting(512, "The most tokens in a prompt, including its chat template.")
    max_response_length: PositiveInt = setting(512, "The most tokens in a response.")
    train_batch_size: PositiveInt = setting(1024, "Prompts per step, over all GPUs.")
    gen_batch_size: PositiveInt | None = setting(
        None, "Prompts per round of generation under algorithm.filter_groups; null uses train_batch_size."
    )
    shuffle: bool = setting(True, "Shuffle the prompts in each epoch.")
    seed: Seed | None = setting(None, "The seed of the data order; null uses trainer.seed.")
    filter_overlong_prompts: bool = setting(False, "Drop prompts that are longer than max_prompt_length.")
    truncation: Literal["error", "left", "right", "middle"] = setting(
        "error", "Which part of an overlong prompt to cut off; error refuses the job."
    )
    apply_chat_template_kwargs: dict[str, Any] = setting({}, "Arguments for the tokenizer's chat template.")


class Model(Section):
    """Where a model comes from, and how it computes."""

    path: Text = setting("HuggingFaceTB/SmolLM2-135M-Instruct", "A preset, hub id or folder.")
    tokenizer_path: Text | None = setting(None, "Where the tokenizer is, if not with the model.")
    trust_remote_code: bool = setting(False, "Allow code that comes with the model to run.")
    custom_chat_template: Text | None = setting(None, "A Jinja template to replace the tokenizer's own.")
    override_config: dict[str, Any] = setting({}, "Fields that replace those of the model's config.json.")
    use_remove_padding: bool = setting(True, "Pack sequences without padding.")
    enable_gradient_checkpointing: bool = setting(True, "Recompute activations in the backward pass.")
    gradient_checkpointing_share: Fraction = setting(
        1.0, "The fraction of layers that are recomputed whole. The rest recompute only norms and SwiGLU."
    )
    enable_activation_offload: bool = setting(False, "Offload saved activations to the host.")
    use_liger: bool = setting(True, "Use Liger's norm, rotary and SwiGLU kernels where they are available.")
    use_fused_kernels: bool = setting(True, "Use fused kernels in the head where the GPU supports them.")
    share_prompts: bool = setting(True, "Compute a prompt once for its responses in a micro-batch.")
    lora_rank: int = setting(0, "The rank of a new LoRA adapter; 0 trains all weights.", ge=0, le=4096)
    lora_alpha: PositiveInt = setting(16, "A new adapter's output is scaled by lora_alpha ÷ lora_rank.")
    target_modules: Text | tuple[Text, ...] | None = setting(
        ALL_LINEAR, "The modules of a new adapter: all-linear, a list of names, or a regular expression."
    )
    exclude_modules: Text | tuple[Text, ...] | None = setting(
        None, "The modules that a new adapter leaves out: a list of names, or a regular expression."
    )
    lora_adapter_path: Text | None = setting(
        None, "The folder of a peft adapter to go on training, which brings its own rank, alpha and modules."
    )

    @property
    def uses_lora(self) -> bool:
        return self.lora_rank > 0 or self.lora_adapter_path is not None


class Optim(Section):
    """AdamW and its learning-rate schedule."""

    lr: NonNegativeFloat = setting(1e-6, "AdamW's learning rate.")
    betas: tuple[Beta, Beta] = setting((0.9, 0.999), "AdamW's two decay rates.")
    weight_decay: NonNegativeFloat = setting(0.01, "AdamW's weight decay.")
    clip_grad: PositiveFloat = setting(1.0, "The norm to which gradients are clipped.")
    lr_warmup_steps: int = setting(-1, "Warm-up steps; 0 or -1 uses lr_warmup_steps_ratio.", ge=-1)
    lr_warmup_steps_ratio: Fraction = setting(0.0, "Warm-up as a fraction of all steps.")
    lr_scheduler_type: Literal["constant", "cosine"] = setting("constant", "The schedule after warm-up.")
    min_lr_ratio: Fraction = setting(0.0, "The cosine schedule's minimum, as a fraction of lr.")
    num_cycles: NonNegativeFloat = setting(0.5, "The number of periods in the cosine schedule.")
    zero_indexed_step: bool = setting(True, "Count the cosine schedule's steps from 0.")


class CriticOptim(Optim):
    """The critic's optimizer, whose default learning rate is higher."""

    lr: NonNegativeFloat = setting(1e-5, "AdamW's learning rate.")


class Fsdp(Section):
    """How one model is sharded and offloaded."""

    param_offload: bool = setting(False, "Offload the weights to the host between phases.")
    optimizer_offload: bool = setting(False, "Offload the optimizer state to the host between phases.")
    offload_policy: bool = setting(
        False, "Keep the weights and the optimizer state on the host, and run the optimizer there."
    )
    accumulate_on_host: bool = setting(
        False, "Under offload_policy, also add up the micro-batches' gradients on the host, which is slow."
    )
    reshard_after_forward: bool = setting(True, "Free gathered weights after the forward pass.")
    fsdp_size: GroupSize = setting(-1, "How many ranks one copy of the model is sharded over; -1 for all.")
    forward_prefetch: bool = setting(False, "Gather the next layer during the forward pass.")
    backward_prefetch: bool = setting(True, "Gather the next layer during the backward pass.")
    use_no_sync_for_gradient_accumulation: bool = setting(
        False, "Reduce gradients only once per mini-batch, which takes more memory."
    )


class Learner(Section):
    """What the actor and the critic have in common."""

    strategy: Literal["fsdp2"] = setting("fsdp2", "The sharding backend.")
    ppo_mini_batch_size: PositiveInt = setting(256, "Prompts per optimizer step, over all GPUs.")
    ppo_micro_batch_size_per_gpu: PositiveInt | None = setting(
        None, "Sequences per micro-batch of the update, without dynamic batching."
    )
    use_dynamic_bsz: bool = setting(True, "Size the update's micro-batches by a token limit.")
    ppo_max_token_len_per_gpu: PositiveInt = setting(16384, "The token limit per micro-batch of the update.")
    ppo_epochs: PositiveInt = setting(1, "How many times the update goes over each batch.")
    shuffle: bool = setting(False, "Shuffle which prompts share a mini-batch.")
    data_loader_seed: Seed = setting(42, "The seed of the mini-batch shuffle.")
    loss_agg_mode: LossAggMode = setting("token-mean", "How the tokens' losses are aggregated.")
    loss_scale_factor: PositiveInt | None = setting(
        None, "The divisor in seq-mean-token-sum-norm; null uses data.max_response_length."
    )
    ulysses_sequence_parallel_size: PositiveInt = setting(1, "How many ranks each sequence is split over.")


class Actor(ActorLoss, Learner):
    """The policy's update."""

    entropy_checkpointing: bool = setting(False, "No effect, as the logits are always recomputed.")
    entropy_from_logits_with_chunking: bool = setting(False, "No effect, as logits are always chunked.")
    entropy_from_logits_chunk_size: PositiveInt = setting(2048, "Tokens per chunk of logits.")
    optim: Optim = Optim()
    fsdp_config: Fsdp = Fsdp()


class LogProbPass(Section):
    """How a forward pass for log-probs is cut into micro-batches."""

    log_prob_micro_batch_size_per_gpu: PositiveInt | None = setting(
        None, "Sequences per micro-batch of the log-prob pass, without dynamic batching."
    )
    log_prob_use_dynamic_bsz: bool = setting(True, "Size the log-prob pass's micro-batches by a token limit.")
    log_prob_max_token_len_per_gpu: PositiveInt = setting(
        16384, "The token limit per micro-batch of the log-prob pass."
    )


class Ref(LogProbPass):
    """The frozen reference model."""

    strategy: Literal["fsdp2"] = setting("fsdp2", "The sharding backend.")
    ulysses_sequence_parallel_size: PositiveInt = setting(1, "How many ranks each sequence is split over.")
    entropy_from_logits_chunk_size: PositiveInt = setting(2048, "Tokens per chunk of logits.")
    fsdp_config: Fsdp = Fsdp()


class Sampling(Section):
    """How responses are sampled."""

    do_sample: bool = setting(True, "Sample the responses; false decodes greedily.")
    temperature: NonNegativeFloat = setting(1.0, "The sampling temperature.")
    top_k: int = setting(-1, "Sample among this many tokens; 0 or -1 for all.", ge=-1)
    top_p: float = setting(1.0, "Sample within this probability mass.", gt=0, le=1)
    n: PositiveInt = setting(1, "Responses per prompt.")


class ValSampling(Sampling):
    """Sampling for validation, which is greedy by default."""

    do_sample: bool = setting(
        False, "Sample the responses. If unset, it follows rollout.do_sample at a temperature above 0."
    )
    temperature: NonNegativeFloat = setting(0.0, "The sampling temperature.")


if TYPE_CHECKING:
    EngineKwargs = Section
else:
    EngineKwargs = create_model(
        "EngineKwargs",
        __base__=Section,
        __doc__="Arguments that pass through to an engine unchecked.",
        __module__=__name__,
        **{
            name: (dict[str, Any], setting({}, f"Extra arguments for {ENGINES[name].title}'s engine."))
            for name in ENGINES_WITH_ARGUMENTS
        },
    )


class WeightSync(Section):
    """How the actor's weights reach the engine."""

    update_weights_bucket_megabytes: PositiveInt = setting(
        512, "The size of each bucket of weights that is sent to the engine."
    )


class Rollout(Sampling, LogProbPass):
    """The rollout engine, and the pass that recomputes its log-probs."""

    name: EngineName = setting(DEFAULT_ENGINE, "The rollout engine; hf is transformers.")
    seed: Seed = setting(42, "The seed for sampling.")
    ignore_eos: bool = setting(False, "Ignore stop tokens, and generate up to the length limit.")
    gpu_memory_utilization: float = setting(
        0.5, "The fraction of the GPU's memory for the engine's weights and KV cache.", gt=0, le=1
    )
    max_num_batched_tokens: PositiveInt = setting(8192, "The most tokens in one step of the engine.")
    max_num_seqs: PositiveInt = setting(256, "The most sequences that are generated at once.")
    decode_burst: int = setting(
        16, "Decode steps for each call of vLLM's scheduler; 1 runs vLLM unchanged.", ge=1, le=256
    )
    enforce_eager: bool = setting(False, "Run the engine without CUDA graphs.")
    enable_prefix_caching: bool = setting(True, "Let the engine reuse the KV cache of a shared prompt.")
    tensor_model_parallel_size: PositiveInt = setting(1, "How many GPUs form one engine.")
    calculate_log_probs: bool = setting(True, "Log the gap between the engine's and the trainer's log-probs.")
    val_kwargs: ValSampling = ValSampling()
    engine_kwargs: EngineKwargs = EngineKwargs()
    checkpoint_engine: WeightSync = WeightSync()


class ActorRolloutRef(Section):
    """The actor, and the engine and the reference model that start from the same weights."""

    model: Model = Model()
    actor: Actor = Actor()
    rollout: Rollout = Rollout()
    ref: Ref = Ref()
    nccl_timeout: PositiveInt = setting(600, "The timeout of a collective, in seconds.")


class Critic(Learner):
    """The value model and its update."""

    ppo_max_token_len_per_gpu: PositiveInt = setting(32768, "The token limit per micro-batch of the update.")
    forward_max_token_len_per_gpu: PositiveInt = setting(
        32768, "The token limit per micro-batch of the value pass."
    )
    forward_micro_batch_size_per_gpu: PositiveInt | None = setting(
        None, "Sequences per micro-batch of the value pass, without dynamic batching."
    )
    forward_use_dynamic_bsz: bool = setting(True, "Size the value pass's micro-batches by a token limit.")
    cliprange_value: NonNegativeFloat = setting(0.5, "The value loss's clip range.")
    model: Model = Model()
    optim: CriticOptim = CriticOptim()
    fsdp: Fsdp = Fsdp()


class RewardFunction(Section):
    """The user's own reward function."""

    path: Text | None = setting(None, "A Python file that holds the reward function.")
    name: Text = setting("compute_score", "The function's name in that file.")
    reward_kwargs: dict[str, Any] = setting({}, "Extra keyword arguments for each call.")


class RewardModel(Section):
    """A frozen classifier that scores responses."""

    enable: bool = setting(False, "Score responses with a sequence classifier.")
    strategy: Literal["fsdp2"] = setting("fsdp2", "The sharding backend.")
    model_path: Text | None = setting(None, "A preset, hub id or folder.")
    tokenizer_path: Text | None = setting(None, "Where the tokenizer is, if not with the model.")
    trust_remote_code: bool = setting(False, "Allow code that comes with the model to run.")
    max_length: PositiveInt | None = setting(
        None, "How many of a text's last tokens are scored; null uses the prompt plus response limits."
    )
    use_dynamic_bsz: bool = setting(True, "Size the scoring pass's micro-batches by a token limit.")
    micro_batch_size_per_gpu: PositiveInt | None = setting(
        None, "Sequences per micro-batch of the scoring pass, without dynamic batching."
    )
    forward_max_token_len_per_gpu: PositiveInt = setting(
        32768, "The token limit per micro-batch of the scoring pass."
    )
    ulysses_sequence_parallel_size: PositiveInt = setting(1, "How many ranks each sequence is split over.")
    fsdp_config: Fsdp = Fsdp()


class Reward(Section):
    """Where scores come from."""

    custom_reward_function: RewardFunction = RewardFunction()
    reward_manager: RewardManager = RewardManager()
    reward_kwargs: ManagerSettings = ManagerSettings()
    timeout: PositiveFloat = setting(300.0, "The timeout of one call of the reward function, in seconds.")
    max_concurrent_calls: PositiveInt = setting(
        64, "The most calls of the reward function at once, per rank."
    )
    reward_model: RewardModel = RewardModel()


class Prometheus(Section):
    """The endpoint that serves a run's metrics."""

    enable: bool = setting(False, "Serve metrics for Prometheus.")
    host: Text = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(0, "The port to listen on; 0 for any free one.", ge=0, le=65535)


class Alerts(Section):
    """The thresholds at which a run warns on the console."""

    kl: NonNegativeFloat = setting(0.1, "Warn when the KL is above this.")
    grad_norm: NonNegativeFloat = setting(1e4, "Warn when a gradient norm is above this.")
    gpu_utilization: Fraction = setting(0.85, "Warn when GPU utilisation is below this.")


class Trainer(Section):
    """The run as a whole: its devices, its length, its logs and its checkpoints."""

    device: Literal["cuda", "cpu"] = setting("cuda", "The kind of device that the ranks compute on.")
    nnodes: PositiveInt = setting(1, "The number of nodes.")
    n_gpus_per_node: PositiveInt = setting(1, "Ranks per node.")
    mixed_precision: Literal["bf16", "fp32"] = setting(
        "bf16", "The compute precision on GPUs. CPUs always compute in fp32."
    )
    seed: Seed = setting(42, "The seed of new weights and of the data order.")
    total_epochs: PositiveInt = setting(30, "The number of epochs over the training data.")
    total_training_steps: PositiveInt | None = setting(None, "The number of steps; null uses total_epochs.")
    critic_warmup: NonNegativeInt = setting(0, "Steps before this one update only the critic.")
    balance_batch: bool = setting(True, "Give the ranks equal token counts.")
    offload_prefetch: bool = setting(True, "Fetch the next phase's offloaded weights during this phase.")
    project_name: Text = setting("tuner", "The project's name, for loggers and the run's folder.")
    experiment_name: Text = setting("run", "The run's name, for loggers and the run's folder.")
    default_local_dir: Text = setting("checkpoints/tuner/run", "Where checkpoints and metrics.jsonl go.")
    logger: tuple[Literal["console", "wandb", "tensorboard"], ...] = setting(
        ("console",), "Where metrics go, in addition to metrics.jsonl."
    )
    log_val_generations: int = setting(
        0, "How many of each validation's responses the loggers show; -1 for all.", ge=-1
    )
    rollout_data_dir: Text | None = setting(None, "A folder for every step's responses and their scores.")
    validation_data_dir: Text | None = setting(
        None, "A folder for every validation's responses and their scores."
    )
    val_before_train: bool = setting(True, "Validate before the first step.")
    val_only: bool = setting(False, "Validate and stop.")
    test_freq: int = setting(-1, "Steps between validations; -1 for none in between.", ge=-1)
    save_freq: int = setting(-1, "Steps between checkpoints; -1 for none in between.", ge=-1)
    recovery_save_minutes: NonNegativeFloat = setting(
        30.0, "Minutes between renewals of the recovery checkpoint; 0 to save it only on a stop or an error."
    )
    save_merged_model: bool = setting(
        False, "Under LoRA, also save the whole actor with its adapter merged in."
    )
    max_actor_ckpt_to_keep: PositiveInt | None = setting(None, "How many checkpoints to keep; null for all.")
    resume_mode: Literal["auto", "disable", "resume_path"] = setting(
        "auto", "Resume from the last checkpoint, start over, or resume from resume_from_path."
    )
    resume_from_path: Text | None = setting(None, "The checkpoint for resume_mode=resume_path.")
    max_skipped_updates: PositiveInt = setting(5, "Stop after this many non-finite gradients in a row.")
    max_oom_restarts: NonNegativeInt = setting(
        3, "How often to restart with settings that use less memory after an OOM; 0 for never."
    )
    prometheus: Prometheus = Prometheus()
    alerts: Alerts = Alerts()


class Profiler(Section):
    """Which steps are profiled, and with what."""

    tool: Literal["torch", "nsys"] = setting("torch", "The profiler: torch.profiler or Nsight Systems.")
    steps: tuple[PositiveInt, ...] = setting((), "The steps to profile.")
    save_path: Text = setting("outputs/profile", "Where traces go.")


class Config(Section):
    """A whole job. Every value is final: keys that follow others were filled in on loading."""

    format_version: int = setting(
        FORMAT_VERSION, "The version of this file's format.", ge=1, le=FORMAT_VERSION
    )
    data: Data = Data()
    actor_rollout_ref: ActorRolloutRef = ActorRolloutRef()
    critic: Critic = Critic()
    reward: Reward = Reward()
    algorithm: Algorithm = Algorithm()
    trainer: Trainer = Trainer()
    global_profiler: Profiler = Profiler()

    def value(self, key: str) -> Any:
        """The value under a full dotted key."""
        node: Any = self
        for name in key.split("."):
            node = getattr(node, name)
        return node

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with these full dotted keys changed, and no others."""
        tree = self.model_dump()
        for key, value in values.items():
            *parents, leaf = key.split(".")
            node = tree
            for name in parents:
                node = node[name]
            node[leaf] = value
        return self.model_validate(tree)

    @property
    def world_size(self) -> int:
        return self.trainer.nnodes * self.trainer.n_gpus_per_node

    @property
    def max_sequence_length(self) -> int:
        return self.data.max_prompt_length + self.data.max_response_length
