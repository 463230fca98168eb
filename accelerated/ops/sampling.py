from texeltwin.accelerated.kernels.dispatch import Access, Choice
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Step, lowers
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.ops.sampling import (
    GRID_MODES,
    GRID_PADDINGS,
    Scales,
    linear_step,
    nearest_steps,
)


@lowers("upsample_nearest2d", "upsample_bilinear2d")
def upsample(step: Step, *, size: Shape, scales: Scales, align_corners: bool = False) -> Tensor:
    x = step.operand(0)
    bilinear = int(step.node.op == "upsample_bilinear2d")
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
    return step.each(
        "upsample", step.result(x.dim_order), {"x": x}, params, apart=(-1, -2), BILINEAR=bilinear
    )


@lowers("grid_sampler_2d")
def grid_sampler_2d(step: Step, *, mode: str, padding: str, align_corners: bool) -> Tensor:
    x, grid = step.operands()
    batch, row, column, jump = grid.strides
    points = Access(grid.strided(step.meta.shape, (batch, 0, row, column)))
    params = {
        "size": (x.sizes[-1], x.sizes[-2]),
        "grid_jump": jump,
        "mode": Choice(mode, GRID_MODES),
        "padding": Choice(padding, GRID_PADDINGS),
        "align_corners": align_corners,
    }
    return step.each(
        "grid_sample",
        step.result(x.dim_order),
        {"x": x, "grid": points},
        params,
        apart=(-1, -2, -4),
    )
