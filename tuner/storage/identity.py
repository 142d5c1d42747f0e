"""Whether a stored study may be resumed: all that changes a step's time or memory must be the same."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from trainer.config.keys import ENGINE_ARGUMENTS, REWARD_ARGUMENTS
from trainer.config.roles import roles
from trainer.config.rules import ROLE_SECTIONS
from trainer.config.secrets import public_arguments
from trainer.specs.formats import FEATURES_OFF
from tuner.records import StudyRecord
from tuner.space.definition import Definition, Range

#: The keys that change neither the time nor the memory of a step. Any other key must stay the same.
_FREE_KEYS = re.compile(
    r"""
    format_version | global_profiler\..* | reward\.timeout | actor_rollout_ref\.nccl_timeout
    | algorithm\.(gamma | lam | norm_adv_by_std_in_grpo | kl_penalty | kl_ctrl\..* | gdpo_reward_weights)
    | actor_rollout_ref\.actor\.(tau_.* | policy_loss\.(clip_cov_.* | kl_cov_ratio | ppo_kl_coef))
    | (actor_rollout_ref\.actor | critic)\.(
        optim\..* | clip_ratio.* | cliprange_value | kl_loss_coef | kl_loss_type | loss_agg_mode
        | loss_scale_factor | data_loader_seed | entropy_checkpointing | entropy_from_logits_with_chunking
    )
    | trainer\.(
        project_name | experiment_name | default_local_dir | logger | prometheus\..* | alerts\..*
        | total_epochs | total_training_steps | critic_warmup | val_before_train | val_only | test_freq
        | save_freq | recovery_save_minutes | save_merged_model | max_actor_ckpt_to_keep | resume_.*
        | max_skipped_updates | max_oom_restarts | log_val_generations | (rollout | validation)_data_dir
    )
    | reward\.reward_kwargs\..*
    """,
    re.VERBOSE,
)
#: The settings of a space that only say how long to go on.
_FREE_SETTINGS = ("finalists", "rounds", "patience")


def differences(old: StudyRecord, new: StudyRecord, space: Definition) -> list[str]:
    """A line for each thing that keeps a stored study's trials from comparing with new ones in ``space``."""
    was, now = (_setup(study) | _contents(study) for study in (old, new))
    # The grids follow the job and the GPU, so they differ whenever those do.
    found = [*_job_differences(old, new), *_differing(was, now)]
    found = found or _space_differences(old, new, space)
    return [f"{name}: {_shown(there)} there, {_shown(here)} now" for name, there, here in found]


def space_checksum(space: Definition) -> str:
    """A hash of what the user chose of a space. The automatic grids and shipped spaces do not enter it."""
    chosen = {key: value for key, value in space.stated.items() if key not in _FREE_SETTINGS}
    text = json.dumps(to_jsonable_python(chosen), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _space_differences(old: StudyRecord, new: StudyRecord, space: Definition) -> list[tuple[str, Any, Any]]:
    """How the spaces differ, if the user made them differ. Otherwise the study keeps its stored one."""
    if old.space.checksum == space_checksum(space):
        return []
    found = list(_differing(_space(old), _space(new)))
    if old.space.checksum is None and old.space.name == space.name:
        # Only the name is known of the space that it began with, so what the user's file states is compared.
        found = [each for each in found if _is_stated(space, *each)]
    return [(f"the space's {key}", there, here) for key, there, here in found]


def _is_stated(space: Definition, key: str, there: Any, here: Any) -> bool:
    """Whether this difference comes from the user's file, and not from a grid or a space of ours."""
    if key not in space.stated:  # a file that extends nothing has no knobs but its own
        return space.stated.get("extends") is None
    choice = space.stated[key]
    if there is None or here is None or not (choice == "auto" or isinstance(choice, Range)):
        return True
    ends = [] if choice == "auto" else [(choice.low, min), (choice.high, max)]
    return any(end is not None and pick(there) != pick(here) for end, pick in ends)


def _job_differences(old: StudyRecord, new: StudyRecord) -> Iterator[tuple[str, Any, Any]]:
    built = roles(old.job) | roles(new.job)
    skipped = [REWARD_ARGUMENTS, *ENGINE_ARGUMENTS.values()]
    skipped += [f"{section}." for role, (section, _) in ROLE_SECTIONS.items() if role not in built]
    if old.inputs.data:  # the rows are compared, wherever their files are
        skipped.append("data.train_files")
    stored = FEATURES_OFF | {key: old.job.value(key) for key in _stored_keys(old.job)}
    for key, value in stored.items():
        compared = not (_FREE_KEYS.fullmatch(key) or key.startswith(tuple(skipped)))
        if compared and _meaning(key, value) != _meaning(key, new.job.value(key)):
            yield key, value, new.job.value(key)
    was, now = public_arguments(old.job), public_arguments(new.job)
    # What is a secret or a reference on either side is neither compared nor shown.
    hidden = {key for side in (was, now) for key, value in side.items() if value is None}
    yield from (difference for difference in _differing(was, now) if difference[0] not in hidden)


def _stored_keys(section: BaseModel, prefix: str = "") -> Iterator[str]:
    """The keys that a study's file holds. Those that later releases added are not among them."""
    for name, value in section:
        if name in section.model_fields_set and isinstance(value, BaseModel):
            yield from _stored_keys(value, f"{prefix}{name}.")
        elif name in section.model_fields_set:
            yield prefix + name


def _meaning(key: str, value: Any) -> Any:
    """A key's value, in a form that is equal for values that make a step do the same work."""
    if key.endswith("entropy_coeff"):  # any weight but 0 costs the entropy's gradient
        return value != 0
    if key.endswith("_files"):
        return [_real_path(path) for path in value]
    return _real_path(value) if key.endswith("path") and value else value


def _real_path(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 (an unknown ~user must not raise)


def _setup(study: StudyRecord) -> dict[str, Any]:
    hardware, method = study.hardware, study.method
    return {
        "the hardware": hardware.name,
        "the ranks that run": hardware.count,
        "the GPU's GiB (--gpu-memory)": hardware.card_gib,
        "--weights": "random" if method.random_weights else "real",
        "--emulate": method.emulated,
        "--host-memory": hardware.target_host_gib,
        "--link-speed": hardware.links.node,
        "--network-speed": hardware.links.network,
    }


def _space(study: StudyRecord) -> dict[str, Any]:
    settings = {
        "headroom": f"{study.hardware.headroom_gib:g} GiB",
        "response_length": study.space.response_length,
    }
    return study.space.values | settings


def _contents(study: StudyRecord) -> dict[str, Any]:
    inputs = study.inputs
    sizes = {
        f"the {role}'s {key}": value for role, shape in inputs.shapes.items() for key, value in shape.items()
    }
    return sizes | {"the data's content": inputs.data[:12] or None}


def _differing(was: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    return ((name, was.get(name), now.get(name)) for name in was | now if was.get(name) != now.get(name))


def _shown(value: Any) -> Any:
    return "none" if value is None else value
