import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.jobs import own_job
from tests.trainer.config.verl_composition import composed
from trainer.config.keys import ACTOR, ENGINE_ARGUMENTS, FIELDS, MODEL, REF, REWARD_ARGUMENTS, ROLLOUT
from trainer.config.load import load_job
from trainer.config.verl.differences import in_verl
from trainer.config.verl.export import ADDED_KEYS, changed_overrides, verl_overrides
from trainer.config.verl.kept import keys_to_keep
from trainer.errors import InputError

KL = "algorithm.use_kl_in_reward=true"
CORRECTION = "algorithm.rollout_correction"
CRITIC_LIMIT = "critic.ppo_infer_max_token_len_per_gpu"  # the only one that verl reads


def exported(*arguments, searched=(), **flags):
    overrides, notes = verl_overrides(own_job(*arguments, **flags).config, searched)
    return composed(overrides), "\n".join(notes)


def appended(script, changes):
    """What verl reads from a script with the changed-only overrides appended, and the notes."""
    job = own_job(*script, gpus=8).config
    overrides, notes = changed_overrides(job, job.with_values(changes))
    return composed([*script, *overrides]), "\n".join(notes)


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("actor.ppo_epochs=2", "critic.ppo_epochs=1", "actor.clip_ratio=0.1", "actor.shuffle=true"),
        ("actor.ulysses_sequence_parallel_size=2", "ref.ulysses_sequence_parallel_size=1"),
        ("actor.ppo_max_token_len_per_gpu=9000", "ref.log_prob_max_token_len_per_gpu=16384"),
        ("ref.fsdp_config.param_offload=true", "trainer.balance_batch=false", "trainer.experiment_name=x"),
    ],
)
def test_verl_gets_every_value_of_the_job_or_a_note_names_the_key(arguments):
    config = own_job(KL, "data.val_files=[a.json,b.json]", *arguments, gpus=4).config
    overrides, notes = verl_overrides(config, [])
    theirs = composed(overrides)
    ours = {
        key: json.loads(json.dumps(config.value(key))) for key in FIELDS.keys() - ADDED_KEYS if in_verl(key)
    }
    ours |= {"data.train_files": "train.parquet", REWARD_ARGUMENTS: None}
    ours |= {"global_profiler.tool": None, "global_profiler.steps": None}
    differing = {key for key, value in ours.items() if theirs(key) != value}
    assert "critic.model.use_fused_kernels" in differing and len(differing) <= 3
    assert [key for key in differing if f"{key}=" not in "".join(notes)] == []


def test_the_kernels_are_exported_but_for_the_critics_fused_head():
    theirs, notes = exported()
    assert theirs(f"{MODEL}.use_fused_kernels") and theirs(f"{MODEL}.use_liger")
    assert theirs("critic.model.use_liger") and not theirs("critic.model.use_fused_kernels")
    assert "critic.model.use_fused_kernels=True" in notes


def test_the_export_loads_here_as_the_same_job():
    config = own_job(
        *("actor.clip_ratio=0.1", "actor.clip_ratio_high=0.2", "critic.ppo_max_token_len_per_gpu=9000"),
        *("critic.ulysses_sequence_parallel_size=2", "trainer.max_actor_ckpt_to_keep=2", KL),
        *("data.val_files=['a b.json',c.json]", "rollout.engine_kwargs.vllm={a:{b:[1,2]},c:{}}"),
        "actor_rollout_ref.model.custom_chat_template='{{ \"\\${x}\" }}'",
        model="qwen2-7b",
        gpus=4,
    ).config
    overrides, _ = verl_overrides(config, [f"{ROLLOUT}.gpu_memory_utilization"])
    assert f"{ROLLOUT}.gpu_memory_utilization=0.5" in overrides
    assert load_job(None, overrides).config == config
    theirs = composed(overrides)
    assert (theirs(CRITIC_LIMIT), theirs("critic.fsdp.ulysses_sequence_parallel_size")) == (9000, 2)
    assert theirs("trainer.max_critic_ckpt_to_keep") == 2
    assert theirs(f"{MODEL}.custom_chat_template") == '{{ "${x}" }}'


def test_every_key_that_verl_has_can_be_exported():
    theirs, notes = exported(
        KL, "reward_model.enable=true", "reward_model.model.path=a/b", searched=FIELDS, device="cpu"
    )
    assert theirs(f"{ROLLOUT}.name") == theirs("reward.reward_model.rollout.name") == "vllm"
    assert f"{MODEL}.gradient_checkpointing_share=1.0" in notes and "add data.val_files" in notes


@pytest.mark.parametrize(
    "arguments",
    [
        f"""algorithm.adv_estimator=rloo {ACTOR}.policy_loss.loss_mode=sapo {ACTOR}.tau_neg=1.5
        data.gen_batch_size=2048 algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc
        reward.reward_manager.name=dapo reward.reward_kwargs.overlong_buffer_cfg.enable=true
        reward.reward_kwargs.overlong_buffer_cfg.len=64 reward.reward_kwargs.max_resp_len=500
        trainer.log_val_generations=3 trainer.rollout_data_dir=a trainer.validation_data_dir=b""",
        f"""algorithm.adv_estimator=gdpo algorithm.gdpo_reward_keys=[a,b] algorithm.gdpo_reward_weights=[1,2]
        {ACTOR}.policy_loss.loss_mode=kl_cov {ACTOR}.policy_loss.kl_cov_ratio=0.1
        {CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=0.5_2.0
        {CORRECTION}.rollout_rs='token_k1,seq_max_k2' {CORRECTION}.rollout_rs_threshold='0.6_1.6,2.5'""",
    ],
)
def test_the_algorithms_and_rewards_keys_reach_verl_and_load_here_again(arguments):
    config = own_job("rollout.n=4", *arguments.split()).config
    overrides, _ = verl_overrides(config, [])
    theirs = composed(overrides)
    for key in (argument.partition("=")[0] for argument in arguments.split()):
        assert theirs(key) == json.loads(json.dumps(config.value(key))), key
    assert load_job(None, overrides).config == config


def test_verl_gets_the_defaults_that_its_length_penalty_lacks():
    theirs, _ = exported("reward_model.overlong_buffer={enable:true,len:64}")
    assert theirs("reward.reward_manager.name") == "dapo"
    assert theirs("reward.reward_kwargs") == {
        "overlong_buffer_cfg": {"enable": True, "len": 64, "penalty_factor": 0, "log": False},
        "max_resp_len": 512,
    }


def test_verl_gets_the_switches_that_an_estimator_needs_there():
    theirs, notes = exported("algorithm.adv_estimator=optimal_token_baseline")
    assert theirs(f"{ACTOR}.calculate_sum_pi_squared") and "trainer.use_v1=False" in notes
    assert not theirs("trainer.use_v1") and not theirs(f"{MODEL}.use_fused_kernels")


def test_an_older_rule_of_rejection_becomes_the_one_that_keeps_the_same_tokens():
    older = ("rollout_rs=geometric", "rollout_rs_threshold=1.25", "rollout_rs_threshold_lower=0.5")
    theirs, _ = exported(*(f"{CORRECTION}.{setting}" for setting in older))
    assert theirs(f"{CORRECTION}.rollout_rs") == "seq_mean_k1"
    assert list(map(float, theirs(f"{CORRECTION}.rollout_rs_threshold").split("_"))) == [0.8, 2]


@pytest.mark.parametrize(
    "arguments",
    [
        "algorithm.custom_estimator.path=mine.py algorithm.adv_estimator=custom",
        f"{ACTOR}.policy_loss.custom_loss.path=mine.py actor.policy_loss.loss_mode=custom",
        "reward.reward_manager.name=batch custom_reward_function.path=reward.py",
        f"{CORRECTION}.rollout_token_veto_threshold=0.001",
        f"{ACTOR}.policy_loss.loss_mode=gspo {CORRECTION}.bypass_mode=true",
        "algorithm.adv_estimator=remax algorithm.filter_groups.enable=true",
        "trainer.mixed_precision=fp32",
        "critic.model.lora_rank=8",
        f"{ROLLOUT}.ignore_eos=true rollout.name=sglang",
        f"{ACTOR}.ppo_mini_batch_size=12",
    ],
)
def test_what_verl_cannot_train_is_refused_by_name(arguments):
    config = own_job(*arguments.split(), gpus=8).config
    with pytest.raises(InputError) as caught:
        verl_overrides(config, [])
    assert arguments.split()[0] in str(caught.value)


def test_changed_only_warns_where_the_micro_batch_changes_verls_gradient():
    _, notes = appended(
        [f"{ACTOR}.policy_loss.loss_mode=geo_mean"], {f"{ACTOR}.ppo_max_token_len_per_gpu": 8192}
    )
    assert "loss_mode=geo_mean per micro-batch" in notes


def test_changed_only_warns_of_a_mini_batch_that_verl_cannot_split():
    _, notes = appended([f"{ACTOR}.ppo_mini_batch_size=12"], {f"{ROLLOUT}.max_num_seqs": 512})
    assert "cannot split 12 sequences evenly over 8 ranks" in notes


def test_the_critics_micro_batch_size_becomes_a_token_limit():
    theirs, notes = exported("critic.ppo_micro_batch_size_per_gpu=4")
    assert (theirs(CRITIC_LIMIT), theirs("critic.use_dynamic_bsz")) == (4 * 1024, True)
    assert "critic.ppo_micro_batch_size_per_gpu=4" in notes


def test_fixed_log_prob_batches_become_a_limit_beside_a_dynamic_update():
    theirs, notes = exported("rollout.log_prob_micro_batch_size_per_gpu=2")
    assert theirs(f"{ROLLOUT}.log_prob_use_dynamic_bsz") and theirs(f"{ACTOR}.use_dynamic_bsz")
    assert theirs(f"{ROLLOUT}.log_prob_max_token_len_per_gpu") == 2 * 1024
    assert "log_prob_use_dynamic_bsz=True" in notes


def test_under_lora_the_reference_model_gets_only_the_size_that_verl_asks_for():
    theirs, notes = exported("actor.ppo_micro_batch_size_per_gpu=2", KL, f"{MODEL}.lora_rank=8")
    assert theirs(f"{REF}.log_prob_micro_batch_size_per_gpu") and "Left out, because under LoRA" in notes


def test_a_log_prob_limit_becomes_a_size_beside_a_fixed_update():
    theirs, _ = exported("actor.ppo_micro_batch_size_per_gpu=2", KL)
    assert not theirs(f"{ROLLOUT}.log_prob_use_dynamic_bsz") and theirs(f"{REF}.log_prob_use_dynamic_bsz")
    assert [theirs(f"{part}.log_prob_micro_batch_size_per_gpu") for part in (ROLLOUT, REF)] == [16, 16]


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ((), (15, 30, 30)),  # of 15 and 60 sequences on a rank
        (("actor.ulysses_sequence_parallel_size=2",), (15, 30, 30)),  # of 30 and 120
        (("actor.ulysses_sequence_parallel_size=8",), (15, 32, 32)),  # of 120 and 480
        (("data.train_batch_size=60",), (15, 15, 15)),  # verl pads it to 72 prompts, 45 sequences on a rank
    ],
)
def test_micro_batch_sizes_divide_a_ranks_batch(arguments, sizes):
    theirs, notes = exported(
        *(KL, "data.train_batch_size=96", "actor.ppo_mini_batch_size=24", "rollout.n=5"),
        *("actor.ppo_micro_batch_size_per_gpu=16", "rollout.log_prob_micro_batch_size_per_gpu=32"),
        *("ref.log_prob_micro_batch_size_per_gpu=32", *arguments),
        gpus=8,
    )
    log_probs = [theirs(f"{part}.log_prob_micro_batch_size_per_gpu") for part in (ROLLOUT, REF)]
    assert (theirs(f"{ACTOR}.ppo_micro_batch_size_per_gpu"), *log_probs) == sizes
    assert "divides a rank's" in notes


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("data.train_files=shards", "list them in data.train_files"),
        ("data.val_files=val.jsonl.gz", "list them in data.val_files"),
        ("data.truncation=right", "cuts overlong prompts on the left"),
        ("trainer.total_training_steps=500", "stops after trainer.total_epochs=30"),
        (f"{MODEL}.override_config.rope_theta=1000000", "depends on rope_theta"),
    ],
)
def test_what_depends_on_the_users_files_gets_a_note(argument, words):
    assert words in "".join(verl_overrides(own_job(argument, gpus=8).config, [])[1])
    assert words not in "".join(verl_overrides(own_job(gpus=8).config, [])[1])


def test_the_chunk_size_is_exported_where_verl_reads_it():
    chunk = "actor.entropy_from_logits_chunk_size=512"
    theirs, notes = exported(chunk, f"{MODEL}.use_fused_kernels=false", "actor.entropy_checkpointing=true")
    names = ("entropy_from_logits_chunk_size", "entropy_from_logits_with_chunking", "entropy_checkpointing")
    assert [theirs(f"{ACTOR}.fsdp_config.{name}") for name in names] == [512, True, False]
    assert "logits of a whole micro-batch" in notes
    assert f"of their own: actor_rollout_ref.{chunk}" in exported(chunk)[1]


def test_greedy_decoding_is_exported_without_do_sample():
    theirs, _ = exported(
        "rollout.do_sample=false", "rollout.temperature=0", "rollout.val_kwargs.temperature=0.6"
    )
    assert [theirs(f"{ROLLOUT}.{key}") for key in ("top_k", "temperature", "val_kwargs.temperature")] == [
        1,
        1,
        0,
    ]


def test_arguments_keep_their_names_and_only_their_environment_references_are_live(monkeypatch):
    arguments = {"api_key": "${oc.env:JUDGE}", "headers": [{"a": "x ${oc.env:JUDGE}"}], "text": "${x}"}
    arguments["weights"] = {"gpt-4.1": 1, "a b:c": 2}
    text = {"trainer.experiment_name": "${oc.env:JUDGE}"}
    config = own_job().config.with_values(
        {REWARD_ARGUMENTS: arguments, ENGINE_ARGUMENTS["vllm"]: {"a.b": 1}} | text
    )
    monkeypatch.setenv("JUDGE", "abc123")
    overrides, _ = verl_overrides(config, [])
    theirs = composed(overrides)
    assert "abc123" not in "".join(overrides)
    assert theirs(REWARD_ARGUMENTS) == arguments | {"api_key": "abc123", "headers": [{"a": "x abc123"}]}
    assert (theirs(ENGINE_ARGUMENTS["vllm"]), theirs("trainer.experiment_name")) == (
        {"a.b": 1},
        "${oc.env:JUDGE}",
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.text("\\\"'${} ,=[]é1e.-", min_size=1).filter(str.strip) | st.sampled_from(["null", "True", "1e3"]))
def test_any_text_survives_the_export(name):
    overrides, _ = verl_overrides(own_job().config.with_values({"trainer.experiment_name": name}), [])
    assert load_job(None, overrides).config.trainer.experiment_name == name


def test_changed_only_pins_the_keys_that_follow_in_verl():
    script = [KL, f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.ppo_max_token_len_per_gpu=24000"]
    changes = {f"{ACTOR}.ppo_max_token_len_per_gpu": 8192, f"{ACTOR}.ulysses_sequence_parallel_size": 2}
    theirs, _ = appended(script, changes)
    assert {key: theirs(key) for key in changes} == changes
    assert [theirs(f"{part}.log_prob_max_token_len_per_gpu") for part in (ROLLOUT, REF)] == [24000, 24000]
    assert theirs(f"{REF}.ulysses_sequence_parallel_size") == 1


def test_changed_only_gives_the_sizes_that_a_switch_to_fixed_batches_needs():
    changes = {f"{ACTOR}.use_dynamic_bsz": False, f"{ACTOR}.ppo_micro_batch_size_per_gpu": 8}
    theirs, _ = appended([KL, f"{ACTOR}.use_dynamic_bsz=true"], changes)
    assert theirs("critic.use_dynamic_bsz") and theirs(f"{REF}.log_prob_use_dynamic_bsz")
    assert [theirs(f"{part}.log_prob_micro_batch_size_per_gpu") for part in (ROLLOUT, REF)] == [16, 16]


def test_changed_only_replaces_the_spellings_that_a_script_may_use():
    ulysses = f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size"
    changes = {f"{ACTOR}.ulysses_sequence_parallel_size": 1, "critic.ppo_max_token_len_per_gpu": 4096}
    theirs, _ = appended([f"{ulysses}=2", f"+{CRITIC_LIMIT}=9000"], changes)
    assert (theirs(ulysses), theirs(CRITIC_LIMIT)) == (1, 4096)


def test_changed_only_sets_what_a_change_needs_and_names_what_else_was_measured():
    theirs, notes = appended([], {f"{ACTOR}.fsdp_config.offload_policy": True})
    assert (theirs(f"{ACTOR}.strategy"), theirs(f"{MODEL}.use_fused_kernels")) == ("fsdp2", True)
    assert theirs(f"{ROLLOUT}.tensor_model_parallel_size") == 2
    assert f"{ROLLOUT}.tensor_model_parallel_size=1" in notes


def test_changed_only_leaves_the_models_alone_for_an_engine_knob():
    job = own_job().config
    overrides, _ = changed_overrides(job, job.with_values({f"{ROLLOUT}.max_num_seqs": 512}))
    assert overrides == [f"{ROLLOUT}.max_num_seqs=512", f"{ROLLOUT}.max_model_len=1024"]


def exported_with_kept_keys(*arguments):
    job = own_job(*arguments)
    kept = json.loads(json.dumps(keys_to_keep(job)))  # as a study stores them
    overrides, notes = verl_overrides(job.config, [], kept)
    return composed(overrides), "\n".join(notes), json.dumps(kept)


def test_keys_with_no_effect_here_reach_verl():
    values = {
        "ray_kwargs.ray_init.num_cpus": 32,
        "ray_kwargs.ray_init.runtime_env.env_vars.NCCL_DEBUG": "WARN",
        f"{ACTOR}.checkpoint.save_contents": ["model", "hf_model"],
        f"{ROLLOUT}.max_model_len": 4096,
        "trainer.logger": ["console", "mlflow"],
    }
    theirs, _, _ = exported_with_kept_keys(*(f"{key}={json.dumps(value)}" for key, value in values.items()))
    assert {key: theirs(key) for key in values} == values


def test_no_secret_of_a_kept_key_is_stored(monkeypatch):
    monkeypatch.setenv("HUB", "from-the-environment")
    variables = "ray_kwargs.ray_init.runtime_env.env_vars"
    theirs, notes, stored = exported_with_kept_keys(
        f"{variables}.WANDB_API_KEY=hunter2",
        f"{variables}.HF_TOKEN=${{oc.env:HUB}}",
        f"{variables}.https_proxy='http://me:hunter2@proxy:80'",
    )
    assert "hunter2" not in stored and "from-the-environment" not in stored
    assert theirs(variables) == {"HF_TOKEN": "from-the-environment"}
    assert f"add these yourself: {variables}.WANDB_API_KEY, {variables}.https_proxy." in notes


def test_a_kept_key_that_verl_dropped_or_that_would_not_fit_is_named():
    theirs, notes, _ = exported_with_kept_keys(
        "rollout.layer_name_map.a=b", "rollout.free_cache_engine=false"
    )
    assert theirs(f"{ROLLOUT}.free_cache_engine") and "free_cache_engine=True" in notes
    assert (
        theirs(f"{ROLLOUT}.layer_name_map") is None
        and f"list these keys: {ROLLOUT}.layer_name_map.a" in notes
    )


def test_a_kept_key_that_would_stop_verl_or_change_its_training_is_left_out():
    theirs, notes, _ = exported_with_kept_keys(
        "rollout.mode=sync", "trainer.use_v1=false", "algorithm.filter_groups.enable=true", "rollout.n=4"
    )
    assert (theirs(f"{ROLLOUT}.mode"), theirs("trainer.use_v1")) == ("async", True)
    assert f"{ROLLOUT}.mode" in notes and "trainer.use_v1" in notes
    assert not exported_with_kept_keys("trainer.use_v1=false")[0]("trainer.use_v1")


@pytest.mark.parametrize(("ours", "name", "length"), [("hf", "vllm", 1024), ("sglang", "sglang", None)])
def test_each_engine_has_its_name_in_verl(ours, name, length):
    theirs, notes = exported(f"rollout.name={ours}", "rollout.max_num_batched_tokens=4096")
    assert (theirs(f"{ROLLOUT}.name"), theirs(f"{ROLLOUT}.max_model_len")) == (name, length)
    assert ("does not pass them to SGLang" in notes) == (ours == "sglang")


def test_lora_and_sglang_s_arguments_reach_verl():
    values = {
        f"{MODEL}.lora_rank": 32,
        f"{MODEL}.lora_alpha": 64,
        f"{MODEL}.target_modules": ["q_proj", "v_proj"],
        f"{ROLLOUT}.name": "sglang",
        f"{ROLLOUT}.engine_kwargs.sglang.attention_backend": "triton",
    }
    theirs, _ = exported(KL, *(f"{key}={json.dumps(value)}" for key, value in values.items()))
    assert {key: theirs(key) for key in values} == values


@pytest.mark.parametrize(
    ("engine", "rank", "merged"), [("vllm", 512, False), ("vllm", 1024, True), ("sglang", 8, True)]
)
def test_an_adapter_that_verl_s_engine_cannot_serve_is_merged(engine, rank, merged):
    theirs, _ = exported(f"rollout.name={engine}", f"{MODEL}.lora_rank={rank}")
    assert theirs(f"{MODEL}.lora.merge") == merged


@pytest.mark.parametrize(("gpus", "engine_gpus"), [(1, 1), (8, 2)])
def test_verl_trains_on_the_reward_model_and_can_start_its_engine(gpus, engine_gpus):
    arguments = (
        "reward_model.enable=true",
        "reward_model.model.path=a/b",
        "custom_reward_function.path=f.py",
    )
    theirs, notes = exported(*arguments, gpus=gpus)
    assert theirs("reward.custom_reward_function.path") is None and "function.path=null" in notes
    assert theirs("reward.reward_model.rollout.tensor_model_parallel_size") == engine_gpus
