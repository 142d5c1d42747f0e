import json

import pytest
import yaml

from tests.support.jobs import DATA, VERL_KEYS, job_from_text, own_job, refusal
from trainer.config.keys import DEFAULTS, FIELDS, nest
from trainer.config.load import dump_config, load_job
from trainer.config.verl.differences import in_verl
from trainer.config.verl.export import ADDED_KEYS
from trainer.config.verl.spellings import GLOBAL_SIZES, current_name
from trainer.config.verl.verdicts import judged_as
from trainer.errors import InputError

CASES = json.loads((DATA / "verl_commands.json").read_text())["cases"]


@pytest.mark.parametrize("visible_gpus", [0, 1, 8])
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_verl_commands(case, visible_gpus):
    if case["outcome"] == "refused":
        with pytest.raises(InputError) as caught:
            load_job(None, case["args"], visible_gpus=visible_gpus)
        assert [name for name in case["message_names"] if name not in str(caught.value)] == []
        return
    tree = yaml.safe_load(dump_config(load_job(None, case["args"], visible_gpus=visible_gpus).config))
    for key, expected in case["resolved"].items():
        node = tree
        for name in key.split("."):
            node = node[name]
        assert node == expected, key


def test_every_verl_key_has_a_verdict():
    names = {current_name(key) for key in VERL_KEYS}
    assert len(VERL_KEYS) > 800
    assert {key for key in names if key not in (*FIELDS, *GLOBAL_SIZES) and not judged_as(key)} == set()


def test_verls_whole_config_loads_with_a_short_summary(tmp_path):
    overrides = ("actor.use_dynamic_bsz=true", "actor.ppo_epochs=2", "data.max_prompt_length=99")
    job = job_from_text(tmp_path, yaml.safe_dump(nest(VERL_KEYS)), *overrides)
    assert (job.config.critic.ppo_epochs, job.config.data.max_prompt_length) == (2, 99)
    assert job.config.trainer.default_local_dir == "checkpoints/verl_examples/gsm8k"
    assert sum("no effect" in note for note in job.notes) == 1
    assert len("".join(job.notes)) < 3000


def test_the_defaults_are_verls_but_for_these():
    shared = {key: value for key, value in VERL_KEYS.items() if key in FIELDS and "${" not in str(value)}
    differing = {key for key, value in shared.items() if json.loads(json.dumps(DEFAULTS[key])) != value}
    assert {key.rpartition(".")[2] for key in differing} == {
        *("train_files", "val_files", "path", "project_name", "experiment_name", "logger", "tool", "steps"),
        *("strategy", "name", "n_gpus_per_node", "tensor_model_parallel_size", "use_dynamic_bsz"),
        *("use_liger", "use_fused_kernels", "update_weights_bucket_megabytes"),
    }


@pytest.mark.parametrize(
    ("older", "current"),
    [
        ("actor.tis_imp_ratio_cap=3", "C.rollout_is=token C.rollout_is_threshold=3"),
        ("actor.tis_imp_ratio_cap=-1 algorithm.rollout_is=true algorithm.rollout_is_threshold=null", ""),
        (
            "algorithm.rollout_is=true algorithm.rollout_is_threshold=4.0 algorithm.rollout_is_mode=mask",
            "C.rollout_is=token C.rollout_is_threshold=0.25_4.0 C.rollout_token_veto_threshold=1e-4",
        ),
        ("C.bypass_mode=true C.use_policy_gradient=true", "C.bypass_mode=true C.loss_type=reinforce"),
        ("C.bypass_old_logprob_for_rollout=true C.use_pure_rollout_correction=false", "C.bypass_mode=true"),
        (
            "actor.policy_loss.loss_mode=bypass_mode +actor.policy_loss.rollout_correction.rollout_is=token",
            "C.bypass_mode=true C.rollout_is=token",
        ),
        (
            "C.rollout_rs=geometric C.rollout_rs_threshold=null",
            "C.rollout_rs=geometric C.rollout_rs_threshold=2",
        ),
        (
            "actor.policy_loss.tau_pos=2 actor.clip_cov_ub=4",
            "actor.tau_pos=2 actor.policy_loss.clip_cov_ub=4",
        ),
        ("actor.use_token_level_loss=false", "actor.loss_agg_mode=seq-mean-token-mean"),
        ("actor.use_token_level_loss=true hydra/job_logging=disabled", ""),
        ("actor.clip_ratio=0.1 actor.clip_ratio_low=null actor.clip_ratio_high=null", "actor.clip_ratio=0.1"),
        (
            "+custom_reward_function.overlong_buffer={enable:true,len:8}",
            "reward.reward_manager.name=dapo +reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:8}",
        ),
        ("trainer.val_generations_to_log_to_wandb=3", "trainer.log_val_generations=3"),
        ("reward.reward_manager.name=remote trainer.resume_from_path=False", ""),
    ],
)
def test_an_older_form_gives_the_same_job_as_the_current_one(older, current):
    jobs = [
        own_job(*text.replace("C.", "algorithm.rollout_correction.").split()) for text in (older, current)
    ]
    assert jobs[0].config == jobs[1].config


@pytest.mark.parametrize(
    ("overrides", "samples", "note"),
    [
        ("", False, ""),
        ("V.temperature=1.0 V.top_p=0.6 V.n=30", True, ""),
        ("V.temperature=1.0 V.do_sample=false", False, "greedy: actor_rollout_ref.rollout.val_kwargs.temp"),
        ("V.n=30", False, "the 30 responses to a prompt are alike"),
    ],
)
def test_validation_samples_at_a_temperature_above_zero_unless_the_job_forbids_it(overrides, samples, note):
    job = own_job(*overrides.replace("V.", "rollout.val_kwargs.").split())
    assert job.config.actor_rollout_ref.rollout.val_kwargs.do_sample == samples
    assert note in "".join(job.notes) and bool(note) == bool(job.notes)


def test_a_script_is_refused_with_all_that_it_needs():
    needs = ("actor_rollout_ref.model.lora.rank=8", "rollout.name=trtllm", "rollout.multi_turn.enable=true")
    message = refusal("--config-name=multiturn", *needs, "reward_model.overlong_buffer.enable=true")
    assert "5 problems" in message and all(need in message for need in needs)


def test_in_verl_knows_verls_keys():
    theirs = {*VERL_KEYS, "reward.custom_reward_function.reward_kwargs", *ADDED_KEYS}  # read if added
    assert {key for key in FIELDS if in_verl(key)} == FIELDS.keys() & theirs


@pytest.mark.parametrize(
    "override",
    [
        "critic.model.lora.rank=8",
        "actor.strategy=megatron",
        "actor.megatron.tensor_model_parallel_size=2",
        "model_engine=megatron",
        "rollout.name=trtllm",
        "rollout.multi_turn.enable=True",
        "rollout.multi_turn.enabled=True",
        "rollout.quantization=fp8",
        "rollout.dtype=float16",
        "rollout.max_model_len=600",
        "actor.fsdp_config.model_dtype=bf16",
        "actor.optim.optimizer=Adam8bit",
        "actor.optim.override_optimizer_config.eps=0.1",
        "actor.policy_loss.loss_mode=dppo_tv",
        "algorithm.adv_estimator=tir_optimal_token_baseline",
        "algorithm.filter_groups.enabled=True",
        "algorithm.rollout_correction.rollout_iss=token",
        "actor.policy_loss.kl_cov_ration=0.1",
        "actor.router_replay.mode=R3",
        "rollout.skip.enable=True",
        "algorithm.rollout_is_mode=clip",
        "critic.enable=False",
        "data.gen_batch_size=2048",
        "data.custom_cls.path=mine.py",
        "reward.reward_manager.name=rate_limited",
        "reward.reward_manager.source=importlib",
        "rollout.use_fire_sampling=True",
        "data.sampler.class_path=mine.py",
        "distillation.enabled=True",
        "actor._target_=mine.Config",
    ],
)
def test_what_would_change_the_training_is_refused_by_name(override):
    assert override.partition("=")[0] in refusal(override)


@pytest.mark.parametrize(
    "override",
    [
        "critic.model.lora.rank=0",
        "rollout.multi_turn.enable=False",
        "rollout.max_model_len=1024",
        "ref.fsdp_config.model_dtype=bf16",
        "actor.optim.override_optimizer_config.fused=True",
        "critic.enable=True",
        "actor.compute_sum_pi_squared=True",
        "rollout.use_fire_sampling=False",
        "rollout.engine_kwargs.swap_space=4",
        "reward_model.use_reward_loop=True",
    ],
)
def test_what_would_not_is_noted_and_changes_nothing(override):
    job = own_job(override)
    assert job.config == own_job().config
    assert len(job.notes) == 1 and override.partition("=")[0] in job.notes[0]


@pytest.mark.parametrize(
    ("override", "noted"),
    [
        ("critic.model.tokenizer_path=a/b", True),
        ("ref.fsdp_config.optimizer_offload=true", True),
        ("algorithm.kl_ctrl.target_kl=0.2", True),
        ("rollout.calculate_log_probs=false", True),
        ("rollout.max_num_batched_tokens=512", False),  # the transformers engine reads prompts in such chunks
        ("ref.fsdp_config.param_offload=true", False),
    ],
)
def test_a_key_of_the_schema_is_noted_only_if_this_job_does_not_read_it(override, noted):
    notes = own_job("algorithm.use_kl_in_reward=true", "rollout.name=hf", override).notes
    assert (override.partition("=")[0] in "".join(notes)) == noted
