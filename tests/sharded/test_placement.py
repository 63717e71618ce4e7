"""Rows spread evenly over the shards, whatever the pattern of their ids."""

import copy

import pytest
import torch

import pmt
from pmt.store.base import Spec, locate
from pmt.store.sharded.placement import local_specs
from tests.helpers import dense
from tests.ray_fixtures import in_process

COUNT = torch.arange(20_000)
PATTERNS = {
    "consecutive": COUNT,
    "even": 2 * COUNT,
    "multiples of 840": 840 * COUNT,
    "multiples of 2**30": COUNT * 2**30,
    "multiples of a Fibonacci number": COUNT * 832_040,
    "Snowflake": (3 * COUNT << 22) + (5 << 12) + (COUNT % 10 == 0),
    "hashes of text": pmt.hash_ids([f"{n}0" for n in range(20_000)], 2**40),
}


@pytest.mark.parametrize("shards", [2, 3, 8])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_shard_gets_its_share(pattern, shards):
    model = pmt.Embedding(2**48, 4, storage=in_process(shards, pmt.Host(lazy=True)))
    model(ids := PATTERNS[pattern]).sum().backward()
    pmt.optim.SGD(model.parameters(), 0.1).step()
    assert torch.equal(pmt.held_ids(model.weight), ids.sort().values)
    for record in pmt.stats(model.weight):
        assert record.rows == pytest.approx(len(ids) / shards, rel=0.1)


@pytest.mark.parametrize("shards", range(1, 8))
def test_a_dense_tables_local_shards_are_compact_and_in_order(shards):
    for rows in range(shards, 40):
        owners, local = locate(torch.arange(rows), shards)
        for shard, spec in local_specs(Spec(rows, 1, torch.float32), range(shards)).items():
            assert torch.equal(local[owners == shard], own := torch.arange(spec.rows))
            assert torch.equal(spec.global_ids(own), (owners == shard).nonzero()[:, 0])


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("saved", "loaded"), [(1, 3), (3, 1), (2, 3), (4, 2), (3, 3)])
def test_checkpoints_and_deltas_cross_shard_counts(saved, loaded, lazy, small_blocks, tmp_path):
    def build(shards):
        return pmt.Embedding(103, 4, storage=in_process(shards, pmt.Host(lazy=lazy)))

    first, second, third = build(saved), build(loaded), build(saved)
    first.weight.data[torch.arange(0, 103, 2)] = torch.randn(52, 4)
    pmt.save(tmp_path / "base", first)
    pmt.load(tmp_path / "base", second)
    second = copy.deepcopy(second)  # which has no journal, so the delta compares its rows
    second.weight.data[torch.tensor([1, 50, 102])] = 7.0
    if lazy:
        pmt.evict(second, ids=[4, 6, 100])
    pmt.save(tmp_path / "delta", second, base=tmp_path / "base")
    assert pmt.checkpoint.describe(tmp_path / "delta").tables[0].stored_rows == 3
    pmt.load(tmp_path / "delta", third)
    assert torch.equal(dense(third.weight), dense(second.weight))
    assert torch.equal(pmt.held_ids(third.weight), pmt.held_ids(second.weight))
