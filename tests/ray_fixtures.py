"""Sharded stores for tests: in this process, which is quick, or on real Ray actors."""

import pickle
import tempfile

import cloudpickle
import pytest
import torch

from pmt.store.sharded import Sharded, snapshots
from pmt.store.sharded.session import Links
from pmt.store.sharded.traffic import size_of
from pmt.store.sharded.wire import Shared, Unpacker
from pmt.store.sharded.worker import Worker


class InProcessPeer:
    def __init__(self, traffic):
        self.traffic = traffic

    def __call__(self, function):
        reply = pickle.loads(pickle.dumps(pickle.loads(cloudpickle.dumps(function))()))
        self.traffic.bytes_received += size_of(reply)
        return reply


class InProcessLinks(Links):
    """Workers that run at once, here, on messages that are packed as they would be for Ray."""

    def __init__(self, same_node, on):
        self.nodes, self.same_node = ["here"] * len(same_node), same_node
        self.workers = [Worker(pickle.loads(pickle.dumps(on))) for _ in same_node]
        self.messages = self.bytes = 0
        self._replies = [None] * len(same_node)

    def empty(self, shape, dtype):
        return Shared(0, torch.full(shape, 77, dtype=dtype))

    def _deliver(self, shard, message):
        self.bytes += message.size
        buffer = torch.empty(message.size, dtype=torch.uint8)
        if self.same_node[shard]:
            message.write(buffer)
        else:
            assert not message.shared
            buffer.numpy().data[:] = b"".join(message.buffers())
        shared = [each.tensor.detach().view(-1).view(torch.uint8) for each in message.shared]
        return Unpacker(message.header, [buffer, *shared])

    def send(self, shard, message):
        self.messages += 1
        if reply := self.workers[shard].serve(self._deliver(shard, message)):
            assert self._replies[shard] is None
            self._replies[shard] = self._deliver(shard, reply)
        # Within the session's lock a worker locks nothing, so it must not run beside a prefetch.
        for prefetch in getattr(self.workers[shard]._store, "_prefetches", ()):
            prefetch.wait(None)

    def wait(self, shards):
        pass

    def receive(self, shard):
        reply, self._replies[shard] = self._replies[shard], None
        return reply

    def notify(self, call):
        pass

    def peer(self, shard, traffic, lose):
        return InProcessPeer(traffic)

    def close(self):
        self.workers = []
        snapshots.abandon()  # as the end of a shard's process would


class InProcess(Sharded):
    same_node = None  # for each shard; by default, every other one counts as on another node

    def _start(self):
        return self.same_node or [shard % 2 == 0 for shard in range(self.num_shards)]

    def _link(self, same_node, rank):
        return InProcessLinks(same_node, self.on)


def in_process(num_shards, on=None, by="row", same_node=None):
    """A `Sharded` that needs no Ray. It splits by row, or tests' small tables would stay whole."""
    store = InProcess(num_shards, on, by)
    store.same_node = same_node
    return store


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
