"""Pooling. The 1-D forms reach these through PyTorch's decompositions."""

from texeltwin.formats.aten.convolution import per_dim
from texeltwin.formats.aten.registry import Ints, Sizes, rule
from texeltwin.formats.builder import Tensor


def _window(kernel: Ints, stride: Ints, padding: Ints, ceil_mode: bool) -> dict[str, object]:
    return {
        "kernel": per_dim(kernel, 2),
        "stride": per_dim(stride or kernel, 2),
        "padding": per_dim(padding, 2),
        "ceil_mode": ceil_mode,
    }


@rule("max_pool2d_with_indices")
def max_pool2d_with_indices(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> list[Tensor]:
    attrs = _window(kernel, stride, padding, ceil_mode) | {"dilation": per_dim(dilation, 2)}
    return [x.op("max_pool2d", **attrs), x.op("max_pool2d_indices", **attrs)]


@rule("max_pool2d")
def max_pool2d(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    return max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil_mode)[0]


@rule("avg_pool2d")
def avg_pool2d(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    window = _window(kernel, stride, padding, ceil_mode)
    return x.op("avg_pool2d", **window, count_include_pad=count_include_pad, divisor=divisor)


@rule("adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def adaptive_avg_pool2d(x: Tensor, size: Sizes) -> Tensor:
    return x if list(size) == x.sizes[-2:] else x.op("adaptive_avg_pool2d", size=size)
