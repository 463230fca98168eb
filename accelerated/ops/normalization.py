"""Softmax and the norms."""

import math

from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import each_texel
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.accelerated.lowering.rows import over_rows


def softmax(
    ctx: Context,
    x: Tensor,
    y: Tensor,
    dim: int,
    take_log: bool = False,
    hidden_is_zero: bool = False,
) -> Tensor:
    params = {"take_log": take_log, "hidden_is_zero": hidden_is_zero}
    return over_rows(ctx, "softmax", y, {"x": x}, [dim], params, passes=3)


@lowers("softmax", "log_softmax")
def either_softmax(ctx: Context, *, dim: int) -> Tensor:
    x = ctx.operand(0)
    return softmax(ctx, x, ctx.result(x.dim_order), dim, take_log=ctx.node.op == "log_softmax")


@lowers("layer_norm", "rms_norm")
def norm(ctx: Context, *, rank: int, eps: float) -> Tensor:
    x, weight, *bias = ctx.operands()
    inputs = {"x": x, "weight": weight, "bias": bias[0] if bias else Tensor.literal(None, x.dtype)}
    params = {
        "centred": ctx.node.op == "layer_norm",
        "row_size": math.prod(x.sizes[-rank:]),
        "eps": float(eps),
    }
    dims = range(len(x.sizes))[-rank:]
    return over_rows(ctx, "norm", ctx.result(x.dim_order), inputs, dims, params, passes=3)


@lowers("batch_norm")
def batch_norm(ctx: Context, *, eps: float) -> Tensor:
    x, *vectors = ctx.operands()
    inputs = {
        name: v.along_channels(x.sizes)
        for name, v in zip(("weight", "bias", "mean", "variance"), vectors)
    }
    return each_texel(
        ctx, "batch_norm", ctx.result(x.dim_order), {"x": x, **inputs}, {"eps": float(eps)}
    )
