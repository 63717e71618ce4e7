"""A manifest whose checksum is right, but which has a field of the wrong type."""

import copy
import itertools
import json

import pytest
import torch
from torch import nn

import pmt
from pmt.checkpoint import folder as checkpoints
from pmt.serving import folder as exports
from tests.helpers import assert_same, dense

IDS = torch.tensor([1, 2])
WRONG = ["text", [[]], None, 0.5, {"a": 1}, True]


def build():
    model = nn.Sequential(pmt.Embedding(9, 2, storage=pmt.Host(lazy=True)))
    return model, pmt.optim.RowWiseAdagrad(model.parameters(), lr=0.1)


def step(model, optimizer):
    model(IDS).sum().backward()
    optimizer.step()


def fields(node, path=()):
    """The path and the value of everything in some JSON."""
    children = enumerate(node) if isinstance(node, list) else ()
    for key, child in node.items() if isinstance(node, dict) else children:
        yield (*path, key), child
        yield from fields(child, (*path, key))


def is_wrong(other, value, path):
    """A null may stand for a record or an output's size, and in a tree any number for another."""
    if other is None and path[:2] == ("signature", "outputs") and path[-2] == "shape":
        return False
    if other is None or value is None:
        return not isinstance(value, dict | None) or other == [[]]
    if "dict" in path and isinstance(other, int | float) and isinstance(value, int | float):
        return False
    return type(other) is not type(value)


def damaged(folder, format):
    """Write the manifest once for each field, with that one wrong."""
    file = folder / format.manifest
    intact, wrongs = json.loads(file.read_text()), itertools.cycle(WRONG)
    del intact["checksum"], intact["extra"]
    for path, value in fields(intact):
        if value in ("weight_decay", "admit_after"):  # a group may have any keys, and lack these
            continue
        manifest = owner = copy.deepcopy(intact)
        for key in path[:-1]:
            owner = owner[key]
        owner[path[-1]] = next(each for each in wrongs if is_wrong(each, value, path))
        file.write_bytes(format.encode(manifest | {"extra": None}))
        yield path, value, owner[path[-1]]


def is_refused(read, *args):
    try:
        read(*args)
    except pmt.CheckpointError:
        return True
    return False


def test_a_checkpoint_is_refused_before_anything_changes(tmp_path):
    saved, (model, optimizer) = build(), build()
    pmt.save(tmp_path / "base", *saved)
    step(*saved)
    pmt.save(tmp_path / "delta", *saved, base=tmp_path / "base")
    before, changes = dense(model[0].weight), []
    for change in damaged(tmp_path / "delta", checkpoints.FORMAT):
        assert is_refused(pmt.load, tmp_path / "delta", model, optimizer), change
        changes.append(change)
    assert len(changes) > 150 and not optimizer.state
    assert_same(model[0].weight, before)


def test_an_export_is_refused_by_a_new_server_and_by_a_running_one(tmp_path):
    model, optimizer = build()
    pmt.export(model, (IDS,), tmp_path / "base")
    served, before = pmt.load_exported(tmp_path / "base"), model(IDS).detach()
    step(model, optimizer)
    pmt.export(model, (IDS,), tmp_path / "delta", base=tmp_path / "base")
    changes = []
    for change in damaged(tmp_path / "delta", exports.FORMAT):
        assert is_refused(pmt.load_exported, tmp_path / "delta"), change
        assert is_refused(served.update, tmp_path / "delta"), change
        changes.append(change)
    assert len(changes) > 80
    assert_same(served(IDS), before)


def test_the_error_names_the_field(tmp_path):
    pmt.save(tmp_path, build()[0])
    file = tmp_path / "checkpoint.json"
    manifest = json.loads(file.read_text())
    manifest["tables"]["model.0.weight"]["rows"] = "9"
    file.write_bytes(checkpoints.FORMAT.encode(manifest))
    for read in (pmt.checkpoint.describe, lambda base: pmt.save(base / "d", build()[0], base=base)):
        with pytest.raises(
            pmt.CheckpointError, match=r"'tables\.model\.0\.weight\.rows' cannot be"
        ):
            read(tmp_path)
