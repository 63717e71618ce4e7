"""A dense table on `Host` or `Disk` is a real tensor, on which any op works."""

import copy
import io

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize, prune
from torch.utils.dlpack import from_dlpack, to_dlpack

import pmt
from tests.helpers import assert_same, assert_same_models, gradient_rows, twin_tables, twins

IDS = torch.tensor([[1, 2, 2], [7, 2, 19]])


@pytest.fixture(params=["host", "disk"])
def real(request, tmp_path):
    return pmt.Host() if request.param == "host" else pmt.Disk(tmp_path / "rows")


def light_gcn(w):
    graph = torch.eye(40).roll(1, 0).to_sparse()
    return torch.sparse.mm(graph, torch.cat([w, w * 2]))[IDS] + w[IDS]


@pytest.mark.parametrize(
    "program",
    [
        light_gcn,
        lambda w: w.sort(0).values,
        lambda w: torch.cdist(w, w[:3] + 1),
        lambda w: w.cumsum(0)[w.argmax() % 20],
        lambda w: torch.eye(20).to_sparse() @ w,
        lambda w: F.embedding(IDS % 4, w.T),
        lambda w: w.T[IDS % 4],
        lambda w: torch.linalg.svdvals(w),
        lambda w: w.square().sum() + w.pow(2).mean() + w[IDS].sum(),
        lambda w: torch.autograd.grad(w.square().sum(), w, create_graph=True)[0].sin(),
    ],
)
def test_any_op_gives_the_plain_value_and_gradient(real, program):
    w, plain = twin_tables(real, requires_grad=True)
    results = [program(weight) for weight in (w, plain)]
    assert_same(*results)
    for result in results:
        result.square().sum().backward()
    assert_same(w.grad, plain.grad)


def test_an_intermediate_result_can_be_written_through_a_view(storage):
    w, plain = twin_tables(storage, requires_grad=True)
    for weight in (w, plain):
        doubled = weight * 2
        doubled[1:].mul_(3)
        doubled[IDS].square().sum().backward()
    assert_same(w.grad, plain.grad)


def test_a_gradient_stays_sparse_and_takes_any_op_too(real):
    w, plain = twin_tables(real, requires_grad=True)
    for weight in (w, plain):
        (F.embedding(IDS, weight).square().sum() + weight[5].sum()).backward()
    assert gradient_rows(w) == 5
    assert_same(*(torch.cat([each.grad.flatten().sort().values]) for each in (w, plain)))
    assert_same(w.grad.numpy(), plain.grad.numpy())


@pytest.mark.parametrize(
    "share",
    [
        lambda w: torch.from_numpy(w.numpy()),
        lambda w: torch.from_numpy(np.asarray(w)),
        lambda w: from_dlpack(to_dlpack(w)),
        from_dlpack,
        lambda w: w.view(torch.int32).view(torch.float32),
        lambda w: torch.empty(0).set_(w),
    ],
)
def test_the_rows_can_be_shared(real, share):
    w, plain = twin_tables(real, requires_grad=True)
    rows = share(w.detach())
    assert_same(rows, plain)
    rows[2] = 9
    assert F.embedding_bag(IDS[:1, 1:], w).eq(9).all() and rows.data_ptr() == w.data_ptr()


def test_dlpack_raises_for_a_table_without_a_buffer():
    with pytest.raises(RuntimeError, match="data pointer"):
        to_dlpack(pmt.table(4, 4, storage=pmt.Host(lazy=True)))


def test_assigning_data_ties_a_table_in_memory():
    w, plain = twin_tables()
    other = nn.Parameter(torch.zeros(20, 4))
    w.data = plain
    other.data = w
    plain[3] = 7
    assert torch.embedding(w, torch.tensor(3)).eq(7).all() and other[3].eq(7).all()


def test_a_tie_that_a_table_cannot_keep_is_refused():
    w = pmt.table(20, 4, storage=pmt.Host(lazy=True))
    with pytest.raises(pmt.Error, match="would not be tied"):
        w.data = nn.Parameter(torch.ones(20, 4))
    assert not w.any()


def test_tables_that_borrow_the_same_rows_update_them_in_turn():
    tables, rows = [pmt.table(9999, 4).requires_grad_() for _ in range(2)], torch.zeros(9999, 4)
    for w in tables:
        w.data = rows
        torch.embedding(w, torch.arange(9999)).sum().backward()
    optimizer = pmt.optim.SGD(tables, lr=1)
    for _ in range(50):
        optimizer.step()
    assert rows.eq(-100).all()


def test_tables_can_be_parts_of_a_flat_buffer():
    tables, flat = [pmt.table(3, 2) for _ in range(2)], torch.zeros(12)
    nn.utils.vector_to_parameters(flat, tables)
    flat += 1
    assert all(torch.embedding(w, torch.arange(3)).eq(1).all() for w in tables)


def test_another_storage_is_refused(real):
    with pytest.raises(pmt.Error, match="cannot take another storage"):
        pmt.table(3, 2, storage=real).set_(torch.ones(6).untyped_storage(), 0, (3, 2), (2, 1))


def test_a_tangent_passes_through_a_product_without_grad_mode():
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(pmt.table(3, 4), torch.ones(3, 4))
        assert forward_ad.unpack_dual(F.linear(torch.ones(2, 4), dual)).tangent.eq(4).all()


def test_safetensors_load_both_ways(real, tmp_path):
    managed, plain = twins(nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 1)), real)
    for source, target in ((managed, plain), (plain, managed)):
        nn.init.normal_(source[0].weight)
        safetensors.torch.save_file(source.state_dict(), tmp_path / "model")
        target.load_state_dict(safetensors.torch.load_file(tmp_path / "model"))
        assert_same_models(managed, plain)
    safetensors.torch.save_model(managed, tmp_path / "whole")
    assert_same(safetensors.torch.load_file(tmp_path / "whole")["0.weight"], plain[0].weight)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.left, self.right = nn.Parameter(torch.randn(20, 2)), nn.Parameter(torch.randn(2, 4))

    def forward(self, weight):
        return weight + self.left @ self.right


def test_a_parametrization_can_be_trained_and_removed(storage):
    managed, plain = twins(nn.Embedding(20, 4), storage)
    for model in (managed, plain):
        parametrize.register_parametrization(model, "weight", LowRank())
        model(IDS).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        parametrize.remove_parametrizations(model, "weight")
    assert_same(managed(IDS), plain(IDS))
    assert pmt.tensor.table_of(managed.weight).store is storage


def test_pruning(real):
    managed, plain = twins(nn.Embedding(20, 4), real)
    for model in (managed, plain):
        prune.l1_unstructured(model, "weight", 0.5)
        model(IDS).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        prune.remove(model, "weight")
    assert_same_models(managed, plain)
    assert isinstance(managed.weight, pmt.ManagedTensor)


def test_state_is_lazy_on_disk_and_saves_as_plain_tensors_from_memory(tmp_path):
    on_disk = pmt.Embedding(20, 4, storage=pmt.Disk(tmp_path))
    assert pmt.stats(torch.zeros_like(on_disk.weight))[0].rows == 0
    torch.save(torch.zeros_like(pmt.Embedding(20, 4).weight), file := io.BytesIO())
    assert b"pmt" not in file.getvalue()


@pytest.mark.parametrize(
    "program", [lambda w: torch.cat([w] * 9), torch.sort, lambda w: w[None] * w[:9, None]]
)
def test_a_result_that_cannot_fit_is_refused(real, program, monkeypatch):
    w = pmt.table(2**20, 8, storage=real)
    monkeypatch.setattr("pmt.store.host.memory_limits", lambda: [(1 << 30, 40 << 20)])
    with pytest.raises(pmt.Error, match="more memory than this process can get"):
        program(w)


def test_a_function_chooses_each_modules_storage(tmp_path):
    model = nn.ModuleDict({name: nn.Embedding(len(name), 2) for name in ("a", "big", "plain")})
    disk, original = pmt.Disk(tmp_path), copy.deepcopy(model)
    pmt.manage(model, lambda name, m: {1: pmt.Host(), 3: disk}.get(m.num_embeddings))
    assert_same_models(model, original)
    assert pmt.tensor.table_of(model["big"].weight).store is disk
    assert [type(m.weight) for m in model.values()] == [*[pmt.ManagedTensor] * 2, nn.Parameter]


def test_a_function_cannot_part_a_tie():
    model = nn.ModuleDict({"a": nn.Embedding(3, 2), "b": nn.Embedding(3, 2)})
    model["b"].weight = model["a"].weight
    with pytest.raises(pmt.Error, match="'a' and 'b' share one weight"):
        pmt.manage(model, lambda name, _: pmt.Host() if name == "a" else None)
    assert type(model["a"].weight) is nn.Parameter


def test_a_model_without_tables_gets_a_warning():
    with pytest.warns(UserWarning, match=r"Linear has no nn\.Embedding"):
        pmt.manage(nn.Linear(2, 2))
