"""PyTorch's symbolic sizes, which are SymPy expressions, as Dims and symbolic integers."""

import bisect
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch

from texeltwin.formats.aten.symbolic import scaled
from texeltwin.formats.builder import Builder, Size, Symbol, Tensor
from texeltwin.reference.errors import Error, UnsupportedError
from texeltwin.reference.graph import MAX_NUMEL
from texeltwin.reference.inputs import Dim

_OPS = {
    "Add": "sym_add",
    "Mul": "sym_mul",
    "FloorDiv": "sym_floordiv",
    "CleanDiv": "sym_floordiv",
    "Mod": "sym_mod",
    "PythonMod": "sym_mod",
    "Min": "sym_min",
    "Max": "sym_max",
}


def expression(size: int | torch.SymInt) -> Any:
    """A plain integer, unless the size can vary."""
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
        # What tracing took to be true of them.
        self._guards: list[Any] = []

    def dim(self, size: int | torch.SymInt) -> int | Dim:
        """What an input accepts. With no maximum, the example is the largest."""
        expr = expression(size)
        if isinstance(size, int) or isinstance(expr, int):
            return int(expr)
        root, scale, offset = _linear(expr)
        env = size.node.shape_env
        # Those of PyTorch's shape functions are moot, because our shape rules run at each size.
        ours = (x for x in env.guards if "_meta_registrations" not in str(x.sloc.framework_loc))
        self._guards = [env.replace(guard.expr) for guard in ours]
        limits = self._ranges.get(root) or env.var_to_range[root]
        bounded = limits.upper.is_Integer
        high = int(limits.upper) if bounded else (_example(size) - offset) // scale
        # Export traces as if no size were 0 or 1, and reports that unless the user gave a range.
        given = bounded and sympy.false not in (x.xreplace({root: high + 1}) for x in self._guards)
        low = int(limits.lower) if limits.lower.is_Integer else 0
        low = 1 if low == 2 and not given else low
        self._lows[root], self._highs[root] = low, high
        return Dim(low * scale + offset, high * scale + offset, str(root), scale, offset)

    def violations(self) -> Iterator[tuple[str, Size]]:
        """For each guard that the graph relies on, an integer that is positive if it is broken.

        `if height > width` or `int(height * 0.5)` in a module leaves no other trace in its graph.
        """
        for guard in dict.fromkeys(filter(_steers, self._guards)):
            try:
                left, right = map(self._evaluate, guard.canonical.args)
            except UnsupportedError:
                continue
            relation, b = guard.canonical.rel_op, self._b
            gap = left - right if relation.startswith("<") else right - left
            if relation in ("==", "!="):
                gap = b.integer("sym_max", gap, 0 - gap)
            excess = 1 - gap if relation == "!=" else gap + int(relation in ("<", ">"))
            yield str(guard), b.integer("sym_max", excess, 0)

    def bind(self, size: int | torch.SymInt, value: Size) -> Size:
        """Say that `value` computes `size`. Gives the first value that was said to."""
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
        """Hold a result to the shape that PyTorch gives it, and learn which of its sizes vary."""
        exprs = list(map(expression, example.shape))
        bounds = [x if isinstance(x, int) else x.xreplace(self._highs) for x in exprs]
        wrong = (size != x for size, x in zip(tensor.shape, bounds) if _is_number(x))
        if len(bounds) != tensor.rank or any(wrong):
            raise UnsupportedError(f"its shape would be {tensor.shape}, not {tuple(bounds)}")
        for dim, size in enumerate(example.shape):
            if isinstance(known := tensor.size(dim), Symbol):
                self._b.know_size(tensor, dim, self.bind(size, known))

    def item_range(self, size: torch.SymInt) -> tuple[int, int, int]:
        """For an integer read from data: its range, and the value that bounds the shapes.

        That is the largest that the program's checks allow, such as `start + length <= 64`.
        """
        root, env = expression(size), size.node.shape_env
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

    def stand_in(self, size: int | torch.SymInt) -> Size:
        """Some value for a size that depends on data, so that the import can look further."""
        if not isinstance(expr := expression(size), int):
            for root in expr.free_symbols:
                self._known.setdefault(root, 2)
        return self._evaluate(expr)

    def integer(self, size: int | torch.SymInt) -> Size:
        return self._evaluate(expression(size))

    def _evaluate(self, expr: Any) -> Size:
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr not in self._known:
            self._known[expr] = self._compute(expr)
        return self._known[expr]

    def _compute(self, expr: Any) -> Size:
        kind, terms = type(expr).__name__, expr.args
        if kind in ("Pow", "PowByNatural") and terms[1].is_Integer and terms[1] > 0:
            kind, terms = "Mul", [terms[0]] * int(terms[1])
        if kind in _OPS:
            combine = functools.partial(self._b.integer, _OPS[kind])
            return functools.reduce(combine, map(self._evaluate, terms))
        if kind in ("FloorToInt", "TruncToInt", "CeilToInt"):
            factor, rest = terms[0].as_coeff_Mul()
            if type(rest).__name__ == "IntTrueDiv" and factor == 1:
                a, b = map(self._evaluate, rest.args)
                return (a + (b - 1) if kind == "CeilToInt" else a) // b
            if type(rest).__name__ == "ToFloat" and kind != "CeilToInt" and factor > 0:
                return scaled(self._evaluate(rest.args[0]), float(factor))
        raise UnsupportedError(f"the size {expr} cannot be computed from the inputs' shapes")


def _steers(guard: Any) -> bool:
    """Whether a guard may have chosen a branch. The others are about strides or sizes 0 and 1."""
    if not guard.is_Relational:
        return False
    if guard.rel_op == "==":
        return True
    if any(side.is_number and side <= 2 for side in guard.args):
        return False
    plain = [side.is_Atom for side in guard.args]
    # A bound on one dim is in its range already.
    return all(plain) if guard.rel_op == "!=" else not all(plain) or len(guard.free_symbols) > 1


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
