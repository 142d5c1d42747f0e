"""What becomes of each verl key that is not in the schema: it has no effect here, or it is refused."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, SCORER, lineage

_MODELS = (MODEL, "critic.model")
_LEARNERS = (ACTOR, "critic")
_OPTIMS = (f"{ACTOR}.optim", "critic.optim")
_TRAINED_FSDP = (f"{ACTOR}.fsdp_config", "critic.fsdp")
_FROZEN_FSDP = (f"{REF}.fsdp_config", f"{SCORER}.fsdp_config")
_FSDP = _TRAINED_FSDP + _FROZEN_FSDP
_BF16, _FP32 = ("bfloat16", "bf16"), ("fp32", "float32")


def _under(sections: str | Sequence[str], names: str) -> list[str]:
    sections = [sections] if isinstance(sections, str) else sections
    return [f"{section}.{name}" for section in sections for name in names.split()]


@dataclass(frozen=True)
class Unsupported:
    """A feature that would change the training or the engine, and the values that leave it off."""

    feature: str
    keys: list[str]
    off: tuple[Any, ...] = ()  # null always does

    def allows(self, value: Any) -> bool:
        return value in (None, {}, *self.off)


UNSUPPORTED = (
    Unsupported(
        "Megatron's LoRA (see lora_rank and lora_adapter_path)",
        _under(_MODELS, "lora.rank lora.adapter_path"),
        (0,),
    ),
    Unsupported(
        "A backend other than FSDP2, such as Megatron,",
        [
            "model_engine",
            *_under(_FSDP, "strategy"),
            *_under((*_LEARNERS, REF, SCORER), "megatron veomni torchtitan"),
        ],
        ("dp", "fsdp", "fsdp2"),
    ),
    Unsupported(
        "Multi-turn or tool use",
        _under(ROLLOUT, "multi_turn.enable agent.default_agent_loop agent.agent_loop_config_path")
        + _under(ROLLOUT, "chat_scheduler")
        + _under("data", "tool_config_path function_tool_path"),
        (False, "single_turn_agent"),
    ),
    Unsupported(
        "Quantisation",
        _under((ACTOR, ROLLOUT, *_FSDP), "qat.enable")
        + _under((ROLLOUT, f"{SCORER}.rollout"), "quantization quantization_config_file"),
        (False,),
    ),
    Unsupported("Multi-token prediction", _under((*_MODELS, ROLLOUT), "mtp.enable"), (False,)),
    Unsupported(
        "Custom model code or a separate model config",
        _under((*_MODELS, f"{SCORER}.model"), "external_lib hf_config_path")
        + _under(f"{SCORER}.model", "override_config"),
    ),
    Unsupported(
        "An optimizer other than torch's AdamW with lr, betas and weight_decay",
        _under(_OPTIMS, "optimizer optimizer_impl override_optimizer_config"),
        ("AdamW", "torch.optim"),
    ),
    Unsupported(
        "Keeping master weights or reducing gradients below fp32",
        _under(_TRAINED_FSDP, "model_dtype mixed_precision.reduce_dtype mixed_precision.buffer_dtype"),
        _FP32,
    ),
    Unsupported(
        "A compute precision for one role (see trainer.mixed_precision)",
        _under(_FSDP, "dtype mixed_precision.param_dtype") + _under((ROLLOUT, f"{SCORER}.rollout"), "dtype"),
        (*_BF16, "auto"),
    ),
    Unsupported(
        "Resampling or replaying rollouts",
        _under("algorithm", "use_pf_ppo")
        + _under(ROLLOUT, "over_sample_rate enable_rollout_routing_replay skip_rollout skip.enable")
        + _under("skip", "rollout.enable rollout_tq.enable async_rollout.enable")
        + _under("trainer.v1.sampler", "sync_refill_failed_groups"),
        (False,),
    ),
    Unsupported(
        "Replaying the experts' routing", _under((ACTOR, REF, *_FSDP), "router_replay.mode"), ("disabled",)
    ),
    Unsupported("FIRE sampling", [f"{ROLLOUT}.use_fire_sampling"], (False,)),
    Unsupported("A repetition penalty", [f"{ROLLOUT}.repetition_penalty"], (1,)),
    Unsupported("Distillation", ["distillation.enabled"], (False,)),
    Unsupported(
        "Data, expert or pipeline parallelism inside the engine",
        _under(ROLLOUT, "data_parallel_size expert_parallel_size pipeline_model_parallel_size"),
        (1,),
    ),
    Unsupported(
        "Running a role on GPUs or servers of its own",
        _under(ROLLOUT, "nnodes disaggregation.enabled router_config_path agent.custom_async_server.path")
        + _under(ROLLOUT, "checkpoint_engine.backend checkpoint_engine.custom_backend_module")
        + _under(SCORER, "enable_resource_pool"),
        (False, "naive"),
    ),
    Unsupported("An engine apart from the actor", ["actor_rollout_ref.hybrid_engine"], (True,)),
    Unsupported("Asynchronous training", ["trainer.v1.trainer_mode"], ("sync",)),
    Unsupported(
        "A custom data set, sampler or callback class",
        _under("data", "custom_cls.path sampler.class_path datagen.path")
        + _under("trainer", "checkpoint_callback_class v1.sampler.custom_sampler.path"),
    ),
    Unsupported(
        "A reward manager of your own",
        _under("reward.reward_manager", "source module.path")
        + _under(SCORER, "reward_loop_source reward_loop_module_path reward_loop_class_name"),
        ("register",),
    ),
    Unsupported(
        "Images, video or audio",
        _under("data", "image_key video_key audio_key"),
        ("images", "videos", "audios"),
    ),
    Unsupported("Scoring code in a sandbox", ["reward.sandbox_fusion.url"]),
    Unsupported("A separate reference model", [f"{REF}.model"]),
)

#: Keys that change neither what is trained nor which engine runs. A section stands for all under it,
#: but for the keys in ``UNSUPPORTED``.
NO_EFFECT = (
    *("hydra", "ray_kwargs", "ray_init", "transfer_queue", "distillation", "skip"),
    *_under(_MODELS, "use_shm lora fused_kernel_options"),
    *_under(_MODELS, "tiled_mlp mtp target_parameters"),
    *_under(_OPTIMS, "total_training_steps override_optimizer_config.fused"),
    *_under(_OPTIMS, "override_optimizer_config.foreach"),
    *_under(_FSDP, "wrap_policy use_orig_params seed full_determinism use_torch_compile forward_only qat"),
    *_under(_FSDP, "entropy_from_logits_with_chunking entropy_checkpointing turbo_config grad_offload"),
    *_under(_FSDP, "pad_to_length pad_to_length_bucket"),
    *_under(_FROZEN_FSDP, "model_dtype"),
    "critic.fsdp.entropy_from_logits_chunk_size",
    *_under((*_LEARNERS, REF), "rollout_n"),
    *_under((*_LEARNERS, REF, ROLLOUT, SCORER, "actor_rollout_ref"), "profiler"),
    *_under(_LEARNERS, "checkpoint"),
    *_under((ACTOR, REF), "use_torch_compile pad_to_length"),
    *_under(ACTOR, "freeze_vision_tower policy_loss.dro_beta qat use_prefix_grouper"),
    *_under(ACTOR, "calculate_entropy calculate_sum_pi_squared"),
    *_under(REF, "entropy_from_logits_with_chunking entropy_checkpointing"),
    *_under(ROLLOUT, "mode n_gpus_per_node full_determinism cudagraph_capture_sizes free_cache_engine"),
    *_under(ROLLOUT, "enable_chunked_prefill logprobs_mode scheduling_policy load_format layered_summon"),
    *_under(ROLLOUT, "disable_log_stats multi_stage_wake_up engine_kwargs.trtllm"),
    *_under(ROLLOUT, "multi_turn agent checkpoint_engine.engine_kwargs trace skip_tokenizer_init prometheus"),
    *_under(ROLLOUT, "moe_load_balance_metrics_interval mtp qat disaggregation max_model_len"),
    *_under(ROLLOUT, "enable_sleep_mode sglang_engine_mode server"),
    *_under("data", "tokenizer use_shm val_batch_size dataloader_num_workers custom_cls"),
    *_under("data", "return_raw_input_ids return_raw_chat return_full_prompt return_multi_modal_inputs"),
    *_under("data", "image_patch_size mm_processor_kwargs"),
    *_under("data", "validation_shuffle filter_overlong_prompts_workers trust_remote_code"),
    "critic.enable",
    *_under("reward", "num_workers reward_manager.module sandbox_fusion"),
    *_under(SCORER, "num_workers n_gpus_per_node nnodes rollout launch_reward_fn_async"),
    *_under(f"{SCORER}.model", "input_tokenizer use_remove_padding use_fused_kernels use_shm"),
    *_under("algorithm", "filter_groups.max_inflight_gen_batches pf_ppo"),
    *_under("trainer", "esi_redundant_time"),
    *_under("trainer", "default_hdfs_dir del_local_ckpt_after_load max_critic_ckpt_to_keep use_v1 v1"),
    *_under("trainer", "ray_wait_register_center_timeout use_legacy_worker_impl"),
    *_under("trainer", "remove_previous_ckpt_in_save wandb_proxy"),
    *_under("global_profiler", "profile_continuous_steps relocate_results global_tool_config"),
    *_under("global_profiler", "finish_hook_cmd finish_hook_all_ranks finish_hook_ranks"),
    # Of verl before 0.9.
    *_under(ROLLOUT, "engine_kwargs.swap_space layer_name_map skip_dump_dir skip limit_images"),
    *_under((ACTOR, REF, *_FSDP), "router_replay"),
    *_under(ACTOR, "compute_sum_pi_squared sum_pi_squared_checkpointing"),
    *_under(SCORER, "use_reward_loop fsdp_config.min_num_params"),
    *_under("data", "sampler datagen"),
    *_under("trainer", "controller_nsight_options worker_nsight_options npu_profile"),
    "trainer.profile_continuous_steps",
)

#: verl's other loggers. They are left out, with a note.
OTHER_LOGGERS = ("file", "mlflow", "swanlab", "vemlp_wandb", "clearml", "trackio", "tracking", "rl_insight")

_VERDICTS: dict[str, Unsupported | None] = dict.fromkeys(NO_EFFECT) | {
    key: unsupported for unsupported in UNSUPPORTED for key in unsupported.keys
}
JUDGED = tuple(_VERDICTS)


def judged_as(key: str) -> str | None:
    """The key or section whose verdict covers this key. None if it has none."""
    if key.endswith("._target_"):
        return "_target_"
    entry = next((above for above in reversed(lineage(key)) if above in _VERDICTS), None)
    if entry and entry != key and _VERDICTS[entry] is None and _mistypes_a_switch(key):
        return None
    return entry


def refusal(key: str, value: Any) -> str | None:
    """Why this value of a judged key is refused, if it is."""
    entry = judged_as(key)
    if entry == "_target_":
        return None if str(value).startswith("verl.") else "A custom config class is not supported."
    unsupported = _VERDICTS[entry] if entry else None
    if unsupported and not (unsupported.allows(value) if key == entry else value is None):
        return f"{unsupported.feature} is not supported."
    return None


def _mistypes_a_switch(key: str) -> bool:
    """``multi_turn.enabled`` must not pass as one more key of a section that has no effect."""
    section, _, leaf = key.rpartition(".")
    switches = [other.rpartition(".")[2] for other in _VERDICTS if other.rpartition(".")[0] == section]
    return bool(difflib.get_close_matches(leaf, switches, cutoff=0.8))
