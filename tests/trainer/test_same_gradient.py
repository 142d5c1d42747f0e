"""No knob and no number of ranks changes what is trained.

Real ranks run two whole steps of each case. Every mini-batch's gradient is then worked out again, from the
same rollouts and weights, by the plain implementation in tests/support/plain_ppo.py. Two ranks run every
case. One and four ranks run those in which their number matters.
"""

from functools import cache
from statistics import fmean

import pytest
import torch

from tests.support.layouts import MODELS, ROLES, A, fsdp, micro_batch, model, tokens, ulysses, under
from tests.support.models import make_model, make_parquet, make_tokenizer
from tests.support.plain_ppo import PlainStep, classifier_scores, tokenizer_of
from tests.support.processes import ROOT
from tests.support.recordings import assert_same, rows_of, run_ranks
from trainer.config.rules import problems
from trainer.config.schema import Config
from trainer.config.yamlfile import read_yaml

pytestmark = pytest.mark.timeout(1200)  # the first test of a set waits for all of its cases

LEARNERS = (A + "actor", "critic")
END_TOKENS = [3, *range(52, 64)]  # a fifth of the vocabulary, for responses of every length
LONGEST = 20  # prompt plus response
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return 0.3 if extra_info["index"] == 1 else sum(map(ord, solution_str)) % 11 / 5 - 1
"""

# Mini-batches of 4 and 3 prompts divide evenly among no ranks. Updates are large, so that the clips act.
PPO = {
    "data.train_batch_size": 7,
    "data.shuffle": False,
    "data.max_prompt_length": 13,
    "data.max_response_length": 7,
    A + "rollout.name": "hf",
    A + "rollout.n": 3,
    A + "rollout.temperature": 0.8,
    A + "actor.entropy_coeff": 0.05,
    A + "actor.use_kl_loss": True,
    A + "actor.kl_loss_coef": 0.1,
    A + "actor.clip_ratio_high": 0.28,
    A + "actor.clip_ratio_c": 1.5,
    "critic.cliprange_value": 0.05,
    "algorithm.gamma": 0.97,
    "algorithm.lam": 0.9,
    "algorithm.use_kl_in_reward": True,
    "algorithm.kl_ctrl.kl_coef": 0.1,
    "trainer.device": "cpu",
    **under(LEARNERS, ppo_mini_batch_size=4, **{"optim.lr": 3e-3, "optim.weight_decay": 0.1}),
    **tokens(40),
}
GRPO = {"algorithm.adv_estimator": "grpo", "algorithm.use_kl_in_reward": False}
REWARD_MODEL = {"reward.reward_model.enable": True, "reward.reward_model.max_length": 16}
OFFLOADED = fsdp(param_offload=True, optimizer_offload=True)
NO_SYNC = fsdp(use_no_sync_for_gradient_accumulation=True)
SMALL_CHUNKS = under(ROLES[:2], entropy_from_logits_chunk_size=3)
FOUR_RANK_LAYOUTS = {
    "ulysses 4": ulysses(4) | micro_batch(1),  # more ranks than key heads
    "hybrid": fsdp(fsdp_size=2),
    "hybrid offload policy": fsdp(fsdp_size=2, offload_policy=True),
    "roles differ": under(ROLES[:1], ulysses_sequence_parallel_size=2) | {"critic.fsdp.fsdp_size": 2},
}
SWITCHED = "knobs changed between steps"
QUICK = ("defaults", "padded", "offload policy", "grpo", "grpo with one update", "reward model", "llama-tied")
#: One rank has no peer to shard with. Four ranks add layouts, and leave some ranks without a sequence.
ON_ONE_RANK = ("defaults", "padded", "offloaded", "offload policy", "grpo", "reward model", SWITCHED)
ON_FOUR_RANKS = ("defaults", "one sequence a mini-batch", "qwen2-tied", SWITCHED, *FOUR_RANK_LAYOUTS)


def is_quick(ranks, name):
    return ranks == 2 and name in QUICK


def knobs(ranks):
    """Ways to run the same PPO job."""
    anywhere = {
        "defaults": tokens(16384),
        "small limit": tokens(LONGEST) | SMALL_CHUNKS,
        "fixed size": micro_batch(2) | {"trainer.balance_batch": False},
        "unshared prompts": model(share_prompts=False),
        "padded": model(use_remove_padding=False),
        "padded fixed size": model(use_remove_padding=False) | micro_batch(5),
        "no checkpointing": model(enable_gradient_checkpointing=False),
        "half checkpointed": model(gradient_checkpointing_share=0.5),
        "activation offload": model(enable_activation_offload=True, enable_gradient_checkpointing=False),
        "offloaded": OFFLOADED,
        "offloaded without prefetch": OFFLOADED
        | {"trainer.offload_prefetch": False}
        | fsdp(reshard_after_forward=False),
        "offload policy": fsdp(offload_policy=True),
        "offload policy, adding up on the host": fsdp(offload_policy=True, accumulate_on_host=True),
        "offload policy without sync": fsdp(offload_policy=True) | NO_SYNC,
        "no reshard or sync": fsdp(reshard_after_forward=False) | NO_SYNC,
        "other prefetch": fsdp(forward_prefetch=True, backward_prefetch=False),
        "small rollouts": under([A + "rollout"], max_num_seqs=4, max_num_batched_tokens=LONGEST),
    }
    two = {"ulysses 2": ulysses(2), "replicas": fsdp(fsdp_size=1)}
    return anywhere | (two if ranks >= 2 else {}) | (FOUR_RANK_LAYOUTS if ranks == 4 else {})


def jobs():
    """Other things to train."""
    modes = ("token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
    return (
        {mode: under(LEARNERS, loss_agg_mode=mode) for mode in modes}
        | {
            "grpo": GRPO,
            "grpo with one update": GRPO
            | under(LEARNERS, ppo_mini_batch_size=7, loss_agg_mode=modes[-1], loss_scale_factor=11)
            | {"algorithm.norm_adv_by_std_in_grpo": False, A + "actor.use_kl_loss": False},
            "shuffled epochs": under(LEARNERS, ppo_epochs=2, shuffle=True)
            | {"critic.ppo_mini_batch_size": 5},
            "one sequence a mini-batch": under(LEARNERS, ppo_mini_batch_size=1)
            | {"data.train_batch_size": 3, A + "rollout.n": 1},
            "adaptive kl": under(["algorithm.kl_ctrl"], type="adaptive", horizon=10),
            "reward model": REWARD_MODEL,
            "reward model, offload policy": REWARD_MODEL | micro_batch(2) | fsdp(offload_policy=True),
        }
        | {
            name: under(MODELS, path=name)
            for name in ("qwen2-tied", "qwen3", "qwen3-tied", "llama", "llama-tied", "four-layers")
        }
    )


def cases(ranks):
    """Each case's changes to the PPO job, for each of its steps. The other jobs take many knobs at once."""
    many = (
        OFFLOADED
        | NO_SYNC
        | SMALL_CHUNKS
        | tokens(LONGEST)
        | ulysses(min(2, ranks))
        | fsdp(forward_prefetch=True)
    )
    many |= model(enable_activation_offload=True, gradient_checkpointing_share=0.5)
    hybrid = fsdp(fsdp_size=min(2, ranks))
    steady = knobs(ranks) | {name: many | hybrid | job for name, job in jobs().items()}
    every = {name: [values] * 2 for name, values in steady.items()}
    every[SWITCHED] = [hybrid, hybrid | many, hybrid]
    return {name: every[name] for name in {1: ON_ONE_RANK, 2: every, 4: ON_FOUR_RANKS}[ranks]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("same_gradient")
    for kind in ("qwen2", "qwen3", "llama"):
        biased = {"attention_bias": True, "mlp_bias": True} if kind == "llama" else {}
        make_model(folder / kind, kind, eos_token_id=END_TOKENS, **biased)
        # An odd vocabulary shards unevenly.
        make_model(folder / f"{kind}-tied", kind, tied=True, eos_token_id=END_TOKENS, vocab_size=67)
    make_model(folder / "four-layers", eos_token_id=END_TOKENS, num_hidden_layers=4)  # offload chains them
    make_model(folder / "classifier", "llama", classifier=True, seed=1, pad_token_id=3)  # its EOS
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder / "classifier")
    make_parquet(folder / "train.parquet", 14)
    (folder / "reward.py").write_text(REWARD)
    return folder


def configs_of(folder, ranks, name):
    files = under(MODELS, path="qwen2") | {
        "reward.reward_model.model_path": "classifier",
        "reward.custom_reward_function.path": "reward.py",
    }
    for changes in cases(ranks)[name]:
        values = PPO | files | changes | {"trainer.n_gpus_per_node": ranks}
        values |= {key: str(folder / values[key]) for key in files}
        config = Config().with_values(values | {"data.train_files": [str(folder / "train.parquet")]})
        assert not problems(config)
        yield config


@cache
def run_cases(folder, ranks, quick):
    """One set of processes runs many cases. Returns the folder of their records, and what they printed."""
    out = folder / f"{ranks} ranks, {quick=}"
    names = [name for name in cases(ranks) if is_quick(ranks, name) == quick]
    steps = {name: configs_of(folder, ranks, name) for name in names}
    return out, run_ranks("tests.support.recording_rank", steps, out, ranks)


def records_of(folder, ranks, name):
    out, printed = run_cases(folder, ranks, is_quick(ranks, name))
    assert (out / f"{name}.pt").exists(), printed
    return torch.load(out / f"{name}.pt", weights_only=False)


def scores_of(config, record, number):
    n, responses = config.actor_rollout_ref.rollout.n, [response for _, response in record["sequences"]]
    texts = tokenizer_of(config.actor_rollout_ref.model.path).batch_decode(
        responses, skip_special_tokens=True
    )
    if (scorer := config.reward.reward_model).enable:
        replies = [{"role": "assistant", "content": text} for text in texts]
        chats = [[*record["messages"][row // n], reply] for row, reply in enumerate(replies)]
        return classifier_scores(scorer.model_path, chats, scorer.max_length)
    exec(REWARD, scope := {})
    first = (number - 1) * config.data.train_batch_size % 14
    return [
        scope["compute_score"]("", text, "", {"index": first + row // n}) for row, text in enumerate(texts)
    ]


def every_case():
    for ranks in (1, 2, 4):
        for name in cases(ranks):
            yield pytest.param(
                ranks, name, id=f"{ranks}-{name}", marks=[] if is_quick(ranks, name) else [pytest.mark.slow]
            )


@pytest.mark.parametrize(("ranks", "name"), list(every_case()))
def test_same_gradient(folder, ranks, name):
    configs, kl_coef = list(configs_of(folder, ranks, name)), PPO["algorithm.kl_ctrl.kl_coef"]
    for number, (config, record) in enumerate(zip(configs, records_of(folder, ranks, name), strict=True), 1):
        weights = {role: updates[0]["before"] for role, updates in record["updates"].items()}
        plain = PlainStep(config, record["sequences"], scores_of(config, record, number), weights, kl_coef)
        assert weights.keys() == plain.models.keys()
        for role, updates in record["updates"].items():
            learner = config.critic if role == "critic" else config.actor_rollout_ref.actor
            for at, (update, rows) in enumerate(zip(updates, rows_of(config, learner, number), strict=True)):
                expected = plain.gradients(role, update["before"], rows)
                assert_same(update["gradients"], expected, f"step {number}, {role}'s mini-batch {at}")
        for metric, values in plain.metrics.items():
            assert record["metrics"][metric] == pytest.approx(fmean(values), rel=1e-4, abs=1e-5), metric
        assert record["metrics"]["training/rollout_probs_diff_max"] < 1e-5  # the engine had the new weights
        if (control := config.algorithm.kl_ctrl).type == "adaptive":
            error = min(0.2, max(-0.2, plain.kl / control.target_kl - 1))
            kl_coef *= 1 + error * len(record["sequences"]) / control.horizon


@pytest.mark.parametrize(("ranks", "name"), list(every_case()))
def test_updates_are_those_of_torchs_clipping_and_adamw(folder, ranks, name):
    records = records_of(folder, ranks, name)
    for role in records[0]["updates"]:
        updates = [update for record in records for update in record["updates"][role]]
        weights = {key: tensor.clone() for key, tensor in updates[0]["before"].items()}
        optimizer = torch.optim.AdamW(weights.values(), lr=3e-3, weight_decay=0.1)
        for update in updates:
            for key, weight in weights.items():
                weight.grad = update["gradients"][key]
            torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
            optimizer.step()
            torch.testing.assert_close(update["after"], weights, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_rollouts_and_the_new_value_head_depend_on_no_layout(folder):
    same_job = [(ranks, name) for ranks in (1, 2, 4) for name in cases(ranks) if name in knobs(ranks)]
    first, *others = (records_of(folder, ranks, name)[0] for ranks, name in same_job)
    for other in others:
        assert other["sequences"] == first["sequences"]
        before = (each["updates"]["critic"][0]["before"] for each in (first, other))
        torch.testing.assert_close(*before, rtol=0, atol=0)


def test_the_cases_reach_the_hard_parts(folder):
    first, second = records_of(folder, 2, "defaults")
    assert {1, 7} <= {len(response) for _, response in first["sequences"]}
    assert len(set(first["shares"])) > 1
    for metric in ("actor/pg_clipfrac", "actor/pg_clipfrac_lower", "critic/vf_clipfrac", "actor/kl_loss"):
        assert first["metrics"][metric] + second["metrics"][metric] > 0, metric
    assert first["metrics"]["actor/grad_norm"] > 1  # so it is clipped
    scores = scores_of(next(configs_of(folder, 2, "grpo")), records_of(folder, 2, "grpo")[0], 1)
    assert [len(set(scores[start : start + 3])) == 1 for start in (0, 3)] == [False, True]


def test_only_the_models_that_a_job_needs_are_built(folder):
    assert records_of(folder, 2, "grpo")[0]["roles"] == {"actor", "ref"}
    assert records_of(folder, 2, "grpo with one update")[0]["roles"] == {"actor"}


def test_every_knob_of_the_shipped_spaces_is_varied(folder):
    searched = read_yaml(ROOT / "search_spaces/default.yaml")["knobs"]  # which has every knob
    configs = [config for name in cases(2) for config in configs_of(folder, 2, name)]
    constant = {key for key in searched if len({config.value(key) for config in configs}) == 1}
    # tests/trainer/rollout/test_contract.py varies the burst and tensor parallelism on vLLM itself.
    vllm_only = ("gpu_memory_utilization", "decode_burst", "enforce_eager", "tensor_model_parallel_size")
    assert constant <= {f"{A}rollout.{key}" for key in vllm_only}
