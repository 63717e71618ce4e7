"""The Triton kernels give the oracle's numbers: in the interpreter, or on a GPU."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import pmt
from tests import helpers
from tests.helpers import UvmOnCpu
from tests.kernels.oracle import Oracle
from tests.kernels.test_against_reference import STATE, run

pytestmark = pytest.mark.slow

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


@pytest.fixture(scope="module", params=["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)])
def make_store(request):
    if request.param == "interpreted" and torch.cuda.is_available():
        pytest.skip("Triton compiles where there is a GPU")

    def make(lazy=False):
        store = pmt.Gpu() if request.param == "gpu" else UvmOnCpu("cpu")
        store.lazy = lazy  # as a gradient is once it has been read
        return store

    make.on_gpu = request.param == "gpu"
    return make


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=16, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_kernels_match_the_oracle(make_store, dtype, data):
    lazy = data.draw(st.sampled_from([False, False, True]))
    # A GPU compiles for each width, which takes seconds.
    widths = [7, 64] if make_store.on_gpu else [1, 2, 3, 4, 7, 16, 17, 48, 64, 100, 600]
    case = {
        "seed": data.draw(st.integers(0, 2**31)),
        "dims": data.draw(st.lists(st.sampled_from(widths), min_size=1, max_size=3)),
        "rows": data.draw(st.sampled_from([50, 1, 3000, 2**48] if lazy else [50, 1, 3000])),
        "batch": data.draw(st.sampled_from([7, 1, 30, 0])),
        "longest": data.draw(st.sampled_from([3, 1, 12, 0])),
        "skew": data.draw(st.sampled_from([1, 4, 50])),
        "mode": data.draw(st.sampled_from(["sum", "mean", "max", "weighted"])),
        "lazy_state": data.draw(st.sampled_from([False, False, True])),
        "name": data.draw(st.sampled_from(list(STATE))),
    }
    assert_matches(make_store(lazy), dtype=dtype, **case)


def assert_matches(store, dtype, **case):
    ours, theirs = (run(each, dtype=dtype, **case) for each in (store, Oracle(store.lazy)))
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_device=False)


@pytest.mark.parametrize(
    ("mode", "name"), list(zip(["sum", "mean", "max", "weighted", "sum"], STATE, strict=True))
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_mode_and_rule_with_runs_of_many_chunks(make_store, dtype, mode, name):
    case = {"seed": 1, "dims": [7, 7], "rows": 9, "batch": 20, "longest": 9, "skew": 5}
    assert_matches(make_store(), dtype, mode=mode, name=name, **case)


def test_results_are_identical_on_every_run_and_for_any_tile(make_store, monkeypatch):
    batch = 5000 if make_store.on_gpu else 20
    case = 1, torch.float32, [7, 7], 300, batch, 9, 8, "weighted", "adagrad"
    first = run(make_store(), *case)
    torch.testing.assert_close(run(make_store(), *case), first, rtol=0, atol=0)
    if not make_store.on_gpu:  # a compiler may fuse other multiplications and additions
        monkeypatch.setattr(helpers, "INTERPRETED_TILE", 512)
        torch.testing.assert_close(run(make_store(), *case), first, rtol=0, atol=0)


def test_max_treats_nan_and_ties_as_torch_does(make_store):
    plain = torch.tensor([[torch.nan], [1], [1], [-torch.inf]], requires_grad=True)
    ids = torch.tensor([[0, 1], [1, 0], [2, 1], [3, 3], [3, 0]])
    w = pmt.from_tensor(plain, make_store()).requires_grad_()
    outs = [F.embedding_bag(ids, each, mode="max") for each in (w, plain)]
    torch.autograd.backward(outs, [torch.ones(5, 1)] * 2)
    found = outs[0], w.grad.full_tensor().cpu()
    torch.testing.assert_close(found, (outs[1], plain.grad), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_rows_round_as_on_the_host_and_keep_what_is_not_finite(make_store, dtype):
    start = torch.randn(40, 64) * torch.logspace(-8, 3, 64)
    change = torch.randn(40, 64) * torch.logspace(-8, 0, 64)
    change[0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    results = []
    for storage in make_store(), pmt.Host():
        torch.manual_seed(1)
        w = pmt.from_tensor(start.to(dtype), storage).requires_grad_()
        F.embedding(torch.arange(40), w).backward(change.to(dtype))
        pmt.optim.SGD([w], lr=0.25).step()
        results.append(w.full_tensor().cpu())
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_one_step_joins_lookups_of_several_modes(make_store):
    plain = torch.randn(9, 7, requires_grad=True)
    w, ids = pmt.from_tensor(plain, make_store()).requires_grad_(), torch.randint(9, (40, 3))
    for each in w, plain:
        sum(
            F.embedding_bag(ids, each, mode=mode).square().sum() for mode in ("mean", "max")
        ).backward()
        pmt.optim.SGD([each], lr=0.01).step()
    torch.testing.assert_close(w.full_tensor().cpu(), plain)
