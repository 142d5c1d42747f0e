"""Windows, scales and soft caps in attention and in the head, against the formulas written out."""

from dataclasses import replace

import pytest
import torch

from trainer.batching.segments import AttentionOptions, Segments
from trainer.models import attention
from trainer.models.head import LogitOptions, log_probs_and_entropy

PLACES = [("cpu", torch.float64, 1e-6), pytest.param("cuda", torch.bfloat16, 0.03, marks=pytest.mark.gpu)]
everywhere = pytest.mark.parametrize(("device", "dtype", "tolerance"), PLACES)


def assert_same(ours, plain, inputs, tolerance):
    """Compare two functions' results, and their gradients for a random weighting of those."""
    exact = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = ours(*inputs), plain(*exact)
    weights = torch.randn_like(expected)
    gradients = torch.autograd.grad((found * weights).sum(), inputs)
    expected_gradients = torch.autograd.grad((expected * weights).sum(), exact)
    for first, second in zip((found, *gradients), (expected, *expected_gradients), strict=True):
        assert (first - second).norm() < tolerance * second.norm()


@everywhere
@pytest.mark.parametrize(
    "options",
    [AttentionOptions(scale=0.3), AttentionOptions(window=5), AttentionOptions(0.2, 5, 1.5)],
    ids=["scale", "window", "all"],
)
def test_attention(monkeypatch, options, device, dtype, tolerance):
    monkeypatch.setattr(attention, "CAPPED_QUERIES", 4)
    torch.manual_seed(0)
    # A prompt of 7 tokens, a response of 10 that also reads it, and a sequence of 3.
    keys = torch.tensor([*range(7), *range(17), *range(17, 20)])
    segments = replace(Segments.of([7, 10, 3], [7, 17, 3], keys, torch.device(device)), options=options)
    places = torch.arange(20, device=device)
    distance = places[:, None] - places
    visible = (
        (distance >= 0) & (distance < (options.window or 20)) & ((places >= 17)[:, None] == (places >= 17))
    )

    def plain(q, k, v):
        k, v = k.repeat_interleave(2, dim=1), v.repeat_interleave(2, dim=1)
        scores = torch.einsum("qhd,khd->hqk", q, k) * (options.scale or 64**-0.5)
        scores = options.softcap * (scores / options.softcap).tanh() if options.softcap else scores
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(dim=-1), v)

    inputs = [torch.randn(20, n, 64, device=device, dtype=dtype, requires_grad=True) for n in (4, 2, 2)]
    assert_same(lambda *each: attention.attend(*each, segments), plain, inputs, tolerance)


@everywhere
@pytest.mark.parametrize("cap", [None, 2.0])
def test_head(cap, device, dtype, tolerance):
    torch.manual_seed(0)
    labels = torch.randint(50, (11,), device=device)

    def ours(hidden, table, bias):
        options = LogitOptions(bias, 0.4, cap)
        return torch.stack(log_probs_and_entropy(hidden, table, labels, 0.7, 4, device == "cuda", options))

    def plain(hidden, table, bias):
        logits = 0.4 * (hidden @ table.T + bias)
        choices = torch.distributions.Categorical(
            logits=(cap * (logits / cap).tanh() if cap else logits) / 0.7
        )
        return torch.stack((choices.log_prob(labels), choices.entropy()))

    sizes = (11, 16), (50, 16), (50,)
    inputs = [torch.randn(size, device=device, dtype=dtype, requires_grad=True) for size in sizes]
    assert_same(ours, plain, inputs, tolerance)
