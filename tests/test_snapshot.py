"""A snapshot finds the same changes by its journal as by comparing, against either format."""

import gc
import weakref

import pytest
import torch

import pmt
from pmt.snapshot import PlainTable, Snapshot
from pmt.store import blocks
from pmt.store.blocks import as_tensor
from pmt.tensor import table_of


class Copy:
    """A base that holds a copy of a table's rows."""

    def __init__(self, table, mark, encode=lambda ids, rows: rows):
        self.mark, self.ids = mark, as_tensor(table.written())
        self.rows = encode(self.ids, table.read(self.ids))

    def scan(self, spec):
        unread = torch.ones(len(self.ids), dtype=torch.bool)

        def up_to(row):
            taken = unread & (self.ids < row)
            unread[taken] = False
            yield self.ids[taken], self.rows[taken]

        return up_to


def changes(snapshot):
    written = [i for ids in snapshot.written() for i in as_tensor(ids).tolist()]
    return written, snapshot.removed().tolist()


def change(weight):
    weight.data[torch.tensor([3, 14, 50])] = 2.0
    pmt.evict(weight, ids=[0, 9, 98, 99])


def lazy_model():
    model = pmt.Embedding(100, 4, storage=pmt.Host(lazy=True))
    model.weight.data[torch.tensor([*range(20), 98, 99])] = 1.0
    return model


@pytest.fixture(autouse=True)
def blocks_of_three_rows(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 12)


@pytest.mark.parametrize("mark", ["known", "unknown"])
def test_the_journal_and_a_comparison_agree(mark):
    weight = lazy_model().weight
    table, base = table_of(weight), Copy(table_of(weight), mark)
    assert changes(Snapshot(table, "known")) == ([*range(20), 98, 99], [])
    change(weight)
    assert changes(Snapshot(table, "next", base)) == ([3, 14, 50], [0, 9, 98, 99])
    assert table.remembers("next")


def test_rows_are_compared_by_the_bits_of_their_stored_form():
    def encode(ids, rows):
        return rows.half()

    matrix = torch.tensor([[1.0, 0.0, torch.nan, 1.0]]).repeat(2, 1).T
    base = Copy(PlainTable(matrix), "", encode)
    matrix[0], matrix[1], matrix[3] = 1.00001, -0.0, 2.0
    assert changes(Snapshot(PlainTable(matrix), "", base, encode)) == ([1, 3], [])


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


def test_a_finished_snapshot_keeps_neither_its_base_nor_itself_alive():
    table = PlainTable(torch.ones(5, 4))
    base = Copy(table, "")
    gc.disable()
    try:
        changes(snapshot := Snapshot(table, "", base))
        references = weakref.ref(base), weakref.ref(snapshot)
        del base
        assert references[0]() is None
        del snapshot
        assert references[1]() is None
    finally:
        gc.enable()
