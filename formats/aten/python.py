"""Python's own operators and functions on sizes, which an exported program keeps as calls."""

import functools
from typing import Any

from texeltwin.formats.aten.promotion import as_tensor, default_dtype
from texeltwin.formats.aten.registry import call, exact, whole
from texeltwin.formats.builder import Builder, Formula, Symbol, Tensor, spelled
from texeltwin.reference.errors import UnsupportedError
from texeltwin.reference.formula import FUNCTIONS
from texeltwin.reference.ops import INTEGER_OPS

# By name: the formula, with {0}, {1} and so on for the operands, and the ATen op, if any, that does
# the same to the result of `.item()`, which stays on the device as a tensor.
_FUNCTIONS = {
    "add": ("{0} + {1}", "add.Tensor"),
    "sub": ("{0} - {1}", "sub.Tensor"),
    "mul": ("{0} * {1}", "mul.Tensor"),
    "truediv": ("{0} / {1}", "div.Tensor"),
    "floordiv": ("{0} // {1}", ""),
    "mod": ("{0} % {1}", ""),
    "pow": ("{0} ** {1}", "pow.Tensor_Tensor"),
    "lshift": ("{0} << {1}", ""),
    "rshift": ("{0} >> {1}", ""),
    "and_": ("{0} & {1}", "bitwise_and.Tensor"),
    "or_": ("{0} | {1}", "bitwise_or.Tensor"),
    "xor": ("{0} ^ {1}", "bitwise_xor.Tensor"),
    "eq": ("{0} == {1}", "eq.Tensor"),
    "ne": ("{0} != {1}", "ne.Tensor"),
    "lt": ("{0} < {1}", "lt.Tensor"),
    "le": ("{0} <= {1}", "le.Tensor"),
    "gt": ("{0} > {1}", "gt.Tensor"),
    "ge": ("{0} >= {1}", "ge.Tensor"),
    **{
        f"{prefix}{name}": (f"{name}({{all}})", "sqrt.default" if name == "sqrt" else "")
        for name in FUNCTIONS
        for prefix in ("", "sym_", "_sym_")
    },
    "neg": ("-{0}", "neg.default"),
    "pos": ("{0}", "alias.default"),
    "sym_float": ("float({0})", "_to_copy.default"),
    "sym_int": ("trunc({0})", ""),
    "sym_not": ("not {0}", "logical_not.default"),
    "sym_ite": ("{1} if {0} else {2}", ""),
}


def _is_float(x: Any) -> bool:
    return isinstance(x.at_largest if isinstance(x, Formula) else x, float)


def _on_tensors(b: Builder, name: str, operands: list[Any]) -> Any:
    _, op = _FUNCTIONS[name]
    if not op:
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
    wholes = [*map(whole, operands)] if any(isinstance(x, Symbol) for x in operands) else operands
    if op in INTEGER_OPS and all(isinstance(operand, int | Symbol) for operand in wholes):
        return b.integer(op, *wholes)
    (template, _), texts = _FUNCTIONS[name], list(map(spelled, operands))
    text = template.format(*texts, all=", ".join(texts))
    # Otherwise its type could differ from run to run.
    picks_float = op in ("sym_max", "sym_min", "sym_ite") and any(map(_is_float, operands))
    return b.formula(f"float({text})" if picks_float else text)


for _name in _FUNCTIONS:
    exact(_name, takes_formulas=True, name=_name)(_apply)


@exact("sym_sum", takes_formulas=True)
def total(b: Builder, terms: list[Any]) -> Any:
    return functools.reduce(functools.partial(_apply, b, name="add"), terms)


@exact("aten._assert_scalar.default", takes_formulas=True)
def assertion(b: Builder, condition: Any, message: str) -> None:
    """An assertion on sizes becomes a guard. One on data is dropped, as no result needs it."""
    if not isinstance(condition, Tensor):
        b.guard(spelled(condition), f"a torch._check of the program fails: {message}")
