"""How messages travel between one trainer and one shard: within a node, and between nodes.

The two ends take turns, so one buffer for each direction is enough. What an end has received is
valid until it sends again.
"""

from __future__ import annotations

import functools
import mmap
import os
import select
import struct
import time
import weakref
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.experimental import internal_kv
from torch import Tensor

from pmt.internals import gloo_options
from pmt.store.local.memory import as_bytes
from pmt.store.sharded.wire import Parcel, new_buffer

Ticket = bytes | int  # the bytes themselves, or their number

_MAX_INLINE = 32 << 10  # a call that is not much larger goes through Ray's slower object store
_MAX_IDLE = 256 << 20
_MIN_BYTES_PER_SECOND = 10e6
_SIZES = struct.Struct("qq")


class SharedMemory:
    """For each direction, a file in memory and a pipe that announces what is in it.

    None of them has a name, so they end with the processes, however those do. The shard opens them
    through /proc, which only the same user can.
    """

    def __init__(self, outbox: int, inbox: int, announce: int, listen: int) -> None:
        self._outbox, self._inbox, self._announce, self._listen = outbox, inbox, announce, listen
        self._sent = self._received = new_buffer(0)
        self._poll = select.poll()
        self._poll.register(listen, select.POLLIN)
        self.close = weakref.finalize(self, _close, outbox, inbox, announce, listen)

    @classmethod
    def offer(cls, accept: Any) -> SharedMemory | None:
        """Make one end. `accept` passes its argument to `join` at the other, and says if it did."""
        outbox, inbox = os.memfd_create("pmt"), os.memfd_create("pmt")
        (their_listen, announce), (listen, their_announce) = os.pipe(), os.pipe()
        channel = cls(outbox, inbox, announce, listen)
        try:
            theirs = inbox, outbox, their_announce, their_listen
            paths = [f"/proc/{os.getpid()}/fd/{file}" for file in theirs]
            return channel if accept([(path, os.stat(path).st_ino) for path in paths]) else None
        finally:
            _close(their_listen, their_announce)  # so that a pipe breaks if the other end dies

    @classmethod
    def join(cls, invitation: list[tuple[str, int]]) -> SharedMemory:
        for path, inode in invitation:
            if os.stat(path).st_ino != inode:  # the same process number, in another container
                raise FileNotFoundError(path)
        modes = os.O_RDWR, os.O_RDWR, os.O_WRONLY, os.O_RDONLY
        return cls(*map(os.open, (path for path, _ in invitation), modes))

    def send(self, parcel: Parcel) -> None:
        capacity = _capacity(len(self._sent), parcel.size + len(parcel.header))
        if capacity != len(self._sent):
            os.ftruncate(self._outbox, capacity)
            self._sent = as_bytes(mmap.mmap(self._outbox, capacity))
        parcel.write(self._sent)
        self._sent.numpy().data[parcel.size : parcel.size + len(parcel.header)] = parcel.header
        os.write(self._announce, _SIZES.pack(parcel.size, len(parcel.header)))

    def arrived(self, seconds: float) -> bool:
        events = self._poll.poll(1000 * seconds)
        if events and not events[0][1] & select.POLLIN:
            raise ConnectionError("its process has ended")
        return bool(events)

    def receive(self) -> tuple[bytes, Tensor]:
        if not (announcement := os.read(self._listen, _SIZES.size)):
            raise ConnectionError("its process has ended")
        size, header = _SIZES.unpack(announcement)
        if size + header > len(self._received):
            self._received = as_bytes(mmap.mmap(self._inbox, 0))
        return self._received.numpy()[size : size + header].tobytes(), self._received


def _close(*files: int) -> None:
    for file in files:
        os.close(file)


def _capacity(current: int, size: int) -> int:
    """Room for `size` bytes that seldom changes, yet does not remember one huge message."""
    if size <= current <= max(_MAX_IDLE, 4 * size):
        return current
    return size + size // 4


class Network:
    """The trainer's end: a message is a Ray call, and large tensors go beside it through gloo."""

    def __init__(self, serve: Any, gloo: Gloo) -> None:
        self._serve, self._gloo = serve, gloo

    def send(self, parcel: Parcel) -> None:
        self._call, self._reply = self._serve(parcel.header, self._gloo.send(parcel)), None

    def arrived(self, seconds: float) -> bool:
        try:
            self._reply = ray.get(self._call, timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            return False
        return True

    def receive(self) -> tuple[bytes, Tensor]:
        assert self._reply is not None
        header, ticket = self._reply
        return header, self._gloo.receive(ticket)


class Gloo:
    """A gloo group of two. It carries only numbers: whatever is unpickled comes through Ray."""

    def __init__(self, name: str, rank: int, timeout: float, patience: float) -> None:
        """Wait up to `patience` for the end with the other rank to be made with the same name."""
        group: Any = dist.ProcessGroupGloo  # torch's stubs leave out most of it
        options = gloo_options(_device(ray.util.get_node_ip_address()), timedelta(seconds=patience))
        self._rendezvous = _Rendezvous(name, patience)  # torch does not keep a Python store alive
        self._group = group(self._rendezvous, rank, 2, options)
        self._peer, self._timeout = 1 - rank, timeout
        self._sent = self._received = new_buffer(0)
        self._sending: dist.Work | None = None

    def send(self, parcel: Parcel) -> Ticket:
        """Start to send a parcel's tensors. The other end needs the ticket to receive them."""
        if self._sending is not None:
            self._sending.wait()  # it is complete, or the other end would not have spoken since
            self._sending = None
        self._sent = _fitted(self._sent, parcel.size)
        parcel.write(self._sent)
        if parcel.size <= _MAX_INLINE:
            return self._sent[: parcel.size].numpy().tobytes()
        self._sending = self._group.send([self._sent[: parcel.size]], self._peer, 0)
        return parcel.size

    def receive(self, ticket: Ticket) -> Tensor:
        if isinstance(ticket, bytes):
            return as_bytes(bytearray(ticket)) if ticket else new_buffer(0)
        self._received = _fitted(self._received, ticket)
        limit = timedelta(seconds=self._timeout + ticket / _MIN_BYTES_PER_SECOND)
        self._group.recv([self._received[:ticket]], self._peer, 0).wait(limit)
        return self._received


def _fitted(buffer: Tensor, size: int) -> Tensor:
    capacity = _capacity(len(buffer), size)
    return buffer if capacity == len(buffer) else new_buffer(capacity)


@functools.cache
def _device(address: str) -> Any:
    """One listening port and one thread for all of a process's channels."""
    return dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=False)


class _Rendezvous(dist.Store):
    """Lets gloo swap addresses through Ray, where torch's TCPStore would open an unguarded port."""

    def __init__(self, name: str, patience: float) -> None:
        super().__init__()
        self._name, self._deadline = name, time.monotonic() + patience

    def set(self, key: str, value: Any) -> None:
        internal_kv._internal_kv_put(f"{self._name}/{key}", value, namespace="pmt")

    def get(self, key: str) -> Any:
        while time.monotonic() < self._deadline:
            value = internal_kv._internal_kv_get(f"{self._name}/{key}", namespace="pmt")
            if value is not None:
                return value
            time.sleep(0.005)
        raise TimeoutError("the other end did not join the gloo group")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)
