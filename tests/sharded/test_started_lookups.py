"""A lookup that has been started keeps its own replies, whatever happens before it is awaited."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import pmt
from pmt.store.base import Spec
from pmt.store.lookup import Lookup
from tests.ray_fixtures import in_process

VALUES = torch.arange(36.0).view(9, 4)
IDS = torch.tensor([7, 2, 3])


@pytest.fixture
def table():
    table = in_process(3).create(Spec(9, 4, torch.float32))
    table.write(range(9), VALUES)
    return table


def start(table, ids=IDS):
    return table.store.start(Lookup([table], ids))


def test_threads_get_their_own_rows(table):
    def look_up(seed):
        generator = torch.Generator().manual_seed(seed)
        for _ in range(20):
            batches = torch.randint(9, (2, 5), generator=generator)
            started = [start(table, ids) for ids in batches]
            assert torch.equal(table.read(IDS), VALUES[IDS])
            for ids, forward in reversed(list(zip(batches, started, strict=True))):
                assert torch.equal(forward.wait()[0], VALUES[ids])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(look_up, range(4)))


def test_a_lookup_reads_the_rows_as_they_were_at_its_start(table):
    early, late = start(table), start(table, IDS - 1)
    table.write(range(9), -VALUES)
    assert torch.equal(late.wait()[0], VALUES[IDS - 1])
    assert torch.equal(early.wait()[0], VALUES[IDS])


def test_an_interrupted_lookup_does_not_answer_the_next(table):
    forward = start(table)
    interrupt = mock.patch.object(table.store.session.links, "wait", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        forward.wait()
    assert torch.equal(start(table, IDS - 1).wait()[0], VALUES[IDS - 1])


def test_a_shards_error_is_raised_by_the_lookup_that_caused_it(table):
    worker = table.store.session.links.workers[1]
    with mock.patch.object(worker._store, "pool_into", side_effect=OSError("bad sector")):
        forward = start(table)
        table.store.session.send_queue()
    assert torch.equal(table.read(range(9)), VALUES)
    with pytest.raises(OSError, match="bad sector"):
        forward.wait()
    assert torch.equal(start(table).wait()[0], VALUES[IDS])


def test_a_loss_reaches_every_started_lookup(table):
    forward, lost = start(table), pmt.ShardError("shard 1 is lost")
    with mock.patch.object(table.store.session.links, "wait", side_effect=lost):
        for use in (lambda: table.read(IDS), forward.wait):
            with pytest.raises(pmt.ShardError, match="shard 1 is lost"):
                use()
