"""Values for the keys that the user left out: the hardware, the starter job, and followers."""

from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trainer.config.keys import ACTOR, DEFAULTS, MODEL, REF, ROLLOUT, SCORER
from trainer.config.schema import Config
from trainer.config.verl.spellings import GLOBAL_SIZES
from trainer.specs.algorithms import ESTIMATORS
from trainer.specs.engines import FALLBACK_ENGINE
from trainer.specs.phases import BATCHING_KEYS
from trainer.specs.presets import find_preset

#: Each key that takes another's value unless it is set. A leader stands before its followers.
FOLLOWS = {
    "critic.model.path": f"{MODEL}.path",
    "critic.ppo_mini_batch_size": f"{ACTOR}.ppo_mini_batch_size",
    "critic.ppo_epochs": f"{ACTOR}.ppo_epochs",
    "critic.shuffle": f"{ACTOR}.shuffle",
    "critic.loss_agg_mode": f"{ACTOR}.loss_agg_mode",
    "critic.loss_scale_factor": f"{ACTOR}.loss_scale_factor",
    "critic.forward_max_token_len_per_gpu": "critic.ppo_max_token_len_per_gpu",
    "critic.forward_micro_batch_size_per_gpu": "critic.ppo_micro_batch_size_per_gpu",
    f"{ACTOR}.clip_ratio_low": f"{ACTOR}.clip_ratio",
    f"{ACTOR}.clip_ratio_high": f"{ACTOR}.clip_ratio",
    f"{ROLLOUT}.log_prob_max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
    f"{REF}.log_prob_max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
    f"{REF}.ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
}
#: What the critic also takes from the actor when both start from the same model.
_SAME_MODEL = ("tokenizer_path", "trust_remote_code", "override_config")
_MODEL_PATHS = (f"{MODEL}.path", "critic.model.path", f"{SCORER}.model_path")
_MINI_BATCHES = (f"{ACTOR}.ppo_mini_batch_size", "critic.ppo_mini_batch_size")
_LEADING_LIMITS = (
    f"{ACTOR}.ppo_max_token_len_per_gpu",
    "critic.ppo_max_token_len_per_gpu",
    f"{SCORER}.forward_max_token_len_per_gpu",
)


class _Draft(ChainMap[str, Any]):
    """The values decided so far, over the schema's defaults."""

    def decided(self, key: str) -> bool:
        return key in self.maps[0]

    def offer(self, key: str, value: Any) -> None:
        self.maps[0].setdefault(key, value)

    @property
    def gpus(self) -> int:
        return self["trainer.nnodes"] * self["trainer.n_gpus_per_node"]

    @property
    def longest(self) -> int:
        return self["data.max_prompt_length"] + self["data.max_response_length"]


def complete(given: Mapping[str, Any], *, starter: bool, visible_gpus: int | None) -> Config:
    """The whole job, from checked values under the schema's keys and ``GLOBAL_SIZES``."""
    draft = _Draft(dict(given), DEFAULTS)
    _hardware(draft, visible_gpus)
    if starter:
        _starter(draft)
    _batching(draft)
    _followers(draft)
    if draft[f"{ROLLOUT}.val_kwargs.temperature"] > 0:  # verl samples then, and scripts rely on that
        draft.offer(f"{ROLLOUT}.val_kwargs.do_sample", draft[f"{ROLLOUT}.do_sample"])
    return Config().with_values({key: draft[key] for key in DEFAULTS})


def _hardware(draft: _Draft, visible_gpus: int | None) -> None:
    draft.offer("trainer.device", "cpu" if visible_gpus == 0 else "cuda")
    if draft["trainer.device"] == "cpu":
        draft.offer(f"{ROLLOUT}.name", FALLBACK_ENGINE)
    elif visible_gpus:
        draft.offer("trainer.n_gpus_per_node", visible_gpus)


def _starter(draft: _Draft) -> None:
    """Fill in the starter job, which is small enough to run anywhere."""
    on_cpu = draft["trainer.device"] == "cpu"
    draft.offer("algorithm.use_kl_in_reward", not draft[f"{ACTOR}.use_kl_loss"])
    draft.offer("algorithm.kl_ctrl.kl_coef", 0.002)
    draft.offer("data.max_prompt_length", 64 if on_cpu else 512)
    draft.offer("data.max_response_length", 8 if on_cpu else 1024)
    mini_batches = [draft[key] for key in _MINI_BATCHES if draft.decided(key)]
    draft.offer("data.train_batch_size", max([4 if on_cpu else 128 * draft.gpus, *mini_batches]))
    estimator = ESTIMATORS.get(draft["algorithm.adv_estimator"])  # none for the user's own
    if estimator is None or estimator.compares_responses or draft["algorithm.filter_groups.enable"]:
        draft.offer(f"{ROLLOUT}.n", 4 if on_cpu else 8)
    if not draft.decided("trainer.total_epochs"):
        draft.offer("trainer.total_training_steps", 5 if on_cpu else 100)
    if on_cpu:
        for key in _LEADING_LIMITS[:2]:
            draft.offer(key, 4 * draft.longest)
        if not draft["data.val_files"]:
            draft.offer("data.val_max_samples", 8)


def _batching(draft: _Draft) -> None:
    draft.offer(f"{ACTOR}.ppo_mini_batch_size", min(256, draft["data.train_batch_size"]))
    for key in _LEADING_LIMITS:
        draft.offer(key, max(draft[key], draft.longest))
    for key in GLOBAL_SIZES:
        if key in draft and draft[f"{key}_per_gpu"] is None:
            draft[f"{key}_per_gpu"] = max(1, draft[key] // draft.gpus)
    for dynamic, _, size in BATCHING_KEYS.values():
        if draft[size] is not None:
            draft.offer(dynamic, False)
    if not draft.decided("critic.forward_micro_batch_size_per_gpu"):  # it will follow the update's
        fixed = draft["critic.ppo_micro_batch_size_per_gpu"] and not draft["critic.use_dynamic_bsz"]
        draft.offer("critic.forward_use_dynamic_bsz", not fixed)


def _followers(draft: _Draft) -> None:
    for follower, leader in FOLLOWS.items():
        draft.offer(follower, draft[leader])
    for key in _MODEL_PATHS:
        with suppress(OSError, RuntimeError):  # a path that cannot be looked at is no preset
            if draft[key] and (preset := find_preset(draft[key])):
                draft[key] = preset["hub_id"]
    if draft["critic.model.path"] == draft[f"{MODEL}.path"]:
        for name in _SAME_MODEL:
            draft.offer(f"critic.model.{name}", draft[f"{MODEL}.{name}"])
    folder = f"checkpoints/{draft['trainer.project_name']}/{draft['trainer.experiment_name']}"
    draft.offer("trainer.default_local_dir", folder)
