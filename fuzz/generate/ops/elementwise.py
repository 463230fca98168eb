from typing import Any

from texeltwin.fuzz.generate.data import MIXTURE, Random, fill
from texeltwin.fuzz.generate.draft import Draft, Value, generates
from texeltwin.reference.dtypes import DTYPES, FLOATS, Array, Shape
from texeltwin.reference.graph import Sym
from texeltwin.reference.ops.elementwise import ARITIES

# The kind of data that is mostly within each op's domain.
_DOMAINS = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "acosh"), "positive"),
    **dict.fromkeys(("asin", "acos", "atanh"), "unit"),
}
_DIVISIONS = ("div_trunc", "floor_divide", "fmod", "remainder")


def _operand(draft: Draft, x: Value, kind: str | None) -> Any:
    """A number, a symbolic integer, or a tensor that broadcasts with x."""
    dtype = x.dtype
    if draft.chance(22):
        number = draft.symbol(draft.size(9)) if dtype != "bool" and draft.chance(15) else None
        return number.name if isinstance(number, Sym) else draft.number(dtype)
    dims = draft.broadcasting(x.dims)
    if x.numel < 200 and draft.chance(15):
        dims = [
            draft.size(5) if set(size) == {1} and set(own) == {1} else size
            for size, own in zip(dims[::-1], x.dims[::-1])
        ][::-1]
    return draft.shaped(dims, dtype, kind)


def _divisor(draft: Draft, x: Value) -> Value | int:
    """An integer divisor. It is rarely zero, since that ends the run in an error."""
    if draft.chance(25):
        return int(draft.number(x.dtype)) or 5
    kind, zeros = draft.pick(("signed", "wide", "special")), draft.chance(8)

    def filler(rng: Random, shape: Shape, _: int) -> Array:
        values = fill(kind, rng, shape, x.dtype)
        return values if zeros else (values + 3 * (values == 0)).astype(x.dtype).reshape(shape)[...]

    return draft.source(draft.broadcasting(x.dims), x.dtype, filler, constant=20)


@generates(*ARITIES, family="elementwise")
def elementwise(draft: Draft, op: str, dtype: str) -> Value:
    kind = MIXTURE if draft.chance(70 if draft.is_last else 10) else None
    x = draft.tensor(dtype, kind=kind or _DOMAINS.get(op))
    if op in _DIVISIONS and dtype not in FLOATS:
        return draft.node(op, x, _divisor(draft, x))
    if ARITIES[op] == 3:
        bounds = [
            draft.shaped(draft.broadcasting(x.dims), dtype)
            if draft.chance(30)
            else draft.number(dtype)
            for _ in range(2)
        ]
        return draft.node(op, x, *bounds)
    operands = [x, *(_operand(draft, x, kind) for _ in range(ARITIES[op] - 1))]
    return draft.node(op, *draft.shuffled(operands))


@generates("where", weight=2)
def where(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype)
    other = (
        draft.shaped(draft.broadcasting(x.dims), dtype) if draft.chance(70) else draft.number(dtype)
    )
    return draft.node(
        op, draft.shaped(draft.broadcasting(x.dims), "bool"), *draft.shuffled([x, other])
    )


@generates("cast", weight=3)
def cast(draft: Draft, op: str, dtype: str) -> Value:
    x = draft.tensor(dtype, kind=MIXTURE if draft.chance(40) else None)
    return draft.node(op, x, dtype=draft.pick(FLOATS * 2 + DTYPES))
