"""What a job's estimator, loss, corrections and filter make of its step, and which cannot go together."""

import math

import pytest

from tests.support.jobs import job_from_text, own_job, refusal
from trainer.config.load import dump_config
from trainer.config.rehearsal import Lengths
from trainer.config.roles import may_skip_responses, phases

ESTIMATOR, LOSS = "algorithm.adv_estimator=", "actor.policy_loss.loss_mode="
C, F = "algorithm.rollout_correction.", "algorithm.filter_groups."
REWARD_MODEL = "reward_model.enable=true reward_model.model_path=qwen2.5-1.5b"
ONE_UPDATE = "data.train_batch_size=8 actor.ppo_mini_batch_size=8 rollout.n=4"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{ESTIMATOR}grpo_passk", "grpo_passk needs actor_rollout_ref.rollout.n of at least 2"),
        (f"{ESTIMATOR}remax rollout.do_sample=false", "remax compares sampled responses with a greedy one"),
        (f"{ESTIMATOR}gdpo", "gdpo needs algorithm.gdpo_reward_keys"),
        (
            f"{ESTIMATOR}gdpo +algorithm.gdpo_reward_keys=[a] {REWARD_MODEL}",
            "reward_model.enable=true replaces",
        ),
        (
            f"{ESTIMATOR}gdpo +algorithm.gdpo_reward_keys=[a,b] +algorithm.gdpo_reward_weights=[1]",
            "one weight for",
        ),
        (f"{ESTIMATOR}optimal_token_baseline {C}bypass_mode=true", "bypass_mode=true skips"),
        (f"{ESTIMATOR}custom", "needs algorithm.custom_estimator.path"),
        ("actor.policy_loss.custom_loss.path=mine.py", "loss_mode=custom, and that is vanilla"),
        (f"{LOSS}clip_cov actor.policy_loss.clip_cov_lb=6", "clip_cov_lb must be below"),
        (f"{LOSS}gspo {C}bypass_mode=true {C}loss_type=reinforce", "are two losses"),
        (f"{C}rollout_is=token rollout.calculate_log_probs=false", "needs the engine's log-probs"),
        (f"{C}rollout_is=token {C}rollout_is_threshold=0.5_2", "has 0.52, and needs a ratio of at least 1"),
        (f"{C}rollout_is=token {C}rollout_is_threshold=2.0_0.5", "rollout_is_threshold has 2.0_0.5"),
        (f"{C}rollout_is=token {C}rollout_is_threshold=null", "rollout_is_threshold has null"),
        (f"{C}rollout_rs=token_k4 {C}rollout_rs_threshold=2", "has no rule 'token_k4'"),
        (f"{C}rollout_rs=token_k1", f"needs {C}rollout_rs_threshold"),
        (f"{C}rollout_rs=token_k2 {C}rollout_rs_threshold=0.5_2.0", "one positive number"),
        (f"{C}rollout_rs=token_k2 {C}rollout_rs_threshold='1,2'", "one for each rule"),
        (
            f"{C}rollout_rs=token_k1 {C}rollout_rs_threshold=2 {C}rollout_rs_threshold_lower=0.5",
            "is only for token,",
        ),
        ("data.gen_batch_size=2048", f"unless {F}enable=true"),
        (f"{F}enable=true {F}metric=null", f"needs {F}metric"),
        (f"{F}enable=true {REWARD_MODEL}", "needs scores while the engine is awake"),
        (
            f"{F}enable=true {F}metric=seq_final_reward algorithm.use_kl_in_reward=true",
            "not known between rounds",
        ),
        (f"{F}enable=true {F}max_num_gen_batches=3 data.gen_batch_size=256", "cannot fill"),
        (f"{F}enable=true data.gen_batch_size=100000000", "data.gen_batch_size × "),
    ],
)
def test_a_combination_that_cannot_work_is_refused_by_name(overrides, message):
    assert message in refusal(*overrides.split())


@pytest.mark.parametrize(
    ("overrides", "has_pass"),
    [
        (f"{ESTIMATOR}rloo", False),
        (f"{ESTIMATOR}optimal_token_baseline", True),
        (f"{ESTIMATOR}rloo {C}rollout_is=token", True),
        (f"{ESTIMATOR}rloo actor.ppo_epochs=2 {C}bypass_mode=true", False),
    ],
)
def test_the_old_log_probs_get_a_pass_only_if_something_needs_it(overrides, has_pass):
    assert ("old_log_prob" in phases(own_job(*f"{ONE_UPDATE} {overrides}".split()).config)) == has_pass


@pytest.mark.parametrize(
    "overrides",
    [
        "actor.use_kl_loss=true",
        "actor.entropy_coeff=0.01",
        f"{LOSS}kl_cov",
        f"{LOSS}custom actor.policy_loss.custom_loss.path=mine.py",
        f"{C}bypass_mode=true {C}loss_type=reinforce {C}rollout_is=token {C}rollout_is_batch_normalize=true",
    ],
)
def test_no_response_is_skipped_where_it_could_change_the_gradient(overrides):
    assert may_skip_responses(own_job().config)
    assert not may_skip_responses(own_job(*overrides.split()).config)


def test_an_older_rule_bounds_the_ratio_and_k1_bounds_its_inverse():
    def rule(*overrides):
        (found,) = own_job(
            *(C + each for each in overrides)
        ).config.algorithm.rollout_correction.rejection_rules()
        return found.scope, round(math.exp(found.low), 9), round(math.exp(found.high), 9)

    assert rule("rollout_rs=seq_mean_k1", "rollout_rs_threshold=0.8_2.0") == ("seq_mean", 0.8, 2.0)
    older = ("rollout_rs=geometric", "rollout_rs_threshold=2.0", "rollout_rs_threshold_lower=0.8")
    assert rule(*older) == ("seq_mean", 0.5, 1.25)


def test_thresholds_survive_a_dump(tmp_path):
    overrides = ("rollout_is=token", "rollout_is_threshold='0.5_2'", "rollout_rs='token_k1, seq_max_k2'")
    config = own_job(*(C + each for each in overrides), f"{C}rollout_rs_threshold='0.6_1.6, 2.5'").config
    assert job_from_text(tmp_path, dump_config(config)).config == config
    assert config.algorithm.rollout_correction.weight_bounds() == (0.5, 2.0)


def test_keys_that_the_algorithm_does_not_read_are_noted():
    keys = (
        "actor.tau_pos=2",
        "actor.clip_ratio_c=9",
        "algorithm.gamma=0.9",
        f"{F}metric=acc",
        f"{C}loss_type=reinforce",
    )
    notes = "\n".join(
        own_job(f"{LOSS}geo_mean", f"{ESTIMATOR}opo", "actor.loss_agg_mode=token-sum", *keys).notes
    )
    assert all(key.partition("=")[0] in notes for key in keys)
    assert "geo_mean is always seq-mean-token-mean" in notes


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("reward_model.overlong_buffer={enable:true,len:8}", "penalty_factor is 0"),
        (
            f"{ESTIMATOR}gdpo algorithm.gdpo_reward_keys=[a] algorithm.use_kl_in_reward=true",
            "no penalty: algorithm.use_kl_in_reward",
        ),
        (f"{REWARD_MODEL} custom_reward_function.path=mine.py", "your reward function only validates"),
    ],
)
def test_a_part_of_the_reward_that_is_not_trained_on_is_noted(overrides, words):
    assert words in "\n".join(own_job(*overrides.split()).notes)


@pytest.mark.parametrize(("size", "limit", "rounds"), [(8, 0, 2), (24, 10, 1), (3, 0, 6), (3, 4, 4)])
def test_assumed_lengths_fix_the_rounds_as_if_half_the_groups_were_kept(size, limit, rounds):
    overrides = f"{ONE_UPDATE} {F}enable=true {F}max_num_gen_batches={limit} data.gen_batch_size={size}"
    config = own_job(*overrides.split()).config
    assert Lengths.typical(config).rounds_in(config) == rounds
    first_format = Lengths.model_validate_json('{"prompts": [3], "responses": [2]}')
    assert first_format.rounds_in(config) == math.ceil(8 / size)
    assert Lengths.typical(config).rounds_in(own_job(*ONE_UPDATE.split()).config) == 1
