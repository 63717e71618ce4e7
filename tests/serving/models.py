"""Small models to export. Tracing takes time, so each has many kinds of lookup in it."""

import pytest
import torch
from torch import nn

import pmt
from pmt.files import location_of
from pmt.serving.files import Files
from pmt.serving.folder import FORMAT
from tests.helpers import random_bags

ROWS = 40


class Ranker(nn.Module):
    """A collection whose features share tables and differ in width, under a dense layer."""

    def __init__(self, storage=None, rows=ROWS, mode="mean"):
        super().__init__()
        tables = {"item": (rows, 4), "user": (rows + 1, 3), "shop": (rows + 2, 4)}
        features = {"shown": "item", "user": "user", "shop": "shop", "clicked": "item"}
        self.tables = pmt.EmbeddingBagCollection(tables, features, mode, storage=storage)
        self.top = nn.Sequential(nn.Dropout(), nn.Linear(17, 2))

    def forward(self, dense, ids, offsets):
        with torch.enable_grad():
            return self.top(torch.cat([dense, self.tables(ids, offsets).detach()], 1))


def batch(size, longest=4, rows=ROWS):
    return torch.randn(size, 2), *random_bags(rows, 4 * size, longest)


def assert_serves(served, model, *args, atol=1e-5, **kwargs):
    with torch.no_grad():
        expected = model.eval()(*args, **kwargs)
    torch.testing.assert_close(served(*args, **kwargs), expected, rtol=0, atol=atol)


def assert_serves_any_batch(served, model, atol=1e-5, rows=ROWS):
    for size, longest in [(1, 3), (1, 0), (5, 0), (2, 1), (7, 4)]:
        assert_serves(served, model, *batch(size, longest, rows), atol=atol)


def assert_refuses_bad_input(served, rows=ROWS):
    """In one file with other tables, an unchecked id would silently read their rows."""
    dense, ids, offsets = torch.zeros(1, 2), torch.zeros(4, dtype=torch.int64), torch.arange(5)
    for bad in (rows, -1):
        with pytest.raises(IndexError, match="out of range"):
            served(dense, ids.index_fill(0, torch.tensor(0), bad), offsets)
    for bad in ([0, 3, 2, 3, 4], [0, 9, 2, 3, 4], [1, 1, 2, 3, 4], [0, 1, 2, 3, 3]):
        with pytest.raises((ValueError, IndexError), match="offset"):
            served(dense, ids, torch.tensor(bad))


def without_pmt(path):
    """The standalone program in its own runtime, with none of `load_exported`'s checks."""
    manifest = FORMAT.read_committed(location_of(path))
    run = Files((location_of(path), manifest), in_runtime=True).run_target

    def serve(*inputs):
        outputs = run(inputs)
        return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs

    return serve
