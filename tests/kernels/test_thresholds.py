"""Where size decides between two paths, both give the same result."""

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import pmt
from pmt_kernels import grouping
from tests.helpers import assert_same, run_python, twin_tables

group = numba.njit(lambda ids, tags: grouping.group(ids, tags))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    count=st.sampled_from([0, 1, 2, 99, *(grouping.MIN_SORTED + n for n in (-1, 0, 1, 9000))]),
    id_bits=st.sampled_from([0, 1, 11, 12, 21, 22, 23, 31, 32, 33, 48]),
    key_bits=st.sampled_from([13, 31, 32, 33, 60]),
    skew=st.sampled_from([1, 30]),
)
def test_grouping_is_a_stable_sort_but_for_the_order_of_the_ids(count, id_bits, key_bits, skew):
    rng = np.random.default_rng(count + id_bits)
    ids = (rng.random(count) ** skew * 2**id_bits).astype(np.int64)
    tags = rng.integers(2 ** min(31, max(0, key_bits - id_bits)), size=count).astype(np.uint32)
    ids[:1], tags[-1:] = 2**id_bits - 1, 2 ** min(31, max(0, key_bits - id_bits)) - 1
    expected = {}
    for id, tag in zip(ids.tolist(), tags.tolist(), strict=True):
        expected.setdefault(id, []).append(tag)
    distinct, grouped, starts = group(ids, np.append(tags, np.zeros(16, np.uint32))[:count])
    assert len(distinct) == len(expected)
    assert {
        id: grouped[starts[k] : starts[k + 1]].tolist() for k, id in enumerate(distinct)
    } == expected


# A gradient is shared above 64 KiB, or if it is a slice of at most 2 MiB. It is summed on the heap
# up to 256 KiB. Lookups change at 1 MiB.
@pytest.mark.parametrize("count", [256, 257, 1024, 1025, 4096, 4097])
@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("width", [64, 128, 2112])
def test_a_step_is_the_same_on_either_side_of_each_size(count, read_first, width):
    w, plain = twin_tables(rows=5000, dim=64, requires_grad=True)
    ids, upstream = torch.randperm(5000)[:count], torch.randn(count, width)
    outs = [F.embedding(ids, weight) for weight in (w, plain)]
    assert torch.equal(*outs)
    torch.autograd.backward(outs, [upstream[:, -64:]] * 2)
    upstream.zero_()
    if read_first:
        assert_same(w.grad.norm(), plain.grad.double().norm().float())
    pmt.optim.SGD([w], lr=1).step()
    assert torch.equal(w, plain - plain.grad)


def test_a_terminal_is_told_once_that_kernels_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    program = """
        import sys, numpy as np
        from pmt_kernels import bounds, index
        sys.stderr, sys.stdout.isatty = sys.stdout, lambda: True
        bounds.first_bad_offset(np.arange(3), 2), index.distinct_at_most(np.arange(3))
    """
    assert [run_python(program).count("compiling kernels") for _ in range(2)] == [1, 0]
