"""Resizing images, and sampling them on a grid."""

from texeltwin.accelerated.kernels.dispatch import Access, Choice
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.each import PLANE, each_texel
from texeltwin.accelerated.lowering.registry import lowers
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.ops.sampling import (
    GRID_MODES,
    GRID_PADDINGS,
    Scales,
    linear_step,
    nearest_steps,
)


@lowers("upsample_nearest2d", "upsample_bilinear2d")
def upsample(ctx: Context, *, size: Shape, scales: Scales, align_corners: bool = False) -> Tensor:
    x = ctx.operand(0)
    bilinear = int(ctx.node.op == "upsample_bilinear2d")
    if bilinear:
        row_step, column_step = map(linear_step, x.sizes[-2:], size, scales, [align_corners] * 2)
    else:
        row_step, column_step = nearest_steps(x.sizes[-2:], size, scales)
    params = {
        "size": (x.sizes[-1], x.sizes[-2]),
        "row_step": row_step,
        "column_step": column_step,
        "align_corners": align_corners,
    }
    y = ctx.result(x.dim_order)
    return each_texel(ctx, "upsample", y, {"x": x}, params, per_lane=PLANE, BILINEAR=bilinear)


@lowers("grid_sampler_2d")
def grid_sampler_2d(ctx: Context, *, mode: str, padding: str, align_corners: bool) -> Tensor:
    x, grid = ctx.operands()
    batch, row, column, coordinate_stride = grid.strides
    points = Access(grid.strided(ctx.meta.shape, (batch, 0, row, column)))
    params = {
        "size": (x.sizes[-1], x.sizes[-2]),
        "coordinate_stride": coordinate_stride,
        "mode": Choice(mode, GRID_MODES),
        "padding": Choice(padding, GRID_PADDINGS),
        "align_corners": align_corners,
    }
    y = ctx.result(x.dim_order)
    return each_texel(
        ctx, "grid_sample", y, {"x": x, "grid": points}, params, per_lane=(*PLANE, -4)
    )
