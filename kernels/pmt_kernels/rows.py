"""Raw memory as kernels see it: a `Row` reads and writes tiles, in whatever dtype it is stored.

Code is compiled for a `Format`, which is a dtype and a tile size, and serves every width from that
size up. A kernel walks a row with `for column in range(0, width, lanes(format))`. Where the size
does not divide the width, the last tile is moved back to end with the row, and its columns that
the tile before already covered are left out of writes and sums. So no access leaves the row.
"""

import functools
import operator
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.extending import (
    NativeValue,
    intrinsic,
    lower_builtin,
    models,
    register_model,
    type_callable,
    unbox,
)

from pmt_kernels.tiles import Tile, call_llvm, splat

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_STORED = {
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "float16": ir.HalfType(),
    "bfloat16": _I16,
}
_BYTES = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2}
_CACHE_LINE = 64


class _Typed(types.Type):
    def __init__(self, dtype: str, lanes: int, exact: bool, bits: int = 0) -> None:
        self.dtype, self.lanes, self.exact = dtype, lanes, exact  # whether tiles divide the width
        self.bits = bits  # of a code in an export's packed rows, or 0
        self.tile = Tile(types.float64 if dtype == "float64" else types.float32, lanes)
        super().__init__(f"{type(self).__name__}({dtype}x{lanes}, {exact}, {bits})")


class FormatType(_Typed):
    pass


class Row(_Typed):
    """An address and a width. `row[column]` is a tile of float32, or of float64 for float64."""


class Format:
    """An argument with no content, whose type tells Numba which code to compile."""

    def __init__(self, dtype: str, lanes: int, exact: bool, bits: int) -> None:
        self.key = dtype, lanes, exact, bits
        self._numba_type_ = FormatType(*self.key)

    def __lt__(self, other: "Format") -> bool:
        return self.key < other.key


_format = functools.cache(Format)


@functools.cache
def row_format(dtype: str, width: int, bits: int = 0) -> Format | None:
    """The format for rows of a dtype and width, or None if kernels cannot handle them here."""
    has_float16 = dtype == "float16" or bits == 4
    if dtype not in _STORED or width == 0 or (has_float16 and not _converts_float16()):
        return None
    lanes = next(lanes for lanes in (64, 16, 4, 1) if lanes <= width)
    # Only wide tiles gain enough from code of their own for exact widths to be worth compiling it.
    return _format(dtype, lanes, lanes == 1 or (lanes >= 16 and width % lanes == 0), bits)


def _converts_float16() -> bool:
    """Without the instructions, LLVM calls a runtime library that the process may not have."""
    if not binding.get_process_triple().startswith("x86"):
        return binding.get_process_triple().startswith(("aarch64", "arm64"))
    features = config.CPU_FEATURES
    return "+f16c" in (binding.get_host_cpu_features().flatten() if features is None else features)


@register_model(FormatType)
class _FormatModel(models.StructModel):
    def __init__(self, manager: Any, format: FormatType) -> None:
        super().__init__(manager, format, [])


_NOTHING = ir.LiteralStructType([])(None)


@unbox(FormatType)
def _unbox_format(kind: Any, value: Any, unboxing: Any) -> Any:
    return NativeValue(_NOTHING)


@register_model(Row)
class _RowModel(models.StructModel):
    def __init__(self, manager: Any, row: Row) -> None:
        super().__init__(manager, row, [("address", types.int64), ("width", types.int64)])


@intrinsic
def lanes(typing: Any, format: Any) -> Any:
    return types.int64(format), lambda *_: _I64(format.lanes)


@intrinsic
def widened(typing: Any, format: Any) -> Any:
    """The format in which sums and optimizer state for rows of `format` are kept."""
    result = FormatType(str(format.tile.element), format.lanes, format.exact)
    return result(format), lambda *_: _NOTHING


@intrinsic
def single(typing: Any, format: Any) -> Any:
    """The format that reads one value at a time."""
    result = FormatType(format.dtype, 1, exact=True)
    return result(format), lambda *_: _NOTHING


@intrinsic
def item_bytes(typing: Any, format: Any) -> Any:
    return types.int64(format), lambda *_: _I64(_BYTES[format.dtype])


@intrinsic
def row_at(typing: Any, format: Any, address: Any, width: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.insert_value(
            builder.insert_value(ir.LiteralStructType([_I64, _I64])(None), args[1], 0), args[2], 1
        )

    return Row(format.dtype, format.lanes, format.exact)(format, types.int64, types.int64), emit


@intrinsic
def zeros(typing: Any, format: Any) -> Any:
    return format.tile(format), lambda context, *_: context.get_value_type(format.tile)(None)


@intrinsic
def promote(typing: Any, format: Any, tile: Any) -> Any:
    """Convert a float32 tile to the precision in which `format` computes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(args[1], context.get_value_type(format.tile))

    return format.tile(format, tile), emit


def _start(builder: Any, kind: Row, row: Any, column: Any) -> Any:
    """Emit the first column of the tile that covers `column`."""
    if kind.exact:
        return column
    last = builder.sub(builder.extract_value(row, 1), _I64(kind.lanes))
    return builder.select(builder.icmp_signed("<", column, last), column, last)


@intrinsic
def first_column(typing: Any, row: Any, column: Any) -> Any:
    """Where `row[column]` starts."""
    return types.int64(row, types.int64), lambda _, builder, __, args: _start(builder, row, *args)


def _pointer(builder: Any, kind: Row, row: Any, column: Any) -> Any:
    offset = builder.mul(_start(builder, kind, row, column), _I64(_BYTES[kind.dtype]))
    stored = ir.VectorType(_STORED[kind.dtype], kind.lanes)
    return builder.inttoptr(builder.add(builder.extract_value(row, 0), offset), stored.as_pointer())


def _numbers(builder: Any, kind: Row, row: Any, column: Any) -> Any:
    start = builder.trunc(_start(builder, kind, row, column), _I32)
    steps = ir.VectorType(_I32, kind.lanes)([_I32(lane) for lane in range(kind.lanes)])
    return builder.add(splat(builder, start, kind.lanes), steps)


def _keep_fresh(builder: Any, kind: Row, row: Any, column: Any, tile: Any, other: Any) -> Any:
    """Emit `tile`, but `other()` in the lanes that the tile before has covered."""
    if kind.exact:
        return tile
    whole = builder.block
    moved = builder.icmp_signed("!=", _start(builder, kind, row, column), column)
    with builder.if_then(moved, likely=False):
        first = splat(builder, builder.trunc(column, _I32), kind.lanes)
        fresh = builder.icmp_signed(">=", _numbers(builder, kind, row, column), first)
        blended, partial = builder.select(fresh, tile, other()), builder.block
    result = builder.phi(tile.type)
    result.add_incoming(tile, whole)
    result.add_incoming(blended, partial)
    return result


@type_callable(operator.getitem)
def _read_type(context: Any) -> Any:
    return lambda row, column: row.tile if isinstance(row, Row) else None


@lower_builtin(operator.getitem, Row, types.Integer)
def _read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    result = context.get_value_type(kind.tile)
    stored = builder.load(_pointer(builder, kind, *args), align=1)
    if kind.dtype != "bfloat16":
        return builder.fpext(stored, result)
    bits = builder.zext(stored, ir.VectorType(_I32, kind.lanes))
    return builder.bitcast(builder.shl(bits, splat(builder, _I32(16), kind.lanes)), result)


@type_callable(operator.setitem)
def _write_type(context: Any) -> Any:
    def typer(row: Any, column: Any, tile: Any) -> Any:
        return types.none if isinstance(row, Row) and tile == row.tile else None

    return typer


@lower_builtin(operator.setitem, Row, types.Integer, Tile)
def _write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, (row, column, tile) = signature.args[0], args
    pointer = _pointer(builder, kind, row, column)
    if kind.dtype == "bfloat16":
        tile = _to_bfloat16(builder, tile, kind.lanes)
    else:
        tile = builder.fptrunc(tile, pointer.type.pointee)
    tile = _keep_fresh(builder, kind, row, column, tile, lambda: builder.load(pointer, align=1))
    builder.store(tile, pointer, align=1)
    return context.get_dummy_value()


def _to_bfloat16(builder: Any, tile: Any, lanes: int) -> Any:
    """Emit rounding to nearest, ties to even. A NaN made from bfloat16 input cannot carry."""
    one, sixteen, half = (splat(builder, _I32(value), lanes) for value in (1, 16, 0x7FFF))
    bits = builder.bitcast(tile, ir.VectorType(_I32, lanes))
    bits = builder.add(builder.add(bits, half), builder.and_(builder.lshr(bits, sixteen), one))
    return builder.trunc(builder.lshr(bits, sixteen), ir.VectorType(_I16, lanes))


@intrinsic
def column_numbers(typing: Any, row: Any, column: Any) -> Any:
    """The number of each column in `row[column]`, as a uint32 tile."""
    signature = Tile(types.uint32, row.lanes)(row, types.int64)
    return signature, lambda context, builder, _, args: _numbers(builder, row, *args)


@intrinsic
def sum_columns(typing: Any, row: Any, column: Any, tile: Any) -> Any:
    """Sum a tile that was computed from `row[column]`, counting no column of the row twice."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = _keep_fresh(builder, row, args[0], args[1], args[2], lambda: args[2].type(None))
        while (half := total.type.count // 2) > 0:
            low, high = (
                builder.shuffle_vector(
                    total, total, ir.VectorType(_I32, half)([_I32(at + i) for i in range(half)])
                )
                for at in (0, half)
            )
            total = builder.fadd(low, high)
        return builder.extract_element(total, _I32(0))

    return tile.element(row, types.int64, tile), emit


def _prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, _I8.as_pointer())
    read, nearest_cache, data = _I32(0), _I32(3), _I32(1)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, nearest_cache, data)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start to load one cache line. Any address is safe."""
    return types.none(types.int64), lambda context, builder, _, args: _prefetch(builder, args[0])


@intrinsic
def prefetch_tile(typing: Any, row: Any, column: Any) -> Any:
    """Start to load each cache line of `row[column]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.ptrtoint(_pointer(builder, row, *args), _I64)
        size = row.lanes * _BYTES[row.dtype]
        for offset in [*range(0, size, _CACHE_LINE)] + [size - 1] * (not row.exact):
            _prefetch(builder, builder.add(address, _I64(offset)))

    return types.none(row, types.int64), emit
