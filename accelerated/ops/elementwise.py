"""Each op here is the function of its name in float_math.glsl or integer_math.glsl."""

from collections.abc import Sequence

from texeltwin.accelerated.kernels.dispatch import Choice
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import copy, pointwise
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.reference.dtypes import FLOATS
from texeltwin.reference.ops import OPS

_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_DIVISIONS = ("div_trunc", "floor_divide", "fmod", "remainder")
# The ops of a group share one generic kernel for each dtype.
_GROUPS = (
    ("abs", "neg", "sign", "floor", "ceil", "round", "trunc", "bitwise_not", "relu", "reciprocal"),
    ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf"),
    ("sin", "cos", "tan", "asin", "acos", "atan"),
    ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    ("sigmoid", "silu", "hardsigmoid", "hardswish", "gelu", "gelu_tanh"),
    ("isnan", "isinf"),
    ("add", "sub", "mul", "div", "pow", "atan2", "minimum", "maximum", "leaky_relu", *_BITWISE),
    _DIVISIONS,
    ("eq", "ne", "lt", "le", "gt", "ge"),
    ("clamp",),
)
_CHOICES = {
    (op, dtype): Choice(op, tuple(x for x in group if dtype in OPS[x].dtypes))
    for group in _GROUPS
    for op in group
    for dtype in OPS[op].dtypes
}


def result_like(ctx: Context, operands: Sequence[Tensor]) -> Tensor:
    """The result, laid out like the first operand that has all its dims."""
    shape = ctx.meta.shape
    return ctx.result(next((x.dim_order for x in operands if x.sizes == shape), ()))


@lowers(*(op for group in _GROUPS for op in group))
def elementwise(ctx: Context) -> Tensor:
    operands, op = ctx.operands(), ctx.node.op
    dtype = operands[0].dtype
    return pointwise(
        ctx,
        "elementwise",
        result_like(ctx, operands),
        dict(zip(("x", "second", "third"), operands)),
        {"op": _CHOICES[op, dtype]},
        failure="integer division by zero" if op in _DIVISIONS and dtype not in FLOATS else "",
        ARITY=len(operands),
    )


@lowers("where")
def where(ctx: Context) -> Tensor:
    operands = ctx.operands()
    inputs = dict(zip(("condition", "chosen", "otherwise"), operands))
    return pointwise(ctx, "where", result_like(ctx, operands[::-1]), inputs)


@lowers("cast", reads_staging=True)
@lowers("clone")
def cast(ctx: Context, dtype: str = "") -> Tensor:
    x = ctx.operand(0)
    return copy(ctx, x, ctx.result(x.dim_order))
