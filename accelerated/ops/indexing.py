"""Gathers and scatters, whose indices the shaders check."""

from texeltwin.accelerated.kernels.dispatch import Access, lanes, space, unit
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import copy, each_texel
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.reference.dtypes import FLOATS, Shape
from texeltwin.reference.layout import ceil_div
from texeltwin.reference.op import with_size

_OUT_OF_RANGE = "an index is out of range"


def _gather(
    ctx: Context, x: Tensor, dim: int, strides: Shape, indices: Tensor, wrap: bool
) -> Tensor:
    """`strides` walk x by the result's indices, and `indices` has the result's sizes."""
    y, dim_stride = ctx.result(), x.strides[dim]
    varying = [d for d, stride in enumerate(indices.strides, -len(y.sizes)) if stride]
    source = x.strided(y.sizes, strides)
    inputs = {
        "x": Access(source) if y.lane_dim in varying else lanes(source, y.lane_dim, dim_stride),
        "indices": Access(indices),
    }
    params = {"size": x.sizes[dim], "dim_stride": dim_stride, "wrap": wrap}
    return each_texel(ctx, "gather", y, inputs, params, per_lane=varying, failure=_OUT_OF_RANGE)


@lowers("index_select")
def index_select(ctx: Context, *, dim: int, wrap: bool) -> Tensor:
    x, indices = ctx.operands()
    spread = indices.strided(ctx.meta.shape, with_size((0,) * len(x.sizes), dim, *indices.strides))
    return _gather(ctx, x, dim, with_size(x.strides, dim, *[0] * len(indices.sizes)), spread, wrap)


@lowers("gather")
def gather(ctx: Context, *, dim: int) -> Tensor:
    x, indices = ctx.operands()
    return _gather(ctx, x, dim, with_size(x.strides, dim, 0), indices, wrap=False)


def _scatter(ctx: Context, target: Tensor, dim: int, add: bool) -> None:
    _, indices, source = ctx.operands()
    elements = space(indices.sizes, range(len(indices.sizes)))
    ctx.dispatch(
        "scatter",
        ceil_div(elements.total, ctx.workgroup),
        Access(target),
        {"indices": Access(indices)} | ({"source": Access(source)} if add else {}),
        {"space": elements, "axis": unit(dim - len(target.sizes)), "size": target.sizes[dim]},
        failure=_OUT_OF_RANGE,
        ADD=int(add),
    )


@lowers("scatter")
def scatter(ctx: Context, *, dim: int) -> Tensor:
    """The last of a repeated index wins, by an atomic maximum, so that every run agrees."""
    x, _, source = ctx.operands()
    winners = copy(ctx, Tensor.literal(0, "int32"), ctx.scratch("winners", x.sizes, "int32"))
    if x.numel:
        _scatter(ctx, winners, dim, add=False)
    inputs = {"x": x, "source": source, "winners": winners}
    rank = len(x.sizes)
    params = {"axis": unit(dim - rank)}
    return each_texel(
        ctx, "scatter_pick", ctx.result(x.dim_order), inputs, params, per_lane=range(-rank, 0)
    )


# Atomic float sums come in any order.
@lowers("scatter_add", repeatable=False)
def scatter_add(ctx: Context, *, dim: int) -> Tensor:
    x = ctx.operand(0)
    wide = "float32" if x.dtype in FLOATS else "int64" if x.dtype == "int64" else "int32"
    sums = copy(ctx, x, ctx.scratch("sums", x.sizes, wide))
    if x.numel:
        _scatter(ctx, sums, dim, add=True)
    return copy(ctx, sums, ctx.result(x.dim_order))
