"""An export of a random model is refused, or on each request raises or gives the live result.

The seeds are fixed. PMT_EXAMPLES=n asks for that many new ones.
"""

import copy
import json
import os
import random
import warnings
from collections import Counter

import pytest
import torch
from torch import nn

import pmt
from tests.serving.models import without_pmt

ROWS, DIM = 12, 3


def export(model, example, path, target):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pmt.export(model, example, path, target=target)


class Request:
    """A grid of ids with a weight for each, bags for two features, and some further ids."""

    def __init__(self, rng, batch, length, others):
        lengths = [rng.randint(0, length) for _ in range(2 * batch)]
        self.grid, self.ids = (
            torch.randint(ROWS, (batch, length)),
            torch.randint(ROWS, (sum(lengths),)),
        )
        self.offsets = torch.tensor([0, *lengths]).cumsum(0)
        self.scales, self.others = torch.rand(len(self.ids)), torch.randint(ROWS, (others,))

    def tensors(self):
        return self.grid, self.ids, self.offsets, self.scales, self.others


# Each gives a row for each of the batch.
LOOKUPS = {
    "sum of rows": lambda m, r: m.table(r.grid).sum(1),
    "mean of rows": lambda m, r: m.table(r.grid).mean(1),
    "max of rows": lambda m, r: m.table(r.grid).amax(1),
    "last rows": lambda m, r: m.table(r.grid[:, -2:]).sum(1),
    "first column": lambda m, r: m.table(r.grid[:, :1]).squeeze(1),
    "mean by hand": lambda m, r: m.table(r.grid).sum(1) / max(r.grid.shape[1], 1),
    "indexed": lambda m, r: m.table.weight[r.grid].sum(1),
    "grid of bags": lambda m, r: m.bag(r.grid),
    "bags": lambda m, r: m.bag(r.ids, r.offsets[:-1], m.weights(r)).view(2, -1, DIM).sum(0),
    "collection": lambda m, r: m.collection(r.ids, r.offsets, m.weights(r))[:, 1 : DIM + 1],
}

CONDITIONS = {
    "no grid": lambda x, r: r.grid.numel() == 0,
    "no columns": lambda x, r: not r.grid.shape[1],
    "no last columns": lambda x, r: r.grid[:, -2:].size(1) == 0,
    "no first column": lambda x, r: r.grid[:, :1].numel() == 0,
    "some ids": lambda x, r: r.ids.shape[0] > 0,
    "one row": lambda x, r: x.shape[0] == 1,
    "one column": lambda x, r: r.grid.shape[1] == 1,
    "even": lambda x, r: r.grid.shape[1] % 2 == 0,
    "many": lambda x, r: r.others.shape[0] > 2,
    "half": lambda x, r: r.grid.shape[0] / 2 > 0.75,
    "as many": lambda x, r: r.others.shape[0] == r.grid.shape[0],
    "one more": lambda x, r: r.others.shape[0] == r.grid.shape[1] + 1,
    "fewer": lambda x, r: r.grid.shape[0] < r.grid.shape[1],
    "least": lambda x, r: min(r.grid.shape[1], r.others.shape[0]) >= 1,
    "most": lambda x, r: max(r.grid.shape[1], r.others.shape[0]) <= 3,
    "root": lambda x, r: r.others.shape[0] ** 0.5 > 1.2,
}

STEPS = {
    "centre": lambda m, x, r: x - x.mean(0),
    "softmax": lambda m, x, r: x.softmax(0),
    "layer": lambda m, x, r: m.layer(x),
    "broadcast": lambda m, x, r: x * m.table(r.others),
    "masked": lambda m, x, r: x + m.table(r.others[r.others > 5]).sum(0),
    "masked mean": lambda m, x, r: x + m.table(r.others[r.others > 5]).mean(0),
    "by size": lambda m, x, r: x * min(r.others.shape[0], 1) + r.ids.shape[0] // 2,
    "transposed": lambda m, x, r: x.T.contiguous().T.reshape(-1, DIM),
    "whole table": lambda m, x, r: (x @ m.table.weight.T)[:, :DIM],
    "joined": lambda m, x, r: torch.cat([x, m.table(r.others)]),
}

ENDINGS = {
    "as it is": lambda m, x, r: x,
    "flat": lambda m, x, r: x.flatten(),
    "logits": lambda m, x, r: x.sum(1, keepdim=True).squeeze().sigmoid(),
    "squeezed": lambda m, x, r: 1 - x.squeeze(0) * m.layer.bias,
    "with a bias": lambda m, x, r: x[:, :1].squeeze() + x.sum(1),
    "squeezed grid": lambda m, x, r: m.table(r.grid).squeeze().tanh(),
    "against a grid": lambda m, x, r: m.table(r.grid).sum(2).squeeze() * r.grid,
    "flat from 1": lambda m, x, r: x[:, :, None].expand(-1, -1, 2).squeeze().flatten(1),
    "largest": lambda m, x, r: x.squeeze().max(0).values,
    "viewed": lambda m, x, r: x.squeeze().view(-1, 1),
    "masked": lambda m, x, r: r.others[r.others > 5].squeeze() + 1,
}


class RandomModel(nn.Module):
    def __init__(self, rng, target):
        super().__init__()
        storage = pmt.Host(lazy=target in ("torch", "aoti") and rng.random() < 0.25)
        self.mode = rng.choice(["sum", "mean"] + ["max"] * (target != "executorch"))
        self.weighted = self.mode == "sum" and rng.random() < 0.5

        def options():
            norm = rng.choice([None, None, None, 1.0])
            return {"padding_idx": rng.choice([None, 2]), "max_norm": norm, "storage": storage}

        self.table = pmt.Embedding(ROWS, DIM, **options())
        self.bag = pmt.EmbeddingBag(ROWS, DIM, mode=self.mode, **options())
        if rng.random() < 0.3:
            self.bag.weight = self.table.weight
        tables = {"a": (ROWS, DIM), "b": (ROWS, rng.choice([DIM, 2]))}
        self.collection = pmt.EmbeddingBagCollection(tables, mode=self.mode, storage=storage)
        self.layer = nn.Linear(DIM, DIM)
        self.lookups = rng.sample(list(LOOKUPS), rng.choice([1, 1, 2]))
        self.steps = rng.sample(list(STEPS), rng.choice([0, 1, 2]))
        self.conditions = rng.sample(list(CONDITIONS), rng.choice([0, 1, 1, 2]))
        self.ending = rng.choice(list(ENDINGS))

    def extra_repr(self):
        return str([self.lookups, self.steps, self.conditions, self.ending, self.mode])

    def weights(self, request):
        return request.scales if self.weighted else None

    def forward(self, grid, ids, offsets, scales, others):
        r = Request.__new__(Request)
        r.grid, r.ids, r.offsets, r.scales, r.others = grid, ids, offsets, scales, others
        x = sum(LOOKUPS[name](self, r) for name in self.lookups)
        for name in self.steps:
            x = STEPS[name](self, x, r)
        for name in self.conditions:
            x = x * 2 + 1 if CONDITIONS[name](x, r) else x - 3
        return ENDINGS[self.ending](self, x, r)


def live_result(model, request):
    """From a copy, since `max_norm` changes the tables. None if the model refuses the request."""
    try:
        with torch.no_grad():
            return copy.deepcopy(model)(*request)
    except (RuntimeError, IndexError, ValueError):
        return None


def try_model(seed, path, target, counts):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = RandomModel(rng, target).eval()
    choices = [3, 4, 4, 5] if target == "executorch" else [0, 1, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5]
    for _ in range(20):
        sizes = [rng.choice(choices) for _ in range(3)]
        example = Request(rng, *sizes).tensors()
        if live_result(model, example) is not None:
            break
    counts["models"] += 1
    try:
        export(model, example, path, target)
    except Exception as error:
        assert "differs from the model" not in str(error), f"seed {seed}: {model.extra_repr()}"
        counts[f"refused: {type(error).__name__} {str(error)[:50]}"] += 1
        return
    counts["exported"] += 1
    ways = {"load_exported": pmt.load_exported(path), "alone": without_pmt(path)}
    squeezed = json.loads((path / "export.json").read_text())["signature"].get("squeezed")
    for number in range(24):
        own = [size if rng.random() < 0.4 else rng.choice([0, 1, 2, 3, 6]) for size in sizes]
        if target == "executorch" and number % 4:  # it refuses any size past the example's
            own = list(map(min, own, sizes))
        request = Request(rng, *own).tensors() if number else example
        if (expected := live_result(model, request)) is None:
            continue
        for way, serve in ways.items():
            counts[f"asked {way}"] += 1
            try:
                result = serve(*request)
            except Exception:
                assert number, f"seed {seed}: {way} refuses the example {sizes} of {model}"
                continue
            counts[f"answered {way}"] += 1
            wanted = expected
            if squeezed and way == "alone" and target != "torch":  # whose results have one rank
                result, wanted = result.squeeze(), expected.squeeze()
            where = f"seed {seed}, {way}, traced at {sizes}, asked {own}: {model.extra_repr()}"
            torch.testing.assert_close(
                result, wanted, rtol=1e-4, atol=1e-4, equal_nan=True, msg=f"{where}\n{{}}".format
            )


@pytest.mark.parametrize(
    ("target", "runtime", "models"),
    [
        ("torch", "torch", 5),
        pytest.param("torch", "torch", 30, marks=pytest.mark.slow),
        pytest.param("onnx", "onnxruntime", 8, marks=pytest.mark.slow),
        pytest.param("executorch", "executorch.runtime", 5, marks=pytest.mark.slow),
    ],
)
def test_an_export_gives_the_live_result_or_raises(tmp_path, target, runtime, models):
    pytest.importorskip(runtime)
    asked, counts = int(os.environ.get("PMT_EXAMPLES", 0)), Counter()
    first = random.SystemRandom().randrange(2**31) if asked else 0
    for seed in range(first, first + (asked or models)):
        try_model(seed, tmp_path / "export", target, counts)
    assert counts["exported"] >= 0.6 * counts["models"], counts
    for way in ("load_exported", "alone"):
        assert counts[f"answered {way}"] >= 0.3 * counts[f"asked {way}"], counts
