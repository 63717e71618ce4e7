"""Batches hold the right rows wherever they are cut, and reading stays close to its consumer."""

import itertools
import threading
import zlib

import numpy as np
import pytest

from pmt.ctr.batch import LogBatch, join, rebatch
from pmt.ctr.reader import ahead, first_pass, parquet
from pmt.ctr.reader.sample import RowSampler
from tests.ctr.logs import write_parquet


def numbered(start, stop):
    """Row r has label r, and for feature f a bag of (r + f) % 3 ids equal to 10 r + f."""
    rows, features = np.arange(start, stop), np.arange(2)[:, None]
    lengths = (rows + features) % 3
    ids = np.repeat((10 * rows + features).ravel(), lengths.ravel())
    return LogBatch.from_lengths(rows, -rows[:, None].astype(np.float32), [ids], lengths)


def as_lists(batch):
    return [values.tolist() for values in vars(batch).values()]


@pytest.mark.parametrize("cuts", [[0, 20], [0, 4, 8, 12], [3, 5, 6, 19], [7], range(21), [15, 99]])
def test_batches_run_from_cut_to_cut(cuts):
    blocks = itertools.starmap(numbered, itertools.pairwise([0, 5, 6, 13, 20]))
    wanted = [numbered(start, min(stop, 20)) for start, stop in itertools.pairwise(cuts)]
    assert list(map(as_lists, rebatch(blocks, cuts))) == list(map(as_lists, wanted))


def test_a_share_of_a_batch_may_be_empty():
    assert as_lists(join([(numbered(0, 3), 1, 1)])) == [[], [], [], [0]]


def test_reading_runs_a_bounded_way_ahead():
    made, third = [], threading.Event()

    def items():
        for n in itertools.count(1):
            made.append(n)
            if n == 3:
                third.set()
            yield n

    reader = ahead(items(), depth=2)
    assert next(reader) == 1
    assert third.wait(10)
    assert made == [1, 2, 3]


def test_an_error_comes_after_the_items_before_it():
    reader = ahead(1 // n for n in [1, 1, 0])
    assert [next(reader), next(reader)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(reader)


@pytest.mark.parametrize("max_ids", [1, 2, 4, 7, 1000])
def test_batches_are_split_to_bound_their_ids(max_ids):
    blocks = itertools.starmap(numbered, itertools.pairwise([0, 5, 6, 13, 20]))
    batches = list(rebatch(blocks, [1, 9, 20], max_ids))
    cuts = [1, *(int(batch.labels[-1]) + 1 for batch in batches)]
    assert {9, 20} <= set(cuts)
    for batch, (start, stop) in zip(batches, itertools.pairwise(cuts), strict=True):
        assert as_lists(batch) == as_lists(numbered(start, stop))
        assert len(batch.ids) <= max_ids or len(batch) == 1
        assert stop in (9, 20) or len(numbered(start, stop + 1).ids) > max_ids


@pytest.mark.parametrize("max_ids", [500, 10**6])
def test_the_checksum_is_that_of_whole_batches(monkeypatch, max_ids):
    checksum = 0
    for batch in numbered(0, 4096), numbered(4096, 5000):
        for values in vars(batch).values():
            checksum = zlib.crc32(values.tobytes(), checksum)
    monkeypatch.setattr(first_pass, "MAX_IDS", max_ids)
    blocks = numbered(0, 3000), numbered(3000, 5000)
    found = first_pass.survey(blocks, lambda rows: None, RowSampler(1, 2))
    assert (found.rows, found.checksum) == (5000, checksum)


@pytest.mark.parametrize("cell", [[7] * 500, "7|" * 500], ids=["list", "repeated text"])
def test_parquet_blocks_are_bounded_by_values(tmp_path, monkeypatch, cell):
    monkeypatch.setattr(parquet, "BLOCK_CELLS", 5000)
    monkeypatch.setattr(parquet, "BLOCK_BYTES", 11_000 if isinstance(cell, str) else 10**9)
    file = write_parquet(tmp_path / "log", {"x": [cell] * 100})
    assert [len(column.rows) for (column,) in parquet.Parquet(file).blocks(["x"])] == [10] * 10
