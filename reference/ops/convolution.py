"""Convolution in one or two dims, with ATen's attributes. Sums accumulate in fp32."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from texeltwin.reference.dtypes import FLOATS, Array, Shape
from texeltwin.reference.errors import Error, require
from texeltwin.reference.estimate import ROUNDING, Estimate, accumulator, unjudged_where
from texeltwin.reference.op import (
    EpilogueStage,
    Meta,
    check_rank,
    common_dtype,
    declare,
    per_channel,
)
from texeltwin.reference.ops.matrix import product_error
from texeltwin.reference.ops.movement import pad

# Winograd's method with tiles of up to 6 by 6 outputs. Its transforms were measured to magnify
# rounding by under a quarter of this (tests/reference/test_arithmetic.py).
_WINOGRAD_TILE, _WINOGRAD_ULPS = 6, 512


def span(kernel: int, dilation: int) -> int:
    """The number of input pixels from a dilated kernel's first tap to its last."""
    return dilation * (kernel - 1) + 1


def windows(padded: Array, kernel: Shape, stride: Shape, dilation: Shape) -> Array:
    """A view of [..., H, W] as [..., output row, output column, kernel row, kernel column]."""
    view: Array = sliding_window_view(padded, tuple(map(span, kernel, dilation)), axis=(-2, -1))
    return view[..., :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def _shape(
    x: Meta,
    weight: Meta,
    bias: Meta | None,
    *,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
) -> Meta:
    check_rank("the input", x, 3, 4)
    check_rank("the weight", weight, len(x.shape))
    lengths = {len(attr) for attr in (stride, padding, dilation, output_padding)}
    require(lengths == {len(x.shape) - 2}, "each attribute needs one entry per spatial dim")
    positive = min(*stride, *dilation, *weight.shape, groups) > 0
    require(positive and min(*padding, *output_padding) >= 0, "an attribute is out of range")
    first, second, *kernel = weight.shape
    inputs, outputs = (first, second * groups) if transposed else (second * groups, first)
    if x.shape[1] != inputs or first % groups:
        raise Error(f"shape {x.shape} does not suit a weight of {weight.shape} in {groups} groups")
    if bias and bias.shape != (outputs,):
        raise Error(f"a bias of shape {bias.shape} does not suit {outputs} channels")
    spans = map(span, kernel, dilation)
    sizes = [
        (size - 1) * step - 2 * border + reach + extra
        if transposed
        else (size + 2 * border - reach) // step + 1
        for size, step, border, reach, extra in zip(
            x.shape[2:], stride, padding, spans, output_padding
        )
    ]
    if min(*sizes, *x.shape[2:]) < 1:
        raise Error(f"shape {x.shape} is too small for a kernel of {tuple(kernel)}")
    return Meta((x.shape[0], outputs, *sizes), common_dtype(x, weight, bias))


def _direct(x: Array, weight: Array, *, groups: int, **attrs: Any) -> Array:
    stride, padding, dilation = attrs["stride"], attrs["padding"], attrs["dilation"]
    border = (0, 0, *padding)
    padded = pad(x, 0, before=border, after=border) if any(padding) else x
    patches = windows(padded, weight.shape[2:], stride, dilation).transpose(0, 1, 4, 5, 2, 3)
    batch, *_, height, width = patches.shape
    columns = patches.reshape(batch, groups, weight[0].size, height * width)
    result: Array = weight.reshape(groups, -1, weight[0].size) @ columns
    return result.reshape(batch, len(weight), height, width)


def _transposed(x: Array, weight: Array, *, groups: int, **attrs: Any) -> Array:
    stride, padding, dilation = attrs["stride"], attrs["padding"], attrs["dilation"]
    batch, inputs, height, width = x.shape
    outputs, kernel = weight.shape[1] * groups, weight.shape[2:]
    rows = weight.reshape(groups, inputs // groups, -1).mT
    patches = rows @ x.reshape(batch, groups, inputs // groups, height * width)
    patches = patches.reshape(batch, outputs, *kernel, height, width)
    reach = list(map(span, (height, width), stride))
    axes = zip(reach, kernel, dilation, attrs["output_padding"])
    sizes = [n + span(k, d) - 1 + extra for n, k, d, extra in axes]
    result = np.zeros((batch, outputs, *sizes))
    for row, column in np.ndindex(kernel):
        corner = result[:, :, row * dilation[0] :, column * dilation[1] :]
        corner[:, :, : reach[0] : stride[0], : reach[1] : stride[1]] += patches[:, :, row, column]
    return result[:, :, padding[0] : sizes[0] - padding[0], padding[1] : sizes[1] - padding[1]]


def as_2d(attrs: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a 1-D convolution, for an input given a height of 1."""
    neutral = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    return attrs | {name: (value, *attrs[name]) for name, value in neutral.items()}


def _products(x: Array, weight: Array, **attrs: Any) -> Array:
    if x.ndim == 3:
        return _products(x[:, :, None], weight[:, :, None], **as_2d(attrs))[:, :, 0]
    return (_transposed if attrs["transposed"] else _direct)(x, weight, **attrs)


def convolution(x: Array, weight: Array, bias: Array | None, **attrs: Any) -> Array:
    result = _products(x, weight, **attrs)
    return result if bias is None else result + per_channel(bias, x)


def _meets_padding(shape: Shape, taps: Array, attrs: dict[str, Any]) -> Array:
    """The outputs for which one of these taps falls outside the input, not just between pixels."""
    border, padding = attrs["padding"], (0,) * len(attrs["padding"])
    if attrs["transposed"]:
        border = tuple(map(span, taps.shape[2:], attrs["dilation"]))
        padding = tuple(p + n * s for p, n, s in zip(attrs["padding"], border, attrs["stride"]))
    beyond = pad(np.zeros(shape), 1, before=(0, 0, *border), after=(0, 0, *border))
    return _products(beyond, taps.astype(float), **attrs | {"padding": padding}) > 0


def _terms(x: Meta | Array, weight: Meta | Array, _: object, *, groups: int, **__: Any) -> int:
    return x.shape[1] // groups * math.prod(weight.shape[2:])


def _winograd_error(x: Estimate, weight: Estimate, attrs: dict[str, Any]) -> Array:
    """Each output of a tile takes rounding from all of the tile's inputs and all of the taps."""
    taps = np.abs(weight.value).max((2, 3), keepdims=True) + np.zeros(weight.value.shape)
    size = _products(np.abs(x.value) + x.error, taps, **attrs)
    border, side = (0, 0, _WINOGRAD_TILE - 1, _WINOGRAD_TILE - 1), 2 * _WINOGRAD_TILE - 1
    padded = pad(size, 0, before=border, after=border)
    nearby = sliding_window_view(sliding_window_view(padded, side, 2).max(-1), side, 3).max(-1)
    ulp, _, largest = accumulator()
    ulp = max(ulp, 2.0**-10 if ROUNDING.get().tf32 else 0)
    return unjudged_where(~(_WINOGRAD_ULPS * nearby < largest), _WINOGRAD_ULPS * ulp * nearby)


def _bound(
    result: Array, x: Estimate, weight: Estimate, bias: Estimate | None, **attrs: Any
) -> Array:
    if bias:
        bias = Estimate(per_channel(bias.value, result), per_channel(bias.error, result))
    terms = _terms(x.value, weight.value, bias, **attrs)
    error = product_error(functools.partial(_products, **attrs), result, x, weight, bias, terms)
    is_plain = {*attrs["stride"], *attrs["dilation"]} == {1} and not attrs["transposed"]
    if ROUNDING.get().winograd and is_plain and weight.value.shape[2:] == (3, 3):
        error = error + _winograd_error(x, weight, attrs)
    non_finite = ~np.isfinite(weight.value + weight.error)
    if non_finite.any() and (attrs["transposed"] or any(attrs["padding"])):
        # PyTorch's own kernels disagree on whether such a weight times the padding is NaN.
        error = unjudged_where(_meets_padding(x.value.shape, non_finite, attrs), error)
    return error


declare(
    "convolution",
    FLOATS,
    _shape,
    convolution,
    _bound,
    terms=_terms,
    epilogue=(*EpilogueStage,),
    is_product=True,
)
