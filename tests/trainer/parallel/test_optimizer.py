import pytest
import torch

from trainer.parallel.optimizer import total_norm


def test_the_norm_of_a_large_gradient_on_the_host_keeps_its_small_terms():
    seeded = torch.Generator().manual_seed(0)
    grads = [torch.randn(16384, 1536, generator=seeded), 100 * torch.randn(1536, generator=seeded)]
    exact = sum(grad.double().square().sum() for grad in grads).sqrt()
    assert total_norm(grads).item() == pytest.approx(exact.item(), rel=1e-6)
