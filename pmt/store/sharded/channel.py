"""The socket between one trainer and one shard, which carries messages in order.

Between nodes it is TCP. Within a node it is a Unix socket, and tensors stay in shared memory.
A shard listens only until its trainer has connected with the secret that it sent through Ray.
"""

import contextlib
import hmac
import secrets
import select
import socket
import struct
import time
from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pmt.store.sharded.arena import Arena, Mirror
from pmt.store.sharded.wire import Message, Unpacker

Address = str | tuple[str, int]  # a Unix socket's name, or a host and a port

ENDED = "its process has ended"

# The bytes of a header and of the tensors that follow it; the number of blocks lent and returned.
_FRAME = struct.Struct("4q")
_MAX_INLINE = 16 << 10
_MAX_BUFFERS = 512  # for one system call
_HANDSHAKE_SECONDS = 5


class Channel:
    """One end of a connection. With an `arena`, it sends tensors by reference to shared memory.

    It keeps each such tensor alive until the other end reports that it has dropped it.
    """

    def __init__(
        self, connection: socket.socket, arena: Arena | None = None, mirror: Mirror | None = None
    ) -> None:
        self._socket, self._arena, self._mirror = connection, arena, mirror
        self._lent: dict[int, list[Tensor]] = defaultdict(list)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)
        self._poll_out = select.poll()
        self._poll_out.register(connection, select.POLLOUT)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)

    @property
    def shares_memory(self) -> bool:
        return self._arena is not None

    def close(self) -> None:
        with contextlib.suppress(OSError):  # shut it down, since a forked child may hold it open
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def send(self, message: Message, wait_for_room: Callable[[], None] | None = None) -> None:
        """`wait_for_room` is called whenever the other end has yet to read earlier bytes."""
        shared, inline = message.shared, message.size
        if self._arena is not None and inline > _MAX_INLINE:
            shared, inline = [self._arena.empty([inline], torch.uint8), *shared], -1
            message.write(shared[0].tensor)
        numbers = array("q")
        for each in shared:
            self._lent[each.offset].append(each.tensor)
            numbers.extend((each.offset, each.tensor.nbytes))
        if self._mirror is not None:
            numbers.extend([offset for offset, _ in self._mirror.dropped()])
        returned = len(numbers) - 2 * len(shared)
        frame = _FRAME.pack(len(message.header), inline, len(shared), returned)
        head = b"".join([frame, numbers, message.header])
        self._write([head, *message.buffers()] if inline > 0 else [head], wait_for_room)

    def arrived(self, seconds: float) -> bool:
        return bool(self._poll.poll(1000 * seconds))

    def has_room(self, seconds: float) -> bool:
        return bool(self._poll_out.poll(1000 * seconds))

    def receive(self) -> Unpacker:
        header, inline, lent, returned = _FRAME.unpack(self._read(bytearray(_FRAME.size)))
        end = 8 * (2 * lent + returned)
        head = self._read(bytearray(end + header))
        numbers, blocks = head[:end].cast("q").tolist(), []
        if inline >= 0:
            blocks.append(torch.empty(inline, dtype=torch.uint8, device="cpu"))
            if inline:
                self._read(blocks[0].numpy())
        for at in range(0, 2 * lent, 2):
            assert self._mirror is not None
            blocks.append(self._mirror.block(numbers[at], numbers[at + 1]))
        for offset in numbers[2 * lent :]:
            self._lent[offset].pop()
        return Unpacker(head[end:], blocks)

    def _write(self, buffers: list[Any], wait_for_room: Callable[[], None] | None) -> None:
        first = 0
        while first < len(buffers):
            if wait_for_room and not self.has_room(0):
                wait_for_room()
            sent = self._socket.sendmsg(buffers[first : first + _MAX_BUFFERS])
            while first < len(buffers) and sent >= len(buffers[first]):
                sent, first = sent - len(buffers[first]), first + 1
            if sent:
                buffers[first] = memoryview(buffers[first])[sent:]

    def _read(self, buffer: Any) -> memoryview:
        rest = whole = memoryview(buffer)
        while rest:
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError(ENDED)
            rest = rest[count:]
        return whole


def listen(host: str | None) -> socket.socket:
    """Listen on a free port of `host`, or without one on an abstract Unix socket."""
    if host is None:
        return socket.create_server(f"\0pmt-{secrets.token_hex(16)}", family=socket.AF_UNIX)
    return socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0])


def accept(listener: socket.socket, secret: bytes, seconds: float) -> Channel:
    """Wait for the caller that knows the secret, and then stop listening."""
    deadline = time.monotonic() + seconds
    with listener:
        while (left := deadline - time.monotonic()) > 0:
            listener.settimeout(left)
            connection, _ = listener.accept()
            with contextlib.suppress(OSError):
                connection.settimeout(_HANDSHAKE_SECONDS)
                if hmac.compare_digest(connection.recv(len(secret)), secret):
                    connection.settimeout(None)
                    same_node = connection.family == socket.AF_UNIX
                    return _share(connection, Arena()) if same_node else Channel(connection)
            connection.close()
    raise TimeoutError("no trainer came")


def connect(address: Address, secret: bytes, arena: Arena | None, timeout: float) -> Channel:
    """Connect to a shard. Any later send or receive fails if it stalls for `timeout` seconds."""
    if isinstance(address, tuple):
        connection = socket.create_connection(address, timeout)
        connection.sendall(secret)
        return Channel(connection)
    assert arena is not None
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(address)
        connection.sendall(secret)
        return _share(connection, arena)
    except BaseException:
        connection.close()
        raise


def _share(connection: socket.socket, arena: Arena) -> Channel:
    socket.send_fds(connection, [b"."], [arena.file])
    if not (files := socket.recv_fds(connection, 1, 1)[1]):
        raise ConnectionError(ENDED)
    return Channel(connection, arena, Mirror(files[0]))
