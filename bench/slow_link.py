"""A relay on loopback that delays all bytes, as a network between two machines would.

It runs as a program of its own, so that it does not compete for its user's interpreter.
"""

import queue
import socket
import subprocess
import sys
import threading
import time

_one_way = 0.0


class SlowLink:
    def __init__(self) -> None:
        pipe = subprocess.PIPE
        self._relay = subprocess.Popen(
            [sys.executable, __file__], stdin=pipe, stdout=pipe, text=True
        )

    def _ask(self, *words: object) -> str:
        assert self._relay.stdin and self._relay.stdout
        print(*words, file=self._relay.stdin, flush=True)
        return self._relay.stdout.readline()

    def to(self, address: tuple[str, int]) -> tuple[str, int]:
        """An address that takes one connection, and leads to the given one."""
        return "127.0.0.1", int(self._ask(*address))

    def set_round_trip(self, seconds: float) -> None:
        self._ask(seconds)


def _forward(source: socket.socket, target: socket.socket) -> None:
    on_the_way = queue.SimpleQueue[tuple[float, bytes]]()

    def deliver() -> None:
        while (packet := on_the_way.get())[1]:
            time.sleep(max(0, packet[0] - time.monotonic()))
            target.sendall(packet[1])
        target.close()

    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    threading.Thread(target=deliver, daemon=True).start()
    while data := source.recv(1 << 20):
        on_the_way.put((time.monotonic() + _one_way, data))
    on_the_way.put((0, b""))


def _serve(listener: socket.socket, address: tuple[str, int]) -> None:
    with listener:
        ends = listener.accept()[0], socket.create_connection(address)
    for pair in ends, ends[::-1]:
        threading.Thread(target=_forward, args=pair, daemon=True).start()


if __name__ == "__main__":
    threading.excepthook = lambda _: None  # a connection ends with an error when its shard does
    for line in sys.stdin:
        match line.split():
            case [host, port]:
                listener = socket.create_server(("127.0.0.1", 0))
                print(listener.getsockname()[1], flush=True)
                threading.Thread(target=_serve, args=[listener, (host, int(port))]).start()
            case [seconds]:
                _one_way = float(seconds) / 2
                print(flush=True)
