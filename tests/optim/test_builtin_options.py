"""The fused path of torch's optimizers honours the options that change a rule."""

import pytest
import torch
from torch import nn, optim

from tests.helpers import assert_same_models, twins


@pytest.mark.parametrize(
    ("kind", "sparse"),
    [(optim.SGD, True), (optim.Adagrad, True), (optim.SparseAdam, True), (optim.Adam, False)],
)
def test_maximize_gives_torchs_weights(storage, kind, sparse):
    models = twins(nn.Embedding(20, 4, sparse=sparse), storage)
    for model in models:
        optimizer = kind(list(model.parameters()), lr=0.1, maximize=True)
        for ids in ([1, 2, 2], [2, 7], [1, 7]):  # torch itself takes the first step
            optimizer.zero_grad()
            model(torch.tensor(ids)).sin().sum().backward()
            optimizer.step()
    assert_same_models(*models)


def test_amsgrad_remembers_the_largest_second_moment(storage):
    models = twins(nn.Embedding(20, 4), storage)
    for model in models:
        optimizer = optim.Adam(model.parameters(), lr=0.1, betas=(0.5, 0.5), amsgrad=True)
        for scale in (10, 1, 0.1, 0.1):
            optimizer.zero_grad()
            (scale * model(torch.tensor([1, 2]))).sum().backward()
            optimizer.step()
    assert_same_models(*models)
