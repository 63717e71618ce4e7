"""The kernels give the numbers of an oracle that runs none of them, for any shape of work."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pmt
from pmt.store.bags import Bags
from pmt.store.base import Rule, Spec, Update, wide_dtype
from pmt.store.init import Init, initial_rows
from pmt.store.local import reference
from tests.helpers import pool
from tests.kernels.oracle import Oracle, initial_values

STATE = {"sgd": [], "adagrad": [0], "rowwise_adagrad": [1], "adam": [0, 0], "ftrl": [0, 0]}

# Each tile size with each dtype's loads and stores would take minutes to compile, so the rarer
# dtypes get the narrowest and the widest.
WIDTHS = {
    torch.float32: [1, 2, 3, 4, 7, 15, 16, 17, 48, 63, 64, 65, 100, 128, 1024],
    torch.float64: [1, 3, 4, 7, 13],
    torch.float16: [4, 7, 64, 129],
    torch.bfloat16: [1, 5, 8, 64, 100],
}


class Reference(pmt.Host):
    def backend(self, format):
        return reference


def run(store, seed, dtype, dims, rows, batch, longest, skew, mode, name, lazy_state=False):
    """Pool, then update twice from two accumulated gradients."""
    torch.manual_seed(seed)
    tables = [store.create(Spec(rows, dim, dtype)) for dim in dims]
    state = {}
    for number, table in enumerate(tables):
        table.fill(Init("normal", 0.0, 1.0, seed + number))
        specs = [Spec(rows, width or table.spec.dim, wide_dtype(dtype)) for width in STATE[name]]
        state[table] = tuple(store.create(spec, lazy=table.lazy or lazy_state) for spec in specs)
    features, results = [*tables, tables[0]], []
    lengths = torch.randint(0, longest + 1, (len(features) * batch,))
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    ids = (torch.rand(int(offsets[-1]), dtype=torch.float64) ** skew * rows).long()
    weights = torch.randn(len(ids)).to(dtype) if mode == "weighted" else None
    out, backward = pool(
        store, features, Bags(ids, offsets, weights, mode.replace("weighted", "sum"))
    )
    gradients = backward(torch.randn(out.shape).to(dtype), tables)
    gradients[0].accumulate(backward(torch.randn(out.shape).to(dtype), tables[:1])[0])
    for step in (1, 2):
        pairs = zip(tables, gradients, strict=True)
        updates = [Update(table, own, state[table], step, seed + step) for table, own in pairs]
        store.update(Rule(name, 0.1, 1e-3, 0.01, 0.9, 0.99, l1=0.05, l2=0.02), updates)
    for table in (*tables, *gradients, *(each for own in state.values() for each in own)):
        results.append(table.read(torch.cat([ids, torch.tensor([rows - 1])]).unique()))
    return [out, *results]


@pytest.mark.parametrize("dtype", WIDTHS, ids=str)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_kernels_match_the_oracle(dtype, data):
    lazy = data.draw(st.booleans())
    case = {
        "seed": data.draw(st.integers(0, 2**31)),
        "dims": data.draw(st.lists(st.sampled_from(WIDTHS[dtype]), min_size=1, max_size=3)),
        "rows": data.draw(st.sampled_from([1, 50, 3000, 2**48] if lazy else [1, 50, 3000])),
        "batch": data.draw(st.sampled_from([0, 1, 7, 100, 300])),
        "longest": data.draw(st.sampled_from([0, 1, 3, 40])),
        "skew": data.draw(st.sampled_from([1, 4, 50])),
        "mode": data.draw(st.sampled_from(["sum", "mean", "max", "weighted"])),
        "lazy_state": data.draw(st.booleans()),
        "name": data.draw(st.sampled_from(list(STATE))),
    }
    ours, theirs = (run(kind(lazy), dtype=dtype, **case) for kind in (pmt.Host, Oracle))
    # A last-bit difference before rounding to 16 bits can move a value by one step.
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("spacing", [1, 2**32])
def test_a_lazy_index_keeps_what_a_dict_keeps_as_rows_come_and_go(spacing):
    tables = [kind(lazy=True).create(Spec(2**48, 3, torch.float32)) for kind in (pmt.Host, Oracle)]
    every, found = torch.arange(3000) * spacing, ([], [])
    for table in tables:
        table.fill(Init("uniform", 0.0, 1.0, seed=3))
    for count in (1, 7, 60, 500, 2000, 3000, 40, 900):
        added, removed = (every[torch.randperm(3000)[:count]] for _ in range(2))
        rows = torch.randn(count, 3)
        for table, seen in zip(tables, found, strict=True):
            table.write(added, rows)
            seen.append((table.remove(removed), table.written(), table.read(every)))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_are_identical_for_any_number_of_threads(lazy, dtype):
    case = 1, dtype, [64, 7], 20_000, 500, 40, 3, "weighted", "rowwise_adagrad"
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append(run(pmt.Host(lazy), *case))
    finally:
        torch.set_num_threads(threads)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_max_treats_nan_and_ties_as_torch_does():
    plain = torch.tensor([[torch.nan], [1], [1], [-torch.inf]], requires_grad=True)
    ids = torch.tensor([[0, 1], [1, 0], [2, 1], [3, 3], [3, 0]])
    expected = torch.nn.functional.embedding_bag(ids, plain, mode="max")
    expected.backward(torch.ones(5, 1))
    for store in (pmt.Host(), Reference()):
        w = pmt.from_tensor(plain, store).requires_grad_()
        out = torch.nn.functional.embedding_bag(ids, w, mode="max")
        out.backward(torch.ones(5, 1))
        torch.testing.assert_close(
            (out, w.grad.full_tensor()), (expected, plain.grad), equal_nan=True
        )


@pytest.mark.parametrize(
    ("dtype", "start", "change"),
    [(torch.bfloat16, 1, 1e-4), (torch.float16, -1, 1e-5), (torch.float16, 2**-20, 1e-9)],
)
def test_stochastic_rounding_keeps_updates_too_small_to_store(dtype, start, change):
    w = pmt.table(4000, 64, dtype).fill_(start).requires_grad_()
    torch.embedding(w, torch.arange(4000)).sum().backward()
    optimizer = pmt.optim.SGD([w], lr=change)
    for _ in range(20):
        optimizer.step()
    moved = start - w.full_tensor().double().mean().item()
    assert moved == pytest.approx(20 * change, rel=0.03)


def test_initial_values_are_normal_independent_and_fixed_for_ever():
    init, ids = Init("normal", 0.0, 1.0, seed=1), torch.arange(4000) * 2**30
    table = pmt.Host(lazy=True).create(Spec(2**48, 100, torch.float32))
    table.fill(init)
    values = table.read(ids)
    torch.testing.assert_close(values, initial_values(init, ids, 100, torch.float32))
    torch.testing.assert_close(values, initial_rows(init, ids, 100, torch.float32))
    quantiles = torch.special.ndtr(values.flatten().sort().values)
    assert (quantiles - torch.linspace(0, 1, values.numel())).abs().max() < 0.003
    assert (values.T.corrcoef() - torch.eye(100)).abs().max() < 0.08
    assert (values[1:] * values[:-1]).mean().abs() < 0.01
    # Checkpoints and exports of lazy tables store the seed and not these numbers.
    assert values[1, :3].tolist() == pytest.approx([-0.921702, -1.0356772, -0.3291479], abs=1e-6)
