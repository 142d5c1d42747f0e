"""Stand-ins for the YAML files that verl ships, which a user's file may extend.

They set no keys, so the defaults stay this trainer's. Those of other backends set one that is refused.
"""

import re
from typing import Any

MAIN_CONFIG = "ppo_trainer"
#: How the path of the folder that holds verl's own files ends.
CONFIG_FOLDER = ("verl", "trainer", "config")

#: The entries of ``ppo_trainer``'s defaults list, which a user's list may override.
_GROUPS = {
    "model_engine": "dp",
    "actor@actor_rollout_ref.actor": "dp_actor",
    "data@data": "legacy_data",
    "ref@actor_rollout_ref.ref": "dp_ref",
    "rollout@actor_rollout_ref.rollout": "rollout",
    "model@actor_rollout_ref.model": "hf_model",
    "critic@critic": "dp_critic",
    "model@critic.model": "hf_model",
    "reward@reward": "reward",
    "algorithm@algorithm.rollout_correction": "rollout_correction",
    "distillation@distillation": "distillation",
    "transfer_queue@transfer_queue": "transfer_queue",
}
_EMPTY = {
    *(f"{group.partition('@')[0]}/{option}" for group, option in _GROUPS.items()),
    *("legacy_reward_impl", "_generated_ppo_trainer"),
    # Of verl before 0.9.
    *("reward_model/dp_reward_model", "reward_model/dp_reward_loop", "npu_profile/npu_profile"),
    "reward_manager",
}
_OTHER_BACKEND = re.compile(r"model_engine/(\w+)|(?:_generated_)?ppo_(megatron|veomni|torchtitan)_trainer")


def stand_in(name: str) -> dict[str, Any] | None:
    """The keys, counted from the top level, that stand for verl's file of this name. None if it has none."""
    if name == MAIN_CONFIG:
        return {"defaults": [{group: option} for group, option in _GROUPS.items()]}
    if name in _EMPTY:
        return {}
    backend = _OTHER_BACKEND.fullmatch(name)
    return {"model_engine": backend[1] or backend[2]} if backend else None
