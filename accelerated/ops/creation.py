"""Ops that make a tensor from numbers."""

from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import copy, each_texel
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.reference.dtypes import Shape


@lowers("full")
def full(ctx: Context, *, shape: Shape, dtype: str) -> Tensor:
    return copy(ctx, ctx.operand(0), ctx.result())


@lowers("arange")
def arange(ctx: Context, /, **attrs: float) -> Tensor:
    dtype = ctx.meta.dtype
    inputs = {
        "start": Tensor.literal(attrs["start"], dtype),
        "increment": Tensor.literal(attrs["step"], dtype),
    }
    return each_texel(ctx, "arange", ctx.result(), inputs, per_lane=[-1])
