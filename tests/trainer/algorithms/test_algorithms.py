"""What the recorded verl cases leave out: empty ranks, several ranks and schedules."""

import pytest
import torch

from trainer.algorithms.advantages import gae, group_advantages, whiten
from trainer.algorithms.kl import KlController
from trainer.algorithms.schedule import lr_factor
from trainer.config.algorithm import KlControl
from trainer.config.schema import Optim


def test_a_rank_without_rows_has_no_advantages_and_still_joins_the_sum():
    empty, sums = torch.zeros(0, 5), []
    advantages, returns = gae(empty, empty, empty, 0.9, 0.9)
    whitened = whiten(advantages, empty, lambda total: sums.append(total) or total)
    assert whitened.shape == returns.shape == (0, 5)
    assert [total.tolist() for total in sums] == [[0, 0, 0]]
    assert group_advantages(torch.zeros(0), torch.zeros(0, dtype=torch.long), normalise=True).shape == (0,)


def test_whitening_a_share_uses_the_statistics_of_all_ranks():
    values = torch.randn(6, 5, generator=torch.Generator().manual_seed(0)) + 3
    mask, peers = torch.arange(5) < torch.tensor([1, 5, 2, 4, 3, 1])[:, None], []
    whiten(values[2:], mask[2:], lambda total: peers.append(total) or total)
    share = whiten(values[:2], mask[:2], lambda total: total + peers[0])
    torch.testing.assert_close(share, ((values - values[mask].mean()) / values[mask].std() * mask)[:2])


def test_one_token_whitens_to_zero():
    assert whiten(torch.tensor([[3.0, 9.0]]), torch.tensor([[1, 0]]), lambda x: x).tolist() == [[0, 0]]


def test_equal_rewards_give_no_advantage_even_where_their_mean_would_round():
    advantages = group_advantages(torch.full((7,), 0.1), torch.zeros(7, dtype=torch.long), normalise=True)
    assert advantages.tolist() == [0] * 7


def test_a_fixed_controller_never_moves():
    controller = KlController(KlControl(kl_coef=0.5))
    controller.update(9.0, 1000)
    assert controller.value == 0.5


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, [1, 1, 1, 1, 1]),
        ({"lr_warmup_steps": 2, "lr_warmup_steps_ratio": 1.0}, [0, 0.5, 1, 1, 1]),
        ({"lr_warmup_steps_ratio": 0.6}, [0, 0.5, 1, 1, 1]),
        ({"lr_scheduler_type": "cosine", "lr_warmup_steps": 1}, [0, 1, 0.75, 0.25, 0]),
        ({"lr_scheduler_type": "cosine", "lr_warmup_steps": 1, "min_lr_ratio": 0.2}, [0, 1, 0.8, 0.4, 0.2]),
        ({"lr_scheduler_type": "cosine", "num_cycles": 1.0}, [1, 0.5, 0, 0.5, 1]),
        ({"lr_scheduler_type": "cosine", "lr_warmup_steps": 2, "zero_indexed_step": False}, [0.5, 1, 0.5, 0]),
    ],
)
def test_schedules(settings, factors):
    found = [lr_factor(Optim(**settings), step, total_steps=4) for step in range(len(factors))]
    assert found == pytest.approx(factors)
