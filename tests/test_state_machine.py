"""Random programs never tell a managed model from its plain twin."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn

import pmt
from tests.helpers import assert_same, twins
from tests.machines import run_machine

ROWS, DIM = 12, 4
row = st.integers(0, ROWS - 1)
ids = st.lists(st.lists(row, min_size=3, max_size=3), min_size=1, max_size=4).map(torch.tensor)
number = st.sampled_from([0.0, 1.0, -0.5, 0.25])

LOSSES = [
    lambda w, ids: F.embedding_bag(ids, w, mode="sum"),
    lambda w, ids: F.embedding_bag(ids, w, mode="mean", padding_idx=0),
    lambda w, ids: F.embedding_bag(ids, w, mode="sum", per_sample_weights=ids.to(w.dtype) / 9),
    lambda w, ids: F.embedding(ids, w, scale_grad_by_freq=True, padding_idx=1),
    lambda w, ids: F.embedding(ids, w, max_norm=1.5),
    lambda w, ids: w[ids] * w[int(ids[0, 0])],
    lambda w, ids: F.linear(w[ids], w) / 4,
    lambda w, ids: w.square().mean(),
]
WRITES = [
    lambda w, i, x: w[i].fill_(x),
    lambda w, i, x: w[i:].mul_(x),
    lambda w, i, x: w[:, i % DIM].add_(x),
    lambda w, i, x: w.index_fill_(0, torch.tensor([i, 0]), x),
    lambda w, i, x: w.mul_(x),
    lambda w, i, x: w.add_(x),
    lambda w, i, x: w.clamp_(min=x),
    lambda w, i, x: w.copy_(w * x + 0.1),
    lambda w, i, x: nn.init.constant_(w, x),
]
OPTIMIZERS = [
    (lambda p: pmt.optim.SGD(p, 0.1), lambda p: torch.optim.SGD(p, 0.1)),
    (lambda p: pmt.optim.Adagrad(p, 0.1, 1e-2), lambda p: torch.optim.Adagrad(p, 0.1, eps=1e-2)),
    (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),) * 2,
    (lambda p: torch.optim.Adam(p, 0.1, eps=1e-2),) * 2,
    (lambda p: torch.optim.RMSprop(p, 0.01, eps=1e-2),) * 2,
]


class Twins(RuleBasedStateMachine):
    def __init__(self, storage):
        super().__init__()
        torch.manual_seed(0)
        self.storage = storage
        self.models = list(twins(nn.Embedding(ROWS, DIM, dtype=torch.float64), storage))

    @property
    def weights(self):
        return [model.weight for model in self.models]

    @initialize(makers=st.sampled_from(OPTIMIZERS))
    def choose_optimizer(self, makers):
        self.makers = makers
        self.optimizers = [make([w]) for make, w in zip(makers, self.weights, strict=True)]

    @precondition(lambda self: self.weights[0].requires_grad)
    @rule(loss=st.sampled_from(LOSSES), ids=ids, twice=st.booleans(), step=st.booleans())
    def backward(self, loss, ids, twice, step):
        losses = [loss(w, ids).sin().sum() for w in self.weights]
        assert_same(*losses)
        for value in losses:
            if twice:
                value.backward(retain_graph=True)
            value.backward()
        if step:
            self.step()

    @rule()
    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    @rule(set_to_none=st.booleans())
    def zero_grad(self, set_to_none):
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    @precondition(lambda self: self.weights[0].grad is not None)
    @rule(by_norm=st.booleans())
    def clip(self, by_norm):
        clip = nn.utils.clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_
        assert_same(*(clip([w], 0.5) for w in self.weights))

    @rule(write=st.sampled_from(WRITES), i=row, x=number, to_gradient=st.booleans())
    def write(self, write, i, x, to_gradient):
        for w in self.weights:
            write(w.grad if to_gradient and w.grad is not None else w.data, i, x)

    @rule(frozen=st.booleans())
    def freeze(self, frozen):
        for model in self.models:
            model.requires_grad_(not frozen)

    @rule(x=number)
    def initialise_again(self, x):
        for w in self.weights:
            nn.init.constant_(w, x)

    @rule()
    def assign_data(self):
        for w in self.weights:
            w.data = w.data * 0.5

    @rule()
    def unmanage_and_manage(self):
        pmt.manage(pmt.unmanage(self.models[0]), self.storage)

    @rule()
    def load_the_twins_state(self):
        self.models[0].load_state_dict(self.models[1].state_dict())

    @rule(duplicate=st.sampled_from([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]))
    def resume_from_a_copy(self, duplicate):
        states = [duplicate(optimizer.state_dict()) for optimizer in self.optimizers]
        self.models = [duplicate(model) for model in self.models]
        pmt.manage(self.models[0], self.storage)
        self.choose_optimizer(self.makers)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    @invariant()
    def agree(self):
        ours, theirs = self.weights
        assert isinstance(ours, pmt.ManagedTensor)
        assert_same(ours, theirs)
        # A copy is read, so that the gradient itself stays unsummed for the fused step.
        assert_same(None if ours.grad is None else ours.grad.clone(), theirs.grad)


def test_random_programs_agree(storage, small_blocks):
    run_machine(lambda: Twins(storage), examples=20, steps=30)


@pytest.mark.parametrize("lazy", [False, True])
def test_random_programs_agree_when_every_step_evicts(tmp_path, small_blocks, lazy):
    run_machine(lambda: Twins(pmt.Disk(tmp_path, lazy, cache=1)), examples=20, steps=30)
