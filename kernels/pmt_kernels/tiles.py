"""A `Tile` is a run of columns held in vector registers. Kernels compute with it as with a number.

It is an LLVM vector, which LLVM maps to the CPU at hand, so no instruction set is named here.
No operation is fused or reordered: a column's result does not depend on the tile that holds it.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


class Tile(types.Type):
    """`lanes` values of float32, float64, uint32 or boolean."""

    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Tile({element}x{lanes})")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        element = manager.lookup(tile.element).get_value_type()
        super().__init__(manager, tile, ir.VectorType(element, tile.lanes))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with `value` in every lane."""
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    first = builder.insert_element(empty, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), lanes)(None))


def _operand(context: Any, builder: Any, value: Any, kind: Any, tile: Tile) -> Any:
    """Emit a tile as it is, or a scalar converted to the tile's element and repeated."""
    if isinstance(kind, Tile):
        return value
    return splat(builder, context.cast(builder, value, kind, tile.element), tile.lanes)


def _common(*kinds: Any) -> Tile | None:
    tiles = {kind for kind in kinds if isinstance(kind, Tile)}
    return tiles.pop() if len(tiles) == 1 else None


def _define(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    """Give a binary operator its meaning for a tile and another tile or a scalar."""

    @type_callable(function)
    def result(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Tile | None:
            tile = _common(left, right)
            return Tile(types.boolean, tile.lanes) if tile and compares else tile

        return typer

    @lower_builtin(function, Tile, Tile)
    @lower_builtin(function, Tile, types.Number)
    @lower_builtin(function, types.Number, Tile)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile = _common(*signature.args)
        assert tile is not None
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, tile, *(_operand(context, builder, *pair, tile) for pair in pairs))


def _arithmetic(on_floats: str, on_integers: str) -> Callable[..., Any]:
    def emit(builder: Any, tile: Tile, left: Any, right: Any) -> Any:
        name = on_floats if isinstance(tile.element, types.Float) else on_integers
        return getattr(builder, name)(left, right)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, tile: Tile, left: Any, right: Any) -> Any:
        floats = isinstance(tile.element, types.Float)
        return (builder.fcmp_ordered if floats else builder.icmp_unsigned)(symbol, left, right)

    return emit


for _name, _instructions in {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "truediv": ("fdiv", ""),
    "and": ("", "and_"),
    "or": ("", "or_"),
    "xor": ("", "xor"),
    "rshift": ("", "lshr"),
}.items():
    _define(getattr(operator, f"__{_name}__"), _arithmetic(*_instructions))
    _define(getattr(operator, f"__i{_name}__"), _arithmetic(*_instructions))
_define(operator.gt, _comparison(">"), compares=True)
_define(operator.eq, _comparison("=="), compares=True)


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emit a call to one of LLVM's intrinsics."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    tile = _common(chosen, otherwise)
    assert tile is not None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left = _operand(context, builder, args[1], chosen, tile)
        return builder.select(args[0], left, _operand(context, builder, args[2], otherwise, tile))

    return tile(mask, chosen, otherwise), emit


@intrinsic
def sqrt(typing: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = f"llvm.sqrt.v{tile.lanes}f{tile.element.bitwidth}"
        return call_llvm(builder, name, args[0].type, args[0])

    return tile(tile), emit


def _conversion(element: Any, instruction: str) -> Any:
    def convert(typing: Any, tile: Any) -> Any:
        result = Tile(element, tile.lanes)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(args[0], context.get_value_type(result))

        return result(tile), emit

    return intrinsic(convert)


to_bits = _conversion(types.uint32, "bitcast")
from_bits = _conversion(types.float32, "bitcast")
to_float = _conversion(types.float32, "sitofp")  # for values below 2**31
