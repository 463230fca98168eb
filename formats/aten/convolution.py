"""Convolution in one or two dims."""

from texeltwin.formats.aten.elementwise import clamp
from texeltwin.formats.aten.movement import constant_pad_nd, select, unsqueeze
from texeltwin.formats.aten.registry import Ints, exact, rule
from texeltwin.formats.builder import Tensor
from texeltwin.reference.dtypes import Scalar
from texeltwin.reference.errors import UnsupportedError, require


def per_dim(values: Ints | int, count: int) -> tuple[int, ...]:
    """An attribute with one entry for each spatial dim. A single number is repeated."""
    if isinstance(values, int):
        return (values,) * count
    return tuple(values) * count if len(values) == 1 else tuple(values)


@rule("convolution", "_convolution", low=None, high=None)
@exact("et_vk.conv_with_clamp.default", "conv_with_clamp.default")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    low: Scalar | None = None,
    high: Scalar | None = None,
) -> Tensor:
    count = weight.rank - 2
    if count > 2:
        raise UnsupportedError(f"only 1 or 2 spatial dims are supported, not {count}")
    batched = x.rank == weight.rank
    result = (x if batched else unsqueeze(x, 0)).op(
        "convolution",
        weight,
        bias,
        stride=per_dim(stride, count),
        padding=per_dim(padding, count),
        dilation=per_dim(dilation, count),
        transposed=transposed,
        output_padding=per_dim(output_padding if transposed else 0, count),
        groups=groups,
    )
    return clamp(result if batched else select(result, 0, 0), low, high)


@rule("conv1d", "conv2d", "conv1d.padding", "conv2d.padding")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str):
        require(padding in ("same", "valid"), f"unknown padding {padding!r}")
        kernel = weight.shape[2:]
        reaches = (d * (k - 1) for k, d in zip(kernel, per_dim(dilation, 2)))
        totals = [reach if padding == "same" else 0 for reach in reaches]
        # An odd total puts its extra element at the far end.
        x = constant_pad_nd(x, [side for total in totals[::-1] for side in (0, total % 2)])
        padding = [total // 2 for total in totals]
    return convolution(x, weight, bias, stride, padding, dilation, False, (0,), groups)


@rule("conv_transpose1d", "conv_transpose2d.input")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)
