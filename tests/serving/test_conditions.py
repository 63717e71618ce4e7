"""What tracing assumed about a request holds, or the program raises, with pmt and without it."""

import json

import pytest
import torch
from torch import nn

import pmt
from tests.serving.models import assert_serves, without_pmt

SLOW = pytest.mark.slow
TARGETS = [
    "torch",
    "onnx",
    pytest.param("executorch", marks=SLOW),
    pytest.param("aoti", marks=SLOW),
]


class Using(nn.Module):
    def __init__(self, use, rows=9, storage=None):
        super().__init__()
        self.table, self.use = pmt.Embedding(rows, 2, storage=storage), use

    def forward(self, a, b):
        return self.use(self.table, a, b)


@pytest.fixture
def target(request, quick_inductor):
    runtimes = {"onnx": "onnxruntime", "executorch": "executorch.runtime"}
    pytest.importorskip(runtimes.get(request.param, "torch"))
    return request.param


def ids(rows, columns, others):
    return torch.randint(9, (rows, columns)), torch.randint(9, (others,))


def branching(condition):
    def use(table, a, b):
        rows = table(a).sum(1) + table(b).sum(0)
        return rows if condition(a, b) else rows + 1

    return Using(use)


def assert_refuses(path, request, message):
    with pytest.raises(ValueError, match=message):
        pmt.load_exported(path)(*request)
    with pytest.raises((RuntimeError, IndexError)):
        without_pmt(path)(*request)


@pytest.mark.parametrize(
    ("condition", "example", "same", "other", "message"),
    [
        (lambda a, b: a.numel() == 0, (3, 4, 2), (1, 1, 0), (1, 0, 2), r"\* a.shape\[.\]\) != 0"),
        (lambda a, b: not a.shape[1], (3, 4, 2), (0, 1, 0), (1, 0, 2), r"a.shape\[1\] != 0"),
        (lambda a, b: b.size(0) > 0, (3, 4, 2), (1, 0, 1), (3, 4, 0), "at least 1"),
        (lambda a, b: b.size(0) > 1, (3, 4, 2), (1, 0, 5), (3, 4, 1), "at least 2"),
        (lambda a, b: b.size(0) > 0, (3, 4, 0), (1, 2, 0), (3, 4, 1), r"b.shape\[0\] <= 0"),
        (lambda a, b: b.size(0) == 1, (3, 4, 1), (1, 2, 1), (3, 4, 2), r"b.shape\[0\] == 1"),
        pytest.param(
            *(lambda a, b: a[:, :1].numel() == 0, (3, 4, 2), (1, 1, 0), (1, 0, 2), "'a' has shape"),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="refused, as if on values"),
        ),
        (lambda a, b: a.shape[1] % 2, (3, 4, 2), (1, 2, 0), (1, 3, 2), "% 2"),
        (lambda a, b: a.shape[0] > b.shape[0], (3, 4, 2), (1, 2, 0), (2, 3, 2), "'a'.*'b'"),
        (lambda a, b: a.shape[0] == b.shape[0] + 1, (3, 4, 2), (1, 2, 0), (1, 3, 1), "go with"),
        (lambda a, b: a.shape[1] == b.shape[0] * 2, (3, 4, 2), (1, 2, 1), (1, 3, 1), "has shape"),
        (lambda a, b: a.shape[1] % b.shape[0], (3, 4, 2), (1, 3, 1), (1, 3, 0), "has shape"),
        (lambda a, b: min(*a.shape) == 0, (3, 4, 2), (1, 1, 0), (0, 3, 2), "min"),
        (lambda a, b: b.shape[0] ** 0.5 > 1.2, (3, 4, 2), (1, 1, 2), (3, 4, 1), r"b.shape\[0\]"),
        # An op asks first, and what it has assumed must not answer the model.
        (lambda a, b: a.T.contiguous().size(0) == 1, (3, 4, 2), (1, 2, 1), (3, 1, 2), "!= 1"),
    ],
)
def test_a_branch_on_sizes_is_served_only_on_the_traced_side(
    tmp_path, condition, example, same, other, message
):
    model = branching(condition)
    pmt.export(
        model, ids(*example), tmp_path, dynamic_shapes=[[torch.export.Dim.AUTO] * n for n in (2, 1)]
    )
    for serve in pmt.load_exported(tmp_path), without_pmt(tmp_path):
        assert_serves(serve, model, *ids(*same))
    assert_refuses(tmp_path, ids(*other), message)


@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_every_runtime_holds_the_conditions_by_itself(tmp_path, target):
    def use(table, a, b):
        rows = table(a).sum(1)
        if a.numel() == 0 or a.shape[0] == 1 or a.shape[1] == 3 or b.shape[0] != a.shape[0]:
            return rows
        return rows - rows.mean(0) + table(b).sum(0) if a.shape[1] > 1 else rows

    model = Using(use)
    pmt.export(model, ids(4, 5, 4), tmp_path, target=target)
    for serve in pmt.load_exported(tmp_path), without_pmt(tmp_path):
        assert_serves(serve, model, *ids(2, 2, 2))
    for sizes in [(1, 4, 1), (0, 4, 0), (2, 0, 2), (2, 1, 2), (2, 3, 2), (2, 2, 3), (3, 2, 2)]:
        assert_refuses(tmp_path, ids(*sizes), "has shape")


@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_a_condition_on_a_size_that_depends_on_the_data_holds_too(tmp_path, target):
    model = Using(lambda table, a, b: table(b[b > 4]).squeeze().sum(0) + table(a).sum())
    grid = ids(2, 2, 0)[0]
    pmt.export(model, (grid, torch.arange(9)), tmp_path, target=target)
    for serve in pmt.load_exported(tmp_path), without_pmt(tmp_path):
        assert_serves(serve, model, grid, torch.arange(7))
        with pytest.raises((RuntimeError, IndexError)):
            serve(grid, torch.arange(6))


@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_reducing_no_rows_does_what_the_live_model_does(tmp_path, target):
    def use(table, a, b):
        return table(b).sum(0) / max(b.shape[0], 1), table(b).mean(0), table(a).amax(1)

    model, request = Using(use), ids(2, 2, 0)
    pmt.export(model, ids(3, 4, 2), tmp_path, target=target)
    for serve in pmt.load_exported(tmp_path), without_pmt(tmp_path):
        torch.testing.assert_close(tuple(serve(*request)), model(*request), equal_nan=True)
    assert_refuses(tmp_path, ids(2, 0, 2), "'a' has shape")


@pytest.mark.parametrize("target", TARGETS, indirect=True)
def test_a_squeezed_result_has_the_live_shape(tmp_path, target):
    def use(table, a, b):
        logits = table(a).sum((1, 2)).unsqueeze(1).squeeze()
        return 1 - logits.sigmoid(), logits + table(a[:, 0]).sum(1), table(a).squeeze().tanh()

    model = Using(use)
    pmt.export(model, ids(3, 4, 2), tmp_path, target=target)
    for sizes in [(1, 1, 2), (1, 3, 2), (2, 1, 2), (2, 3, 2)]:
        assert_serves(pmt.load_exported(tmp_path), model, *ids(*sizes))


@pytest.mark.parametrize(
    "use",
    [
        lambda table, a, b: table(a).sum(2).squeeze() * a,
        lambda table, a, b: table(a).squeeze().flatten(1),
        lambda table, a, b: table(a).squeeze().max(1).values,
        lambda table, a, b: table(a).squeeze().squeeze(1),
    ],
)
def test_no_value_depends_on_a_size_that_squeeze_would_drop(tmp_path, use):
    model = Using(use)
    pmt.export(model, ids(3, 4, 2), tmp_path)
    assert_serves(pmt.load_exported(tmp_path), model, *ids(2, 2, 2))
    assert_refuses(tmp_path, ids(3, 1, 2), r"a.shape\[1\] != 1")


@pytest.mark.parametrize("target", ["torch", pytest.param("aoti", marks=SLOW)], indirect=True)
def test_a_program_checks_dtypes_and_follows_strides_by_itself(tmp_path, target):
    model = Using(lambda table, a, b: table(a).sum(1) + table(b).sum(0), 2**40, pmt.Host(lazy=True))
    a, b = ids(3, 4, 2)
    pmt.export(model, (a, b.int()), tmp_path, target=target)
    assert_serves(pmt.load_exported(tmp_path), model, a.int(), b)
    serve = without_pmt(tmp_path)
    assert_serves(serve, model, a, b.int())
    assert_serves(serve, model, a.T.contiguous().T, b.int().repeat_interleave(2)[::2])
    with pytest.raises((RuntimeError, IndexError, AssertionError)):
        serve(torch.stack([a, a], 2), b.int())
    for request in (a.int(), b.int()), (a, b):
        with pytest.raises((RuntimeError, IndexError), match=r"dtype|torch has printed"):
            serve(*request)


def test_an_ordinary_model_has_no_conditions(tmp_path):
    pmt.export(branching(lambda a, b: True), ids(3, 4, 2), tmp_path)
    assert json.loads((tmp_path / "export.json").read_text())["signature"]["conditions"] == []
