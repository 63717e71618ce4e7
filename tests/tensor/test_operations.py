"""A table as a tensor: each expression gives the plain result, across many blocks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pmt
from tests.helpers import assert_same, dense, gradient_rows, rows_held, twin_tables
from tests.ray_fixtures import in_process

pytestmark = pytest.mark.usefixtures("small_blocks")

generator = torch.Generator().manual_seed(0)
NAMES = {
    "copy": copy,
    "torch": torch,
    "F": F,
    "nn": nn,
    "ids": torch.tensor([3, 17, 3, 0]),
    "mask": torch.arange(20) % 3 == 0,
    "x": torch.randn(3, 4, generator=generator),
    "p": torch.randn(3, 20, generator=generator),
    "full": torch.randn(20, 4, generator=generator),
}

READS = """
    w.T.reshape(-1) | w.T.contiguous().view(-1) | w ** 2
    w[3] | w[-1] | w[2:6] | w[1:] | w[::7] | w[:, 1] | w[:, 1:3] | w[4, 2] | w[None] | w[...]
    w[5:5] | w[ids] | w[-ids] | w[ids.int()] | w[ids.view(2, 2)] | w[[1, 2]] | w[mask] | w[ids[0]]
    w[ids[:0]] | w[ids, 1:] | w[ids, ids % 4] | w[2:][ids] | w[ids.numpy()] | w.T | w.T[1]
    w.view(-1)[5:30] | w.view(5, 4, 4)[:, 1] | w.narrow(0, 2, 3) | w.select(0, 4)
    w.index_select(0, ids) | w.diagonal() | w.chunk(3)[1] | w.unbind()[2] | w[2].expand(3, 4)
    w[2] @ x.T | w[:3].sort().values | torch.cat([w[:2], x]) | w.clone() | w.double() | w.half()
    w.T.contiguous() | w * 2 | 1 - w | w + w | w - full | full / (w.abs() + 1) | w * x[0]
    w * p[0, :, None] | w * w[3] | w.T * 2 | w[1:] - w[:-1] | w[None] * x[:, None] | w.exp().tanh()
    w > 0 | w.half() * x[0, 0] | torch.where(w > 0, w, 0.0) | w.clamp(-0.5, 0.5)
    torch.lerp(w, full, 0.3) | F.normalize(w) | w.sum() | w.sum(0) | w.sum(1)
    w.sum(-1, keepdim=True) | w.sum(dtype=torch.float64) | w.T.sum(1) | w.mean() | w.mean(0)
    w.mean(dim=1) | w.square().mean() | (w**2).sum() | w.abs().sum() | w[1:].sum() | w.norm()
    w.norm(1) | w.norm(dim=0) | w.norm(dim=1) | w.norm(torch.inf) | torch.linalg.norm(w) | w.max()
    w.min() | w.amax(0) | w.max(1).indices | w.argmin(1) | w.std() | w.var(0, correction=0)
    (w > 0).sum() | (w > 9).any() | w.isfinite().all() | w.count_nonzero()
    (w - full).square().sum() | x @ w.T | F.linear(x, w) | F.linear(x[None], w, p[0]) | w @ x[0]
    x[0] @ w.t() | p @ w | w @ x.T | w.T @ w | w[:3] @ w.T | torch.mm(x, w.T)
    torch.addmm(p, x, w.T, beta=2) | x @ w[1:].T | torch.einsum('bd,nd->bn', x, w)
    w @ x.T.expand(2, 4, 3) | torch.ones_like(w) + w
    F.mse_loss(w, full) | F.mse_loss(full, w, reduction='sum') | w[ids].sgn()
"""

WRITES = """
    w[3] = x[0] | w[3] = 1.5 | w[2:5] = x | w[:] = full | w[1:] = 2 | w[::7] = x | w[:, 1] = p[0]
    w[ids[1:]] = x | w[-ids] = 0 | w[mask] = 1 | w[ids, 2] = 7 | w[ids] += 1 | w[3] *= 2
    w[w > 0] = 0 | w[1] = w[2] | w[1:] = w[:-1].clone() | w.data[3].zero_()
    w.data[3].view(2, 2)[1].fill_(4) | w.narrow(0, 1, 3).copy_(x) | w.T[2].neg_()
    w.view(-1)[5:70].add_(1) | w.T.copy_(full.T) | w.index_add_(0, ids[:3], x, alpha=2)
    w.index_copy_(0, ids[1:], x) | w.index_fill_(0, ids, 3)
    w.index_put_((ids[:3],), x, accumulate=True) | w[2:5].cumsum_(0) | w.copy_(full) | w.copy_(x[0])
    w.copy_(full.double()) | w.copy_(w * 2) | w.copy_(w) | w.copy_(torch.zeros_like(w)) | w.zero_()
    w.fill_(3) | w.mul_(w) | w.add_(full, alpha=2) | w.clamp_(0) | w.lerp_(full, 0.1)
    w -= w.mean(0) | w.mul_(0.9).add_(w * 3, alpha=0.1) | w.add_(torch.full_like(w, 2))
    w.mul_(torch.zeros_like(w)) | w.add_(full.to_sparse()) | torch.add(w, 1, out=w)
    torch.mul(full, 2, out=w) | w.data = full * 2 | w.data = w * 2 | w.data = x.double()
    torch._foreach_mul_([w], 2) | w.copy_(full.clone().sub_(w)) | nn.init.zeros_(w)
    nn.init.ones_(w) | nn.init.constant_(w, 0.1) | nn.init.eye_(w)
    w.to('cpu:0', copy=True).zero_() | copy.copy(w).zero_()
"""


def each(text):
    return [item.strip() for line in text.strip().splitlines() for item in line.split(" | ")]


@pytest.mark.parametrize("expression", each(READS))
def test_reading_gives_the_plain_value_and_gradient(storage, expression):
    w, plain = twin_tables(storage, requires_grad=True)
    with torch.inference_mode():
        assert_same(*(eval(expression, NAMES | {"w": weight}) for weight in (w, plain)))
    ours, theirs = (eval(expression, NAMES | {"w": weight}) for weight in (w, plain))
    assert_same(ours, theirs)
    if theirs.requires_grad:
        upstream = torch.randn_like(theirs)
        ours.backward(upstream)
        theirs.backward(upstream)
        assert_same(w.grad, plain.grad)


@pytest.mark.parametrize("statement", each(WRITES))
def test_writing_reaches_the_rows(storage, statement):
    w, plain = twin_tables(storage)
    for weight in (w, plain):
        exec(statement, NAMES | {"w": weight})
    assert type(w) is pmt.ManagedTensor
    assert_same(w, plain)


@pytest.mark.parametrize(
    "expression",
    each("""
        (g + 1).sqrt() | g.clone().add_(2).mul_(g) | torch.maximum(g, torch.full_like(g, 0.5))
        g / g | (g - 1).sum(0) | (g + 1).norm() | g.abs().min() | (g + 2).std() | (g == 0).sum()
        g.half() | torch.full_like(g, 0.1).half().float() | torch.zeros_like(g).copy_(g + 1)
        g.add(g, alpha=2)
        1 / -g.abs()
    """),
)
def test_unwritten_rows_take_part_in_arithmetic(storage, expression):
    results = []
    for w in twin_tables(storage, requires_grad=True):
        w[NAMES["ids"]].square().sum().backward()
        results.append(eval(expression, NAMES | {"g": w.grad}))
    assert_same(*results, equal_nan=True)
    assert not isinstance(results[0], pmt.ManagedTensor) or rows_held(results[0]) <= 3


@pytest.mark.parametrize(
    "loss", ["w.sum()", "w.mean(0).sum()", "w.square().mean()", "w.norm()", "(x @ w.T).sum()"]
)
def test_whole_table_gradients_stay_in_the_store(storage, loss):
    w, _ = twin_tables(storage, requires_grad=True)
    eval(loss, NAMES | {"w": w}).backward()
    assert pmt.tensor.table_of(w.grad).store is storage
    assert pmt.tensor.table_of(w * 2).store is storage


@pytest.mark.parametrize("expression", ["w[3]", "w[ids[:1]]", "w.narrow(0, 2**39, 1)", "w[7, 1]"])
def test_the_gradient_of_a_row_holds_one_row(expression):
    w = pmt.table(2**40, 4, storage=pmt.Host(lazy=True)).requires_grad_()
    eval(expression, NAMES | {"w": w}).sum().backward()
    assert gradient_rows(w) == 1


def test_gradients_flow_through_full_tensor(storage):
    w, plain = twin_tables(storage, requires_grad=True)
    w.full_tensor().cumsum(0).square().sum().backward()
    plain.cumsum(0).square().sum().backward()
    assert_same(w.grad, plain.grad)


def test_a_factor_that_leaves_one_as_it_is_still_moves_other_values(storage):
    w, plain = (table.half() for table in twin_tables(storage))
    assert not torch.equal(plain, plain * 1.0004)
    assert torch.equal(w.mul_(1.0004), plain.mul_(1.0004))


def test_scores_under_autocast_match(storage):
    tables = twin_tables(storage, requires_grad=True)
    with torch.autocast("cpu"):
        scores = [F.linear(NAMES["x"], w) for w in tables]
        assert_same(*(torch.mv(w, NAMES["x"][0]) for w in tables))
    assert_same(*scores)
    for score in scores:
        score.float().sum().backward()
    assert_same(tables[0].grad, tables[1].grad)


def test_tables_in_different_stores_combine(storage):
    (a, plain_a), (b, plain_b) = twin_tables(storage), twin_tables(pmt.Host(lazy=True))
    assert_same(a.lerp_(b, 0.25), plain_a.lerp_(plain_b, 0.25))
    assert torch.equal(b.copy_(a), a)


def test_comparisons(storage):
    w, plain = twin_tables(storage)
    other = w.clone()
    assert torch.equal(w, plain) and torch.equal(plain, w) and torch.equal(w, other)
    other[19, 3] += 1e-6
    assert not torch.equal(w, other) and not torch.equal(other, plain)
    assert torch.allclose(w, other, atol=1e-5) and not torch.equal(w, plain[1:])
    torch.testing.assert_close(w, plain)


def test_slices_convert_to_python():
    w, plain = twin_tables(pmt.Host(lazy=True))
    assert w[1].tolist() == plain[1].tolist() and f"{w[1, 2]:.3f}" == f"{plain[1, 2]:.3f}"
    assert float(w[1, 2]) == float(plain[1, 2]) and len(w) == 20
    with pytest.raises(ValueError, match="read-only"):
        w[1].numpy()[0] = 1


@pytest.mark.parametrize(
    ("initialise", "deviation"),
    [
        (lambda w: nn.init.normal_(w, 0, 0.5), 0.5),
        (lambda w: nn.init.uniform_(w, -3, 3), 3**0.5),
        (lambda w: nn.init.trunc_normal_(w, 0, 1, -1, 1), 0.5396),
        (lambda w: nn.init.trunc_normal_(w, 0, 9, -1, 1), 3**-0.5),
        (nn.init.xavier_uniform_, (2 / 104) ** 0.5),
        (nn.init.xavier_normal_, (2 / 104) ** 0.5),
        (nn.init.kaiming_uniform_, 0.5**0.5),
        (nn.init.kaiming_normal_, 0.5**0.5),
        (nn.init.orthogonal_, 0.1),
        (lambda w: nn.init.sparse_(w, 0.75, 1), 0.5),
    ],
)
def test_random_initialisers_give_the_same_values_everywhere(storage, initialise, deviation):
    results = []
    for place in (storage, None):
        torch.manual_seed(1)
        results.append(dense(initialise(nn.Parameter(pmt.table(100, 4, storage=place)))))
    assert torch.equal(*results)
    assert results[0].std() == pytest.approx(deviation, rel=0.15)


@pytest.mark.parametrize(
    "expression",
    each("""
        w.sort() | w.cumsum(0) | w.argmax() | w.numpy() | w.tolist() | w.share_memory_() | w.t_()
        w.data_ptr() | w.view(torch.int32) | torch.cat([w, w]) | w.resize_(3, 3) | w[1:].sort()
        w.storage() | w.map2_(full, full, max) | p.to_sparse() @ w
    """),
)
@pytest.mark.parametrize("sharded", [False, True])
def test_the_rest_is_refused_by_name_without_a_buffer(expression, sharded):
    w, plain = twin_tables(in_process(2) if sharded else pmt.Host(lazy=True))
    with pytest.raises(pmt.Error, match=r"not supported on a managed table.*full_tensor\(\)"):
        eval(expression, NAMES | {"w": w})
    assert torch.equal(w, plain)


@pytest.mark.parametrize(
    "statement",
    each("""
        w[20] = 0 | w[ids + 3] = 0 | w[ids] = x | w.add_(x) | w.add_(w[None]) | w.copy_(x)
        w.data = ids | w.normal_(0, -1) | w.bitwise_and_(1) | w[mask[1:]] = 0 | w[ids.float()] = 0
        w.mul_(1j) | w.as_strided((2,), (80,)).zero_() | w[0].expand(3, 4).add_(x)
    """),
)
def test_a_bad_write_raises_and_changes_nothing(storage, statement):
    w, plain = twin_tables(storage)
    with pytest.raises((IndexError, RuntimeError)):
        exec(statement, NAMES | {"w": w})
    assert torch.equal(w, plain)


def test_writing_to_a_parameter_needs_no_grad():
    w, plain = twin_tables(requires_grad=True)
    for statement in ("w[3] = 0", "w[3] += 1", "w.mul_(2)"):
        with pytest.raises(RuntimeError, match=r"(?i)in-?place"):
            exec(statement, {"w": w})
    assert torch.equal(w, plain)


@pytest.mark.parametrize(
    "expression",
    each("""
        w.full_tensor() | w * 2 | w.mul_(2) | w.sum() | w.norm(dim=1) | x @ w.T | list(w) | w.T + 1
    """),
)
def test_a_walk_over_a_huge_lazy_table_is_refused_at_once(expression):
    w = pmt.table(2**40, 4, storage=pmt.Host(lazy=True)).normal_()
    with pytest.raises(pmt.Error, match=r"would visit .* of a lazy table"):
        eval(expression, NAMES | {"w": w})


def test_a_huge_lazy_table_is_copied_converted_compared_and_printed():
    w = pmt.table(2**48, 4, storage=pmt.Host(lazy=True)).normal_()
    w[2**47] = 3.0
    other, ids = copy.deepcopy(w), torch.tensor([5, 2**47])
    assert torch.equal(w, other) and rows_held(other) == 1
    assert torch.equal(w.half()[ids], w[ids].half())
    assert "shape=(281474976710656, 4)" in repr(w) and f"{w[0, 0]:.4f}" in repr(w)
