"""Most of these are views, and cost nothing on the device."""

import bisect
import itertools
from typing import Any

from texeltwin.accelerated.kernels.dispatch import index, unit
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Step, lowers
from texeltwin.accelerated.ops.elementwise import result_like
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.op import with_size
from texeltwin.reference.ops.movement import sliced


@lowers("reshape")
def reshape(step: Step, *, shape: Shape) -> Tensor:
    x, sizes = step.operand(0), step.meta.shape
    if view := x.reshape(sizes):
        return view
    y = step.result()
    if target := y.reshape(x.sizes) if not y.is_texture else None:
        step.copy(x, target)
        return y
    flat = step.copy(x, step.scratch("contiguous", x.sizes, x.dtype)).reshape(sizes)
    assert flat
    return step.copy(flat, y)


@lowers("permute")
def permute(step: Step, *, dims: Shape) -> Tensor:
    return step.operand(0).permute(dims)


@lowers("unsqueeze")
def unsqueeze(step: Step, *, dim: int) -> Tensor:
    return step.operand(0).unsqueeze(dim)


@lowers("select")
def select(step: Step, *, dim: int, index: int) -> Tensor:
    x = step.operand(0)
    return x.strided(
        step.meta.shape, with_size(x.strides, dim), index % x.sizes[dim] * x.strides[dim]
    )


@lowers("expand")
def expand(step: Step, *, shape: Shape) -> Tensor:
    return step.operand(0).expand(step.meta.shape)


@lowers("slice")
def slice_(step: Step, /, *, dim: int, **ends: Any) -> Tensor:
    x = step.operand(0)
    return x.slice(dim, sliced(x.sizes[dim], **ends))


@lowers("flip")
def flip(step: Step, *, dims: Shape) -> Tensor:
    x = step.operand(0)
    for dim in dims:
        x = x.slice(dim, range(x.sizes[dim])[::-1])
    return x


@lowers("unfold")
def unfold(step: Step, /, *, dim: int, **window: int) -> Tensor:
    x, sizes = step.operand(0), step.meta.shape
    stride = x.strides[dim]
    return x.strided(
        sizes, (*with_size(x.strides, dim, stride * min(window["step"], x.sizes[dim])), stride)
    )


def _paste(
    step: Step, x: Tensor, background: Tensor, y: Tensor, corner: Shape, steps: Shape
) -> Tensor:
    moved = zip(x.sizes, y.sizes, corner)
    apart = [
        dim
        for dim, (size, whole, start) in enumerate(moved, -len(corner))
        if start or size != whole
    ]
    params = {"corner": index(corner), "steps": index(steps, 1), "sizes": index(x.sizes, 1)}
    return step.each(
        "paste", y, {"x": x, "background": background.expand(y.sizes)}, params, apart=apart
    )


@lowers("constant_pad_nd")
def constant_pad_nd(step: Step, *, before: Shape, after: Shape) -> Tensor:
    x, fill = step.operands()
    return _paste(step, x, fill, step.result(x.dim_order), before, (1,) * len(before))


@lowers("slice_scatter")
def slice_scatter(step: Step, /, *, dim: int, **ends: Any) -> Tensor:
    base, source = step.operands()
    places, rank = sliced(base.sizes[dim], **ends), len(base.sizes)
    corner = with_size((0,) * rank, dim, places.start)
    steps = with_size((1,) * rank, dim, places.step if len(places) > 1 else 1)
    return _paste(step, source, base, result_like(step, [base]), corner, steps)


@lowers("cat")
def cat(step: Step, *, dim: int) -> Tensor:
    """Four pieces to a dispatch. A texel holds no more than that, so each is written whole."""
    pieces = [x for x in step.operands() if x.numel]
    y = step.result(max(pieces, key=lambda x: x.numel).dim_order if pieces else ())
    back = dim - len(y.sizes)
    starts = [0, *itertools.accumulate(x.sizes[dim] for x in pieces)]
    apart = [back] if any(start % 4 for start in starts[:-1]) else []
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
        step.each("cat", part, inputs, {"axis": unit(back), "ends": ends}, apart=apart)
        low = high
    return y
