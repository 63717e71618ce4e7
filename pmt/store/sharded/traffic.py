"""Counting what passes between a trainer and its shards."""

from dataclasses import astuple, dataclass
from typing import Self


@dataclass
class Traffic:
    """One trainer's messages to the shards. Subtract an earlier count to get those in between."""

    messages: int = 0  # each goes to one shard
    waits: int = 0  # round trips; waiting for several shards at once is one
    bytes_sent: int = 0
    bytes_received: int = 0

    def __sub__(self, earlier: Self) -> Self:
        return type(self)(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


def size_of(reply: object) -> int:
    """The bytes of the arrays and tensors in a reply, which may be a tuple."""
    return sum(map(size_of, reply)) if isinstance(reply, tuple) else getattr(reply, "nbytes", 0)
