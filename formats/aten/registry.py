"""The registry of import rules, and the conversion of a call's arguments for its rule.

A rule takes its op's arguments by position, in the order of the functional schema. It may leave
out trailing ones that do not change the answer, such as the device and the memory format. An op
that is a special case of another shares its rule, with some parameters fixed by name.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from texeltwin.formats.builder import Builder, Formula, Operand, Size, Tensor, map_nested
from texeltwin.formats.spans import marked
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.errors import Error, UnsupportedError

Ints = Sequence[int]
Sizes = Sequence[Size]
# The annotations of parameters that take integers.
_WHOLE = [kind for base in (int, Size, Ints, Sizes) for kind in (base, base | None)]


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    # Arguments of the function that the op itself does not have.
    fixed: Mapping[str, Any]
    # If this is false, each Formula argument is first turned into an operand of the graph.
    takes_formulas: bool

    @functools.cached_property
    def parameters(self) -> list[inspect.Parameter]:
        every = inspect.signature(self.function).parameters.values()
        return [p for p in every if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in self.fixed]


RULES: dict[str, Rule] = {}


def exact[F: Callable[..., Any]](
    *names: str, takes_formulas: bool = False, **fixed: Any
) -> Callable[[F], F]:
    """Register a rule under full op names. A first parameter of type Builder is filled in."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, fixed, takes_formulas)))
        return function

    return register


def rule[F: Callable[..., Any]](*names: str, **fixed: Any) -> Callable[[F], F]:
    """Register a rule for ATen ops: "relu" is short for "aten.relu.default"."""
    full = (f"aten.{name}" if "." in name else f"aten.{name}.default" for name in names)
    return exact(*full, **fixed)


def first_result[**P](function: Callable[P, list[Tensor]]) -> Callable[P, Tensor]:
    """The rule for an op that takes another's arguments, and gives only its first result."""

    @functools.wraps(function)
    def first(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return function(*args, **kwargs)[0]

    return first


def find(name: str) -> Rule | None:
    """An op's rule. A graph has no aliasing, so `view_copy` is `view`, and so on for all views."""
    return RULES.get(name) or RULES.get(name.replace("_copy.", "."))


def whole(x: Any) -> Any:
    """A float with no fraction as an int. Anything else stays as it is."""
    return int(x) if isinstance(x, float) and x % 1 == 0 and abs(x) <= 2**63 else x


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
        return map_nested(whole, value)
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
    latest = map_nested(b.latest, arguments)
    return marked(b, name, arguments, lambda: _call(b, name, found, latest, dtype))


def _call(b: Builder, name: str, found: Rule, arguments: list[Any], dtype: str | None) -> Any:
    parameters = found.parameters
    if not found.takes_formulas:
        arguments = [x.operand() if isinstance(x, Formula) else x for x in arguments]
    given = [b, *arguments] if parameters[0].annotation is Builder else list(arguments)
    if any(p.default is p.empty for p in parameters[len(given) :]):
        raise Error(f"{name}: {len(arguments)} arguments are too few")
    given += [None] * (len(parameters) - len(given))
    try:
        named = {p.name: _argument(p, x, dtype) for p, x in zip(parameters, given)}
        result = found.function(**named, **found.fixed)
    except Error as error:
        raise type(error)(f"{name}: {error}") from None
    return result.to(dtype) if isinstance(result, Tensor) else result
