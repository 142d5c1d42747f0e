"""What studies and checkpoints store to say which job they belong to.

These names are written out, and not taken from a class, so that changing a class never refuses a stored file.
"""

from typing import Any

from trainer.specs.families import Shape
from trainer.specs.presets import preset_surveys

#: For each feature that came after format 1, its key and the value that means off. A stored identity without
#: the key was written before the feature existed, so it is compared as having that value.
FEATURES_OFF: dict[str, Any] = {
    "actor_rollout_ref.actor.policy_loss.loss_mode": "vanilla",
    "reward.reward_kwargs.overlong_buffer_cfg.enable": False,
    "algorithm.filter_groups.enable": False,
    "algorithm.rollout_correction.rollout_is": None,
    "algorithm.rollout_correction.rollout_rs": None,
    "algorithm.rollout_correction.rollout_token_veto_threshold": None,
    "algorithm.rollout_correction.bypass_mode": False,
    "actor_rollout_ref.model.lora_rank": 0,
    "actor_rollout_ref.model.lora_adapter_path": None,
    "critic.model.lora_rank": 0,
    "critic.model.lora_adapter_path": None,
}


def stored_shape(shape: Shape) -> dict[str, bool | int]:
    """A model's shape under the names of format 1. Those do not say enough of other models than Llama's."""
    others = {} if shape.fast else {"parameters": shape.parameters()}
    return others | {
        "hidden": shape.hidden,
        "intermediate": shape.intermediate,
        "layers": shape.layers,
        "heads": shape.heads,
        "kv_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab": shape.vocab,
        "tied": shape.tied,
        "qkv_bias": shape.qkv_bias,
        "out_bias": shape.out_bias,
        "mlp_bias": shape.mlp_bias,
        "qk_norm": shape.qk_norm,
    }


def restored_shape(stored: dict[str, Any]) -> Shape | None:
    """A shape with the stored sizes. None for a model that only its config and a survey describe."""
    if "parameters" not in stored:
        return Shape("llama", **stored)
    return next((shape for shape in preset_surveys().values() if stored_shape(shape) == stored), None)
