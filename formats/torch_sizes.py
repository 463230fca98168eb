"""PyTorch's symbolic sizes, which are SymPy expressions, as Dims and symbolic integers."""

import bisect
import functools
from collections.abc import Mapping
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
        # Each input symbol at its largest.
        self._highs: dict[Any, int] = {}

    def dim(self, size: int | torch.SymInt) -> int | Dim:
        """What an input accepts. With no maximum of its own, the example is the largest."""
        expr = expression(size)
        if isinstance(expr, int):
            return expr
        root, scale, offset = _linear(expr)
        assert isinstance(size, torch.SymInt)
        limits = self._ranges.get(root) or size.node.shape_env.var_to_range[root]
        if limits.upper.is_Integer:
            low, high = int(limits.lower), int(limits.upper)
        else:
            low, high = int(limits.lower), (_example(size) - offset) // scale
            # Export traces as if no size were 0 or 1, but its programs accept them.
            low = 1 if low == 2 else low
        self._highs[root] = high
        return Dim(low * scale + offset, high * scale + offset, str(root), scale, offset)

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
            raise Error(f"its shape is {tensor.shape} here, but {tuple(bounds)} in PyTorch")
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
        checks = [x.expr.xreplace(self._highs) for x in env.deferred_runtime_asserts.get(root, ())]

        def fails(value: int) -> bool:
            return any(check.xreplace({root: value}) == sympy.false for check in checks)

        values = range(max(low, 0), min(high, MAX_NUMEL) + 1)
        allowed = bisect.bisect_left(values, True, key=fails)
        bounded = allowed and values[allowed - 1] < MAX_NUMEL
        return low, high, values[allowed - 1] if bounded else min(values.start, high)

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
