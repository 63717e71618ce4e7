"""Every op in torch's own database gives plain torch's values and gradients on a dense table."""

import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

import pmt

pytestmark = pytest.mark.slow

SAMPLES_PER_OP = 6
# Their values are unspecified, or come from a table's own random numbers (see docs/migrating.md).
VALUES_DIFFER = {"empty_like", "new_empty", "new_empty_strided"}
VALUES_DIFFER |= {"normal.in_place", "uniform", "rand_like", "randn_like"}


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
    torch.manual_seed(0)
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


def cases(info):
    """Calls that take a matrix and that plain torch can run, with what it gives."""
    found = 0
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd):
        if not any(map(is_matrix, pytree.tree_leaves(sample.input))):
            continue
        for function in filter(None, (info.op, info.inplace_variant)):
            try:
                expected = run(info, function, sample, torch.clone)
            except Exception:
                continue
            yield function, sample, expected
        if (found := found + 1) == SAMPLES_PER_OP:
            return


def test_ops_match_plain_torch():
    from torch.testing._internal.common_methods_invocations import op_db

    tried, raised, differed = set(), {}, {}
    for info in op_db:
        if torch.float32 not in info.supported_dtypes("cpu"):
            continue
        with warnings.catch_warnings(action="ignore"):
            for function, sample, expected in cases(info):
                tried.add(name := info.full_name)
                try:
                    actual = run(info, function, sample, pmt.from_tensor)
                except Exception as error:
                    raised[name] = repr(error)[:300]
                    continue
                try:
                    torch.testing.assert_close(actual, expected, equal_nan=True)
                except (AssertionError, TypeError) as error:
                    differed[name] = str(error)[:300]
    assert len(tried) > 400
    assert {name: why for name, why in differed.items() if name not in VALUES_DIFFER} == {}
    assert raised == {}
