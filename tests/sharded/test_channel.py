"""The socket between a trainer and a shard, and the memory that they lend each other."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pmt.store.sharded import arena, channel
from pmt.store.sharded.wire import Joined, Message

pytestmark = pytest.mark.skipif(not arena.AVAILABLE, reason="needs memfd_create")

SECRET = b"s" * 32


def pair(same_node, before=lambda address: None):
    listener = channel.listen(None if same_node else "127.0.0.1")
    address = listener.getsockname()
    with ThreadPoolExecutor(1) as pool:
        shard = pool.submit(channel.accept, listener, SECRET, 20)
        before(address)
        return channel.connect(address, SECRET, arena.Arena(), 20), shard.result(), address


@pytest.mark.parametrize("same_node", [True, False])
def test_tensors_of_any_layout_arrive_whole_and_stay_so(same_node):
    trainer, shard, _ = pair(same_node)
    values = torch.randn(3000, 70)
    sent = [values, values.T, values[:0], values[3, 4], values.bfloat16()[::3, 1:], values > 0]
    received = []
    for tensor in [*sent, Joined(values.split(1)), Joined(values.split(9, 1), 1)]:
        sender = threading.Thread(target=trainer.send, args=[Message([tensor, values[0]])])
        sender.start()
        received.append(shard.receive().load())
        sender.join()
        shard.send(Message(None))
        trainer.receive()
    for (tensor, row), expected in zip(received, [*sent, values, values], strict=True):
        assert torch.equal(tensor, expected)
        assert torch.equal(row, values[0])


def test_a_stranger_gets_nothing_and_the_port_then_closes():
    def stranger(address):
        with socket.create_connection(address, 20) as connection:
            connection.sendall(b"x" * 32)
            assert connection.recv(1) == b""

    trainer, shard, address = pair(False, stranger)
    trainer.send(Message("hello"))
    assert shard.receive().load() == "hello"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address, 20)


def test_an_arena_gives_back_the_pages_of_what_was_kept_for_long(monkeypatch):
    monkeypatch.setattr(arena, "_MAX_IDLE", 4 << 20)
    memory = arena.Arena()
    kept = [memory.empty([1 << 20], torch.uint8).tensor.fill_(n) for n in range(40)]
    assert [int(block[-1]) for block in kept] == list(range(40))
    del kept
    memory.empty([1], torch.uint8)
    assert os.fstat(memory.file).st_blocks * 512 <= 4 << 20
