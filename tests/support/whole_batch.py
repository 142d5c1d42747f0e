"""Any estimator and loss, run in one piece: one process, one padded batch, float64, nothing skipped.

The functions are the trainer's own, which the recorded cases check. The models are transformers'.
"""

from collections import defaultdict

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from tests.support.plain_ppo import Critic, Padded, load, policy, with_weights
from trainer.algorithms.advantages import EstimatorInputs
from trainer.algorithms.aggregation import CountedTokens, MiniBatchSize
from trainer.algorithms.correction import correction_columns
from trainer.algorithms.correction_metrics import PolicyGap
from trainer.algorithms.lookup import function_of
from trainer.algorithms.losses import PolicyInputs
from trainer.algorithms.objectives import actor_terms, critic_terms, mini_batch_columns, old_log_probs
from trainer.algorithms.selection import MiniBatchInputs
from trainer.config.roles import estimator_spec, previews_mini_batches


def alone(values):
    return values


def actor_loss(config, outputs, columns, mask, size, ids=None, seed=(0,), on_policy=False):
    """The actor's loss on a whole padded mini-batch, and its metrics."""
    counted = CountedTokens(mask, size)
    if previews_mini_batches(config):
        current, actor = outputs[0].detach(), config.actor_rollout_ref.actor
        old = old_log_probs(config, current, columns)
        tokens = PolicyInputs(current, old, columns["advantages"], actor, counted.sequence_mean)
        ids = torch.arange(len(mask)) if ids is None else ids
        whole = MiniBatchInputs(tokens, mask, ids, seed, on_policy, alone, lambda own: [own])
        columns = columns | mini_batch_columns(config, whole)
    terms = actor_terms(config, outputs, columns, counted)
    means = {
        name: (each * terms.mask).sum() / terms.mask.sum().clamp(min=1) for name, each in terms.means.items()
    }
    return terms.loss, terms.losses | means


class WholeStep:
    """The step with this number, on a record's rollouts and first weights."""

    @torch.no_grad()
    def __init__(self, config, number, record, results, greedy_scores):
        """``results`` holds the reward function's dict for each response."""
        shared, algorithm = config.actor_rollout_ref, config.algorithm
        self.config, self.number, self.batch = config, number, Padded(record["sequences"])
        self.metrics, self.temperature, mask = defaultdict(list), shared.rollout.temperature, self.batch.mask
        self.models = {"actor": load(AutoModelForCausalLM, shared.model.path, "actor")}
        with_weights(self.models["actor"], record["updates"]["actor"][0]["before"])
        logits = self.models["actor"](self.batch.tokens, self.batch.attention).logits / self.temperature
        old, entropy = policy(self.models["actor"], self.batch, self.temperature)
        ref, _ = policy(load(AutoModelForCausalLM, shared.model.path, "ref"), self.batch, self.temperature)
        sampled = pad_sequence([torch.tensor(row).double() for row in record["log_probs"]], batch_first=True)
        values = {name: torch.tensor([each[name] for each in results]).double() for name in results[0]}
        rewards = torch.zeros_like(mask).scatter_(
            1, mask.sum(1, keepdim=True).long() - 1, values["score"][:, None]
        )
        correction = algorithm.rollout_correction
        if algorithm.use_kl_in_reward:
            rewards -= algorithm.kl_ctrl.kl_coef * ((sampled if correction.bypass_mode else old) - ref) * mask
        squares = self.batch.before_each_response_token(logits).softmax(-1).square().sum(-1)
        self.columns = {"old_log_probs": old, "ref_log_probs": ref, "rollout_log_probs": sampled}
        self.columns |= {"rewards": rewards, "sum_pi_squared": squares}
        if not correction.bypass_mode:  # where these come from the update's own log-probs
            self.columns |= correction_columns(correction, old - sampled, mask, alone)
            self.metrics["actor/entropy"].append(entropy[mask.bool()].mean().item())
            for name, value in PolicyGap(old, sampled, mask, alone, alone).metrics(correction).items():
                self.metrics[f"rollout_corr/{name}"].append(value)
        if "critic" in record["updates"]:
            self.models["critic"] = Critic(config.critic.model.path)
            with_weights(self.models["critic"], record["updates"]["critic"][0]["before"])
            self.columns["values"] = self.models["critic"](self.batch)
        self.kept, ids, n = self.columns.get("response_mask", mask), torch.arange(len(mask)), shared.rollout.n
        greedy = torch.tensor(greedy_scores).double().repeat_interleave(n)
        inputs = EstimatorInputs(
            algorithm, self.columns, self.kept, ids, ids // n, alone, alone, greedy, values
        )
        self.columns |= function_of(estimator_spec(config))(inputs)

    def gradients(self, role, weights, rows, at):
        """Of the loss of the mini-batch number ``at``, which has these rows, at these weights."""
        config, parameters = self.config, with_weights(self.models[role], weights)
        columns, mask = {name: column[rows] for name, column in self.columns.items()}, self.kept[rows]
        size = MiniBatchSize(int(self.batch.mask[rows].sum()), len(rows), config.data.max_response_length)
        if role == "critic":
            outputs = (self.models[role](self.batch)[rows],)
            loss = critic_terms(config.critic, outputs, columns, CountedTokens(mask, size)).loss
        else:
            outputs = tuple(each[rows] for each in policy(self.models[role], self.batch, self.temperature))
            seed = (config.trainer.seed, self.number, at)
            on_policy = at == 0 and not config.algorithm.rollout_correction.bypass_mode
            loss, metrics = actor_loss(config, outputs, columns, mask, size, rows, seed, on_policy)
            for name, value in metrics.items():
                self.metrics[f"actor/{name}"].append(value.item())
        return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))
