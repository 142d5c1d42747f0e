"""The rules between keys. Each problem is a sentence that names its keys."""

from collections.abc import Iterator

from trainer.config.algorithm_rules import algorithm_problems
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, SCORER
from trainer.config.reward_rules import reward_problems
from trainer.config.roles import engine_ranks, engine_spec, roles, round_size, wants_cut_log_probs
from trainer.config.schema import Config
from trainer.specs.families import Shape
from trainer.specs.phases import BATCHING_KEYS, PHASE_ROLE, RoleName

#: For each role, the sections that hold its own keys and its FSDP2 keys.
ROLE_SECTIONS: dict[RoleName, tuple[str, str]] = {
    "actor": (ACTOR, f"{ACTOR}.fsdp_config"),
    "ref": (REF, f"{REF}.fsdp_config"),
    "critic": ("critic", "critic.fsdp"),
    "reward_model": (SCORER, f"{SCORER}.fsdp_config"),
}
_TENSOR_PARALLEL = f"{ROLLOUT}.tensor_model_parallel_size"

#: Limits far above real use, which turn a slip of the finger into a refusal instead of a hang.
MAX_RANKS_PER_NODE = 256
MAX_NODES = 4096
MAX_BATCH_RESPONSES = 1 << 22


def problems(config: Config) -> list[str]:
    """What stops this job from running, whatever its models are."""
    return _past_limits(config) or [
        *_batches(config),
        *_layout(config),
        *_settings(config),
        *_adapters(config),
        *algorithm_problems(config),
        *reward_problems(config),
    ]


def shape_problems(config: Config, shapes: dict[RoleName, Shape]) -> list[str]:
    """What stops this job's layout from splitting these models' attention heads."""
    found = []
    for name, role in roles(config).items():
        if name in shapes and shapes[name].heads % role.ulysses:
            heads = shapes[name].heads
            found.append(f"{_ulysses(name)}={role.ulysses} must divide the model's {heads} attention heads.")
    size, actor = engine_ranks(config), shapes.get("actor")
    if actor and (actor.heads % size or (actor.kv_heads % size and size % actor.kv_heads)):
        found.append(
            f"{_TENSOR_PARALLEL}={size} must divide the model's {actor.heads} attention heads, "
            f"and divide or be a multiple of its {actor.kv_heads} key-value heads."
        )
    return found


def model_section(role: RoleName) -> str:
    """The section that says how this role's model computes."""
    return "critic.model" if role == "critic" else MODEL


def _ulysses(role: RoleName) -> str:
    return f"{ROLE_SECTIONS[role][0]}.ulysses_sequence_parallel_size"


def _past_limits(config: Config) -> list[str]:
    """The first limit that the job is over. The starter job's batch grows with its GPUs, so one is enough."""
    batch, rollout = config.data.train_batch_size, config.actor_rollout_ref.rollout
    sizes = (
        ("trainer.n_gpus_per_node (--gpus)", config.trainer.n_gpus_per_node, MAX_RANKS_PER_NODE),
        ("trainer.nnodes", config.trainer.nnodes, MAX_NODES),
        (f"data.train_batch_size × {ROLLOUT}.n", batch * rollout.n, MAX_BATCH_RESPONSES),
        (f"data.gen_batch_size × {ROLLOUT}.n", round_size(config) * rollout.n, MAX_BATCH_RESPONSES),
        (f"{ROLLOUT}.val_kwargs.n", rollout.val_kwargs.n, MAX_BATCH_RESPONSES),
    )
    return [
        f"{name} is {size:,}, and the limit is {limit:,}." for name, size, limit in sizes if size > limit
    ][:1]


def longest_sequence(config: Config, role: RoleName) -> tuple[int, str]:
    """The most tokens that the role's model sees in one sequence, and the keys that decide it."""
    if role == "reward_model" and config.reward.reward_model.max_length:
        return config.reward.reward_model.max_length, f"{SCORER}.max_length"
    return config.max_sequence_length, "data.max_prompt_length + data.max_response_length"


def _batches(config: Config) -> Iterator[str]:
    """Problems with the sizes of mini-batches and micro-batches."""
    built, batch = roles(config), config.data.train_batch_size
    for name, role in built.items():
        if role.learner and role.learner.ppo_mini_batch_size > batch:
            key, size = f"{ROLE_SECTIONS[name][0]}.ppo_mini_batch_size", role.learner.ppo_mini_batch_size
            yield f"{key}={size} is larger than data.train_batch_size={batch}. Both count prompts."
    for phase, (dynamic, limit, size_key) in BATCHING_KEYS.items():
        if (name := PHASE_ROLE[phase]) not in built:
            continue
        longest, lengths = longest_sequence(config, name)
        ulysses = built[name].ulysses
        if not config.value(dynamic) and config.value(size_key) is None:
            yield f"{dynamic}=false needs {size_key}."
        elif config.value(dynamic) and config.value(limit) * ulysses < longest:
            split = f" × {_ulysses(name)}={ulysses}" if ulysses > 1 else ""
            yield f"{limit}={config.value(limit)}{split} cannot hold one sequence: {lengths} = {longest}."


def _layout(config: Config) -> Iterator[str]:
    ranks = config.world_size
    all_ranks = f"the number of ranks, {ranks} (trainer.nnodes × trainer.n_gpus_per_node)"
    for name, role in roles(config).items():
        if ranks % role.ulysses:
            yield f"{_ulysses(name)}={role.ulysses} must divide {all_ranks}."
        if role.ulysses > 1 and not role.model.use_remove_padding:
            yield f"{_ulysses(name)}={role.ulysses} needs {model_section(name)}.use_remove_padding=true."
        if role.held_by == name and role.fsdp.fsdp_size > 0 and ranks % role.fsdp.fsdp_size:
            key = f"{ROLE_SECTIONS[name][1]}.fsdp_size"
            yield f"{key}={role.fsdp.fsdp_size} must divide {all_ranks}, or be -1 for all of them."
    if ranks % (size := engine_ranks(config)):
        yield f"{_TENSOR_PARALLEL}={size} must divide {all_ranks}."
    elif not (engine := engine_spec(config)).spans_nodes and (each := config.trainer.n_gpus_per_node) % size:
        yield f"{_TENSOR_PARALLEL}={size} must divide a node's {each} GPUs: {engine.title} stays in a node."


def _adapters(config: Config) -> Iterator[str]:
    for name, role in roles(config).items():
        model = role.model
        if role.learner and model.lora_rank and not (model.lora_adapter_path or model.target_modules):
            section = model_section(name)
            yield f"{section}.lora_rank={model.lora_rank} needs {section}.target_modules, such as all-linear."


def _settings(config: Config) -> Iterator[str]:
    rollout, trainer, scorer = config.actor_rollout_ref.rollout, config.trainer, config.reward.reward_model
    if scorer.enable and not scorer.model_path:
        yield f"{SCORER}.enable=true needs {SCORER}.model_path."
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path."
    if rollout.do_sample and rollout.temperature == 0:
        yield f"{ROLLOUT}.temperature=0 cannot be trained on. For greedy, set {ROLLOUT}.do_sample=false."
    if engine_spec(config).preallocates and rollout.max_num_batched_tokens < rollout.max_num_seqs:
        yield (
            f"{ROLLOUT}.max_num_batched_tokens={rollout.max_num_batched_tokens} must be at least "
            f"{ROLLOUT}.max_num_seqs={rollout.max_num_seqs}."
        )
    if wants_cut_log_probs(config) and not engine_spec(config).cuts_log_probs:
        yield (
            f"Rollout correction needs the log-probs after the cut by {ROLLOUT}.top_k and top_p, which "
            f"{engine_spec(config).title} does not give. Set top_k=-1 and top_p=1, or use another engine."
        )
    if trainer.val_only and config.data.train_files and not config.data.val_files:
        yield "trainer.val_only=true needs data.val_files."
