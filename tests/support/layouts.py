"""Speed knobs, set alike for every model of a job."""

from trainer.specs.phases import BATCHING_KEYS

A = "actor_rollout_ref."
MODELS = (A + "model", "critic.model")
FSDP = (A + "actor.fsdp_config", A + "ref.fsdp_config", "critic.fsdp", "reward.reward_model.fsdp_config")
ROLES = (A + "actor", A + "ref", "critic", "reward.reward_model")


def under(sections, **values):
    return {f"{section}.{key}": value for section in sections for key, value in values.items()}


def model(**values):
    return under(MODELS, **values)


def fsdp(**values):
    return under(FSDP, **values)


def ulysses(size):
    return under(ROLES, ulysses_sequence_parallel_size=size)


def tokens(limit):
    return {key: value for on, cap, _ in BATCHING_KEYS.values() for key, value in ((on, True), (cap, limit))}


def micro_batch(rows):
    return {
        key: value for on, _, size in BATCHING_KEYS.values() for key, value in ((on, False), (size, rows))
    }
