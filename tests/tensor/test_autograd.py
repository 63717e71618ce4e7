"""Detaching, gradients and clearing them mean what they do for a plain parameter."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pmt
from tests.helpers import (
    assert_same,
    assert_same_models,
    dense,
    gradient_rows,
    twin_tables,
    twins,
)

IDS = torch.tensor([[1, 2, 2], [7, 2, 19]])
MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]


def loss_of(weight, ids=IDS):
    return F.embedding_bag(ids, weight, mode="sum").square().sum()


@pytest.mark.parametrize("mode", MODES)
def test_detach_shares_rows_and_version(storage, mode):
    w, _ = twin_tables(storage, requires_grad=True)
    loss_of(w).backward()
    gradient = w.grad
    with mode():
        alias = w.detach()
        assert_same(w[2:5], alias[2:5])
    assert type(alias) is pmt.ManagedTensor and alias is not w
    assert not alias.requires_grad and alias.grad is None
    assert w.requires_grad and w.grad is gradient

    version = w._version
    alias[3] = 5.0
    with torch.no_grad():
        w[4] = 6.0
    assert w._version == alias._version == version + 2
    assert dense(w)[3].eq(5).all() and dense(alias)[4].eq(6).all()


@pytest.mark.parametrize("mode", MODES)
def test_flags_change_in_place_as_in_torch(mode):
    def flags(w):
        doubled = w * 2
        with mode():
            yield w.detach_() is w, w.requires_grad
            yield w.requires_grad_(False) is w, w.requires_grad
            yield w.requires_grad_() is w, w.requires_grad
            yield doubled.detach_() is doubled, doubled.is_leaf

    ours, theirs = (list(flags(w)) for w in twin_tables(requires_grad=True))
    assert ours == theirs


def test_a_table_made_for_inference_can_be_read_later(storage):
    with torch.inference_mode():
        w, plain = twin_tables(storage)
    assert_same(loss_of(w.detach()), loss_of(plain))


@pytest.mark.parametrize("owner", ["module", "builtin", "ours"])
def test_zero_grad_frees_or_empties_the_gradient(storage, owner):
    bag = pmt.EmbeddingBag(20, 4, storage=storage)
    kinds = {"builtin": torch.optim.SGD, "ours": pmt.optim.SGD}
    clear = (bag if owner == "module" else kinds[owner](bag.parameters(), lr=0.1)).zero_grad
    bag(IDS).sum().backward()
    gradient = bag.weight.grad
    assert gradient_rows(bag.weight) == 4

    clear(set_to_none=False)
    assert bag.weight.grad is gradient and gradient_rows(bag.weight) == 0
    assert not dense(gradient).any()
    bag(IDS[:1]).sum().backward()
    assert bag.weight.grad is gradient and gradient_rows(bag.weight) == 2

    table = weakref.ref(pmt.tensor.table_of(gradient))
    del gradient
    gc.disable()
    try:
        clear(set_to_none=True)
        assert bag.weight.grad is None and gradient_rows(bag.weight) == 0 and table() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_on_a_huge_table_costs_only_its_batch(set_to_none):
    bag = pmt.EmbeddingBag(2**48, 4, storage=pmt.Host(lazy=True))
    optimizer = torch.optim.SGD(bag.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad(set_to_none)
        bag(IDS * 2**43).sum().backward()
        nn.utils.clip_grad_norm_(bag.parameters(), 0.1)
        nn.utils.clip_grad_value_(bag.parameters(), 0.01)
        optimizer.step()
    assert pmt.stats(bag.weight)[0].rows == 4


def accumulate(w):
    for ids in IDS:
        loss_of(w, ids[None]).backward()


def two_losses(w):
    pooled = F.embedding_bag(IDS, w)
    pooled.sum().backward(retain_graph=True)
    pooled.square().sum().backward()


def used_twice(w):
    (loss_of(w) + F.embedding_bag(IDS, w, mode="max").sum() + F.embedding(IDS, w).sum()).backward()


def hooked(w):
    seen = []
    w.register_hook(lambda gradient: seen.append(gradient) or gradient * 3)
    w.register_hook(seen.append)
    w.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(max=2) is None or None)
    accumulate(w)
    w.grad.add_(seen[0]).add_(seen[1])


def by_autograd_grad(w):
    (gradient,) = torch.autograd.grad(loss_of(w), w)
    assert w.grad is None
    w.grad = gradient


def recomputed(w):
    (w.grad,) = torch.autograd.grad(checkpoint(loss_of, w, use_reentrant=False), w)
    scale = torch.ones((), requires_grad=True)
    checkpoint(lambda s: s * loss_of(w), scale, use_reentrant=True).backward()


def clipped(w):
    accumulate(w)
    return nn.utils.clip_grad_norm_([w], 0.5), nn.utils.clip_grad_norm_([w], 0.1, torch.inf)


def clipped_by_value(w):
    accumulate(w)
    nn.utils.clip_grad_value_([w], 0.3)
    accumulate(w)


def through_arithmetic(w):
    loss_of(w * 2 + 1).backward()
    loss_of(w.double()).backward()


def caller_reuses_buffers(w):
    ids, upstream = IDS.clone(), torch.ones(2, 4)
    F.embedding_bag(ids, w).backward(upstream)
    ids.zero_()
    upstream.zero_()


@pytest.mark.parametrize(
    "program",
    [
        accumulate,
        two_losses,
        used_twice,
        hooked,
        by_autograd_grad,
        recomputed,
        clipped,
        clipped_by_value,
        through_arithmetic,
        caller_reuses_buffers,
    ],
)
def test_training_programs_give_the_plain_gradient(storage, program):
    w, plain = twin_tables(storage, requires_grad=True)
    assert_same(program(w), program(plain))
    assert isinstance(w.grad, pmt.ManagedTensor)
    assert_same(w.grad, plain.grad)


def test_a_gradient_that_is_never_cleared_stays_right():
    w, plain = twin_tables(requires_grad=True)
    for _ in range(300):
        for weight in (w, plain):
            F.embedding(IDS, weight).sum().backward()
    assert_same(w.grad, plain.grad)
    assert len(pmt.tensor.table_of(w.grad).parts or ()) < 300


def test_a_second_backward_needs_the_graph():
    loss = F.embedding(IDS, twin_tables(requires_grad=True)[0]).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_second_derivative_through_a_table_raises():
    w, _ = twin_tables(requires_grad=True)
    with pytest.raises(RuntimeError, match=r"twice|second"):
        (gradient,) = torch.autograd.grad(loss_of(w), w, create_graph=True)
        (gradient.square().sum() + loss_of(w)).backward()


def test_so_does_one_that_autograd_grad_could_take_around_the_lookup():
    w, _ = twin_tables(requires_grad=True)
    for lookup in (loss_of(w), F.embedding(IDS, w).sin().sum()):
        (gradient,) = torch.autograd.grad(lookup + w.pow(3).sum(), w, create_graph=True)
        with pytest.raises(pmt.Error, match="second derivative"):
            torch.autograd.grad(gradient.sum(), w)


def test_a_foreach_op_counts_as_a_change(storage):
    w, _ = twin_tables(storage, requires_grad=True)
    loss = w.pow(3).sum()
    with torch.no_grad():
        torch._foreach_mul_([w], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_rows_that_change_before_backward_are_noticed():
    w, _ = twin_tables(requires_grad=True)
    loss_of(w).backward()
    scales = torch.ones(2, 3, requires_grad=True)
    pooled = F.embedding_bag(IDS, w, mode="sum", per_sample_weights=scales)
    pmt.optim.SGD([w], lr=0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pooled.sum().backward()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, pmt.optim.SGD])
def test_grad_scaler_unscales_and_skips_a_sum_that_overflows(storage, kind, sparse):
    managed, plain = twins(nn.EmbeddingBag(20, 4, mode="sum"), storage)
    managed.sparse = sparse
    for model in (managed, plain):
        optimizer, scaler = kind(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", 4.0)
        for size in (1.0, 5e37, 1.0):  # finite for each bag, but not for the row that repeats
            optimizer.zero_grad()
            scaler.scale(model(IDS) * size).backward(torch.ones(2, 4))
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0
    assert_same_models(managed, plain)


def test_a_sparse_modules_gradient_reads_as_coo(storage):
    managed, plain = twins(nn.Embedding(20, 4, sparse=True, padding_idx=7), storage)
    for model in (managed, plain):
        model(IDS).square().sum().backward()
    ours, theirs = managed.weight.grad, plain.weight.grad.coalesce()
    assert ours.is_sparse and ours._nnz() == 3
    assert_same(ours.coalesce(), theirs)
    assert_same(ours.to_dense(), theirs)
    assert_same(ours._indices(), theirs.indices())
    assert_same(ours._values(), theirs.values())


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: None)


@pytest.mark.parametrize(
    "use", [lambda w: w[torch.tensor([1])], lambda w: w[1], lambda w: torch.ones(4) @ w.T]
)
def test_an_undefined_gradient_stays_none(storage, use):
    w, _ = twin_tables(storage, requires_grad=True)
    NoGradient.apply(use(w)).sum().backward()
    assert w.grad is None


def test_a_gradient_of_zeros_that_has_no_memory_reads_as_zeros(storage):
    w, _ = twin_tables(storage, rows=1000, dim=64, requires_grad=True)
    F.embedding(torch.arange(1000), w).sgn().sum().backward()
    assert not w.grad.any()


@pytest.mark.parametrize(
    "use", [lambda w, i: w[i], lambda w, i: w[i : i + 2], lambda w, i: w.narrow(0, i, 2)]
)
def test_an_index_may_change_before_backward(use):
    tables = twin_tables(requires_grad=True)
    for w in tables:
        index = torch.tensor(3)
        loss = use(w, index).sum()
        index += 1
        loss.backward()
    assert_same(tables[0].grad, tables[1].grad)


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_detection_sees_a_tables_gradient():
    w, _ = twin_tables(requires_grad=True)
    with torch.autograd.detect_anomaly():
        w[torch.tensor([1])].sum().backward()
        with pytest.raises(RuntimeError, match="nan values"):
            w[torch.tensor([1])].backward(torch.full((1, 4), torch.nan))


@pytest.mark.parametrize("kinds", [(True, False), (False, True), (True, True)], ids=str)
def test_a_sum_of_gradients_is_sparse_only_if_all_of_them_are(storage, kinds):
    w, plain = twin_tables(storage, requires_grad=True)
    for weight in w, plain:
        for row, sparse in enumerate(kinds):
            F.embedding(torch.tensor([row]), weight, sparse=sparse).sum().backward()
    assert w.grad.is_sparse == plain.grad.is_sparse
    assert_same(w.grad, plain.grad)
