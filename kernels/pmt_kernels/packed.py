"""Rows as an export stores them: plain, or in FBGEMM's 8-bit and 4-bit formats.

A packed row is its codes, and then a scale and a bias: float32 after 8-bit codes, and float16
after 4-bit ones. Of two codes in a byte, the even column has the low bits.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from pmt_kernels.rows import first_column, prefetch, prefetch_tile, row_at
from pmt_kernels.tiles import splat

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def stored_tile(format: Any, address: int, width: int, column: int) -> Any:
    """`row[column]`, for a row that is stored with the format's `bits`."""
    raise NotImplementedError("only kernels can call this")


def prefetch_stored(format: Any, address: int, width: int, column: int) -> None:
    """Start to load all that `stored_tile` reads."""
    raise NotImplementedError("only kernels can call this")


@overload(stored_tile, jit_options={"forceinline": True}, strict=False)
def _choose_reading(format: Any, address: Any, width: Any, column: Any) -> Any:
    def plain(format: Any, address: int, width: int, column: int) -> Any:
        return row_at(format, address, width)[column]

    def packed(format: Any, address: int, width: int, column: int) -> Any:
        return _unpack(format, address, width, first_column(row_at(format, address, width), column))

    return packed if format.bits else plain


@overload(prefetch_stored, jit_options={"forceinline": True}, strict=False)
def _choose_prefetching(format: Any, address: Any, width: Any, column: Any) -> Any:
    halved = int(format.bits == 4)

    def plain(format: Any, address: int, width: int, column: int) -> None:
        prefetch_tile(row_at(format, address, width), column)

    def packed(format: Any, address: int, width: int, column: int) -> None:
        prefetch(address + (column >> halved))
        prefetch(address + ((width + 7) >> halved))  # the row's last byte

    return packed if format.bits else plain


@intrinsic
def _unpack(typing: Any, format: Any, address: Any, width: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, address, width, start = args
        if format.bits == 8:
            codes = _load(builder, ir.VectorType(_I8, format.lanes), address, start)
            number, size, end = ir.FloatType(), 4, width
        else:
            codes = _nibbles(builder, format, address, start)
            number, size, end = ir.HalfType(), 2, builder.lshr(builder.add(width, _I64(1)), _I64(1))
        scale, bias = (
            splat(
                builder,
                builder.fpext(_load(builder, number, address, at), ir.FloatType()),
                format.lanes,
            )
            for at in (end, builder.add(end, _I64(size)))
        )
        codes = builder.sitofp(builder.zext(codes, ir.VectorType(_I32, format.lanes)), scale.type)
        values = builder.fadd(builder.fmul(codes, scale), bias)
        return builder.fpext(values, context.get_value_type(format.tile))

    return format.tile(format, types.int64, types.int64, types.int64), emit


def _load(builder: Any, kind: Any, address: Any, offset: Any) -> Any:
    return builder.load(builder.inttoptr(builder.add(address, offset), kind.as_pointer()), align=1)


def _nibbles(builder: Any, format: Any, address: Any, start: Any) -> Any:
    """Emit a tile's 4-bit codes as bytes."""
    count, at = (format.lanes + 1) // 2, builder.lshr(start, _I64(1))

    def pairs(offset: Any) -> Any:
        loaded = _load(builder, ir.VectorType(_I8, count), address, offset)
        return builder.zext(loaded, ir.VectorType(_I16, count))

    def each(value: int) -> Any:
        return splat(builder, _I16(value), count)

    both = pairs(at)
    if format.lanes == 1 or not format.exact:  # the tile may start in the middle of a byte
        following = builder.shl(pairs(builder.add(at, _I64(1))), each(4))
        shifted = builder.and_(builder.or_(builder.lshr(both, each(4)), following), each(0xFF))
        both = builder.select(builder.trunc(start, ir.IntType(1)), shifted, both)
    apart = builder.and_(builder.or_(both, builder.shl(both, each(4))), each(0x0F0F))
    codes = builder.bitcast(apart, ir.VectorType(_I8, 2 * count))
    lanes = ir.VectorType(_I32, format.lanes)([_I32(lane) for lane in range(format.lanes)])
    return builder.shuffle_vector(codes, codes, lanes)
