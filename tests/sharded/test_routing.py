"""A sharded store gives what `Host` gives, whichever way the rows travel."""

import gc
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pmt.errors import Error, ShardError
from pmt.store.bags import Bags
from pmt.store.base import Rule, Spec, Update
from pmt.store.host import Host
from pmt.store.init import ZEROS, Init
from pmt.store.sharded import Sharded, placement
from tests.helpers import pool
from tests.ray_fixtures import in_process

NORMAL = Init("normal", 0.0, 1.0, seed=7)
SGD = Rule("sgd", lr=0.5)


def make(store, rows, dim=4, dtype=torch.float32, lazy=None):
    table = store.create(Spec(rows, dim, dtype), lazy=lazy)
    table.fill(NORMAL._replace(seed=rows))
    return table


def whole(table):
    return table.read(range(table.spec.rows))


def random_bags(rows, batch, longest, mode="sum", weighted=False, dtype=torch.float32):
    generator = torch.Generator().manual_seed(batch + longest)
    lengths = torch.randint(longest + 1, (len(rows), batch), generator=generator)
    counts = lengths.sum(1).tolist()
    ids = torch.cat(
        [torch.randint(r, (n,), generator=generator) for r, n in zip(rows, counts, strict=True)]
    )
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.flatten().cumsum(0)])
    weights = torch.rand(len(ids), generator=generator).to(dtype) if weighted else None
    return Bags(ids, offsets, weights, mode)


def train_step(store, tables, bags):
    output, backward = pool(store, tables, bags)
    distinct = list(dict.fromkeys(tables))
    grad = torch.linspace(-1, 1, output.numel()).view_as(output).to(output.dtype)
    gradients = backward(grad, distinct)
    store.update(SGD, [Update(*pair) for pair in zip(distinct, gradients, strict=True)])
    return output, gradients


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    shards=st.integers(1, 4),
    layout=st.lists(
        st.tuples(st.sampled_from([1, 3, 40, 5000]), st.sampled_from([4, 8]), st.booleans()),
        min_size=1,
        max_size=4,
    ),
    uses=st.lists(st.integers(0, 3), min_size=1, max_size=6),
    batch=st.sampled_from([0, 1, 9]),
    longest=st.sampled_from([0, 1, 8, 40]),
    mode=st.sampled_from(["sum", "weighted", "mean", "max"]),
    same_node=st.lists(st.booleans(), min_size=4, max_size=4),
)
@mock.patch("pmt.store.sharded.routes._MIN_SAVED_BYTES", 0)
def test_a_step_matches_host(shards, layout, uses, batch, longest, mode, same_node):
    uses = [use % len(layout) for use in uses]
    rows = [layout[use][0] for use in uses]
    bags = random_bags(rows, batch, longest, mode.replace("weighted", "sum"), mode == "weighted")
    results = []
    for store in (Host(), in_process(shards, same_node=same_node[:shards])):
        tables = []
        for count, dim, split in layout:
            store.by = "row" if split else "table"
            tables.append(make(store, count, dim))
        output, gradients = train_step(store, [tables[use] for use in uses], bags)
        results.append([output, *map(whole, tables), *(g.written() for g in gradients)])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_split_16_bit_tables_round_each_sum_once(dtype):
    bags = random_bags([500], 8, 60)
    outputs = [pool(s, [make(s, 500, 8, dtype)], bags)[0] for s in (Host(), in_process(3))]
    assert torch.equal(*outputs)


@given(st.integers(1, 6), st.integers(0, 30), st.integers(0, 30), st.integers(1, 9))
@settings(deadline=None, derandomize=True)
def test_ranges_reach_the_right_rows(shards, start, stop, step):
    table = make(in_process(shards), 30)
    expected, ids = whole(make(Host(), 30)), range(start, stop, step)
    assert torch.equal(table.read(ids), expected[start:stop:step])
    expected[start:stop:step] *= 2
    table.write(ids, expected[start:stop:step])
    assert torch.equal(whole(table), expected)


def test_a_step_over_many_tables_is_one_message_per_shard_and_phase():
    store = in_process(3, by="table")
    tables = [make(store, 50) for _ in range(13)]
    store.by = "row"
    tables += [make(store, 50) for _ in range(13)]
    bags, links = random_bags([50] * 26, 8, 3), store.session.links
    _, gradients = train_step(store, tables, bags)
    before = links.messages
    for gradient in gradients:
        gradient.fill(ZEROS)
    _, more = train_step(store, tables, bags)
    for gradient, other in zip(gradients, more, strict=True):
        gradient.accumulate(other)
    assert links.messages - before == 3 * 2 + 1  # and the gradient, for the one on another node


@pytest.mark.parametrize(
    ("ids", "rows_sent"),
    [
        (torch.arange(100), 100),  # one id in each bag: its row
        (torch.arange(2000), 4 * 100),  # long bags: a sum from each shard
        (torch.arange(1000) % 50, 50),  # long bags of few ids: their rows
    ],
)
def test_rows_or_sums_travel_whichever_are_fewer(ids, rows_sent):
    store, dim = in_process(4, same_node=[False] * 4), 1024
    table, links = make(store, 2000, dim), store.session.links
    before = links.bytes
    pool(store, [table], Bags(ids, torch.arange(101) * (len(ids) // 100)))
    assert (links.bytes - before) / (4 * dim) == pytest.approx(rows_sent, rel=0.05)


@pytest.mark.parametrize(
    ("same_node", "ids", "rows_sent"),
    [
        (False, torch.arange(100), 100),
        (False, torch.arange(100) % 50, 50),
        (False, torch.arange(2000), 100),
        (True, torch.arange(100) % 50, 0),  # the shard writes to the output itself
    ],
)
def test_so_do_those_of_a_whole_table(same_node, ids, rows_sent):
    store, dim = in_process(1, same_node=[same_node]), 1024
    table, links = make(store, 2000, dim), store.session.links
    bags, before = Bags(ids, torch.arange(101) * (len(ids) // 100)), links.bytes
    output, _ = pool(store, [table], bags)
    assert (links.bytes - before) / (4 * dim) == pytest.approx(rows_sent, rel=0.05)
    assert torch.equal(output, pool(Host(), [make(Host(), 2000, dim)], bags)[0])


def test_freed_tables_and_lookups_leave_the_shards():
    store = in_process(2)
    table = make(store, 50)
    gc.disable()  # reference counting alone must do it
    try:
        train_step(store, [table, make(store, 9)], random_bags([50, 9], 4, 30))
        store.stats(table, None)
    finally:
        gc.enable()
    assert [list(worker._held) for worker in store.session.links.workers] == [[table.key]] * 2


def test_auto_splits_large_tables_and_deals_out_small_ones():
    store = in_process(3, Host(lazy=True), by="auto")
    large = make(store, placement.SPLIT_BYTES // 16 + 1)
    small = [make(store, rows) for rows in (placement.SPLIT_BYTES // 16, 5, 5, 5, 5)]
    assert len(store.stats(large, None)) == 3
    assert [list(table.shards) for table in small] == [[0], [1], [2], [1], [2]]


def test_shards_on_one_node_do_not_each_count_on_all_its_memory(monkeypatch):
    monkeypatch.setattr("pmt.store.host.memory_limits", lambda: [(1 << 40, 1 << 30)])
    store = in_process(2)
    with pytest.raises(Error, match=r"1\.5 GiB"):
        store.create(Spec(3 << 25, 4, torch.float32))
    assert whole(make(store, 5)).shape == (5, 4)


def test_a_shards_own_error_arrives_as_it_is_and_loses_nothing():
    store = in_process(2)
    table = make(store, 6)
    with pytest.raises(ZeroDivisionError) as caught:
        store.visit(lambda piece: 1 / piece.spec.shard, [table])
    assert "shard 0" in caught.value.__notes__[-1]
    assert torch.equal(whole(table), whole(make(Host(), 6)))


def test_a_task_that_does_not_pickle_drops_no_waiting_call():
    store = in_process(2)
    table, unpicklable = make(store, 6, lazy=True), (x for x in ())
    with pytest.raises(TypeError, match="pickle"):
        store.visit(lambda piece: unpicklable, [table])
    assert torch.equal(whole(table), whole(make(Host(), 6)))


def test_a_failure_that_nobody_waited_for_stops_all_use():
    store = in_process(2)
    table = make(store, 6)
    table.accumulate(make(store, 6, lazy=True))  # which no dense table can do
    for _ in range(2):
        with pytest.raises(ShardError, match="out of step through TypeError"):
            whole(table)


def test_only_restored_tables_come_back_after_a_loss():
    store = in_process(2)
    restored, forgotten = make(store, 6), make(store, 7)
    store.session.lose("shard 1 is lost")
    with pytest.raises(OSError, match="damaged"):
        store.restore([restored], lambda: (_ for _ in ()).throw(OSError("damaged")))
    with pytest.raises(ShardError):
        whole(restored)
    store.restore([restored], lambda: restored.write(range(6), torch.ones(6, 4)))
    assert torch.equal(whole(restored), torch.ones(6, 4))
    with pytest.raises(ShardError, match="did not restore"):
        whole(forgotten)


@pytest.mark.parametrize(
    "arguments",
    [(0,), (1.5,), (2, "disk"), (2, Sharded(2)), (2, None, "column"), (2, None, "row", 0)],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises((TypeError, ValueError), match="must be"):
        Sharded(*arguments)
