"""The checksum of stored files."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def crc32(data: Any, value: int = 0) -> int:
    return _fastest()(data, value)


@functools.cache
def _fastest() -> Callable[[Any, int], int]:
    """zlib-ng gives zlib's checksum at ten times its speed. A plain checkout may lack it."""
    try:
        from zlib_ng.zlib_ng import crc32
    except ImportError:
        from zlib import crc32
    return crc32
