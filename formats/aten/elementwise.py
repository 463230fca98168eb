"""Elementwise ops and casts."""

import math

import numpy as np

from texeltwin.formats.aten.promotion import (
    apply,
    as_tensor,
    builder_of,
    checked,
    floating,
    result_type,
    wide,
)
from texeltwin.formats.aten.registry import exact, rule
from texeltwin.formats.builder import Operand, Tensor, scalar
from texeltwin.reference.dtypes import FLOATS, Scalar
from texeltwin.reference.errors import UnsupportedError, require

IN_TRAINING = "it is in training mode, so call .eval() on the module first"
_TO_FLOAT = (
    "acos acosh asin asinh atan atanh cos cosh erf exp exp2 expm1 log log10 log1p log2 reciprocal "
    "rsqrt sigmoid sin sinh sqrt tan tanh"
)


def _to_float(x: Tensor, *, op: str) -> Tensor:
    return x.to(floating(x.dtype)).op(op)


def _same(x: Tensor, *, op: str) -> Tensor:
    return x.op(op)


def _rounding(x: Tensor, *, op: str) -> Tensor:
    return x.op(op) if x.dtype in FLOATS else x


def _float_test(x: Tensor, *, op: str) -> Tensor:
    return x.op(op) if x.dtype in FLOATS else x.op("ne", x)


@rule("max.other", op="maximum")
@rule("min.other", op="minimum")
@rule("__and__.Tensor", "__and__.Scalar", op="bitwise_and")
@rule("__or__.Tensor", "__or__.Scalar", op="bitwise_or")
@rule("__xor__.Tensor", "__xor__.Scalar", op="bitwise_xor")
def _promoted(a: Operand, b: Operand, *, op: str) -> Tensor:
    return apply(op, a, b)


def _logical(a: Tensor, b: Tensor, *, op: str) -> Tensor:
    return apply(op.replace("logical", "bitwise"), a.to("bool"), b.to("bool"))


for _function, _ops, _overloads in (
    (_to_float, _TO_FLOAT, "default"),
    (_same, "abs hardsigmoid hardswish neg relu silu", "default"),
    (_rounding, "ceil floor round trunc", "default"),
    (_float_test, "isinf isnan", "default"),
    (_promoted, "eq fmod ge gt le lt mul ne", "Tensor Scalar"),
    (_promoted, "bitwise_and bitwise_or bitwise_xor remainder", "Tensor Scalar Scalar_Tensor"),
    (_promoted, "floor_divide", "default Scalar"),
    (_promoted, "maximum minimum", "default"),
    (_promoted, "pow", "Tensor_Tensor Scalar"),
    (_logical, "logical_and logical_or logical_xor", "default"),
):
    for _op in _ops.split():
        rule(*(f"{_op}.{overload}" for overload in _overloads.split()), op=_op)(_function)


@rule("sign", "sgn")
def sign(x: Tensor) -> Tensor:
    return x if x.dtype == "bool" else x.op("sign")


@rule("logical_not")
def logical_not(x: Tensor) -> Tensor:
    return apply("eq", x, False)


@rule("bitwise_not")
def bitwise_not(x: Tensor) -> Tensor:
    return logical_not(x) if x.dtype == "bool" else x.op("bitwise_not")


@rule("add.Tensor", "add.Scalar", op="add")
@rule("sub.Tensor", "sub.Scalar", op="sub")
def _scaled(op: str, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    dtype = result_type(a, b)
    if isinstance(a, Tensor) and b == 0 and dtype not in FLOATS:
        return a.to(dtype)
    if alpha == 1:
        return apply(op, a, b)
    if isinstance(b, int | float) and isinstance(alpha, int | float) and dtype in FLOATS:
        return apply(op, a, b * alpha, dtype=dtype)
    owner = builder_of([a, b])
    term = apply(
        "mul", b if isinstance(b, Tensor) else scalar(owner, b, dtype), alpha, dtype=wide(dtype)
    )
    return apply(op, a, term, dtype=wide(dtype)).to(dtype)


@rule("rsub.Tensor", "rsub.Scalar")
def rsub(a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return _scaled("sub", b, a, alpha)


@rule("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def div(a: Operand, b: Operand, mode: str | None = None) -> Tensor:
    if not mode:
        return apply("div", a, b, dtype=floating(result_type(a, b)))
    require(mode in ("floor", "trunc"), f"unknown rounding mode {mode!r}")
    return apply("floor_divide" if mode == "floor" else "div_trunc", a, b)


@rule("fmax", op="maximum")
@rule("fmin", op="minimum")
def _ignoring_nan(a: Tensor, b: Tensor, *, op: str) -> Tensor:
    return where(a.op("ne", a), b, where(b.op("ne", b), a, apply(op, a, b)))


@rule("atan2")
def atan2(a: Tensor, b: Tensor) -> Tensor:
    return apply("atan2", a, b, dtype=floating(result_type(a, b)))


@rule("pow.Tensor_Scalar")
@rule("square", exponent=2)
def power_by_number(x: Tensor, exponent: Operand) -> Tensor:
    """Common exponents avoid pow, as in PyTorch. That is faster and more exact on a device."""
    dtype = result_type(x, exponent)
    x = x.to(dtype)
    if exponent == 1:
        return x
    if exponent == 2:
        return x.op("mul", x)
    if exponent == 3:
        x = x.to(wide(dtype))
        return x.op("mul", x).op("mul", x).to(dtype)
    if dtype == "float32" and exponent in (0.5, -0.5):
        return x.op("sqrt" if exponent == 0.5 else "rsqrt")
    return apply("pow", x, checked(exponent, dtype))


@rule("clamp", "clamp.Tensor", "clamp_min", "clamp_min.Tensor")
@rule("clamp_max", "clamp_max.Tensor", low=None)
@rule("relu6", low=0, high=6)
def clamp(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    dtype = result_type(x, *(end for end in (low, high) if end is not None))
    low, high = (end if end is None else checked(end, dtype) for end in (low, high))
    x = x.to(dtype)
    if high in (None, math.inf):
        if low is None:
            return x
        return x.op("relu") if low == 0 and dtype != "bool" else apply("maximum", x, low)
    assert high is not None
    if low is None:
        return apply("minimum", x, high)
    if dtype == "bool":
        return apply("minimum", apply("maximum", x, low), high)
    return apply("clamp", x, low, high, dtype=dtype)


@rule("hardtanh")
def hardtanh(x: Tensor, low: Scalar = -1, high: Scalar = 1) -> Tensor:
    if x.dtype in FLOATS:
        return clamp(x, low, high)
    limits = np.iinfo(x.dtype)
    return clamp(x, int(max(low, limits.min)), int(min(high, limits.max)))


@rule("leaky_relu")
def leaky_relu(x: Tensor, slope: Scalar = 0.01) -> Tensor:
    return apply("leaky_relu", x, slope, dtype=x.dtype)


@rule("gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"unknown approximation {approximate!r}")
    return x.op("gelu" if approximate == "none" else "gelu_tanh")


@rule("hardshrink")
def hardshrink(x: Tensor, threshold: Scalar = 0.5) -> Tensor:
    return where(apply("le", x.op("abs"), threshold), 0, x)


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    dtype = result_type(a, b)
    a, b = checked(a, dtype), checked(b, dtype)
    if not isinstance(b, Tensor):
        a = as_tensor(condition.builder, a, dtype)
    return condition.to("bool").op("where", a, b)


@rule("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return mask.op("where", checked(value, x.dtype), x)


@rule("_to_copy", "to.dtype", "to.dtype_layout")
@exact("dim_order_ops._to_dim_order_copy.default", "prims.convert_element_type.default")
def cast(x: Tensor, dtype: str | None = None) -> Tensor:
    return x.to(dtype)


@rule("to.device")
def to_device(x: Tensor, _: None, dtype: str | None) -> Tensor:
    return x.to(dtype)


@rule("type_as", "to.other")
def type_as(x: Tensor, other: Tensor) -> Tensor:
    return x.to(other.dtype)


def refuse_training(training: bool) -> None:
    if training:
        raise UnsupportedError(IN_TRAINING)


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Tensor, p: float, training: bool = True) -> Tensor:
    refuse_training(training and p > 0)
    return x


@rule("native_dropout")
def native_dropout(x: Tensor, p: float, training: bool = True) -> list[Tensor]:
    return [dropout(x, p, training), x.builder.op("full", True, shape=x.sizes, dtype="bool")]
