"""Reductions and running sums."""

import math
from collections.abc import Sequence
from typing import Any

from texeltwin.accelerated.kernels.dispatch import Choice, index, unit
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.accelerated.lowering.rows import over_rows
from texeltwin.reference.dtypes import FLOATS, Shape
from texeltwin.reference.layout import MAX_RANK, ceil_div

_COMBINERS = ("add", "maximum", "minimum")
# A row longer than this is first reduced in chunks, each by a workgroup of its own.
_CHUNK = 32768


def _pass(
    ctx: Context,
    op: str,
    x: Tensor,
    y: Tensor,
    dims: Sequence[int],
    centre: Tensor | None = None,
    dim: int | None = None,
    **settings: Any,
) -> Tensor:
    length = math.prod(x.sizes[d] for d in dims)
    params: dict[str, Any] = {
        "op": Choice(op, _COMBINERS),
        "measure": False,
        "axis": unit(dims[0] - len(x.sizes)) if dims else index(()),
        "row_size": float(length),
        "divisor": 1.0,
        "chunk_axis": index(()),
        "chunk_texels": length,
    } | settings
    inputs = {"x": x, "centre": centre or Tensor.literal(None, partial_dtype(x))}
    passes = 2 if params["measure"] and op == "add" and not centre else 1
    texels = params["chunk_texels"]
    return over_rows(
        ctx, "reduce", y, inputs, dims, params, passes=passes, max_texels=texels, dim=dim
    )


def partial_dtype(x: Tensor) -> str:
    """The dtype of partial results."""
    return "float32" if x.dtype in FLOATS else x.dtype


def reduce(
    ctx: Context,
    op: str,
    x: Tensor,
    y: Tensor,
    dims: Shape,
    divisor: float = 1.0,
    measure: bool = False,
) -> Tensor:
    """Reduce x along `dims` into y, which keeps its rank. reduce.comp explains `measure`."""
    length, rank = math.prod(x.sizes[dim] for dim in dims), len(x.sizes)
    limit = ctx.choose("chunk", (_CHUNK, _CHUNK, 8), lambda: _CHUNK)
    if length <= limit or rank == MAX_RANK or not y.numel:
        return _pass(ctx, op, x, y, dims, divisor=divisor, measure=measure)
    centre, finds = None, measure and op != "add"
    if measure:
        centre = ctx.scratch("centre", y.sizes, partial_dtype(x), order=x.dim_order)
        reduce(ctx, op, x, centre, dims, 1.0 if finds else float(length))
    dim = x.lane_dim if -x.lane_dim <= rank else -1
    # Lanes along a reduced dim make texels of up to four elements.
    texels = (
        length if rank + dim not in dims else length // x.sizes[dim] * ceil_div(x.sizes[dim], 4)
    )
    chunk_texels = max(limit // 8, math.isqrt(texels))
    count = ceil_div(texels, chunk_texels)
    partials = ctx.scratch(
        f"partials {len(ctx.dispatches)}", (count, *y.sizes), "int32" if finds else partial_dtype(x)
    )
    chunks = {"chunk_axis": unit(-1 - rank), "chunk_texels": chunk_texels, "measure": measure}
    repeated = x.expand((count, *x.sizes))
    _pass(ctx, op, repeated, partials, [d + 1 for d in dims], centre, dim, **chunks)
    _pass(ctx, "minimum" if finds else op, partials, y.unsqueeze(0), [0], divisor=divisor)
    return y


@lowers("sum", "mean", "var", "amax", "amin")
def combine(ctx: Context, *, dims: Shape, keepdim: bool, correction: float = 0) -> Tensor:
    x, name = ctx.operand(0), ctx.node.op
    kept = [dim for dim in range(len(x.sizes)) if keepdim or dim not in dims]
    y = target = ctx.result(tuple(kept.index(dim) for dim in x.dim_order if dim in kept))
    for dim in () if keepdim else sorted(dims):
        target = target.unsqueeze(dim)
    op = "maximum" if name.endswith("max") else "minimum" if name.endswith("min") else "add"
    count = (
        max(math.prod(x.sizes[dim] for dim in dims) - correction, 0)
        if name in ("mean", "var")
        else 1
    )
    reduce(ctx, op, x, target, dims, float(count), measure=name in ("var", "argmax", "argmin"))
    return y


@lowers("argmax", "argmin")
def arg_extreme(ctx: Context, *, dim: int, keepdim: bool) -> Tensor:
    return combine(ctx, dims=(dim,), keepdim=keepdim)


@lowers("cumsum")
def cumsum(ctx: Context, *, dim: int) -> Tensor:
    x = ctx.operand(0)
    y = ctx.result(x.dim_order)
    return over_rows(ctx, "cumsum", y, {"x": x}, [dim], {}, passes=2, holds=False)
