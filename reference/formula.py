"""Python's arithmetic on sizes, from text such as `x.shape[0] % 4 != 0`.

The text may come from a file, so it is interpreted and never run.
"""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from texeltwin.reference.dtypes import Scalar
from texeltwin.reference.errors import Error, UnsupportedError

_MAX_LENGTH, _MAX_BITS = 100_000, 256
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MATH = "acos asin atan ceil cos cosh floor log2 sin sinh sqrt tan tanh trunc"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (abs, max, min, round)},
    **{name: getattr(math, name) for name in _MATH.split()},
    "float": float,
    # The exponent of the least power of two above the number.
    "exponent": lambda x: math.frexp(x)[1],
}
Values = Mapping[str, Any]
Compiled = Callable[[Values], Any]


def _applied(function: Callable[..., Any], *operands: Any) -> Any:
    grows = function in (operator.pow, operator.lshift, round) and len(operands) == 2
    if grows and abs(operands[1]) > _MAX_BITS:
        raise OverflowError("a number is too large")
    result = function(*operands)
    if isinstance(result, complex) or abs(result) > 2**_MAX_BITS:
        raise OverflowError("a number is too large, or not real")
    return result


def _call(function: Callable[..., Any], *operands: ast.expr) -> Compiled:
    parts = list(map(_compiled, operands))
    return lambda values: _applied(function, *[part(values) for part in parts])


def _compiled(tree: ast.expr) -> Compiled:
    match tree:
        case ast.Constant(int(number) | float(number)):
            return lambda _: number
        case ast.Name(name):
            return lambda values: operator.index(values[name])
        case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(int(dim))):
            return lambda values: values[name].shape[dim]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _call(_OPERATORS[type(op)], operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            return _call(_OPERATORS[type(op)], left, right)
        case ast.Call(ast.Name(name), operands, []) if name in FUNCTIONS:
            return _call(FUNCTIONS[name], *operands)
        case ast.BoolOp(op, operands):
            combine, parts = all if isinstance(op, ast.And) else any, list(map(_compiled, operands))
            return lambda values: combine(part(values) for part in parts)
        case ast.IfExp(test, body, otherwise):
            condition, first, second = map(_compiled, (test, body, otherwise))
            return lambda values: (first if condition(values) else second)(values)
    raise UnsupportedError(f"{ast.unparse(tree)} cannot be computed from the inputs' shapes")


def parsed(text: str) -> ast.expr:
    try:
        if len(text) <= _MAX_LENGTH:
            return ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise UnsupportedError(f"{text[:200]!r} is not a formula, or is too long")


@functools.lru_cache(4096)
def _function(text: str) -> Compiled:
    return _compiled(parsed(text))


@functools.lru_cache(4096)
def variables(text: str) -> tuple[str, ...]:
    """The names of the integers and tensors that a formula reads. This also validates it."""
    _function(text)
    parts = list(ast.walk(parsed(text)))
    called = {id(x.func) for x in parts if isinstance(x, ast.Call)}
    names = (x.id for x in parts if isinstance(x, ast.Name) and id(x) not in called)
    return tuple(dict.fromkeys(names))


def compute(text: str, values: Values) -> Scalar:
    """Evaluate a formula. `values` has an integer, or anything with a shape, for each variable."""
    try:
        result: Scalar = _function(text)(values)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Error(f"cannot compute {text}: {error}") from None
    return result
