"""Ops that move elements. Most are views, which cost nothing on the device."""

import bisect
import itertools
from typing import Any

from texeltwin.accelerated.kernels.dispatch import index, unit
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import copy, each_texel
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.accelerated.ops.elementwise import result_like
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.op import with_size
from texeltwin.reference.ops.movement import sliced


@lowers("reshape")
def reshape(ctx: Context, *, shape: Shape) -> Tensor:
    x, sizes = ctx.operand(0), ctx.meta.shape
    if view := x.reshape(sizes):
        return view
    y = ctx.result()
    if target := y.reshape(x.sizes) if not y.is_texture else None:
        copy(ctx, x, target)
        return y
    flat = copy(ctx, x, ctx.scratch("contiguous", x.sizes, x.dtype)).reshape(sizes)
    assert flat
    return copy(ctx, flat, y)


@lowers("permute")
def permute(ctx: Context, *, dims: Shape) -> Tensor:
    return ctx.operand(0).permute(dims)


@lowers("unsqueeze")
def unsqueeze(ctx: Context, *, dim: int) -> Tensor:
    return ctx.operand(0).unsqueeze(dim)


@lowers("select")
def select(ctx: Context, *, dim: int, index: int) -> Tensor:
    x = ctx.operand(0)
    return x.strided(
        ctx.meta.shape, with_size(x.strides, dim), index % x.sizes[dim] * x.strides[dim]
    )


@lowers("expand")
def expand(ctx: Context, *, shape: Shape) -> Tensor:
    return ctx.operand(0).expand(ctx.meta.shape)


@lowers("slice")
def slice_(ctx: Context, /, *, dim: int, **ends: Any) -> Tensor:
    x = ctx.operand(0)
    return x.slice(dim, sliced(x.sizes[dim], **ends))


@lowers("flip")
def flip(ctx: Context, *, dims: Shape) -> Tensor:
    x = ctx.operand(0)
    for dim in dims:
        x = x.slice(dim, range(x.sizes[dim])[::-1])
    return x


@lowers("unfold")
def unfold(ctx: Context, /, *, dim: int, **window: int) -> Tensor:
    x, sizes = ctx.operand(0), ctx.meta.shape
    stride = x.strides[dim]
    return x.strided(
        sizes, (*with_size(x.strides, dim, stride * min(window["step"], x.sizes[dim])), stride)
    )


def _paste(
    ctx: Context, x: Tensor, background: Tensor, y: Tensor, corner: Shape, intervals: Shape
) -> Tensor:
    moved = zip(x.sizes, y.sizes, corner)
    per_lane = [
        dim
        for dim, (size, whole, start) in enumerate(moved, -len(corner))
        if start or size != whole
    ]
    params = {"corner": index(corner), "intervals": index(intervals, 1), "sizes": index(x.sizes, 1)}
    inputs = {"x": x, "background": background.expand(y.sizes)}
    return each_texel(ctx, "paste", y, inputs, params, per_lane=per_lane)


@lowers("constant_pad_nd")
def constant_pad_nd(ctx: Context, *, before: Shape, after: Shape) -> Tensor:
    x, fill = ctx.operands()
    return _paste(ctx, x, fill, ctx.result(x.dim_order), before, (1,) * len(before))


@lowers("slice_scatter")
def slice_scatter(ctx: Context, /, *, dim: int, **ends: Any) -> Tensor:
    base, source = ctx.operands()
    places, rank = sliced(base.sizes[dim], **ends), len(base.sizes)
    corner = with_size((0,) * rank, dim, places.start)
    intervals = with_size((1,) * rank, dim, places.step if len(places) > 1 else 1)
    return _paste(ctx, source, base, result_like(ctx, [base]), corner, intervals)


@lowers("cat")
def cat(ctx: Context, *, dim: int) -> Tensor:
    """A dispatch takes four pieces, as many as a texel can span, and so writes whole texels."""
    pieces = [x for x in ctx.operands() if x.numel]
    y = ctx.result(max(pieces, key=lambda x: x.numel).dim_order if pieces else ())
    back = dim - len(y.sizes)
    starts = [0, *itertools.accumulate(x.sizes[dim] for x in pieces)]
    per_lane = [back] if any(start % 4 for start in starts[:-1]) else []
    low = 0
    while low < starts[-1]:
        first = bisect.bisect(starts, low) - 1
        numbers = [min(first + i, len(pieces) - 1) for i in range(4)]
        high = starts[numbers[-1] + 1]
        if high < starts[-1] and y.lane_dim == back:
            high -= high % 4
        part = y.slice(dim, range(low, high))
        inputs = {
            name: pieces[i].strided(
                part.sizes, pieces[i].strides, (low - starts[i]) * pieces[i].strides[dim]
            )
            for name, i in zip(("first", "second", "third", "fourth"), numbers)
        }
        ends = tuple(starts[i + 1] - low for i in numbers)
        each_texel(ctx, "cat", part, inputs, {"axis": unit(back), "ends": ends}, per_lane=per_lane)
        low = high
    return y
