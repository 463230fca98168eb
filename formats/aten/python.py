"""Python's own operators and functions on sizes, which an exported program keeps as calls."""

import functools
from dataclasses import dataclass
from typing import Any

from texeltwin.formats.aten.promotion import as_tensor, default_dtype
from texeltwin.formats.aten.registry import call, exact, whole
from texeltwin.formats.builder import Builder, Formula, Symbol, Tensor, spelled
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.formula import FUNCTIONS
from texeltwin.reference.ops import INTEGER_OPS


@dataclass(frozen=True)
class _Function:
    # With {0}, {1} and so on for the operands.
    text: str
    # What it is on the result of `.item()`, which stays on the device as a tensor.
    on_tensors: str = ""


def _infix(symbol: str, on_tensors: str = "") -> _Function:
    return _Function(f"{{0}} {symbol} {{1}}", on_tensors)


_FUNCTIONS = {
    "add": _infix("+", "add.Tensor"),
    "sub": _infix("-", "sub.Tensor"),
    "mul": _infix("*", "mul.Tensor"),
    "truediv": _infix("/", "div.Tensor"),
    "floordiv": _infix("//"),
    "mod": _infix("%"),
    "pow": _infix("**", "pow.Tensor_Tensor"),
    "lshift": _infix("<<"),
    "rshift": _infix(">>"),
    "and_": _infix("&", "bitwise_and.Tensor"),
    "or_": _infix("|", "bitwise_or.Tensor"),
    "xor": _infix("^", "bitwise_xor.Tensor"),
    **{
        name: _infix(symbol, f"{name}.Tensor")
        for name, symbol in zip(
            ("eq", "ne", "lt", "le", "gt", "ge"), ("==", "!=", "<", "<=", ">", ">=")
        )
    },
    **{
        f"{prefix}{name}": _Function(f"{name}({{all}})", "sqrt.default" if name == "sqrt" else "")
        for name in FUNCTIONS
        for prefix in ("", "sym_", "_sym_")
    },
    "neg": _Function("-{0}", "neg.default"),
    "pos": _Function("{0}", "alias.default"),
    "sym_float": _Function("float({0})", "_to_copy.default"),
    "sym_int": _Function("trunc({0})"),
    "sym_not": _Function("not {0}", "logical_not.default"),
    "sym_ite": _Function("{1} if {0} else {2}"),
}


def _is_float(x: Any) -> bool:
    return isinstance(x.bound if isinstance(x, Formula) else x, float)


def _on_tensors(b: Builder, name: str, operands: list[Any]) -> Any:
    if not (op := _FUNCTIONS[name].on_tensors):
        raise UnsupportedError("an operand depends on data that the graph computes")
    if name == "sym_float":
        return operands[0].to("float32")
    tensors = [as_tensor(b, x, default_dtype(x)) if isinstance(x, Symbol) else x for x in operands]
    return call(b, f"aten.{op}", tensors)


def _apply(b: Builder, x: Any, y: Any = None, z: Any = None, *, name: str) -> Any:
    operands = [operand for operand in (x, y, z) if operand is not None]
    if any(isinstance(operand, Tensor) for operand in operands):
        return _on_tensors(b, name, operands)
    op = f"sym_{name.removeprefix('sym_')}"
    # ExecuTorch stores 1 and 1.0 as one value. Export calls sym_float before it mixes the two.
    wholes = whole(operands) if any(isinstance(x, Symbol) for x in operands) else operands
    if op in INTEGER_OPS and all(isinstance(operand, int | Symbol) for operand in wholes):
        return b.integer(op, *wholes)
    texts = list(map(spelled, operands))
    text = _FUNCTIONS[name].text.format(*texts, all=", ".join(texts))
    # Otherwise its type could differ from run to run.
    picks_float = op in ("sym_max", "sym_min", "sym_ite") and any(map(_is_float, operands))
    return b.formula(f"float({text})" if picks_float else text)


for _name in _FUNCTIONS:
    exact(_name, takes_formulas=True)(functools.partial(_apply, name=_name))


@exact("sym_sum", takes_formulas=True)
def total(b: Builder, terms: list[Any]) -> Any:
    return functools.reduce(functools.partial(_apply, b, name="add"), terms)


@exact("aten._assert_scalar.default", takes_formulas=True)
def assertion(b: Builder, condition: Any, message: str) -> None:
    """One about data that the graph computes is left out, as it steers nothing."""
    if not isinstance(condition, Tensor):
        b.guard(spelled(condition), f"a torch._check of the program fails: {message}")
