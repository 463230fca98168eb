"""PyTorch's symbolic sizes, which are SymPy expressions, as Dims and symbolic integers."""

import bisect
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental import _config
from torch.utils._sympy.printers import PythonPrinter

from texeltwin.formats.builder import Builder, Size, Symbol, Tensor, spelled
from texeltwin.formats.export_guards import formula_of, root_of, traced_guard
from texeltwin.reference.errors import Error, UnsupportedError
from texeltwin.reference.graph import MAX_NUMEL, Guard
from texeltwin.reference.inputs import Dim


@contextlib.contextmanager
def small_sizes_allowed() -> Iterator[None]:
    """Stop tracing from assuming that sizes are 2 or more, where `if n > 1` leaves no guard."""
    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def _printed(expr: Any, spelling: Callable[[Any], str | None]) -> str:
    names = {symbol: spelling(symbol) for symbol in expr.free_symbols}
    printer = PythonPrinter()
    printer._print_Symbol = names.__getitem__
    if None not in names.values():
        with contextlib.suppress(NotImplementedError):
            return str(printer.doprint(expr))
    raise UnsupportedError(f"{expr} cannot be computed from the inputs' shapes")


def expression(size: int | torch.SymInt) -> Any:
    """A size as a SymPy expression, or as a plain integer if it cannot vary."""
    if isinstance(size, int):
        return size
    expr = size.node.expr
    return int(expr) if expr.is_number else expr


class Sizes:
    """Gives one symbolic integer for each distinct expression."""

    def __init__(self, b: Builder, ranges: Mapping[Any, Any]) -> None:
        self._b, self._ranges = b, ranges
        self._known: dict[Any, Size] = {}
        # Each input symbol at its smallest and at its largest.
        self._lows: dict[Any, int] = {}
        self._highs: dict[Any, int] = {}
        # How a guard spells each symbol, and the equations between inputs that no Dim can express.
        self._spellings: dict[Any, str] = {}
        self._ties: list[str] = []
        self._env: Any = None

    def dim(self, size: int | torch.SymInt, spelling: str) -> int | Dim:
        """An input's size or range of sizes. With no maximum, the example is the largest."""
        expr = expression(size)
        if isinstance(size, int) or isinstance(expr, int):
            return int(expr)
        root, scale, offset = _linear(expr)
        self._env = env = size.node.shape_env
        assert env
        limits = self._ranges.get(root) or env.var_to_range[root]
        bounded = limits.upper.is_Integer
        high = int(limits.upper) if bounded else (_example(size) - offset) // scale
        # Export reports a minimum of 2 for a dim that has none. Guards decide whether 1 may run.
        past = (env.replace(guard.expr).xreplace({root: high + 1}) for guard in env.guards)
        low = int(limits.lower) if limits.lower.is_Integer else 0
        is_size = ".shape" in spelling
        low = 1 if low == 2 and is_size and not (bounded and sympy.false not in past) else low
        self._lows[root], self._highs[root] = low, high
        dim = Dim(low * scale + offset, high * scale + offset, str(root), scale, offset)
        own = root_of(spelling, dim)
        first = self._spellings.setdefault(root, own)
        if first != own and not (is_size and ".shape" in first):
            self._ties.append(f"{spelling} == {first} * {scale} + {offset}")
        return dim

    @property
    def knows_guards(self) -> bool:
        return self._env is not None and bool(self._env.var_to_sources)

    def guards(self) -> list[Guard]:
        """The conditions on the inputs' sizes that tracing and decomposing relied on.

        `if height > width` or `int(height * 0.5)` in a module leaves no other mark on its graph.
        """
        env = self._env
        exprs = dict.fromkeys(env.replace(guard.expr) for guard in env.guards) if env else {}
        codes = [_printed(x, self._spellings.get) for x in exprs if x != sympy.true]
        return list(map(traced_guard, [*self._ties, *codes]))

    def bind(self, size: int | torch.SymInt, value: Size) -> Size:
        """Record that `value` computes `size`, and give the first value recorded for that size."""
        expr = expression(size)
        if isinstance(expr, int):
            return expr
        if expr not in self._known and len(expr.free_symbols) == 1:
            (root,) = expr.free_symbols
            if root in self._highs and root not in self._known:
                _, scale, offset = _linear(expr)
                self._known[root] = (value - offset) // scale
        return self._known.setdefault(expr, value)

    def check(self, tensor: Tensor, example: torch.Tensor) -> None:
        """Check a result's shape against PyTorch's, and learn which of its sizes vary."""
        exprs = list(map(expression, example.shape))
        bounds = [x if isinstance(x, int) else x.xreplace(self._highs) for x in exprs]
        wrong = (size != x for size, x in zip(tensor.shape, bounds) if _is_number(x))
        if len(bounds) != tensor.rank or any(wrong):
            raise UnsupportedError(f"its shape would be {tensor.shape}, not {tuple(bounds)}")
        for dim, size in enumerate(example.shape):
            if isinstance(known := tensor.size(dim), Symbol):
                self._b.know_size(tensor, dim, self.bind(size, known))

    def item_range(self, size: torch.SymInt) -> tuple[int, int, int]:
        """The range of an integer that is read from data, and its value at the largest shapes.

        That is the largest that the program's checks allow, such as `start + length <= 64`.
        """
        root, env = expression(size), size.node.shape_env
        assert env
        limits = self._ranges.get(root) or env.var_to_range[root]
        low = int(limits.lower) if limits.lower.is_Integer else -(2**63)
        high = int(limits.upper) if limits.upper.is_Integer else 2**63 - 1
        checks = [check.expr for check in env.deferred_runtime_asserts.get(root, ())]
        example = _largest(root, checks, self._highs, range(max(low, 0), min(high, MAX_NUMEL) + 1))
        # PyTorch derives its range as if no length were 1.
        latest = _largest(root, checks, self._lows, range(max(low, 0), MAX_NUMEL + 1))
        return (
            low,
            max(high, latest or high),
            min(max(low, 0), high) if example is None else example,
        )

    def dummy(self, size: int | torch.SymInt) -> Size:
        """A dummy value for a size that depends on data, so that the import can go on."""
        if not isinstance(expr := expression(size), int):
            for root in expr.free_symbols:
                self._known.setdefault(root, 2)
        return self.integer(size)

    def integer(self, size: int | torch.SymInt) -> Size:
        """The symbolic integer for a size, computed from those that are known if it is new."""
        expr = expression(size)
        if isinstance(expr, int):
            return expr
        if expr not in self._known:
            result = self._b.formula(formula_of(_printed(expr, self._spelling)))
            if not isinstance(result, int | Symbol):
                raise UnsupportedError(f"the size {expr} is not an integer")
            self._known[expr] = result
        return self._known[expr]

    def _spelling(self, symbol: Any) -> str | None:
        return spelled(self._known[symbol]) if symbol in self._known else None


def _largest(root: Any, checks: list[Any], dims: dict[Any, int], values: range) -> int | None:
    """The last of `values` before the checks begin to fail, unless nothing bounds it."""

    def fails(value: int) -> bool:
        return any(check.xreplace(dims | {root: value}) == sympy.false for check in checks)

    allowed = values[: bisect.bisect_left(values, True, key=fails)]
    return allowed[-1] if allowed and allowed[-1] < MAX_NUMEL else None


def _is_number(x: Any) -> bool:
    return isinstance(x, int) or bool(x.is_number)


def _example(size: torch.SymInt) -> int:
    if size.node.hint is None:
        raise Error(f"the dynamic size {size} has neither a maximum nor an example")
    return int(size.node.hint)


def _linear(expr: Any) -> tuple[Any, int, int]:
    """The root symbol, scale and offset of an input's size."""
    offset, term = expr.as_coeff_Add()
    scale, root = term.as_coeff_Mul()
    if not (root.is_Symbol and scale.is_Integer and scale > 0):
        raise UnsupportedError(f"an input's size of {expr} is not scale * dim + offset")
    return root, int(scale), int(offset)
