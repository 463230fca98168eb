from typing import NamedTuple

from texeltwin.accelerated.ops.reduction import reduce
from texeltwin.accelerated.step import Step, lowers
from texeltwin.accelerated.tensor import Tensor
from texeltwin.reference.dtypes import FLOATS, Shape
from texeltwin.reference.layout import ceil_div

# A window of more taps than this is pooled along the width first, and then along the height.
_LONG_WINDOW = 256


class _Axis(NamedTuple):
    """The defaults leave an axis as it is."""

    kernel: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    adaptive: int = 0


def _pass(
    step: Step, x: Tensor, y: Tensor, height: _Axis, width: _Axis, include_pad: bool, divisor: int
) -> Tensor:
    params = dict(zip(_Axis._fields, zip(width, height)))
    op = step.node.op
    return step.each(
        "pool",
        y,
        {"x": x},
        {
            **params,
            "size": (x.sizes[-1], x.sizes[-2]),
            "count_include_pad": include_pad,
            "divisor": divisor,
        },
        apart=(-1, -2),
        loops=height.kernel * (width.kernel + 1),
        AVERAGE=int("avg" in op),
        INDICES=int("indices" in op),
    )


def _pool(
    step: Step, x: Tensor, height: _Axis, width: _Axis, include_pad: bool = False, divisor: int = 0
) -> Tensor:
    y = step.result(x.dim_order)
    long = height.kernel * width.kernel > _LONG_WINDOW
    if "indices" not in step.node.op and step.choose((False, False, True), lambda: long):
        dtype = "float32" if x.dtype in FLOATS else x.dtype
        rows = step.scratch("rows", (*x.sizes[:-1], y.sizes[-1]), dtype, order=x.dim_order)
        x, width = _pass(step, x, rows, _Axis(), width, include_pad, int(divisor != 0)), _Axis()
    return _pass(step, x, y, height, width, include_pad, divisor)


@lowers("max_pool2d", "max_pool2d_indices", "avg_pool2d")
def pool(
    step: Step,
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
    return _pool(step, step.operand(0), height, width, count_include_pad, divisor or 0)


@lowers("adaptive_avg_pool2d")
def adaptive_avg_pool2d(step: Step, *, size: Shape) -> Tensor:
    x = step.operand(0)
    if size == (1, 1):
        dims = (len(x.sizes) - 2, len(x.sizes) - 1)
        return reduce(
            step, "add", x, step.result(x.dim_order), dims, float(x.sizes[-2] * x.sizes[-1])
        )
    # The kernel here only tells how long a window can be.
    height, width = (
        _Axis(ceil_div(n, count or 1) + 1, adaptive=count) for n, count in zip(x.sizes[-2:], size)
    )
    return _pool(step, x, height, width)
