"""Three ways for the tensors of a message to travel between one trainer and one shard.

The two ends take turns, so one buffer for each direction is enough. `send` returns a ticket, which
goes with the message's header in a Ray call, and `receive` at the other end redeems it.
"""

from __future__ import annotations

import functools
import mmap
import os
import time
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from ray.experimental import internal_kv
from torch import Tensor

from pmt.store.sharded.wire import Parcel, new_buffer

Ticket = bytes | int  # the bytes themselves, or their number

_MAX_INLINE = 32 << 10  # a call that is not much larger goes through Ray's slower object store
_MAX_IDLE = 256 << 20
_MIN_BYTES_PER_SECOND = 10e6


class Channel:
    """Small payloads ride in the Ray call itself, and subclasses carry the others."""

    def send(self, parcel: Parcel) -> Ticket:
        if parcel.size > _MAX_INLINE:
            self._send(parcel)
            return parcel.size
        inline = bytearray(max(parcel.size, 1))
        parcel.write(_as_buffer(inline))
        return bytes(inline)

    def receive(self, ticket: Ticket) -> Tensor:
        """The bytes that were sent, valid until this end sends again."""
        return self._receive(ticket) if isinstance(ticket, int) else _as_buffer(bytearray(ticket))

    def _send(self, parcel: Parcel) -> None:
        raise NotImplementedError

    def _receive(self, size: int) -> Tensor:
        raise NotImplementedError


def _as_buffer(memory: Any) -> Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8)


def _capacity(current: int, size: int) -> int:
    """Room for `size` bytes that seldom changes, yet does not remember one huge message."""
    if size <= current <= max(_MAX_IDLE, 4 * size):
        return current
    return size + size // 4


class SharedMemory(Channel):
    """Two files in memory. They have no names, so they end with the processes, however those do."""

    def __init__(self, outgoing: int, incoming: int) -> None:
        self._outgoing, self._incoming = outgoing, incoming
        self._sent = self._received = new_buffer(0)
        for file in (outgoing, incoming):
            weakref.finalize(self, os.close, file)

    @classmethod
    def create(cls) -> SharedMemory:
        return cls(os.memfd_create("pmt"), os.memfd_create("pmt"))

    def invitation(self) -> list[tuple[str, int]]:
        """What the other end passes to `join`."""
        files = (self._incoming, self._outgoing)
        return [(f"/proc/{os.getpid()}/fd/{file}", os.fstat(file).st_ino) for file in files]

    @classmethod
    def join(cls, invitation: list[tuple[str, int]]) -> SharedMemory:
        for path, inode in invitation:
            if os.stat(path).st_ino != inode:  # the same process number, in another container
                raise FileNotFoundError(path)
        return cls(*(os.open(path, os.O_RDWR) for path, _ in invitation))

    def _send(self, parcel: Parcel) -> None:
        capacity = _capacity(len(self._sent), parcel.size)
        if capacity != len(self._sent):
            os.ftruncate(self._outgoing, capacity)
            self._sent = _as_buffer(mmap.mmap(self._outgoing, capacity))
        parcel.write(self._sent)

    def _receive(self, size: int) -> Tensor:
        if size > len(self._received):
            self._received = _as_buffer(mmap.mmap(self._incoming, 0))
        return self._received


class Gloo(Channel):
    """A gloo group of two. It carries only numbers: whatever is unpickled comes through Ray."""

    def __init__(self, name: str, rank: int, address: str, timeout: float, patience: float) -> None:
        """Wait up to `patience` for the end with the other rank to be made with the same name."""
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._threads = [_device(address)], 1
        options._timeout = timedelta(seconds=patience)
        self._rendezvous = _Rendezvous(name, patience)  # torch does not keep a Python store alive
        self._group = dist.ProcessGroupGloo(self._rendezvous, rank, 2, options)  # type: ignore[call-arg, arg-type]
        self._peer, self._timeout = 1 - rank, timeout
        self._sent = self._received = new_buffer(0)
        self._sending: dist.Work | None = None

    def _send(self, parcel: Parcel) -> None:
        if self._sending is not None:
            self._sending.wait()  # it is complete, or the other end would not have spoken since
            self._sending = None
        self._sent = _fitted(self._sent, parcel.size)
        parcel.write(self._sent)
        self._sending = self._group.send([self._sent[: parcel.size]], self._peer, 0)

    def _receive(self, size: int) -> Tensor:
        self._received = _fitted(self._received, size)
        limit = timedelta(seconds=self._timeout + size / _MIN_BYTES_PER_SECOND)
        self._group.recv([self._received[:size]], self._peer, 0).wait(limit)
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
