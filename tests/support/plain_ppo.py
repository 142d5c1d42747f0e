"""PPO and GRPO written the plain way: transformers' models, one padded batch, one process, float64.

The trainer is compared with this, so it imports nothing from the trainer.
"""

from collections import defaultdict
from functools import cache

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)


@cache
def load(kind, folder, _use):
    """One instance for each use, because the actor's weights get overwritten."""
    return kind.from_pretrained(folder, dtype=torch.float64).eval()


@cache
def tokenizer_of(folder):
    return PreTrainedTokenizerFast.from_pretrained(folder)


class Padded:
    """(prompt, response) pairs, padded on the right."""

    def __init__(self, sequences):
        def padded(rows):
            return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

        self.tokens = padded([prompt + response for prompt, response in sequences])
        self.attention = padded([[1] * len(prompt + response) for prompt, response in sequences])
        self.responses = padded([response for _, response in sequences])
        self.mask = padded([[1.0] * len(response) for _, response in sequences]).double()
        self._before = padded([len(p) - 1 + torch.arange(len(r)) for p, r in sequences])

    def before_each_response_token(self, states):
        return states[torch.arange(len(states))[:, None], self._before]


def with_weights(model, weights):
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        parameter.data = weights[name].double()
    return parameters


def policy(model, batch, temperature):
    logits = model(batch.tokens, batch.attention).logits / temperature
    choices = torch.distributions.Categorical(logits=batch.before_each_response_token(logits))
    return choices.log_prob(batch.responses), choices.entropy()


class Critic(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.model = load(AutoModel, folder, "critic")
        self.score = torch.nn.Linear(self.model.config.hidden_size, 1)

    def forward(self, batch):
        states = self.model(batch.tokens, batch.attention).last_hidden_state
        return self.score(batch.before_each_response_token(states))[..., 0]


@torch.no_grad()
def classifier_scores(folder, conversations, limit):
    model, tokenizer = (
        load(AutoModelForSequenceClassification, folder, ""),
        tokenizer_of(folder),
    )
    encoded = [tokenizer.apply_chat_template(messages)["input_ids"][-limit:] for messages in conversations]
    return [model(torch.tensor([tokens])).logits.item() for tokens in encoded]


def aggregate(losses, mask, learner, config):
    sums = (losses * mask).sum(1)
    return {
        "token-mean": sums.sum() / mask.sum(),
        "token-sum": sums.sum(),
        "seq-mean-token-sum": sums.mean(),
        "seq-mean-token-mean": (sums / mask.sum(1)).mean(),
        "seq-mean-token-sum-norm": sums.mean()
        / (learner.loss_scale_factor or config.data.max_response_length),
    }[learner.loss_agg_mode]


def generalised_advantages(rewards, values, mask, gamma, lam):
    values = values * mask
    errors = (rewards + gamma * F.pad(values[:, 1:], (0, 1)) - values) * mask
    discounts = (gamma * lam) ** torch.arange(mask.shape[1], dtype=torch.float64)
    raw = torch.stack([errors[:, t:] @ discounts[: len(discounts) - t] for t in range(len(discounts))], 1)
    inside = raw[mask.bool()]
    return (raw - inside.mean()) / (inside.var() + 1e-8).sqrt(), raw + values


class PlainStep:
    """A step on given rollouts, scores and weights. The KL is k1 in the reward, and k3 in the loss."""

    @torch.no_grad()
    def __init__(self, config, sequences, scores, weights, kl_coef):
        shared, algorithm = config.actor_rollout_ref, config.algorithm
        self.config, self.batch, self.temperature = config, Padded(sequences), shared.rollout.temperature
        self.metrics = defaultdict(list)
        self.models = {"actor": load(AutoModelForCausalLM, shared.model.path, "actor")}
        with_weights(self.models["actor"], weights["actor"])
        self.old, entropy = policy(self.models["actor"], self.batch, self.temperature)
        self.ref, _ = policy(
            load(AutoModelForCausalLM, shared.model.path, "ref"), self.batch, self.temperature
        )
        mask = self.batch.mask
        rewards = torch.zeros_like(mask)
        rewards[range(len(mask)), mask.sum(1).long() - 1] = torch.tensor(scores, dtype=torch.float64)
        kl = (self.old - self.ref) * mask
        self.kl = (kl.sum(1) / mask.sum(1)).mean().item()
        if algorithm.use_kl_in_reward:
            rewards -= kl_coef * kl
        if algorithm.adv_estimator == "gae":
            self.models["critic"] = Critic(config.critic.model.path)
            with_weights(self.models["critic"], weights["critic"])
            self.values = self.models["critic"](self.batch)
            found = generalised_advantages(rewards, self.values, mask, algorithm.gamma, algorithm.lam)
            self.advantages, self.returns = found
        else:
            groups = rewards.sum(1).view(-1, shared.rollout.n)
            spread = groups.std(1, keepdim=True) + 1e-6 if algorithm.norm_adv_by_std_in_grpo else 1
            self.advantages = ((groups - groups.mean(1, keepdim=True)) / spread).view(-1, 1) * mask
        self._note(rewards.sum(1).mean(), "critic/rewards/mean")
        self._note(entropy[mask.bool()].mean(), "actor/entropy")

    def gradients(self, role, weights, rows):
        """Of the loss of the mini-batch of these rows, at these weights."""
        parameters = with_weights(self.models[role], weights)
        loss = self._actor_loss(rows) if role == "actor" else self._critic_loss(rows)
        found = torch.autograd.grad(loss, list(parameters.values()))
        self._note(torch.nn.utils.get_total_norm(found), f"{role}/grad_norm")
        return dict(zip(parameters, found, strict=True))

    def _actor_loss(self, rows):
        actor, mask, advantages = (
            self.config.actor_rollout_ref.actor,
            self.batch.mask[rows],
            self.advantages[rows],
        )
        new, entropy = (each[rows] for each in policy(self.models["actor"], self.batch, self.temperature))
        ratio = (new - self.old[rows]).exp()
        low, high = 1 - actor.clip_ratio_low, 1 + actor.clip_ratio_high
        bounded = torch.where(advantages < 0, ratio.clamp(low, actor.clip_ratio_c), ratio.clamp(max=high))
        losses = -advantages * bounded
        self._note(aggregate(losses, mask, actor, self.config), "actor/pg_loss")
        self._note((losses > -advantages * ratio)[mask.bool()].double().mean(), "actor/pg_clipfrac")
        if actor.use_kl_loss:
            gap = self.ref[rows] - new
            losses = losses + actor.kl_loss_coef * (gap.exp() - gap - 1).clamp(max=10)
        return aggregate(losses - actor.entropy_coeff * entropy, mask, actor, self.config)

    def _critic_loss(self, rows):
        critic, old, returns = self.config.critic, self.values[rows], self.returns[rows]
        new = self.models["critic"](self.batch)[rows]
        near = old + (new - old).clamp(-critic.cliprange_value, critic.cliprange_value)
        losses = torch.maximum((new - returns) ** 2, (near - returns) ** 2) / 2
        return self._note(aggregate(losses, self.batch.mask[rows], critic, self.config), "critic/vf_loss")

    def _note(self, value, name):
        self.metrics[name].append(value.item())
        return value
