"""A caller may refill its input buffers between `backward` and the step."""

import pytest
import torch
import torch.nn.functional as F

import pmt
from tests.helpers import assert_same, twin_tables


@pytest.mark.parametrize("refilled", ["ids", "offsets", "weights"])
def test_a_gradient_does_not_change_with_the_buffers_of_its_lookup(storage, refilled):
    w, plain = twin_tables(storage, requires_grad=True)
    ids, offsets, weights = torch.tensor([1, 2, 2, 7]), torch.tensor([0, 1, 4]), torch.randn(4)
    options = {"mode": "sum", "per_sample_weights": weights, "include_last_offset": True}
    for weight in (w, plain):
        F.embedding_bag(ids, weight, offsets, **options).sin().sum().backward()
    {"ids": ids, "offsets": offsets, "weights": weights}[refilled].zero_()
    pmt.optim.SGD([w], lr=1).step()
    assert_same(w, plain - plain.grad)
