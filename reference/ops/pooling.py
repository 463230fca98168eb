"""Pooling over the last two dims of a tensor of rank 3 or 4."""

import functools
import math
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import FLOATS, NUMBERS, Array, Shape
from texeltwin.reference.errors import Error, require
from texeltwin.reference.estimate import ULP, Estimate, finite_size
from texeltwin.reference.layout import ceil_div
from texeltwin.reference.op import Meta, check_rank, declare
from texeltwin.reference.ops.convolution import span, windows
from texeltwin.reference.ops.movement import pad
from texeltwin.reference.ops.reduction import extreme_error, position_error, sum_error

declare_image_op = functools.partial(declare, takes_images=True)


def _pooled(
    size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool
) -> int:
    room = size + 2 * padding - span(kernel, dilation)
    count = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
    # A window may not start in the padding at the far end.
    return count - (ceil_mode and (count - 1) * stride >= size + padding)


def _shape(
    x: Meta,
    *,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    dilation: Shape = (1, 1),
) -> Meta:
    check_rank("the input", x, 3, 4)
    require(
        {len(a) for a in (kernel, stride, padding, dilation)} == {2}, "attributes come in pairs"
    )
    require(min(*kernel, *stride, *dilation) > 0, "kernel, stride and dilation must be positive")
    require(
        all(0 <= 2 * p <= k for p, k in zip(padding, kernel)), "padding is over half the kernel"
    )
    sizes = tuple(map(_pooled, x.shape[-2:], kernel, stride, padding, dilation, [ceil_mode] * 2))
    if min(*sizes, *x.shape[-2:]) < 1:
        raise Error(f"shape {x.shape} is too small for a kernel of {kernel}")
    return Meta(x.shape[:-2] + sizes, x.dtype)


def _windows(x: Array, fill: Any, *, dilation: Shape = (1, 1), **attrs: Any) -> Array:
    """[..., output row, output column, element of the window], with `fill` outside x."""
    kernel, stride, padding = attrs["kernel"], attrs["stride"], attrs["padding"]
    counts = map(_pooled, x.shape[-2:], kernel, stride, padding, dilation, [attrs["ceil_mode"]] * 2)
    ends = [(n - 1) * s + span(k, d) for n, s, k, d in zip(counts, stride, kernel, dilation)]
    after = tuple(end - size - border for end, size, border in zip(ends, x.shape[-2:], padding))
    batch = (0,) * (x.ndim - 2)
    padded = pad(x, fill, before=batch + padding, after=batch + after)
    view = windows(padded, kernel, stride, dilation)
    return view.reshape(*view.shape[:-2], kernel[0] * kernel[1])


def _lowest(x: Array) -> Any:
    return -np.inf if x.dtype.kind == "f" else np.iinfo(np.int64).min


def max_pool2d(x: Array, **attrs: Any) -> Array:
    return np.asarray(_windows(x, _lowest(x), **attrs).max(-1))


def _empty_windows(x: Array, **attrs: Any) -> Array:
    """An infinite error where dilation skips the whole input, which PyTorch leaves undefined."""
    return np.where(_windows(np.ones(x.shape[-2:], bool), False, **attrs).any(-1), 0.0, np.inf)


def _max_bound(result: Array, x: Estimate, **attrs: Any) -> Array:
    error = extreme_error(lambda a: max_pool2d(a, **attrs), result, x)
    return error if result.dtype.kind == "f" else error + _empty_windows(x.value, **attrs)


declare_image_op("max_pool2d", NUMBERS, _shape, max_pool2d, _max_bound)


def max_pool2d_indices(x: Array, **attrs: Any) -> Array:
    """The index of each maximum in its plane: the first of equal ones, but the last NaN."""
    plane = x.shape[-2] * x.shape[-1]
    places = _windows(np.arange(plane).reshape(x.shape[-2:]), -1, **attrs)
    values = _windows(x, _lowest(x), **attrs)
    best = (values == values.max(-1, keepdims=True)) & (places >= 0)
    last_nan = np.where(np.isnan(values), places, -1).max(-1)
    return np.asarray(np.where(last_nan >= 0, last_nan, np.where(best, places, plane).min(-1)))


def _indices_bound(_: Array, x: Estimate, **attrs: Any) -> Array:
    values, errors = _windows(x.value, _lowest(x.value), **attrs), _windows(x.error, 0, **attrs)
    return position_error(values, errors, -1) + _empty_windows(x.value, **attrs)


declare_image_op(
    "max_pool2d_indices",
    NUMBERS,
    functools.wraps(_shape)(lambda x, **attrs: Meta(_shape(x, **attrs).shape, "int64")),
    max_pool2d_indices,
    _indices_bound,
    gives_indices=True,
)


def _avg_shape(
    x: Meta,
    *,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Meta:
    require(divisor != 0, "the divisor must not be zero")
    return _shape(x, kernel=kernel, stride=stride, padding=padding, ceil_mode=ceil_mode)


def _divisors(x: Array, *, count_include_pad: bool, divisor: int | None, **window: Any) -> Any:
    if divisor is not None:
        return divisor
    counts = []
    for size, kernel, stride, padding in zip(
        x.shape[-2:], window["kernel"], window["stride"], window["padding"]
    ):
        starts = (
            np.arange(_pooled(size, kernel, stride, padding, 1, window["ceil_mode"])) * stride
            - padding
        )
        border = padding if count_include_pad else 0
        counts.append(np.minimum(starts + kernel, size + border) - np.maximum(starts, -border))
    return np.outer(*counts)


def avg_pool2d(x: Array, **attrs: Any) -> Array:
    return np.asarray(_windows(x, 0, **attrs).sum(-1) / _divisors(x, **attrs))


def _avg_bound(result: Array, x: Estimate, **attrs: Any) -> Array:
    error = sum_error(lambda a: _windows(a, 0, **attrs).sum(-1), x)
    return np.asarray(error / np.abs(_divisors(x.value, **attrs)) + 4 * ULP * finite_size(result))


def _avg_terms(x: Meta, *, kernel: Shape, **_: Any) -> int:
    return math.prod(kernel)


declare_image_op("avg_pool2d", FLOATS, _avg_shape, avg_pool2d, _avg_bound, terms=_avg_terms)


def resized_shape(x: Meta, *, size: Shape, **_: Any) -> Meta:
    check_rank("the input", x, 3, 4)
    if len(size) != 2 or min(size) < 0 or min(x.shape[-2:]) < 1:
        raise Error(f"cannot resize shape {x.shape} to {size}")
    return Meta(x.shape[:-2] + size, x.dtype)


def _adaptive_sums(x: Array, size: Shape) -> Array:
    """Output i covers the inputs from floor(i * n / count) up to ceil((i + 1) * n / count)."""
    for count in reversed(size):
        scaled = np.arange(count + 1) * x.shape[-1]
        starts, ends = scaled[:-1] // max(count, 1), -(-scaled[1:] // max(count, 1))
        taps = starts[:, None] + np.arange((ends - starts).max(initial=0))
        x = np.where(taps < ends[:, None], x.take(taps, -1, mode="clip"), 0).sum(-1).mT
    return x


def adaptive_avg_pool2d(x: Array, *, size: Shape) -> Array:
    return np.asarray(_adaptive_sums(x, size) / _adaptive_sums(np.ones(x.shape[-2:]), size))


def _adaptive_bound(result: Array, x: Estimate, *, size: Shape) -> Array:
    counts = _adaptive_sums(np.ones(x.value.shape[-2:]), size)
    error = sum_error(lambda a: _adaptive_sums(a, size), x)
    return np.asarray(error / counts + 6 * ULP * finite_size(result))


def _adaptive_terms(x: Meta, *, size: Shape) -> int:
    return math.prod(min(n // max(count, 1) + 2, n) for n, count in zip(x.shape[-2:], size))


declare_image_op(
    "adaptive_avg_pool2d",
    FLOATS,
    resized_shape,
    adaptive_avg_pool2d,
    _adaptive_bound,
    terms=_adaptive_terms,
)
