from typing import Any

from texeltwin.fuzz.generate.data import MIXTURE, Random, fill
from texeltwin.fuzz.generate.draft import Sketch, Value, grows
from texeltwin.reference.dtypes import DTYPES, FLOATS, Array, Shape
from texeltwin.reference.graph import Sym
from texeltwin.reference.ops.elementwise import ARITIES

# The kinds of data on which these are mostly not NaN.
_DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "acosh"), "positive"),
    **dict.fromkeys(("asin", "acos", "atanh"), "unit"),
}
_DIVISIONS = ("div_trunc", "floor_divide", "fmod", "remainder")


def _operand(sketch: Sketch, x: Value, kind: str | None) -> Any:
    """A number, a symbolic integer, or a tensor that broadcasts with x."""
    dtype = x.dtype
    if sketch.chance(22):
        number = sketch.symbol(sketch.size(9)) if dtype != "bool" and sketch.chance(15) else None
        return number.name if isinstance(number, Sym) else sketch.number(dtype)
    dims = sketch.broadcasting(x.dims)
    if x.numel < 200 and sketch.chance(15):
        dims = [
            sketch.size(5) if set(size) == {1} and set(own) == {1} else size
            for size, own in zip(dims[::-1], x.dims[::-1])
        ][::-1]
    return sketch.shaped(dims, dtype, kind)


def _divisor(sketch: Sketch, x: Value) -> Value | int:
    """Rarely zero, since that ends the run in an error."""
    if sketch.chance(25):
        return int(sketch.number(x.dtype)) or 5
    kind, zeros = sketch.pick(("signed", "wide", "special")), sketch.chance(8)

    def filler(rng: Random, shape: Shape, _: int) -> Array:
        values = fill(kind, rng, shape, x.dtype)
        return values if zeros else (values + 3 * (values == 0)).astype(x.dtype).reshape(shape)[...]

    return sketch.source(sketch.broadcasting(x.dims), x.dtype, filler, constant=20)


@grows(*ARITIES)
def elementwise(sketch: Sketch, op: str, dtype: str) -> Value:
    kind = MIXTURE if sketch.chance(70 if sketch.is_last else 10) else None
    x = sketch.tensor(dtype, kind=kind or _DOMAINS.get(op))
    if op in _DIVISIONS and dtype not in FLOATS:
        return sketch.node(op, x, _divisor(sketch, x))
    if ARITIES[op] == 3:
        bounds = [
            sketch.shaped(sketch.broadcasting(x.dims), dtype)
            if sketch.chance(30)
            else sketch.number(dtype)
            for _ in range(2)
        ]
        return sketch.node(op, x, *bounds)
    operands = [x, *(_operand(sketch, x, kind) for _ in range(ARITIES[op] - 1))]
    return sketch.node(op, *sketch.shuffled(operands))


@grows("where", weight=2)
def where(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype)
    other = (
        sketch.shaped(sketch.broadcasting(x.dims), dtype)
        if sketch.chance(70)
        else sketch.number(dtype)
    )
    return sketch.node(
        op, sketch.shaped(sketch.broadcasting(x.dims), "bool"), *sketch.shuffled([x, other])
    )


@grows("cast", weight=3)
def cast(sketch: Sketch, op: str, dtype: str) -> Value:
    x = sketch.tensor(dtype, kind=MIXTURE if sketch.chance(40) else None)
    return sketch.node(op, x, dtype=sketch.pick(FLOATS * 2 + DTYPES))
