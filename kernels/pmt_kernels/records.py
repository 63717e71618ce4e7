"""The records through which callers describe their memory to kernels, and access by address.

One call covers many tables, so it passes addresses instead of arrays. The caller keeps that memory
alive and in place until the call returns.
"""

import struct
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CONSTANT, UNIFORM, NORMAL = range(3)
SUM, MEAN, MAX = range(3)


def record(integers: str, floats: str = "") -> np.dtype[Any]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f8") for name in floats.split()]
    return np.dtype(fields, align=True)


def packer(dtype: np.dtype[Any]) -> Callable[..., bytes]:
    """A function that takes each of a record's fields by keyword, and gives the record's bytes.

    It is generated, as `namedtuple`'s methods are, because a step fills dozens of records and
    `**fields` would take five times as long.
    """
    names = dtype.names or ()
    layout = struct.Struct("".join("d" if dtype[name].kind == "f" else "q" for name in names))
    fields = ", ".join(names)
    return eval(f"lambda *, {fields}: pack({fields})", {"pack": layout.pack})


class Packed:
    """Records, one after another, at an `address` that stays valid while this object lives."""

    __slots__ = "_words", "address"

    def __init__(self, records: bytes) -> None:
        self._words = array("q", records)
        self.address = self._words.buffer_info()[0]

    def rewrite(self, records: bytes) -> None:
        """Replace the records by as many others, at the same address."""
        memoryview(self._words).cast("B")[:] = records


# Slot s is at `address + s * stride`. A dense table has `index` 0, and an id is its own slot. In a
# lazy one it points to an INDEX record. Rows without a slot are computed, from their ids in the
# whole table, of which this is one of `shards`. A dense table may point to a JOURNAL record.
TABLE = record("address stride width index journal shard shards distribution seed", "shift scale")
pack_table = packer(TABLE)


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """An unchecked array of `dtype` at an address."""
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


@intrinsic
def record_at(typing: Any, address: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, dtype), emit


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        ends = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, *ends, args[2], 1)

    return types.none(types.int64, types.int64, types.int64), emit


@intrinsic
def advance(typing: Any, address: Any, count: Any) -> Any:
    """Add to the int64 at an address, atomically, and return what it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], args[0].type.as_pointer())
        return builder.atomic_rmw("add", counter, args[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic
def occupy(typing: Any, address: Any, value: Any) -> Any:
    """Set the int64 at an address if it is zero, atomically, and return whether it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target = builder.inttoptr(args[0], args[0].type.as_pointer())
        outcome = builder.cmpxchg(target, args[0].type(0), args[1], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(types.int64, types.int64), emit


@intrinsic
def keep_alive(typing: Any, arrays: Any) -> Any:
    """Numba frees an array after the last use of its name, even while its address is in use."""
    return types.none(arrays), lambda context, *_: context.get_dummy_value()
