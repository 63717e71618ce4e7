"""Every op in torch's own database gives plain torch's values and gradients on a dense table.

On a lazy or sharded table it does too, or is refused. working_ops.txt lists those that must work.
"""

import re
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import pmt
from tests.ray_fixtures import in_process

SAMPLES_PER_OP = 6
# Their values are unspecified, or come from a table's own random numbers (see docs/migrating.md).
VALUES_DIFFER = {"empty_like", "new_empty", "new_empty_strided"}
VALUES_DIFFER |= {"normal.in_place", "uniform", "rand_like", "randn_like"}
REFUSAL = re.compile(r"(\S+ is not supported on|a managed table cannot hold) .* \.full_tensor\(\)")
# `torch.manual_seed` and `sample_inputs` record the stack at each call, which is slow under pytest.
seed = torch.default_generator.manual_seed


def is_matrix(value):
    plain = type(value) is torch.Tensor and value.layout == torch.strided
    return plain and value.dim() == 2 and value.numel() > 0 and value.dtype == torch.float32


def run(info, function, sample, make):
    """The results of an op, and the gradients of the matrices that `make` has made for it."""
    made = []

    def convert(value):
        if not is_matrix(value):
            return value.detach().clone() if isinstance(value, torch.Tensor) else value
        made.append(make(value.detach().contiguous()).requires_grad_(value.requires_grad))
        return made[-1]

    first, args, kwargs = pytree.tree_map(convert, (sample.input, sample.args, sample.kwargs))
    seed(0)
    if function is info.inplace_variant:
        first = first.clone()
    outputs = pytree.tree_leaves(function(first, *args, **kwargs))
    losses = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    if losses:
        upstream = [torch.linspace(1, 2, x.numel()).view(x.shape).to(x.dtype) for x in losses]
        torch.autograd.backward(losses, upstream)
    return [plain(x) for x in (*outputs, *made, *(x.grad for x in made))]


def plain(value):
    if isinstance(value, pmt.ManagedTensor):
        return value.detach().full_tensor()
    return value.detach().to_dense() if isinstance(value, torch.Tensor) else value


def cases(info, make_plain):
    """Calls that take a matrix and that plain torch can run, with what it gives."""
    found = 0
    seed(0)
    for sample in info.sample_inputs_func(info, "cpu", torch.float32, info.supports_autograd):
        if not any(map(is_matrix, pytree.tree_leaves(sample.input))):
            continue
        for function in filter(None, (info.op, info.inplace_variant)):
            try:
                expected = run(info, function, sample, make_plain)
            except Exception:
                continue
            yield function, sample, expected
        if (found := found + 1) == SAMPLES_PER_OP:
            return


def compare(make, make_plain=torch.clone):
    """Check every op that is not refused, and give the names of all ops and of the refused ones."""
    from torch.testing._internal.common_methods_invocations import op_db

    tried, refused, failed = set(), set(), {}
    for info in op_db:
        if torch.float32 not in info.supported_dtypes("cpu"):
            continue
        with warnings.catch_warnings(action="ignore"):
            for function, sample, expected in cases(info, make_plain):
                tried.add(name := info.full_name)
                try:
                    actual = run(info, function, sample, make)
                    if name not in VALUES_DIFFER:
                        torch.testing.assert_close(actual, expected, equal_nan=True)
                except Exception as error:
                    if isinstance(error, pmt.Error) and REFUSAL.match(str(error)):
                        refused.add(name)
                    else:
                        failed[name] = repr(error)[:300]
    assert len(tried) > 400
    assert failed == {}
    return tried, refused


def must_work():
    return set(Path(__file__).with_name("working_ops.txt").read_text().split())


@pytest.mark.slow
def test_every_op_matches_plain_torch_on_a_dense_table():
    _, refused = compare(pmt.from_tensor)
    assert refused == set()


def test_ops_match_plain_torch_or_are_refused_on_a_lazy_table():
    def with_an_unwritten_row(values):
        table = pmt.table(*values.shape, storage=pmt.Host(lazy=True)).fill_(0.5)
        table[:-1] = values[:-1]
        return table

    def plain_twin(values):
        return torch.cat([values[:-1], torch.full_like(values[-1:], 0.5)])

    tried, refused = compare(with_an_unwritten_row, plain_twin)
    assert len(tried - refused) > 200 and refused & must_work() == set()


@pytest.mark.slow
def test_ops_match_plain_torch_or_are_refused_on_a_sharded_table():
    storage = in_process(2)
    tried, refused = compare(lambda values: pmt.from_tensor(values, storage))
    assert tried - refused == must_work()
