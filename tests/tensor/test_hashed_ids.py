"""A raw hash is refused with advice that works, and a plain mistake without it."""

import re

import pytest
import torch
import torch.nn.functional as F

import pmt

HASHES = torch.tensor([2**63 - 1, -(2**62) - 5, -(2**31)])
USES = [
    F.embedding,
    lambda ids, w: F.embedding_bag(ids[None], w),
    lambda ids, w: w[ids],
]


def advised(error, **names):
    return eval(re.search(r"`(.*)`", str(error.value))[1], names)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("rows, lazy", [(2**40, True), (10**12, True), (64, False), (50, False)])
def test_the_advice_makes_hashes_fit(use, rows, lazy):
    w = pmt.table(rows, 2, storage=pmt.Host(lazy=lazy))
    with pytest.raises(IndexError, match=rf"^id {2**63 - 1} is out of range .* mask") as error:
        use(HASHES, w)
    for ids in HASHES, HASHES.int():
        assert advised(error, ids=ids).tolist() == [id % rows for id in ids.tolist()]

    with pytest.raises((pmt.Error, IndexError), match=r"uint64.* mask") as error:
        use(HASHES.to(torch.uint64), w)
    use(advised(error, ids=HASHES.to(torch.uint64), rows=rows), w)


@pytest.mark.parametrize("rows, id", [(5, 5), (5, 500), (5, -1), (2**21, 2**21 + 9), (0, 2**60)])
def test_an_id_near_a_dense_table_is_not_taken_for_a_hash(rows, id):
    with pytest.raises(IndexError, match=r"rows\)$"):
        F.embedding(torch.tensor([id]), pmt.table(rows, 1))
