"""Ops that give a symbolic integer. The host computes them along with the shapes."""

import operator
from collections.abc import Callable

from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import Error
from texeltwin.reference.formula import compute, variables
from texeltwin.reference.op import Meta, check_dims


def sym_size(x: Meta, *, dim: int) -> int:
    check_dims(x, [dim])
    return x.shape[dim]


def item(x: Meta | Array, *, index: int, low: int, high: int, example: int) -> int:
    """One element of a graph input. While there is no data, it is taken to be `example`."""
    if isinstance(x, Meta):
        return example
    if not -x.size <= index < x.size:
        raise Error(f"element {index} is outside shape {x.shape}")
    value = int(x.flat[index])
    if not low <= value <= high:
        raise Error(f"element {index} is {value}, outside its range of {low} to {high}")
    return value


def sym_formula(*operands: int, text: str) -> int:
    """Arithmetic that has no op of its own. The operands are the text's variables, in order."""
    result = compute(text, dict(zip(variables(text), operands)))
    if not isinstance(result, int) or not -(2**63) <= result < 2**63:
        raise Error(f"{text} is {result}, which is not a 64-bit integer")
    return int(result)


def _dividing(function: Callable[[int, int], int]) -> Callable[[int, int], int]:
    def divide(a: int, b: int) -> int:
        if b == 0:
            raise Error("division by zero")
        return function(a, b)

    return divide


INTEGER_OPS: dict[str, Callable[..., int]] = {
    "sym_size": sym_size,
    "item": item,
    "sym_add": operator.add,
    "sym_sub": operator.sub,
    "sym_mul": operator.mul,
    "sym_floordiv": _dividing(operator.floordiv),
    "sym_mod": _dividing(operator.mod),
    "sym_min": min,
    "sym_max": max,
    "sym_formula": sym_formula,
}
