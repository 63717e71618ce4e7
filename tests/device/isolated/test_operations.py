"""A table among tensors on another device gives what a plain weight on that device would."""

import copy
import io

import pytest
import torch
from torch import nn

import pmt
from tests.device.standin import DEVICE, synchronize, traffic
from tests.device.stores import OnDevice
from tests.helpers import assert_same, dense, gradient_rows, rows_held
from tests.tensor.test_operations import NAMES, WRITES, each

pytestmark = pytest.mark.usefixtures("small_blocks")

MOVED = {name: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for name, x in NAMES.items()}

# Each has an operand on the device, and so must give its result there.
MIXED = """
    w[ids] | w[-ids] | w[ids.int()] | w[ids.view(2, 2)] | w[mask] | w[ids[:0]] | w[ids, 1:]
    w[ids, ids % 4] | w[2:][ids] | w[:5][ids % 5]
    w.index_select(0, ids) | torch.index_select(input=w, dim=0, index=ids)
    x + w[:3] | w[:3] + x | x - w[4] | w[:3] * x[0, 0] | x * w[1, 2]
    x.clone().add_(w[:3]) | full.clone().mul_(w) | torch.cat([w[:2], x]) | torch.stack((x, w[:3]))
    torch.where(x > 0, w[:3], x) | w - full | w[None] * x[:, None] | torch.lerp(w, full, 0.3)
    x.clone().index_copy_(0, ids[3:], w[:1]) | F.cosine_similarity(x, w[:3]) | F.mse_loss(w, full)
    F.embedding(ids % 5, w[5:10]) | F.embedding_bag(ids[None] % 5, w[5:10, :2]) | w[2] @ x.T
    x @ w.T | x @ w[:5].T | F.linear(x, w) | F.linear(x[None], w, p[0]) | F.linear(x, w, w[:, 0])
    w @ x[0] | x[0] @ w.t() | p @ w | w @ x.T | torch.mm(x, w.T) | torch.mv(w, x[0])
    torch.addmm(p, x, w.T, beta=2) | torch.einsum('bd,nd->bn', x, w) | w @ x.T.expand(2, 4, 3)
    torch.matmul(input=x, other=w.T) | torch.mm(x, mat2=w.T) | F.linear(w, x) | F.linear(w, x[0])
    w[:3].to(x.device) | w.full_tensor(x.device) if hasattr(w, 'full_tensor') else w.clone()
"""
ON_A_BUFFER = """
    torch.cdist(x, w) | torch.cat([w, x]) | torch.sparse.mm(p.to_sparse(), w) | w[:, ids % 4]
    w[full > 0] | w.T[ids % 4] | w.index_select(1, ids % 4)
"""
# These stay tables, wherever the other operand is.
TABLES = "w * x[0] | w * p[0, :, None] | w * x[0, 0] | w[ids[0]] | w.narrow(0, ids[0], 2)"
# These have no other operand, and take many paths through a store on the device.
ALONE = """
    w.std() | w.var(0) | w.sum(1) | w.norm() | w.mean(0) | w * w[3] | w[1:] - w[:-1] | w[[1, 2]]
    w.T @ w | w[:3] @ w.T | F.normalize(w) | w.half() | w.diagonal() | w * torch.tensor(2.0)
"""
MORE_WRITES = """
    w[:3] += x | w[ids[0]].zero_() | w[:5][ids[0]].zero_() | w.mul_(x[0]) | w.mul_(x[0, 0])
    w.masked_fill_(full > 0, 1) | w[:3].copy_(x, non_blocking=True) | w.fill_(x[0, 0])
    w.copy_(full, non_blocking=True) | torch.add(x, 1, out=w[:3]) | w.copy_(x[:1, :1])
"""


def twins(storage, requires_grad=False):
    plain = torch.randn(20, 4).to(DEVICE)
    return [w.requires_grad_(requires_grad) for w in (pmt.from_tensor(plain, storage), plain)]


def check_value_and_gradient(expression, w, plain):
    ours, theirs = (eval(expression, MOVED | {"w": weight}) for weight in (w, plain))
    assert_same(ours, theirs, check_device=False)
    upstream = torch.randn_like(theirs)
    ours.backward(upstream.to(ours.device))
    theirs.backward(upstream)
    assert w.grad.device == w.device
    assert_same(w.grad, plain.grad, check_device=False)
    return ours


@pytest.mark.parametrize("expression", each(MIXED))
def test_a_result_is_on_the_other_operands_device(storage, expression):
    w, plain = twins(storage, requires_grad=True)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_same(*(eval(expression, MOVED | {"w": weight}) for weight in (w, plain)))
    assert check_value_and_gradient(expression, w, plain).device == DEVICE


@pytest.mark.parametrize("expression", each(TABLES))
def test_a_view_or_a_result_of_the_tables_shape_stays_in_its_store(storage, expression):
    result = check_value_and_gradient(expression, *twins(storage, requires_grad=True))
    assert result._table.store is storage


@pytest.mark.parametrize("expression", each(ALONE))
def test_an_operation_on_the_table_alone(storage, expression):
    w, plain = twins(storage, requires_grad=True)
    assert check_value_and_gradient(expression, w, plain).device == w.device


@pytest.mark.parametrize("statement", each(WRITES) + each(MORE_WRITES))
def test_writing_from_the_device_reaches_the_rows(storage, statement):
    w, plain = twins(storage)
    for weight in (w, plain):
        exec(statement, MOVED | {"w": weight})
    synchronize()
    assert pmt.tensor.table_of(w).store is storage
    assert_same(w, plain, check_device=False)


@pytest.mark.parametrize("expression", ["(a - b).square().sum()", "(b[:3] * a[:3]).sum()"])
def test_tables_on_two_devices_combine(storage, expression):
    pairs = twins(storage, requires_grad=True), twins(OnDevice(), requires_grad=True)
    for a, b in zip(*pairs, strict=True):
        eval(expression, {"a": a, "b": b}).backward()
    for w, plain in pairs:
        assert_same(w.grad, plain.grad, check_device=False)
    (a, plain), (b, _) = pairs
    assert torch.equal(a, plain) and not torch.equal(a, b)
    assert torch.equal(b.detach().copy_(a.detach()), a)


@pytest.mark.parametrize("expression", each(ON_A_BUFFER))
def test_the_result_of_an_op_that_needs_a_buffer_is_on_the_device(expression):
    w, plain = twins(pmt.Host(), requires_grad=True)
    assert check_value_and_gradient(expression, w, plain).device == DEVICE


def test_rows_picked_by_ids_on_the_device_cross_alone():
    w = pmt.table(2**40, 4, storage=pmt.Host(lazy=True)).normal_().requires_grad_()
    with traffic() as crossed:
        (w[MOVED["ids"]] + w[:4]).sum().backward()
    assert crossed.bytes_to_device == 2 * 4 * 16 and gradient_rows(w) == 5


def test_a_plain_matrix_on_the_cpu_is_still_refused():
    w, _ = twins(OnDevice())
    with pytest.raises(RuntimeError, match="same device"):
        w[:3] + NAMES["x"]


@pytest.mark.parametrize("move", [lambda m: m.to(DEVICE), lambda m: m.cpu(), nn.Module.standin])
def test_moving_a_model_moves_no_rows(storage, move):
    model = pmt.Embedding(20, 4, storage=storage)
    model.register_buffer("average", model.weight.detach().clone())
    model(MOVED["ids"]).sum().backward()

    def tables():
        return list(map(pmt.tensor.table_of, (model.weight, model.weight.grad, model.average)))

    before = tables()
    with traffic() as crossed:
        move(model)
    assert tables() == before and crossed.to_device == crossed.to_host == 0
    expected = dense(model.weight).double()
    assert_same(model.to(DEVICE, torch.float64).weight, expected)
    assert {table.store for table in tables()} == {storage}


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_no_module_that_holds_a_table_moves_its_rows(duplicate):
    model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 20, bias=False))
    model[1].weight = model[0].weight
    pmt.manage(model, storage := OnDevice())
    model.append(nn.ParameterList([nn.Parameter(pmt.table(20, 4, storage=storage))]))
    model = duplicate(model)
    with traffic() as crossed:
        model.cpu()
    assert crossed.to_host == 0
    assert {pmt.tensor.table_of(weight).store for weight in model.parameters()} == {storage}


def test_a_parameter_that_a_conversion_only_reads_is_copied_to_the_cpu():
    model, seen = pmt.Embedding(20, 4, storage=OnDevice()), []
    model._apply(lambda weight: seen.append(weight.cpu()) or weight)
    assert seen[0].is_cpu


@pytest.mark.parametrize("take", ["m.state_dict()['weight']", "m.weight", "m.weight.T"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_cpu_gives_a_copy_on_the_cpu(take, mode):
    model = pmt.Embedding(200, 4, storage=OnDevice())
    with mode(), traffic() as crossed:
        result = eval(take, {"m": model}).cpu()
    assert result.is_cpu and crossed.largest_allocation <= 128
    assert result.detach().numpy().tolist() == dense(eval(take, {"m": model})).tolist()
    if result.requires_grad:
        result.square().sum().backward()
        assert model.weight.grad.device == DEVICE
        assert_same(model.weight.grad, 2 * model.weight)


def test_a_gradient_stays_sparse_on_its_way_to_the_cpu():
    model = pmt.Embedding(200, 4, sparse=True, storage=OnDevice())
    model(MOVED["ids"]).sum().backward()
    gradient = model.weight.grad.cpu()
    assert gradient.is_cpu and gradient.is_sparse and rows_held(gradient) == 3
    assert_same(gradient, model.weight.grad, check_device=False)


@pytest.mark.parametrize("part", ["m", "m.state_dict()", "m.weight.grad", "m.weight.data[1:]"])
def test_torch_save_reads_a_table_on_the_device_in_blocks(part):
    model, file = pmt.Embedding(200, 4, storage=OnDevice()), io.BytesIO()
    model(torch.arange(200, device=DEVICE)).square().sum().backward()
    saved = eval(part, {"m": model})
    pmt.held_ids(model.weight.grad)  # sums the gradient, which takes memory of its own
    with traffic() as crossed:
        torch.save(saved, file)
    assert crossed.largest_allocation <= 128
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    if not isinstance(saved, torch.Tensor):
        loaded, saved = getattr(loaded, "_parameters", loaded)["weight"], model.weight
    assert_same(loaded, dense(saved).cpu())


def test_a_table_remembers_where_its_model_is(storage):
    model = pmt.manage(nn.Embedding(20, 4, device=DEVICE), storage)
    assert model.weight._spec.model_device == DEVICE
    assert copy.deepcopy(model).half().weight._spec.model_device == DEVICE
    assert pmt.manage(model, pmt.Host()).weight._spec.model_device == DEVICE
    assert model.cpu().weight._spec.model_device == torch.device("cpu")


def test_topk_answers_on_the_device_of_the_queries(storage):
    w, plain = twins(storage)
    assert_same(tuple(pmt.topk(w, MOVED["x"], 2)), tuple((MOVED["x"] @ plain.T).topk(2)))
