"""A snapshot keeps its instant, and finds the same changes by a journal as by comparing."""

import gc
import random
import threading
import weakref

import pytest
import torch

import pmt
from pmt.snapshot import compare
from pmt.store import blocks
from pmt.store.base import Marks
from pmt.store.blocks import as_tensor
from pmt.store.local import snapshots
from pmt.tensor import table_of
from tests.ray_fixtures import in_process


@pytest.fixture(autouse=True)
def blocks_of_three_rows(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 12)
    yield
    left = snapshots.active.copy()
    for snapshot in left:
        snapshot.close()
    assert not left


def take(weight, new="", base=None):
    return (table := table_of(weight)).store.snapshot([table], [Marks(new, base)])[0]


def scan_of(ids, rows):
    unread = torch.ones(len(ids), dtype=torch.bool)

    def up_to(row):
        taken = unread & (ids < row)
        unread[taken] = False
        yield ids[taken], rows[taken]

    return up_to


def changes(shards):
    """The written and the removed ids. This closes the snapshots."""
    found = [[], []]
    for shard in shards:
        for ids, own in zip(found, (shard.written(), shard.removed()), strict=True):
            ids += shard.spec.global_ids(as_tensor(own)).tolist()
        shard.close()
    return tuple(map(sorted, found))


def change(weight):
    weight.data[torch.tensor([3, 14, 50])] = 2.0
    pmt.evict(weight, ids=[0, 9, 98, 99])


def lazy_model():
    model = pmt.Embedding(100, 4, storage=pmt.Host(lazy=True))
    model.weight.data[torch.tensor([*range(20), 98, 99])] = 1.0
    return model


@pytest.mark.parametrize("mark", ["known", "unknown"])
def test_the_journal_and_a_comparison_agree(mark):
    weight = lazy_model().weight
    base = scan_of(ids := pmt.held_ids(weight), table_of(weight).read(ids))
    assert changes(take(weight, "known")) == ([*range(20), 98, 99], [])
    change(weight)
    [snapshot] = take(weight, "next", mark)
    weight.data[torch.tensor([9, 60])] = 3.0  # which is after its instant
    pmt.evict(weight, ids=[3, 4])
    assert snapshot.journaled == (mark == "known")
    if not snapshot.journaled:
        compare(snapshot, base)
    assert changes([snapshot]) == ([3, 14, 50], [0, 9, 98, 99])
    assert changes(take(weight, "last", "next")) == ([9, 60], [3, 4])


@pytest.mark.parametrize("optimizer", [pmt.optim.LazyAdam, torch.optim.Adagrad])
def test_a_dense_table_on_shards_has_a_journal_and_so_has_its_state(optimizer):
    model = pmt.Embedding(100, 4, storage=in_process(3))
    own = optimizer(model.parameters(), lr=0.1)

    def step(*ids):
        own.zero_grad()
        model(torch.tensor(ids)).sum().backward()
        own.step()

    step(1)
    tables = [
        model.weight,
        *(x for x in own.state[model.weight].values() if pmt.tensor.is_table(x)),
    ]
    for table in tables:
        changes(take(table, "base"))
    step(7, 50, 7)
    model.weight.data[99] = 1.0
    found = [changes(take(table, "next", "base")) for table in tables]
    assert found == [([7, 50, 99], []), *[([7, 50], [])] * (len(tables) - 1)]


def test_a_dense_table_in_this_process_has_none():
    weight = pmt.table(10, 4)
    changes(take(weight, "base"))
    [snapshot] = take(weight, "next", "base")
    snapshot.close()
    assert not snapshot.journaled


def test_rows_are_compared_by_the_bits_of_their_stored_form():
    matrix = torch.tensor([[1.0, 0.0, torch.nan, 1.0]]).repeat(2, 1).T
    base = scan_of(torch.arange(4), matrix.half())
    matrix[0], matrix[1], matrix[3] = 1.00001, -0.0, 2.0
    [snapshot] = take(pmt.from_tensor(matrix))
    compare(snapshot, base, lambda ids, rows: rows.half())
    assert changes([snapshot]) == ([1, 3], [])


def export(path, model, **options):
    pmt.export(model, (torch.tensor([1, 2]),), path, check=False, **options)


@pytest.mark.parametrize(
    ("write", "describe"), [(pmt.save, pmt.checkpoint.describe), (export, pmt.serving.describe)]
)
def test_both_formats_can_be_compared_with_through_a_chain(tmp_path, write, describe):
    first, second = lazy_model(), pmt.Embedding(100, 4, storage=pmt.Host(lazy=True))
    write(tmp_path / "0", first)
    change(first.weight)
    write(tmp_path / "1", first, base=tmp_path / "0")
    second.weight.data.copy_(first.weight.data)  # equal, but with no journal
    second.weight.data[9] = 1.0  # as it was before the first delta removed it
    write(tmp_path / "2", second, base=tmp_path / "1")
    assert [describe(tmp_path / name).tables[0].stored_rows for name in "012"] == [22, 3, 1]


def test_a_closed_snapshot_is_not_kept_alive():
    gc.disable()
    try:
        changes(shards := take(weight := pmt.table(5, 4)))
        reference = weakref.ref(shards.pop())
        assert reference() is None and not table_of(weight).snapshots
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", range(3))
def test_no_change_between_two_reads_reaches_a_snapshot(storage, seed):
    model, draw = pmt.Embedding(60, 4, storage=storage), random.Random(seed)
    weight, lazy = model.weight, table_of(model.weight).lazy
    optimizer = pmt.optim.Adagrad([weight], lr=1, admit_after=2 if lazy else 1)

    def ids():
        return torch.tensor(draw.sample(range(60), 9))

    def step():
        optimizer.zero_grad()
        model(ids()).sum().backward()
        optimizer.step()

    def write():
        weight.data[ids()] = draw.random()

    actions = [step, step, step, write, lambda: weight.data.normal_()]
    actions += [lambda: pmt.evict(model, optimizer, ids=ids())] * 2 * lazy
    for action in step, step, write, step:
        action()
    tables = [weight, *filter(pmt.tensor.is_table, optimizer.state[weight].values())]
    before = [(pmt.held_ids(x), table_of(x).read(pmt.held_ids(x))) for x in tables]
    taken = [take(table) for table in tables]
    for shards, (held, rows) in zip(taken, before, strict=True):
        draw.choice(actions)()
        for shard in shards:
            for block in blocks.split(shard.written(), 1):
                draw.choice(actions)()
                at = torch.searchsorted(held, shard.spec.global_ids(as_tensor(block)))
                assert torch.equal(shard.read(block), rows[at])
                shard.release(int(block[-1]) + 1)
        assert changes(shards) == (held.tolist(), [])


@pytest.mark.parametrize("lazy", [False, True])
def test_at_the_cap_a_write_waits_until_the_reader_has_passed(monkeypatch, lazy):
    monkeypatch.setattr(snapshots, "MIN_CAP", 1000)
    weight = pmt.from_tensor(rows := torch.randn(100, 4), pmt.Host(lazy))
    [snapshot] = take(weight)
    table_of(weight).write(range(10), torch.zeros(10, 4))
    writer = threading.Thread(target=weight.copy_, args=[torch.ones(100, 4)], daemon=True)
    writer.start()
    for start in range(0, 100, 10):
        writer.join(0.005)
        assert writer.is_alive() or start > 70
        assert torch.equal(snapshot.read(range(start, start + 10)), rows[start : start + 10])
        assert snapshot._granted <= 1000
        snapshot.release(start + 10)
    writer.join()
    snapshot.close()
    assert weight.eq(1).all()
