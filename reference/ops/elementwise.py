"""Elementwise ops, with broadcasting. Any operand but one may be a plain number.

Each function's error bound is what Vulkan allows for its usual formula (docs/bounds.md).
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import DTYPES, FLOATS, INTEGERS, NUMBERS, Array, Scalar
from texeltwin.reference.errors import DataError, require
from texeltwin.reference.estimate import TINY, ULP, Estimate, finite_size, unjudged_where
from texeltwin.reference.op import EpilogueStage, Meta, broadcast, common_dtype, declare, distance

Rule = Callable[..., Array]
# The number of operands of each op that `elementwise` has declared.
ARITIES: dict[str, int] = {}
BITS = (*INTEGERS, "bool")
# Vulkan's absolute errors for log near 1, and for sin and cos.
LOG_ERROR = 2.0**-21
TRIG_ERROR = 2.0**-11
ATAN_ULPS = 4096
# Up to here a quotient computed in fp32 still rounds to the right whole number.
EXACT_QUOTIENT = 2.0**20
ACTIVATIONS = (
    *("relu", "clamp", "leaky_relu", "sigmoid", "silu"),
    *("hardswish", "hardsigmoid", "gelu", "gelu_tanh"),
)
_SATURATING = ("add", "clamp", "maximum", "minimum", "sub")
_SCALING = ("mul", "div", "div_trunc", "floor_divide", "leaky_relu")
_FUSES_AS = {"add": EpilogueStage.RESIDUAL, **dict.fromkeys(ACTIVATIONS, EpilogueStage.ACTIVATION)}


def _broadcast(*operands: Meta | Scalar) -> tuple[int, ...]:
    return broadcast(*(x.shape for x in operands if isinstance(x, Meta)))


def _propagated(function: Rule, result: Array, *operands: Estimate) -> Array:
    """How far the operands' errors can move a function that is monotonic in each of them."""
    ends = [
        (x.value - x.error, x.value + x.error) if x.error.any() else (x.value,) for x in operands
    ]
    if all(len(end) == 1 for end in ends):
        return np.zeros(result.shape)
    moves = (distance(function(*corner), result) for corner in itertools.product(*ends))
    unknown = functools.reduce(np.logical_or, (x.error == np.inf for x in operands))
    return unjudged_where(unknown, functools.reduce(np.maximum, moves))


def elementwise(
    name: str,
    value: Rule,
    dtypes: tuple[str, ...] = FLOATS,
    *,
    arity: int = 1,
    ulps: float | Rule = 0,
    absolute: float | Rule = 0,
    slope: float | None = None,
    breaks: Rule | None = None,
    dtype: str | None = None,
    jumps: bool = False,
) -> None:
    """Declare an op whose own error is `ulps` of the result plus `absolute`.

    It must be monotonic in each operand, or else no steeper than `slope`. `breaks` gives the
    elements at which that fails, such as those near a pole, and they are left unjudged.
    """

    def shape(*operands: Meta | Scalar) -> Meta:
        require(len(operands) == arity, f"takes {arity} operands")
        shared = common_dtype(*operands)
        return Meta(_broadcast(*operands), dtype or shared)

    def bound(result: Array, *operands: Estimate) -> Array:
        if operands[0].value.dtype.kind != "f":
            uncertain = functools.reduce(np.logical_or, (x.error > 0 for x in operands))
            return unjudged_where(uncertain, np.zeros(result.shape))
        error = slope * operands[0].error if slope else _propagated(value, result, *operands)
        if ulps or absolute:
            values = [x.value for x in operands]
            relative = ULP * (ulps(*values) if callable(ulps) else ulps)
            own = relative * (finite_size(result) + error)
            own = own + (absolute(*values) if callable(absolute) else absolute)
            error = error + np.where(np.isfinite(result), own, 0.0)
        return error if breaks is None else unjudged_where(breaks(*operands), error)

    facts = {"saturates": name in _SATURATING, "scales": name in _SCALING, "jumps": jumps}
    facts["multiplies"] = name == "mul"
    declare(name, dtypes, shape, value, bound, fuses_as=_FUSES_AS.get(name), **facts)
    ARITIES[name] = arity


@functools.cache
def _erfc_fit() -> Callable[[Array], Any]:
    """exp(x^2) erfc(x) in terms of t = 2 / (2 + x), good to 1e-13. NumPy has no erf."""
    scaled = np.vectorize(lambda t: math.exp((2 / t - 2) ** 2) * math.erfc(2 / t - 2))
    return np.polynomial.Chebyshev.interpolate(scaled, 20, domain=[2 / 22, 1])


def erfc(x: Array) -> Array:
    size = np.abs(x)
    tail = np.exp(-size * size) * _erfc_fit()(2 / (2 + np.minimum(size, 20)))
    return np.asarray(np.where(x < 0, 2 - tail, tail))


def erf(x: Array) -> Array:
    return np.where(np.abs(x) < 1e-4, x * (2 / math.sqrt(math.pi)), 1 - erfc(x))


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def gelu_tanh(x: Array) -> Array:
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def hardsigmoid(x: Array) -> Array:
    return np.asarray(np.clip(x + 3, 0, 6) / 6)


def _exp_ulps(x: Array) -> Array:
    # Beyond 200 the result has overflowed or underflowed in fp32.
    return np.asarray(3 + 2 * np.minimum(np.abs(x), 200))


def _gate_error(x: Array) -> Array:
    """The error of GELU: x times a gate that is good to 2^-20, and is exactly 0 or 1 by |x| = 8."""
    return 2.0**-20 * np.minimum(np.abs(x), 8)


def _trig_error(x: Array) -> Array:
    """Vulkan bounds only [-pi, pi]. Reducing to that range in fp32 costs a ULP or two of x."""
    return TRIG_ERROR + np.minimum(2 * ULP * np.abs(x), 2)


def _tan_error(x: Array) -> Array:
    slack, cosine = _trig_error(x), np.abs(np.cos(x))
    return unjudged_where(cosine <= slack, slack * (1 + np.abs(np.tan(x))) / (cosine - slack))


def _tan_breaks(x: Estimate) -> Array:
    return (x.error > 0) & (np.abs(np.cos(x.value)) <= x.error)


def _spans_unit_domain(x: Estimate) -> Array:
    """Where x's interval holds all of [-1, 1]. Both its ends give NaN, but its middle need not."""
    return np.asarray(x.error >= np.abs(x.value) + 1)


def _near_one(scale: float) -> Rule:
    return lambda x: np.where((x >= 0.5) & (x <= 2), LOG_ERROR * scale, 0.0)


elementwise("abs", np.abs, NUMBERS)
elementwise("neg", np.negative, NUMBERS)
elementwise("sign", lambda x: (x > 0).astype(x.dtype) - (x < 0), NUMBERS, jumps=True)
elementwise("floor", np.floor, jumps=True)
elementwise("ceil", np.ceil, jumps=True)
elementwise("round", np.rint, jumps=True)
elementwise("trunc", np.trunc, jumps=True)
elementwise("isnan", np.isnan, dtype="bool")
elementwise("isinf", np.isinf, dtype="bool")
elementwise("bitwise_not", np.invert, INTEGERS)
elementwise("exp", np.exp, ulps=_exp_ulps)
elementwise("exp2", np.exp2, ulps=_exp_ulps)
elementwise("expm1", np.expm1, ulps=lambda x: _exp_ulps(np.maximum(x, 0)), absolute=5 * ULP)
elementwise("log", np.log, ulps=3, absolute=_near_one(1))
elementwise("log2", np.log2, ulps=3, absolute=_near_one(1))
elementwise("log10", np.log10, ulps=5, absolute=_near_one(0.5))
elementwise("log1p", np.log1p, ulps=5, absolute=LOG_ERROR + ULP)
elementwise("sqrt", np.sqrt, ulps=5)
elementwise("rsqrt", lambda x: 1 / np.sqrt(x), ulps=2, breaks=Estimate.may_be_zero)
elementwise("reciprocal", lambda x: 1 / x, ulps=2.5, breaks=Estimate.may_be_zero)
elementwise("sin", np.sin, absolute=_trig_error, slope=1)
elementwise("cos", np.cos, absolute=_trig_error, slope=1)
elementwise("tan", np.tan, ulps=2.5, absolute=_tan_error, breaks=_tan_breaks)
elementwise("asin", np.arcsin, ulps=ATAN_ULPS, breaks=_spans_unit_domain)
elementwise("acos", np.arccos, ulps=ATAN_ULPS, breaks=_spans_unit_domain)
elementwise("atan", np.arctan, ulps=ATAN_ULPS)
elementwise("sinh", np.sinh, ulps=lambda x: _exp_ulps(x) + 5, absolute=5 * ULP)
elementwise("cosh", np.cosh, ulps=lambda x: _exp_ulps(x) + 5)
elementwise("tanh", np.tanh, ulps=8, absolute=5 * ULP)
elementwise("asinh", np.arcsinh, ulps=5, absolute=LOG_ERROR + 8 * ULP)
elementwise("acosh", np.arccosh, ulps=5, absolute=LOG_ERROR + 8 * ULP)
elementwise("atanh", np.arctanh, ulps=5, absolute=LOG_ERROR + 4 * ULP, breaks=_spans_unit_domain)
elementwise("erf", erf, absolute=2.0**-20)

elementwise("relu", lambda x: np.maximum(x, 0), NUMBERS)
elementwise("sigmoid", sigmoid, ulps=lambda x: _exp_ulps(np.minimum(x, 0)) + 4)
elementwise("hardsigmoid", hardsigmoid, ulps=4, absolute=ULP)
elementwise("hardswish", lambda x: x * hardsigmoid(x), ulps=5, absolute=3 * ULP, slope=1.5)
elementwise("gelu", lambda x: x * erfc(-x / 2**0.5) / 2, ulps=4, absolute=_gate_error, slope=1.13)
elementwise("gelu_tanh", gelu_tanh, ulps=4, absolute=_gate_error, slope=1.13)
elementwise(
    "silu",
    lambda x: x * sigmoid(x),
    ulps=lambda x: _exp_ulps(np.minimum(x, 0)) + 5,
    absolute=128 * TINY,  # The gate underflows before the product does.
    slope=1.1,
)
elementwise(
    "leaky_relu",
    lambda x, slope: np.where(x > 0, x, x * slope),
    arity=2,
    breaks=lambda x, slope: (x.error > 0) & x.may_be_zero() & (slope.value < 0),
)
elementwise("clamp", lambda x, low, high: np.minimum(np.maximum(x, low), high), NUMBERS, arity=3)


def _divisor(a: Array, b: Array) -> Array:
    if b.dtype.kind != "f" and a.size and not b.all():
        raise DataError("integer division by zero")
    return b


def div_trunc(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        exact: Array = (a - np.fmod(a, _divisor(a, b))) // b
        return exact
    quotient = a / b
    # PyTorch rounds the quotient before it truncates, so 1 / 0.1f is 10.
    return np.asarray(
        np.trunc(np.where(np.abs(quotient) < 2**24, quotient.astype(np.float32), quotient))
    )


def _quotient_error(a: Array, b: Array) -> Array:
    size = finite_size(a / b)
    return np.where(size < EXACT_QUOTIENT, 0.0, 1 + 5 * ULP * size)


def _div_trunc_error(a: Array, b: Array) -> Array:
    """A quotient just short of a whole number may round up to it, in fp32 or in fp16."""
    size = finite_size(a / b)
    halves = all(np.array_equal(x, x.astype(np.float16), equal_nan=True) for x in (a, b))
    reach = size * (2.0**-10 if halves else 4 * ULP)
    return np.asarray(_quotient_error(a, b) + np.floor(size + reach) - np.floor(size))


def _pole(_: Estimate, b: Estimate) -> Array:
    return b.may_be_zero()


def _sawtooth_breaks(a: Estimate, b: Estimate) -> Array:
    """Where the errors can change the whole part of the quotient."""
    if not (a.error.any() or b.error.any()):
        return np.zeros((), bool)
    steps = _propagated(np.floor_divide, np.floor_divide(a.value, b.value), a, b) > 0
    return ((a.error > 0) | (b.error > 0)) & (steps | a.may_be_zero() | b.may_be_zero())


def power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        # NumPy takes a square root for a lone exponent of 0.5, which differs at -inf.
        return np.where(a == -np.inf, np.where(b % 2 == 1, -1, 1) * np.inf**b, a**b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, a ** np.where(b < 0, b & 1, b))


def _power_ulps(a: Array, b: Array) -> Array:
    """The error of exp2(b * log2(a)). An error in the exponent is a relative one in the result."""
    exponent = np.minimum(finite_size(b * np.log2(np.abs(a))), 300)
    near_one = (np.abs(a) >= 0.5) & (np.abs(a) <= 2) & (np.abs(a) != 1) & (exponent < 300)
    return np.asarray(
        3 + np.expm1(5 * ULP * exponent + near_one * finite_size(b) * LOG_ERROR) / ULP
    )


def _power_breaks(a: Estimate, b: Estimate) -> Array:
    # Whether the exponent is an odd whole number decides the sign, for -0 and -inf too.
    whole_matters = np.signbit(a.value) & (b.error > 0)
    # Near 1, the error of log2 can bring back a result that is far outside fp32.
    logarithm, power = np.abs(np.log2(np.abs(a.value))), np.abs(b.value)
    least = (logarithm - 2 * a.error - LOG_ERROR) * (power - b.error)
    may_return = (logarithm <= 1) & (logarithm * power >= 300) & (least < 300) & (power < np.inf)
    # 1 to any power is 1, which the ends of an interval around 1 do not show.
    may_be_one: Array = (
        (a.error > 0) & (np.abs(np.abs(a.value) - 1) <= a.error) & ~np.isfinite(b.value)
    )
    # Likewise, anything to the power of 0 is 1.
    may_be_one = may_be_one | (np.isnan(a.value) & (b.error > 0) & b.may_be_zero())
    may_be_pole = a.may_be_zero() & ((b.value - b.error <= 0) | (b.error > 0))
    return np.asarray(whole_matters | may_return | may_be_one | may_be_pole)


def _may_tie(a: Estimate, b: Estimate) -> Array:
    reach = a.error + b.error
    return np.asarray((reach > 0) & (np.abs(a.value - b.value) <= reach))


binary = functools.partial(elementwise, arity=2)
binary("add", np.add, DTYPES)
binary("sub", np.subtract, NUMBERS)
binary("mul", np.multiply, DTYPES)
binary("div", np.divide, ulps=2.5, breaks=_pole)
binary("div_trunc", div_trunc, NUMBERS, absolute=_div_trunc_error, breaks=_pole, jumps=True)
binary(
    "floor_divide",
    lambda a, b: a // _divisor(a, b),
    NUMBERS,
    absolute=_quotient_error,
    breaks=_pole,
    jumps=True,
)
binary(
    "fmod", lambda a, b: np.fmod(a, _divisor(a, b)), NUMBERS, breaks=_sawtooth_breaks, jumps=True
)
binary("remainder", lambda a, b: a % _divisor(a, b), NUMBERS, breaks=_sawtooth_breaks, jumps=True)
binary("pow", power, NUMBERS, ulps=_power_ulps, breaks=_power_breaks)
binary(
    "atan2",
    np.arctan2,
    ulps=ATAN_ULPS,
    jumps=True,
    breaks=lambda y, x: (
        y.may_be_zero() & (x.value - x.error <= 0) | (y.value == 0) & x.may_be_zero()
    ),
)
binary("minimum", np.minimum, DTYPES)
binary("maximum", np.maximum, DTYPES)
binary("bitwise_and", np.bitwise_and, BITS)
binary("bitwise_or", np.bitwise_or, BITS)
binary("bitwise_xor", np.bitwise_xor, BITS)
binary("eq", np.equal, DTYPES, dtype="bool", breaks=_may_tie)
binary("ne", np.not_equal, DTYPES, dtype="bool", breaks=_may_tie)
binary("lt", np.less, DTYPES, dtype="bool")
binary("le", np.less_equal, DTYPES, dtype="bool")
binary("gt", np.greater, DTYPES, dtype="bool")
binary("ge", np.greater_equal, DTYPES, dtype="bool")


def _where_shape(condition: Meta, a: Meta | Scalar, b: Meta | Scalar) -> Meta:
    require(condition.dtype == "bool", f"the condition must be bool, not {condition.dtype}")
    return Meta(_broadcast(condition, a, b), common_dtype(a, b))


def _where_bound(_: Array, condition: Estimate, a: Estimate, b: Estimate) -> Array:
    return unjudged_where(condition.error > 0, np.where(condition.value, a.error, b.error))


_WHERE_FACTS = {"typed_by_result": True, "saturates": True, "fills": True}
declare("where", DTYPES, _where_shape, np.where, _where_bound, **_WHERE_FACTS)


def cast(x: Array, *, dtype: str) -> Array:
    if dtype == "bool":
        return np.not_equal(x, 0)
    return x.astype(np.float64 if dtype in FLOATS else np.int64)


def _cast_bound(result: Array, x: Estimate, *, dtype: str) -> Array:
    if dtype in FLOATS:
        return x.error
    if dtype == "bool":
        return unjudged_where((x.error > 0) & x.may_be_zero(), np.zeros(result.shape))
    if x.value.dtype.kind != "f":
        return x.error
    # C++ leaves the rest undefined. Within int32, PyTorch wraps to the narrower types.
    defined = np.abs(x.value) + x.error < (2.0**63 if dtype == "int64" else 2.0**31)
    return unjudged_where(~defined, _propagated(np.trunc, np.trunc(x.value), x))


declare("cast", DTYPES, lambda x, *, dtype: Meta(x.shape, dtype), cast, _cast_bound, converts=True)
