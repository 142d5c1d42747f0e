"""Which kernel each sequence of a pack gets, and that the choice leaves the result alone."""

import pytest
import torch

from trainer.batching.segments import Segments
from trainer.models import long_attention
from trainer.models.attention import attend
from trainer.models.long_attention import padded_length, split_by_kernel

WIDTH_7B = 28 * 128
#: Two short sequences, a long one, a shared prompt with a short and a long response, and a long one.
QUERIES = [300, 17, 5000, 700, 90, 4400, 8191]
KEYS = [300, 17, 5000, 700, 790, 5100, 8191]


def test_all_long_lengths_share_a_few_plans_and_little_padding():
    padded = {length: padded_length(length, length, WIDTH_7B) for length in range(4096, 32769)}
    assert len(set(padded.values())) <= 25
    assert all(length <= to <= 1.125 * length for length, to in padded.items())


def test_short_sequences_and_short_responses_to_long_prompts_stay_on_flash_attention():
    assert padded_length(1024, 1024, WIDTH_7B) is None
    assert padded_length(2000, 16000, WIDTH_7B) is None


def test_the_kernel_calls_cover_a_pack_with_short_neighbours_together():
    runs = split_by_kernel(Segments.of(QUERIES, KEYS, None, torch.device("cpu")), WIDTH_7B)
    assert [(QUERIES[run.sequences], run.padded_to) for run in runs] == [
        ([300, 17], None),
        ([5000], 5120),
        ([700, 90], None),
        ([4400], 5120),
        ([8191], 8192),
    ]
    for run in runs:
        before, through = slice(run.sequences.start), slice(run.sequences.stop)
        assert run.queries == slice(sum(QUERIES[before]), sum(QUERIES[through]))
        assert run.keys == slice(sum(KEYS[before]), sum(KEYS[through]))


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(28, 4, 128), (32, 32, 64)])
def test_cudnn_is_as_near_to_fp32_as_flash_attention_is(heads, kv_heads, dim, monkeypatch):
    device = torch.device("cuda", 0)
    if not long_attention.has_cudnn_attention(device, heads, dim, kv_heads):
        pytest.skip("this GPU does not use cuDNN's attention")
    torch.manual_seed(0)
    segments = Segments.of(QUERIES, KEYS, None, device)
    sizes = [(sum(QUERIES), heads)] * 2 + [(sum(KEYS), kv_heads)] * 2
    grad, *inputs = (torch.randn(*size, dim, device=device).bfloat16() for size in sizes)

    def results(dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        out = attend(*leaves, segments)
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    mixed, exact = results(torch.bfloat16), results(torch.float32)
    monkeypatch.setattr(long_attention, "LEAST_WORK", 2**99)
    flash = results(torch.bfloat16)
    assert mixed[0].grad_fn.name() != flash[0].grad_fn.name()
    for ours, theirs, expected in zip(mixed, flash, exact, strict=True):
        assert (ours - expected).norm() < 1.5 * (theirs - expected).norm()
