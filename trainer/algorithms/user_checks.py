"""Trying the user's own estimator and loss on a few made-up responses, before any model loads."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from trainer.algorithms.advantages import EstimatorInputs
from trainer.algorithms.aggregation import CountedTokens, MiniBatchSize
from trainer.algorithms.lookup import function_of
from trainer.algorithms.losses import PolicyInputs, PolicyLoss
from trainer.config.algorithm import CUSTOM_ESTIMATOR, CUSTOM_LOSS
from trainer.config.roles import estimator_spec, loss_spec, output_columns, phases, reward_keys
from trainer.config.schema import Config
from trainer.errors import InputError
from trainer.specs.algorithms import EstimatorSpec, PolicyLossSpec
from trainer.specs.phases import Phase

_PROMPTS, _WIDTH = 4, 16


def check_user_algorithms(config: Config) -> None:
    """Raise ``InputError`` unless the job's own estimator and loss load, run and return what they should."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        if (estimator := estimator_spec(config)).file:
            with _naming(estimator, CUSTOM_ESTIMATOR):
                _check_estimator(config, estimator)
        if (loss := loss_spec(config)).file:
            with _naming(loss, CUSTOM_LOSS):
                _check_loss(config, loss)


@contextmanager
def _naming(spec: EstimatorSpec | PolicyLossSpec, section: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{section}: {error}") from error
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"{section}: On made-up responses, {spec.function} in {spec.file} raised "
            f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
        ) from error


def _check_estimator(config: Config, spec: EstimatorSpec) -> None:
    n, order = config.actor_rollout_ref.rollout.n, phases(config)
    ids = torch.arange(_PROMPTS * n)
    mask = (torch.arange(_WIDTH) < _WIDTH - ids[:, None] % _WIDTH).float()
    names = [name for phase in order[: order.index(Phase.ADV)] for name in output_columns(config, phase)]
    names += {"rewards", "rollout_is_weights", "response_mask"}.intersection(
        output_columns(config, Phase.ADV)
    )
    columns = {name: torch.rand_like(mask) * (-mask if "log_probs" in name else mask) for name in names}
    inputs = EstimatorInputs(
        config.algorithm,
        columns,
        mask,
        ids,
        ids // n,
        sum_over_ranks=lambda own: own,
        gather=lambda own: own,
        greedy_scores=torch.rand(len(ids)).double() if "greedy_rollout" in spec.needs else None,
        reward_values={name: torch.rand(len(ids)).double() for name in reward_keys(config)},
    )
    found = function_of(spec)(inputs)
    found = found if isinstance(found, Mapping) else {}
    for name in (*("advantages", "returns")[: 1 + spec.needs_critic], *found):
        if not _has_shape(found.get(name), mask):
            raise InputError(
                f"{spec.function} must return a dict whose {name!r} is a tensor of the mask's shape."
            )


def _check_loss(config: Config, spec: PolicyLossSpec) -> None:
    """The gradient of the responses together must be that of each alone, unless the job says otherwise."""
    log_probs = (-3 * torch.rand(_PROMPTS, _WIDTH)).requires_grad_()
    old = log_probs.detach() + 0.2 * torch.randn_like(log_probs)
    advantages = torch.randn(_PROMPTS, 1).expand_as(old)

    def gradient(rows: Tensor) -> Tensor:
        counted = CountedTokens(
            torch.ones(len(rows) * _WIDTH),
            MiniBatchSize(old.numel(), _PROMPTS, _WIDTH),
            lambda values: values.view(-1, _WIDTH).sum(dim=1).repeat_interleave(_WIDTH),
        )
        new, before, advantage = (each[rows].flatten() for each in (log_probs, old, advantages))
        actor = config.actor_rollout_ref.actor
        found = function_of(spec)(PolicyInputs(new, before, advantage, actor, counted.sequence_mean))
        terms = [found.loss, *found.metrics.values()] if isinstance(found, PolicyLoss) else [None]
        if not all(_has_shape(term, new) for term in terms):
            raise InputError(f"{spec.function} must return a PolicyLoss with one value for each token.")
        if not found.loss.requires_grad:
            raise InputError(f"The loss of {spec.function} has no gradient with respect to log_probs.")
        return torch.autograd.grad(found.loss.sum(), log_probs)[0]

    together, apart = gradient(torch.arange(_PROMPTS)), sum(map(gradient, torch.arange(_PROMPTS).split(1)))
    if not (spec.depends_on_micro_batch or (together - apart).norm() <= 1e-4 * together.norm()):
        raise InputError(
            f"The gradient of {spec.function} changes with the responses that share a micro-batch, or is not "
            "finite, so a search would change what is trained. Reduce over tokens only with sequence_mean, "
            f"or set {CUSTOM_LOSS}.depends_on_micro_batch=true to make the search keep your micro-batches."
        )


def _has_shape(value: object, like: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == like.shape
