"""Sharded stores for tests: in this process, which is quick, or on real Ray actors."""

import pickle
import tempfile

import pytest

from pmt.store.sharded import Sharded
from pmt.store.sharded.session import Links
from pmt.store.sharded.wire import new_buffer
from pmt.store.sharded.worker import Worker


class InProcessLinks(Links):
    """Workers that run at once, here, on messages that are packed as they would be for Ray."""

    def __init__(self, num_shards, on):
        self.nodes = ["here"] * num_shards
        self.workers = [Worker(pickle.loads(pickle.dumps(on))) for _ in range(num_shards)]
        self.messages = self.bytes = 0
        self._replies = [None] * num_shards

    def _deliver(self, parcel):
        buffer = new_buffer(parcel.size)
        parcel.write(buffer)
        self.bytes += parcel.size
        return parcel.header, buffer

    def send(self, shard, parcel):
        self.messages += 1
        header, buffer = self._deliver(parcel)
        stale, self._replies[shard] = (
            self._replies[shard],
            self._deliver(self.workers[shard].serve(header, buffer)),
        )
        # A real channel reuses its buffers, so whoever keeps a view of one must be found out.
        buffer.fill_(255)
        if stale is not None:
            stale[1].fill_(255)

    def wait(self, shards):
        pass

    def receive(self, shard):
        return self._replies[shard]

    def close(self):
        self.workers = []


class InProcess(Sharded):
    def _start(self):
        return InProcessLinks(self.num_shards, self.on)


def in_process(num_shards, on=None, by="row"):
    """A `Sharded` that needs no Ray. It splits by row, or tests' small tables would stay whole."""
    return InProcess(num_shards, on, by)


@pytest.fixture(scope="session")
def ray_shards():
    """Gives the real `Sharded` with that many shards, which all tests share. Do not close it."""
    stores = {}

    def get(num_shards, by="row"):
        store = stores.setdefault(num_shards, Sharded(num_shards))
        store.by = by
        return store

    yield get
    for store in stores.values():
        store.close()


@pytest.fixture(scope="module")
def short_folder():
    """A folder for Ray's sockets, whose paths would be too long under `tmp_path`."""
    with tempfile.TemporaryDirectory(prefix="pmt-", dir="/tmp") as folder:
        yield folder
