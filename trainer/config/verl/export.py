"""A job as Hydra overrides for verl 0.9.1: all of it, or only what differs from the user's own job."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from trainer.config.defaults import FOLLOWS
from trainer.config.interpolation import as_written
from trainer.config.keys import ACTOR, DEFAULTS, FIELDS, MODEL, REF, ROLLOUT, SCORER, lineage
from trainer.config.reward_managers import MANAGER_SETTINGS
from trainer.config.roles import engine_spec, roles
from trainer.config.rules import ROLE_SECTIONS
from trainer.config.schema import Config
from trainer.config.sources import hydra_literal
from trainer.config.verl.algorithms import Change, algorithm_risks, beyond_verl, own_code, switches
from trainer.config.verl.differences import as_in_verl, data_parallel_size, why_left_out
from trainer.config.verl.kept import memory_switches, usable_keys, verl_defaults
from trainer.errors import InputError
from trainer.specs.engines import DEFAULT_ENGINE
from trainer.specs.phases import BATCHING_KEYS, PHASE_ROLE, Phase, RoleName

_NO_KEYS: Mapping[str, Any] = MappingProxyType({})
_KERNELS = ("use_liger", "use_fused_kernels")
#: The keys whose default is another in verl, and that decide speed and memory.
_PERFORMANCE_DEFAULTS = (
    *(f"{model}.{name}" for model in (MODEL, "critic.model") for name in _KERNELS),
    *(f"{ACTOR}.strategy", "critic.strategy", f"{ACTOR}.use_dynamic_bsz", "trainer.n_gpus_per_node"),
    f"{ROLLOUT}.tensor_model_parallel_size",
    f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes",
)
#: Every key whose default is another in verl, but for data files and the profiler's, which can be empty.
_OTHER_DEFAULTS = (
    *_PERFORMANCE_DEFAULTS,
    *(f"{MODEL}.path", "critic.model.path", f"{ROLLOUT}.name", "trainer.logger"),
    *("trainer.project_name", "trainer.experiment_name", "trainer.default_local_dir"),
)
#: Each key that takes another's value unless it is set, in verl or here. verl's critic has its own path.
_FOLLOWS = FOLLOWS | {
    f"{ROLLOUT}.log_prob_use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    f"{REF}.log_prob_use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    "critic.use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    f"{REF}.strategy": f"{ACTOR}.strategy",
}
#: Keys that verl reads in place of ours, or as well. One with ``++`` is missing from verl's YAML files.
_ALSO_SPELT = {
    "critic.ppo_max_token_len_per_gpu": "++critic.ppo_infer_max_token_len_per_gpu",
    "trainer.max_actor_ckpt_to_keep": "trainer.max_critic_ckpt_to_keep",
    **{
        f"{section}.ulysses_sequence_parallel_size": f"{fsdp}.ulysses_sequence_parallel_size"
        for section, fsdp in ROLE_SECTIONS.values()
    },
}
#: The dapo manager has no defaults in verl, so it needs all of these keys or none.
_MANAGER_KEYS = {key for key in FIELDS if MANAGER_SETTINGS in lineage(key)}
#: Keys that verl reads, but that its YAML files lack, so that Hydra needs ``++`` to add them.
ADDED_KEYS = {*_MANAGER_KEYS, "algorithm.gdpo_reward_keys", "algorithm.gdpo_reward_weights"}
#: For each model, the beginnings of the keys that decide its passes.
_MODEL_KEYS: dict[RoleName, tuple[str, ...]] = {
    "actor": (f"{ACTOR}.", f"{MODEL}.", f"{ROLLOUT}.log_prob_"),
    "ref": (f"{REF}.",),
    "critic": ("critic.",),
}


def verl_overrides(
    config: Config, searched: Collection[str], kept: Mapping[str, Any] = _NO_KEYS
) -> tuple[list[str], list[str]]:
    """Overrides that turn verl's defaults into this job, and notes on where verl will differ.

    The ``searched`` keys are stated even where they have verl's default. ``kept`` holds the user's keys that
    have no effect here. Raises ``InputError`` for a job that verl cannot train.
    """
    refuse_beyond_verl(config)
    given = _set_keys(config)
    config, changes = as_in_verl(config)
    keys = {*_set_keys(config), *_OTHER_DEFAULTS, *searched}
    keys |= {key for role in _MODEL_KEYS for key in _batching_keys(config, role)}
    if keys & _MANAGER_KEYS:
        keys |= _MANAGER_KEYS
    if config.global_profiler.steps:
        keys.add("global_profiler.tool")
    stated = _with_followers(config, keys - {"trainer.device"})
    overrides = _overrides(config, stated)
    notes = [
        *_changed(changes, [*stated, *given]),
        *_left_out(config, stated),
        *_risks(config),
        *_job_notes(config),
    ]
    needed = [*switches(config), *memory_switches(config, kept)]
    overruled = {key for _, values in needed for key in values}
    others, unusable = usable_keys(
        config, {key: value for key, value in kept.items() if key not in overruled}
    )
    needed += _reward_server(config, others)
    others |= {key: value for _, values in needed for key, value in values.items()}
    overrides = [override for override in overrides if override.partition("=")[0] not in others]
    return [*overrides, *_spelt(others)], [*notes, *unusable, *describe_changes(needed)]


def changed_overrides(
    job: Config, tuned: Config, kept: Mapping[str, Any] = _NO_KEYS
) -> tuple[list[str], list[str]]:
    """Overrides that turn a verl script of ``job`` into one of ``tuned``, and notes.

    A job does not record which keys its script set, and which it left to a default. So a model with a changed
    key also gets the batching and the kernels that it was measured with.
    """
    _refuse(list(own_code(job)))
    differing = [key for key in FIELDS if job.value(key) != tuned.value(key)]
    (job, _), (tuned, changes) = as_in_verl(job), as_in_verl(tuned)
    keys = {key for key in FIELDS if job.value(key) != tuned.value(key) and not why_left_out(tuned, key)}
    for role, prefixes in _MODEL_KEYS.items():
        if own := [key for key in keys if key.startswith(prefixes)]:
            keys |= _batching_keys(tuned, role)
            keys |= {f"{'critic.model' if role == 'critic' else MODEL}.{name}" for name in _KERNELS}
            if any(key.endswith(".offload_policy") for key in own):  # verl's FSDP1 ignores it
                keys.add(f"{ROLE_SECTIONS[role][0]}.strategy")
    if f"{ACTOR}.use_dynamic_bsz" in keys:  # the reference model's switch follows it, and may need a size
        keys |= _batching_keys(tuned, "ref")
    stated = [key for key in _with_followers(tuned, keys) if not why_left_out(tuned, key)]
    notes = [*_changed(changes, [*stated, *differing]), *_left_out(tuned, differing)]
    if not stated:
        return [], notes
    needed = list(memory_switches(tuned, kept))
    notes += [
        *describe_changes(needed),
        *_risks(tuned),
        *_uneven_mini_batches(tuned),
        *_assumed(tuned, stated),
    ]
    return [*_overrides(tuned, stated), *(each for _, values in needed for each in _spelt(values))], notes


def refuse_beyond_verl(config: Config) -> None:
    """Raise an ``InputError`` that names each setting with which verl could not train the same thing."""
    _refuse([*beyond_verl(config), *_uneven_mini_batches(config)])


def describe_changes(changes: Iterable[Change]) -> list[str]:
    return [f"{fact}, so it gets {assignments(values)}." for fact, values in changes]


def assignments(values: Mapping[str, Any]) -> str:
    """Keys and their values, for a message."""
    return ", ".join(f"{key}={hydra_literal(value)}" for key, value in values.items())


def _refuse(reasons: list[str]) -> None:
    if reasons:
        listed = "".join(f"\n  - {reason}" for reason in reasons)
        raise InputError(f"verl 0.9.1 cannot train this job:{listed}")


def _set_keys(config: Config) -> set[str]:
    return {key for key in FIELDS if config.value(key) != DEFAULTS[key]}


def _reward_server(config: Config, kept: Collection[str]) -> Iterator[Change]:
    """The settings without which the reward model's engine cannot start. The user's own win."""
    values: dict[str, Any] = {f"{SCORER}.rollout.name": DEFAULT_ENGINE}
    if config.trainer.n_gpus_per_node % 2:  # verl's default is 2
        values[f"{SCORER}.rollout.tensor_model_parallel_size"] = 1
    values = {key: value for key, value in values.items() if key not in kept}
    if config.reward.reward_model.enable and values:
        yield (
            f"verl serves the reward model from an engine, whose settings are under {SCORER}.rollout",
            values,
        )


def _batching_keys(config: Config, role: RoleName) -> set[str]:
    """For each of the model's passes, its switch and the limit or size that verl reads."""
    keys = set()
    for phase, (dynamic, limit, size) in BATCHING_KEYS.items():
        if PHASE_ROLE[phase] == role and phase != Phase.VALUES:
            keys |= {dynamic, limit if config.value(dynamic) else size}
    if role == "ref" and not config.actor_rollout_ref.actor.use_dynamic_bsz:
        keys.add(BATCHING_KEYS[Phase.REF][2])
    return keys


def _with_followers(config: Config, keys: set[str]) -> list[str]:
    """The keys and those that would follow them, in the schema's order, for the models that the job has."""
    keys = keys | {follower for follower, leader in _FOLLOWS.items() if leader in keys}
    built = roles(config)
    absent = {section for role, (section, _) in ROLE_SECTIONS.items() if role not in built}
    return [key for key in FIELDS if key in keys and absent.isdisjoint(lineage(key))]


def _changed(changes: Iterable[Change], keys: Collection[str]) -> list[str]:
    return describe_changes((fact, values) for fact, values in changes if any(key in keys for key in values))


def _spelt(values: Mapping[str, Any]) -> list[str]:
    """Overrides for keys of verl's that the schema lacks."""
    known = verl_defaults()
    return [f"{'' if key in known else '++'}{key}={hydra_literal(value)}" for key, value in values.items()]


def _left_out(config: Config, keys: Iterable[str]) -> list[str]:
    by_reason: dict[str, dict[str, Any]] = {}
    for key in keys:
        if reason := why_left_out(config, key):
            by_reason.setdefault(reason, {})[key] = config.value(key)
    return [f"Left out, because {reason}: {assignments(values)}." for reason, values in by_reason.items()]


def _assumed(config: Config, stated: Collection[str]) -> Iterator[str]:
    """The measured settings that a script has only if it sets them, and that the overrides leave alone."""
    keys = _with_followers(config, {*_PERFORMANCE_DEFAULTS, "critic.ppo_max_token_len_per_gpu"})
    values = {key: config.value(key) for key in keys if key not in stated and not why_left_out(config, key)}
    if limit := values.pop("critic.ppo_max_token_len_per_gpu", None):
        values[_ALSO_SPELT["critic.ppo_max_token_len_per_gpu"]] = limit
    yield f"The study also ran with these, which stay as your script has them: {assignments(values)}."


def _risks(config: Config) -> Iterator[str]:
    yield from algorithm_risks(config)
    if (engine := engine_spec(config)).verl_counts_free_memory:
        yield (
            f"verl takes gpu_memory_utilization as a fraction of the memory that is free when {engine.title} "
            "starts, so its cache is smaller there than it was here."
        )
    if not config.actor_rollout_ref.model.use_fused_kernels:
        yield (
            f"With {MODEL}.use_fused_kernels=False, verl builds the logits of a whole micro-batch at once. "
            "This trainer never does, so verl needs much more memory than was measured."
        )


def _uneven_mini_batches(config: Config) -> Iterator[str]:
    """verl gives every rank the same number of a mini-batch's sequences."""
    for phase in (Phase.UPDATE_ACTOR, Phase.UPDATE_CRITIC):
        if (role := roles(config).get(PHASE_ROLE[phase])) and role.learner:
            prompts, ranks = role.learner.ppo_mini_batch_size, data_parallel_size(config, phase)
            if (sequences := prompts * config.actor_rollout_ref.rollout.n) % ranks:
                key = f"{ROLE_SECTIONS[role.name][0]}.ppo_mini_batch_size"
                yield f"{key}={prompts}: verl cannot split {sequences} sequences evenly over {ranks} ranks."


def _job_notes(config: Config) -> Iterator[str]:
    """What only the user can settle, because it depends on the data or the model's files."""
    data, trainer = config.data, config.trainer
    if not data.train_files:
        yield "verl lacks the built-in arithmetic task: add data.train_files and data.val_files."
    elif not data.val_files:
        yield "verl always loads a validation set: add data.val_files."
    for key in ("data.train_files", "data.val_files"):
        if not all(name.endswith((".parquet", ".json", ".jsonl")) for name in config.value(key)):
            yield f"verl reads only names that end in .parquet, .json or .jsonl: list them in {key}."
    if data.truncation in ("right", "middle") and not data.filter_overlong_prompts:
        yield f"verl ignores data.truncation={data.truncation}, and cuts overlong prompts on the left."
    if (trainer.total_training_steps or 0) > trainer.total_epochs:
        yield (
            f"verl stops after trainer.total_epochs={trainer.total_epochs}, even before step "
            f"{trainer.total_training_steps}. Raise that key if your data has too few batches."
        )
    if fields := config.actor_rollout_ref.model.override_config:
        yield (
            f"verl's engine reads the model's config.json without {MODEL}.override_config. If generation "
            f"depends on {', '.join(fields)}, set that in the file."
        )


def _overrides(config: Config, keys: Iterable[str]) -> list[str]:
    """Spell these keys as Hydra overrides, leaving out those that verl lacks."""
    written = as_written(config)
    overrides: list[str] = []
    for key in keys:
        if why_left_out(config, key):
            continue
        value: Any = written
        for name in key.split("."):
            value = value[name]
        if isinstance(value, dict):
            overrides += _mapping_overrides(key, value) if value else []
            continue
        if key.endswith("_files") and len(value) == 1:
            value = value[0]
        names = (f"++{key}" if key in ADDED_KEYS else key, _ALSO_SPELT.get(key))
        overrides += [f"{name}={hydra_literal(value)}" for name in names if name]
    return overrides


def _mapping_overrides(key: str, value: Any) -> Iterator[str]:
    """An override for each entry. A mapping stays whole if a name in it cannot be part of a dotted key."""
    if (
        isinstance(value, dict)
        and value
        and all(re.fullmatch(r"[A-Za-z_][\w-]*", str(name)) for name in value)
    ):
        for name, item in value.items():
            yield from _mapping_overrides(f"{key}.{name}", item)
    else:
        yield f"++{key}={hydra_literal(value)}"
