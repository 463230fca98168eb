"""The rules by name, and how a call reaches one.

A rule takes its op's arguments by position, in the order of the functional schema. It may leave
out trailing ones that do not change the answer, such as the device and the memory format.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from texeltwin.formats.builder import Builder, Formula, Operand, Size, Tensor
from texeltwin.formats.spans import marked
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.errors import Error, UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
Ints = Sequence[int]
Sizes = Sequence[Size]
_WHOLE = [kind for base in (int, Size, Ints, Sizes) for kind in (base, base | None)]


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    # Any other rule gets a Formula as an operand of the graph.
    takes_formulas: bool = False

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        every = inspect.signature(self.function).parameters.values()
        return [p for p in every if p.kind is p.POSITIONAL_OR_KEYWORD]


RULES: dict[str, Rule] = {}


def exact(*names: str, takes_formulas: bool = False) -> Callable[[F], F]:
    """Register a rule. If its first parameter is a Builder, it is given the one in use."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, takes_formulas)))
        return function

    return register


def rule(*names: str) -> Callable[[F], F]:
    """Register a rule for ATen ops: "relu" is short for "aten.relu.default"."""
    return exact(*(f"aten.{name}" if "." in name else f"aten.{name}.default" for name in names))


def first_result(function: Callable[P, list[Tensor]]) -> Callable[P, Tensor]:
    """For an op that takes another's arguments, and gives only the first of its results."""

    @functools.wraps(function)
    def first(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return function(*args, **kwargs)[0]

    return first


def find(name: str) -> Rule | None:
    """A graph has no aliasing, so `view_copy` is `view`, and likewise for every other view."""
    return RULES.get(name) or RULES.get(name.replace("_copy.", "."))


def whole(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [whole(item) for item in value]
    return (
        int(value) if isinstance(value, float) and value % 1 == 0 and abs(value) <= 2**63 else value
    )


def _latest(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_latest(item) for item in value]
    return value.builder.latest(value) if isinstance(value, Tensor) else value


def _argument(parameter: inspect.Parameter, value: Any, dtype: str | None) -> Any:
    if value is None and parameter.name == "dtype":
        return dtype
    if value is None and parameter.default is not parameter.empty:
        return parameter.default
    items = value if isinstance(value, list) else [value]
    if parameter.annotation in _WHOLE and any(isinstance(x, Tensor) for x in items):
        raise UnsupportedError(f"its {parameter.name} depends on data that the graph computes")
    # A file may store equal numbers once, whatever their types.
    if parameter.annotation in _WHOLE or dtype not in (None, *FLOATS):
        return whole(value)
    if dtype in FLOATS and type(value) is int and parameter.annotation in (Operand, Operand | None):
        return float(value)
    return bool(value) if parameter.annotation is bool else value


def call(b: Builder, name: str, arguments: Sequence[Any], dtype: str | None = None) -> Any:
    """Add one call to the graph. Gives a Tensor, a Size, or a list of Tensors.

    An argument is a Tensor, a Symbol, a plain value or a list of those; a dtype is its NumPy name.
    Trailing arguments that have defaults may be absent. `dtype` is that of the (first) result, for
    files that leave dtype arguments out and do not tell 1 from 1.0.
    """
    found = find(name)
    if found is None:
        raise UnsupportedError(name)
    return marked(b, name, arguments, lambda: _call(b, name, found, _latest(arguments), dtype))


def _call(b: Builder, name: str, found: Rule, arguments: list[Any], dtype: str | None) -> Any:
    parameters = found.parameters
    if not found.takes_formulas:
        arguments = [x.operand() if isinstance(x, Formula) else x for x in arguments]
    given = [b, *arguments] if parameters[0].annotation is Builder else list(arguments)
    if any(p.default is p.empty for p in parameters[len(given) :]):
        raise Error(f"{name}: {len(arguments)} arguments are too few")
    given += [None] * (len(parameters) - len(given))
    try:
        result = found.function(*(_argument(p, x, dtype) for p, x in zip(parameters, given)))
    except Error as error:
        raise type(error)(f"{name}: {error}") from None
    return result.to(dtype) if isinstance(result, Tensor) else result
