"""Pooling over width and height."""

from typing import Any, NamedTuple

from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import PLANE, each_texel
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.accelerated.ops.reduction import partial_dtype, reduce
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.layout import ceil_div

# A window of more taps than this is pooled along the width first, and then along the height.
_LONG_WINDOW = 256


class _Axis(NamedTuple):
    kernel: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    adaptive: int = 0


def _pool(
    ctx: Context,
    x: Tensor,
    height: _Axis,
    width: _Axis,
    include_pad: bool = False,
    divisor: int = 0,
) -> Tensor:
    op, y = ctx.node.op, ctx.result(x.dim_order)
    shared = {
        **dict(zip(_Axis._fields, zip(width, height))),
        "size": (x.sizes[-1], x.sizes[-2]),
        "count_include_pad": include_pad,
        "divisor": divisor,
    }
    indices = ctx.node.definition.gives_indices

    def run(source: Tensor, target: Tensor, pooled: tuple[int, int]) -> Tensor:
        loops = height.kernel ** pooled[1] * (width.kernel ** pooled[0] + 1)
        kind: dict[str, Any] = {"AVERAGE": int("avg" in op), "INDICES": int(indices)}
        # An adaptive window starts at the output's place times the input's size.
        products = ((n + 1) * axis.adaptive for n, axis in zip(x.sizes[-2:], (height, width)))
        if not ctx.always("fits 32 bits", max(products) < 2**31):
            kind["USES_INT64"] = 1
        inputs, params = {"x": source}, {**shared, "pooled": pooled}
        return each_texel(ctx, "pool", target, inputs, params, per_lane=PLANE, loops=loops, **kind)

    long = height.kernel * width.kernel > _LONG_WINDOW
    if indices or not ctx.choose("passes", (False, False, True), lambda: long):
        return run(x, y, (1, 1))
    rows = ctx.scratch("rows", (*x.sizes[:-1], y.sizes[-1]), partial_dtype(x), order=x.dim_order)
    return run(run(x, rows, (1, 0)), y, (0, 1))


@lowers("max_pool2d", "avg_pool2d", reads_image=True)
@lowers("max_pool2d_indices")
def pool(
    ctx: Context,
    *,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    dilation: Shape = (1, 1),
    count_include_pad: bool = False,
    divisor: int | None = None,
) -> Tensor:
    height, width = map(_Axis, kernel, stride, padding, dilation)
    return _pool(ctx, ctx.operand(0), height, width, count_include_pad, divisor or 0)


@lowers("adaptive_avg_pool2d")
def adaptive_avg_pool2d(ctx: Context, *, size: Shape) -> Tensor:
    x = ctx.operand(0)
    if size == (1, 1):
        dims = (len(x.sizes) - 2, len(x.sizes) - 1)
        return reduce(
            ctx, "add", x, ctx.result(x.dim_order), dims, float(x.sizes[-2] * x.sizes[-1])
        )
    # The kernel here only tells how long a window can be.
    height, width = (
        _Axis(ceil_div(n, count or 1) + 1, adaptive=count) for n, count in zip(x.sizes[-2:], size)
    )
    return _pool(ctx, x, height, width)
