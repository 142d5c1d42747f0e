"""One adapted module, and merging its weight in the precision of a GPU."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from trainer.models import lora
from trainer.pretrained.adapter import Adapter

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def adapted(linear, outputs, inputs, rank=4):
    model = nn.ModuleDict({"linear": linear}).requires_grad_(False)
    added = lora.attach(model, Adapter(rank, 2 * rank, False, {"linear": (outputs, inputs)}, None, 0.0))
    for parameter in added["linear"].parameters():
        nn.init.normal_(parameter)
    return model.double(), added


@pytest.mark.parametrize("linear", [nn.Linear(6, 10), Conv1D(10, 6)], ids=["Linear", "Conv1D"])
def test_a_module_computes_as_its_merged_weight_does(linear):
    plain, x = copy.deepcopy(linear.double()), torch.randn(2, 3, 6, dtype=torch.float64, requires_grad=True)
    frozen = plain(x)
    model, added = adapted(linear, 10, 6)
    weights = dict(lora.merged(model.named_parameters(), added))
    plain.load_state_dict({name.removeprefix("linear."): each for name, each in weights.items()})
    outputs = [each(x) for each in (linear, plain)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in outputs))
    added["linear"].enabled = False
    assert torch.equal(linear(x), frozen)


def early_adapter(device):
    """A weight and a rank-32 adapter, with the sizes that one step at a rate of 1e-5 gives a 1.5B model."""
    generator = torch.Generator().manual_seed(0)
    weight = 0.02 * torch.randn(1024, 1536, generator=generator)
    a = (2 * torch.rand(32, 1536, generator=generator) - 1) / 1536**0.5
    b = 1e-5 * torch.randn(1024, 32, generator=generator).sign()
    return [each.to(device, torch.bfloat16) for each in (weight, b, a)]


@pytest.mark.parametrize("device", DEVICES)
def test_merging_keeps_an_update_that_rounding_to_the_nearest_would_lose(device, monkeypatch):
    monkeypatch.setattr(lora, "MERGED_AT_ONCE", 300 * 1536)
    weight, b, a = early_adapter(device)
    before, update = weight.clone(), b.double() @ a.double()

    def kept(merged):
        """The fraction of the update that is in the merged weight."""
        return float(((merged.double() - weight.double()) * update).sum() / update.square().sum())

    merged = lora.merge(weight, b, a, 1.0, "name")
    assert kept(merged) == pytest.approx(1, abs=0.03)
    assert kept((weight.double() + update).bfloat16()) < 0.05
    exact = weight.double() + update
    assert ((merged - exact).abs() <= exact.abs() / 128 + 1e-9).all()  # one of its two neighbours in bf16
    assert torch.equal(merged, lora.merge(weight, b, a, 1.0, "name"))  # so that all ranks agree
    assert torch.equal(weight, before)


@pytest.mark.parametrize("device", DEVICES)
def test_a_new_adapter_leaves_the_weight_exactly_as_it_is(device):
    weight, b, a = early_adapter(device)
    assert torch.equal(lora.merge(weight, torch.zeros_like(b), a, 1.0, "name"), weight)
