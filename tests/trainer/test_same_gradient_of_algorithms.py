"""No knob changes the gradient of any registered estimator or loss, nor does skipping responses.

Two real ranks run two steps of each case: one with every sequence split between them, and one with the
sequences shared out. tests/support/whole_batch.py then works out each gradient again in one piece.
"""

from itertools import zip_longest
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.layouts import MODELS, A, fsdp, micro_batch, tokens, ulysses, under
from tests.support.models import make_model, make_parquet
from tests.support.plain_ppo import Padded, load, tokenizer_of, with_weights
from tests.support.recordings import assert_same, rows_of, run_ranks
from tests.support.whole_batch import WholeStep
from trainer.config.rules import problems
from trainer.config.schema import Config
from trainer.specs.algorithms import ESTIMATORS, POLICY_LOSSES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # the first test waits for all the cases

ACTOR, LOSS, CORRECTION = A + "actor", A + "actor.policy_loss", "algorithm.rollout_correction"
#: With ``rare``, most groups score alike.
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info, rare=None):
    code = sum(map(ord, solution_str))
    score = code % 11 / 4 - 1 if rare is None else float(code % 7 == rare)
    return {"score": score, "acc": code % 4 == 1, "style": len(solution_str) / 8}
"""
OWN_ALGORITHM = """
from trainer.algorithms.losses import PolicyLoss

def estimate_advantages(batch):
    baseline = batch.greedy_scores + batch.reward_values["style"]
    return {"advantages": batch.per_token(batch.totals() - baseline) * batch.columns["sum_pi_squared"]}

def policy_loss(tokens):
    mean = tokens.sequence_mean(tokens.log_probs)
    return PolicyLoss(-tokens.advantages * mean.square(), {"sequence_log_prob": mean})
"""
# Mini-batches of 4 and 3 prompts divide evenly among no ranks. Updates are large, so that the clips act.
JOB = {
    "data.train_batch_size": 7,
    "data.max_prompt_length": 13,
    "data.max_response_length": 7,
    "algorithm.adv_estimator": "grpo",
    "algorithm.gamma": 0.9,
    "algorithm.gdpo_reward_keys": ["acc", "style"],
    "algorithm.gdpo_reward_weights": [1, 0.5],
    "algorithm.kl_ctrl.kl_coef": 0.1,
    "trainer.device": "cpu",
    "trainer.n_gpus_per_node": 2,
    **under([A + "rollout"], name="hf", n=3, temperature=0.8),
    **under([ACTOR], entropy_coeff=0.05, clip_ratio_high=0.28),
    **under([LOSS], clip_cov_ratio=0.1, clip_cov_lb=0.1, kl_cov_ratio=0.2),
    **under([ACTOR, "critic"], ppo_mini_batch_size=4, **{"optim.lr": 3e-3}),
}
LAYOUTS = (ulysses(2) | tokens(20), ulysses(1) | micro_batch(2) | fsdp(reshard_after_forward=False))
KL_IN_REWARD = {"algorithm.use_kl_in_reward": True}
BY_SEQUENCE = under([ACTOR, "critic"], loss_agg_mode="seq-mean-token-mean")
SKIPPING = {ACTOR + ".entropy_coeff": 0, "reward.custom_reward_function.reward_kwargs": {"rare": 3}}
ONE_UPDATE = {ACTOR + ".ppo_mini_batch_size": 7}


def loss(name):
    return {LOSS + ".loss_mode": name}


def correction(**values):
    return under([CORRECTION], **values)


REJECTION = correction(rollout_rs="token_k1,seq_max_k2", rollout_rs_threshold="0.7_1.4,0.15")
REINFORCE = correction(bypass_mode=True, loss_type="reinforce")
#: Every entry of both registries, under one of its names. Each case takes one from each, to save time.
_ESTIMATORS = list({spec: name for name, spec in reversed(ESTIMATORS.items())}.values())[::-1]
PAIRS = list(zip_longest(_ESTIMATORS, POLICY_LOSSES))
CASES = {
    **{
        f"{estimator or 'grpo'} with {name or 'vanilla'}": {"algorithm.adv_estimator": estimator or "grpo"}
        | loss(name or "vanilla")
        | KL_IN_REWARD
        | correction(rollout_is="token")
        for estimator, name in PAIRS
    },
    **{
        f"skipping {name}": loss(name) | SKIPPING
        for name, spec in POLICY_LOSSES.items()
        if spec.needs_advantage
    },
    "skipping with one update": SKIPPING | ONE_UPDATE | BY_SEQUENCE,
    "skipping in bypass mode": SKIPPING | REJECTION | correction(bypass_mode=True),
    "skipping whole mini-batches": SKIPPING | {ACTOR + ".ppo_mini_batch_size": 1},
    "rejection with a critic": {"algorithm.adv_estimator": "gae"} | REJECTION | BY_SEQUENCE,
    "rejection in gspo": loss("gspo") | REJECTION | BY_SEQUENCE | ONE_UPDATE,
    "weights by sequence": {"algorithm.adv_estimator": "optimal_token_baseline"}
    | correction(rollout_is="sequence", rollout_is_threshold="0.6_1.7", rollout_is_batch_normalize=True)
    | correction(rollout_rs="geometric", rollout_rs_threshold=1.2, rollout_token_veto_threshold=0.65),
    "bypass": REINFORCE | REJECTION | BY_SEQUENCE | KL_IN_REWARD | correction(rollout_is="sequence"),
    "bypass normalised": REINFORCE
    | correction(rollout_is="token", rollout_is_batch_normalize=True)
    | under([ACTOR], ppo_epochs=2, shuffle=True, use_kl_loss=True, kl_loss_coef=0.1),
    "dynamic sampling": {"algorithm.adv_estimator": "gdpo", "data.gen_batch_size": 5}
    | under(["algorithm.filter_groups"], enable=True, metric="acc"),
    "dynamic sampling with remax": {"algorithm.adv_estimator": "remax", "data.gen_batch_size": 9}
    | under(["algorithm.filter_groups"], enable=True, metric="acc"),
    "the user's own": {"algorithm.adv_estimator": "custom"}
    | loss("custom")
    | under(["algorithm.custom_estimator"], needs=["greedy_rollout", "sum_pi_squared"], reward_keys=["style"])
    | under(["algorithm.custom_estimator", LOSS + ".custom_loss"], path="own.py"),
}


def case_of(entry):
    """The name of the first case with this estimator or loss."""
    return next(name for name in CASES if entry in name.split(" with "))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Gives a case's config and record for each of its steps."""
    folder = tmp_path_factory.mktemp("algorithms")
    (folder / "reward.py").write_text(REWARD)
    (folder / "own.py").write_text(OWN_ALGORITHM)
    make_model(folder / "model", eos_token_id=[3, *range(52, 64)])  # for responses of every length
    job = JOB | under(MODELS, path="model") | {"reward.custom_reward_function.path": "reward.py"}
    job["data.train_files"] = [str(make_parquet(folder / "train.parquet", 14))]
    jobs = {}
    for name, case in CASES.items():
        values = {
            key: str(folder / value) if key.endswith("path") else value for key, value in (job | case).items()
        }
        jobs[name] = [Config().with_values(values | layout) for layout in LAYOUTS]
        assert not any(map(problems, jobs[name]))
    printed = run_ranks("tests.support.recording_rank", jobs, folder / "out", ranks=2)

    def steps(name):
        assert (folder / "out" / f"{name}.pt").exists(), printed
        return list(
            zip(jobs[name], torch.load(folder / "out" / f"{name}.pt", weights_only=False), strict=True)
        )

    return steps


def results_of(config, sequences):
    exec(REWARD, scope := {})
    tokenizer, arguments = (
        tokenizer_of(config.critic.model.path),
        config.reward.custom_reward_function.reward_kwargs,
    )
    texts = [tokenizer.decode(response, skip_special_tokens=True) for _, response in sequences]
    return [scope["compute_score"]("", text, "", {}, **arguments) for text in texts]


def metric(steps, name):
    return [record["metrics"][name] for _, record in steps]


@pytest.mark.parametrize("name", CASES)
def test_same_gradient(recorded, name):
    for number, (config, record) in enumerate(recorded(name), 1):
        greedy = [result["score"] for result in results_of(config, record["greedy"])]
        whole = WholeStep(config, number, record, results_of(config, record["sequences"]), greedy)
        for role, updates in record["updates"].items():
            learner = config.critic if role == "critic" else config.actor_rollout_ref.actor
            for at, (update, rows) in enumerate(zip(updates, rows_of(config, learner, number), strict=True)):
                expected = whole.gradients(role, update["before"], rows, at)
                if any(gradient.any() for gradient in expected.values()):
                    assert_same(update["gradients"], expected, f"step {number}, {role}'s mini-batch {at}")
                else:
                    assert not any(gradient.any() for gradient in update["gradients"].values())
        # These are means over tokens whose current log-probs a skipped response does not have.
        partial = (
            ("actor/ppo_kl", "actor/pg_clipfrac")
            if name in ("skipping cispo", "skipping in bypass mode")
            else ("actor/ppo_kl",)
        )
        for key, values in whole.metrics.items():
            if not (record["metrics"].get("actor/skipped_response_fraction") and key.startswith(partial)):
                assert record["metrics"][key] == pytest.approx(fmean(values), rel=1e-3, abs=1e-5), key
        assert record["metrics"]["actor/grad_norm"] > 0


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("skipping")])
def test_skipped_responses_get_no_backward_pass(recorded, name):
    for config, record in recorded(name):
        scores = torch.tensor([result["score"] for result in results_of(config, record["sequences"])]).view(
            -1, 3
        )
        alike = (scores.std(dim=1) == 0).repeat_interleave(3)
        assert 0 < record["metrics"]["actor/skipped_response_fraction"] == alike.double().mean() < 1
        assert record["trained"] == set((~alike).nonzero().flatten().tolist())


def test_a_mini_batch_that_is_all_skipped_still_steps_the_optimizer(recorded):
    updates = [
        update
        for _, record in recorded("skipping whole mini-batches")
        for update in record["updates"]["actor"]
    ]
    idle = [update for update in updates[1:] if not any(each.any() for each in update["gradients"].values())]
    assert len(updates) == 14
    assert any(
        (update["after"]["lm_head.weight"] - update["before"]["lm_head.weight"]).abs().max() > 1e-4
        for update in idle
    )


def test_an_entropy_term_keeps_every_response(recorded):
    assert all(record["trained"] == set(range(21)) for _, record in recorded(case_of("grpo_passk")))


def test_the_cases_reach_the_hard_parts(recorded):
    for name in ("vanilla", "gspo", "cispo", "geo_mean", "clip_cov"):
        assert all(0 < each < 1 for each in metric(recorded(case_of(name)), "actor/pg_clipfrac")), name
    for name in ("rejection with a critic", "rejection in gspo", "weights by sequence", "bypass"):
        assert all(
            0 < each < 1 for each in metric(recorded(name), "rollout_corr/rollout_rs_masked_fraction")
        ), name
    for key in ("rollout_is_oob_ratio", "rollout_is_veto_fraction"):
        assert max(metric(recorded("weights by sequence"), f"rollout_corr/{key}")) > 0
    assert "timing_s/old_log_prob" not in recorded("bypass")[0][1]["metrics"]


@pytest.mark.parametrize("name", [case_of("remax"), "dynamic sampling with remax"])
def test_remax_compares_with_a_greedy_response_to_the_same_prompt(recorded, name):
    for config, record in recorded(name):
        assert [prompt for prompt, _ in record["greedy"]] == [
            prompt for prompt, _ in record["sequences"][::3]
        ]
        model, greedy = (
            load(AutoModelForCausalLM, config.critic.model.path, "actor"),
            Padded(record["greedy"]),
        )
        with_weights(model, record["updates"]["actor"][0]["before"])
        likeliest = greedy.before_each_response_token(model(greedy.tokens, greedy.attention).logits).argmax(
            -1
        )
        assert (likeliest == greedy.responses)[greedy.mask.bool()].all()


@pytest.mark.parametrize("name", ["dynamic sampling", "dynamic sampling with remax"])
def test_dynamic_sampling_fills_the_batch_with_groups_that_differ(recorded, name):
    for config, record in recorded(name):
        right = torch.tensor([result["acc"] for result in results_of(config, record["sequences"])]).view(7, 3)
        assert (right.any(dim=1) & ~right.all(dim=1)).all()
        found = record["metrics"]
        left = [found[f"training/filter_groups/{kind}_samples"] for kind in ("evicted", "discarded_surplus")]
        assert found["train/num_gen_batches"] * config.data.gen_batch_size == 7 + sum(left)
        assert found["training/rollout_probs_diff_max"] < 1e-5  # each response kept its prompt and log-probs
        assert found["reward_extra/acc/mean"] == pytest.approx(right.double().mean().item())
    assert max(metric(recorded(name), "train/num_gen_batches")) > 1
