"""Batches hold the right rows wherever they are cut, and reading stays close to its consumer."""

import itertools
import threading

import numpy as np
import pytest

from pmt.ctr.batch import Batch, join, rebatch
from pmt.ctr.reader.ahead import ahead


def numbered(start, stop):
    """Row r has label r, and for feature f a bag of (r + f) % 3 ids equal to 10 r + f."""
    rows, features = np.arange(start, stop), np.arange(2)[:, None]
    lengths = (rows + features) % 3
    ids = np.repeat((10 * rows + features).ravel(), lengths.ravel())
    return Batch.from_lengths(rows, -rows[:, None], [ids], lengths)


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
