"""Quantized weights. They stay packed in the graph, behind a `dequantize` node."""

from texeltwin.formats.aten.creation import full
from texeltwin.formats.aten.matrix import linear
from texeltwin.formats.aten.movement import (
    flatten,
    reshape,
    select,
    sliced,
    transpose,
    unflatten,
    with_rank,
)
from texeltwin.formats.aten.registry import exact, rule
from texeltwin.formats.builder import Tensor
from texeltwin.reference.errors import require


def _rows(x: Tensor) -> Tensor:
    return flatten(with_rank(x, 2), 0, -2)


@exact("quantized_decomposed.dequantize_per_channel_group.default")
def dequantize_per_channel_group(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    _low: int,
    _high: int,
    stored: str | None,
    _group: int,
    dtype: str | None = None,
) -> Tensor:
    """If `stored` is "int4" or "uint4", the codes are uint8 with the even column in the low nibble.

    Otherwise each element holds one code, whatever the codes' range.
    """
    dtype = dtype or "float32"
    packed = stored in ("int4", "uint4")
    rows = _rows(codes)
    groups = [x and reshape(x.to(dtype), [rows.size(0), -1]) for x in (scales, zeros)]
    encoding = stored if packed else codes.dtype
    result = rows.op("dequantize", *groups, encoding=encoding)
    return reshape(result, [*codes.sizes[:-1], result.size(1)])


@rule("_weight_int8pack_mm")
def weight_int8pack_mm(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    scales = reshape(scales.to(x.dtype), [-1, 1])
    return linear(x, codes.op("dequantize", scales, None, encoding="int8"))


def _centred(codes: Tensor, scales: Tensor) -> Tensor:
    """The weights (nibble - 8) * scale, from scales of shape [groups, rows]."""
    scales = transpose(scales)
    eights = full(codes.builder, scales.sizes, 8, scales.dtype)
    return codes.op("dequantize", scales, eights, encoding="uint4")


@exact("et_vk.linear_q4gsw.default")
def linear_q4gsw(
    x: Tensor, codes: Tensor, scales: Tensor, _group: int, bias: Tensor | None = None
) -> Tensor:
    # The exporter may pad each row of codes, and the channels of the scales and the bias.
    codes = sliced(codes, 1, 0, -(-x.shape[-1] // 2))
    weight = _centred(codes, sliced(scales, 1, 0, codes.size(0)).to(x.dtype))
    return linear(x, weight, bias and sliced(bias, 0, 0, codes.size(0)).to(x.dtype))


@exact("et_vk.linear_weight_int4.default")
def linear_weight_int4(x: Tensor, codes: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    """A weight is (nibble - 8) * scale + zero, and here the even column is the high nibble."""
    require(scales_and_zeros.shape[2:] == (2,), "scales and zeros must come in pairs")
    scales, zeros = (select(scales_and_zeros.to(x.dtype), 2, i) for i in (0, 1))
    swapped = codes.op("floor_divide", 16).op("add", codes.op("mul", 16))
    # A zero adds to every weight of its group, so it multiplies the group's sum.
    sums = unflatten(x, -1, [-1, group]).op("sum", dims=(x.rank,), keepdim=False)
    return linear(x, _centred(swapped, scales), linear(sums, transpose(zeros)))
