"""A job seen by role and by phase, so that nothing else needs to know how verl spells each key."""

from dataclasses import dataclass

from trainer.config.algorithm import CUSTOM_ESTIMATOR
from trainer.config.schema import Config, Fsdp, Learner, Model, Optim
from trainer.specs.algorithms import CUSTOM, ESTIMATORS, POLICY_LOSSES, EstimatorSpec, PolicyLossSpec
from trainer.specs.engines import ENGINES, EngineSpec
from trainer.specs.phases import BATCHING_KEYS, PHASES, Phase, RoleName

#: The FSDP2 keys that say where a model's weights are stored. The others say how a pass gathers them.
STORAGE_KEYS = ("param_offload", "offload_policy", "fsdp_size")


@dataclass(frozen=True)
class Batching:
    """How a pass is cut into micro-batches on one GPU. Exactly one of the two is set."""

    max_tokens: int | None = None
    size: int | None = None


@dataclass(frozen=True)
class RoleConfig:
    """All the settings of one model, gathered from the sections in which verl keeps them."""

    name: RoleName
    model: Model
    fsdp: Fsdp
    ulysses: int
    head_chunk: int = 0  # tokens whose logits exist at once; 0 for a scalar head
    learner: Learner | None = None
    optim: Optim | None = None

    @property
    def held_by(self) -> RoleName:
        """The role that stores this one's weights. Under LoRA, the reference model is the actor's base."""
        return "actor" if self.name == "ref" and self.model.uses_lora else self.name


def estimator_spec(config: Config) -> EstimatorSpec:
    """The registry's entry for the job's estimator, or one made from what the job says of its own."""
    if config.algorithm.adv_estimator != CUSTOM:
        return ESTIMATORS[config.algorithm.adv_estimator]
    own = config.algorithm.custom_estimator
    return EstimatorSpec(
        own.name,
        "Custom RL",
        needs=own.needs,
        keys=(f"{CUSTOM_ESTIMATOR}.needs", f"{CUSTOM_ESTIMATOR}.reward_keys"),
        reward_keys=f"{CUSTOM_ESTIMATOR}.reward_keys" if own.reward_keys else None,
        file=own.path,
    )


def loss_spec(config: Config) -> PolicyLossSpec:
    """The registry's entry for the job's policy loss, or one made from what the job says of its own."""
    choice = config.actor_rollout_ref.actor.policy_loss
    if config.algorithm.rollout_correction.reinforces:
        return POLICY_LOSSES["gpg"]  # whose loss is REINFORCE's
    if choice.loss_mode != CUSTOM:
        return POLICY_LOSSES[choice.loss_mode]
    own = choice.custom_loss
    return PolicyLossSpec(own.name, depends_on_micro_batch=own.depends_on_micro_batch, file=own.path)


def reward_keys(config: Config) -> tuple[str, ...]:
    """The names of the reward function's extra values that the estimator reads."""
    key = estimator_spec(config).reward_keys
    return config.value(key) if key else ()


def round_size(config: Config) -> int:
    """The prompts in one round of generation. Only dynamic sampling has more than one round in a step."""
    return config.data.gen_batch_size or config.data.train_batch_size


def previews_mini_batches(config: Config) -> bool:
    """Whether the actor's loss needs the log-probs of a whole mini-batch before its first backward pass."""
    correction = config.algorithm.rollout_correction
    normalises = correction.bypass_mode and correction.weighs and correction.rollout_is_batch_normalize
    return normalises or loss_spec(config).selection is not None


def may_skip_responses(config: Config) -> bool:
    """Whether a response whose advantages are all zero leaves the actor's gradient as it is."""
    actor = config.actor_rollout_ref.actor
    other_terms = actor.entropy_coeff or actor.use_kl_loss
    return loss_spec(config).needs_advantage and not (other_terms or previews_mini_batches(config))


def engine_spec(config: Config) -> EngineSpec:
    return ENGINES[config.actor_rollout_ref.rollout.name]


def wants_cut_log_probs(config: Config) -> bool:
    """Whether the engine's log-probs must be those after the cut by ``top_k`` and ``top_p``.

    Rollout correction needs the distribution that was really sampled. Otherwise they are only compared with
    the trainer's, which have no cut.
    """
    rollout = config.actor_rollout_ref.rollout
    return config.algorithm.rollout_correction.enabled and (rollout.top_k > 0 or rollout.top_p < 1)


def engine_ranks(config: Config) -> int:
    """How many ranks form one engine."""
    obeyed = "tensor_model_parallel_size" in engine_spec(config).keys
    return config.actor_rollout_ref.rollout.tensor_model_parallel_size if obeyed else 1


def roles(config: Config) -> dict[RoleName, RoleConfig]:
    """The models that the job builds."""
    shared, critic, scorer = config.actor_rollout_ref, config.critic, config.reward.reward_model
    actor, ref = shared.actor, shared.ref
    found = [
        RoleConfig(
            "actor",
            shared.model,
            actor.fsdp_config,
            actor.ulysses_sequence_parallel_size,
            actor.entropy_from_logits_chunk_size,
            actor,
            actor.optim,
        )
    ]
    if config.algorithm.use_kl_in_reward or actor.use_kl_loss:
        size, chunk = ref.ulysses_sequence_parallel_size, ref.entropy_from_logits_chunk_size
        fsdp = ref.fsdp_config
        if shared.model.uses_lora:
            fsdp = fsdp.model_copy(update={key: getattr(actor.fsdp_config, key) for key in STORAGE_KEYS})
        found.append(RoleConfig("ref", shared.model, fsdp, size, chunk))
    if estimator_spec(config).needs_critic:
        size = critic.ulysses_sequence_parallel_size
        found.append(RoleConfig("critic", critic.model, critic.fsdp, size, 0, critic, critic.optim))
    if scorer.enable:
        model = Model(
            path=scorer.model_path or shared.model.path,  # the rules refuse a job with none
            tokenizer_path=scorer.tokenizer_path,
            trust_remote_code=scorer.trust_remote_code,
            use_liger=shared.model.use_liger,
            share_prompts=False,
        )
        size = scorer.ulysses_sequence_parallel_size
        found.append(RoleConfig("reward_model", model, scorer.fsdp_config, size))
    return {role.name: role for role in found}


def batching(config: Config, phase: str) -> Batching:
    dynamic, max_tokens, size = (config.value(key) for key in BATCHING_KEYS[phase])
    return Batching(max_tokens=max_tokens) if dynamic else Batching(size=size)


def phases(config: Config) -> tuple[str, ...]:
    """The phases of this job's step, in order."""
    built = roles(config)
    optional: dict[str, bool] = {
        Phase.OLD_LOG_PROB: _recomputes_log_probs(config),
        Phase.REWARD: True,  # without a reward model it runs the reward function
    }
    return tuple(
        phase
        for phase, spec in PHASES.items()
        if optional.get(phase, spec.role is None or spec.role in built)
    )


def _recomputes_log_probs(config: Config) -> bool:
    """Whether the old log-probs need a pass of their own.

    One optimizer step a batch sees the policy that sampled it, so its own forward pass yields them, unless
    the advantages need them first.
    """
    algorithm, actor = config.algorithm, config.actor_rollout_ref.actor
    if algorithm.rollout_correction.bypass_mode:
        return False
    one_update = actor.ppo_epochs == 1 and actor.ppo_mini_batch_size >= config.data.train_batch_size
    estimator_reads = not {"old_log_probs", "sum_pi_squared"}.isdisjoint(estimator_spec(config).needs)
    return (
        not one_update
        or estimator_reads
        or algorithm.use_kl_in_reward
        or algorithm.rollout_correction.enabled
    )


def output_columns(config: Config, phase: str) -> list[str]:
    """The columns of the batch that this phase writes in this job."""
    correction = config.algorithm.rollout_correction
    optional = {
        "sum_pi_squared": "sum_pi_squared" in estimator_spec(config).needs,
        # In bypass mode, the update works these out from its own log-probs.
        "rollout_is_weights": correction.weighs and not correction.bypass_mode,
        "response_mask": correction.rejects and not correction.bypass_mode,
    }
    return [column for column in PHASES[phase].writes if optional.get(column, True)]


def input_columns(config: Config, phase: str) -> list[str]:
    """The columns of the batch that this phase reads in this job."""
    written = {column for other in phases(config) for column in output_columns(config, other)}
    if PHASES[phase].trains and not config.actor_rollout_ref.actor.use_kl_loss:
        written.discard("ref_log_probs")  # the KL is in the reward, so the update need not hold them
    if PHASES[phase].trains and not config.algorithm.rollout_correction.bypass_mode:
        written.discard("rollout_log_probs")
    return [column for column in PHASES[phase].reads if column in written]


def following_role(config: Config, phase: str) -> RoleName | None:
    """The next model to run after this phase, in this step or the next. None if generation comes first."""
    order, built = phases(config), roles(config)
    later = order[order.index(phase) + 1 :] + order
    return PHASES[next(name for name in later if name == Phase.GEN or PHASES[name].role in built)].role
