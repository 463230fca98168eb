"""Pooling in one or two dims."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from texeltwin.formats.aten.convolution import per_dim
from texeltwin.formats.aten.movement import expand, flatten, select, unsqueeze
from texeltwin.formats.aten.reduction import extreme, position
from texeltwin.formats.aten.registry import Ints, Sizes, first_result, rule
from texeltwin.formats.builder import Symbol, Tensor
from texeltwin.reference.dtypes import Array
from texeltwin.reference.errors import UnsupportedError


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


max_pool2d = rule("max_pool2d")(first_result(max_pool2d_with_indices))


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


def _in_one_dim(pool2d: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The rule for a pooling's 1-D form, which pools an image of height 1."""

    @functools.wraps(pool2d)
    def pool1d(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, **rest: Any) -> Tensor:
        window = [1, *kernel], [1, *(stride or kernel)], [0, *padding]
        rest = {name: [1, *value] if name == "dilation" else value for name, value in rest.items()}
        return select(pool2d(unsqueeze(x, -2), *window, **rest), -2, 0)

    return pool1d


rule("max_pool1d")(_in_one_dim(max_pool2d))
rule("avg_pool1d")(_in_one_dim(avg_pool2d))


@rule("adaptive_avg_pool1d")
def adaptive_avg_pool1d(x: Tensor, size: Sizes) -> Tensor:
    return select(adaptive_avg_pool2d(unsqueeze(x, -2), [1, *size]), -2, 0)


@rule("adaptive_avg_pool2d", "_adaptive_avg_pool2d")
def adaptive_avg_pool2d(x: Tensor, size: Sizes) -> Tensor:
    return x if list(size) == x.sizes[-2:] else x.op("adaptive_avg_pool2d", size=size)


def _adaptive_taps(size: int, count: int) -> Array:
    """The inputs that each output covers. A short window repeats its last input."""
    scaled = np.arange(count + 1) * size
    starts, ends = scaled[:-1, None] // count, -(-scaled[1:, None] // count)
    taps: Array = np.minimum(starts + np.arange((ends - starts).max(initial=1)), ends - 1)
    return taps


@rule("adaptive_max_pool2d")
def adaptive_max_pool2d(x: Tensor, size: Ints) -> list[Tensor]:
    plane = flatten(x, -2)
    if list(size) == [1, 1]:
        windows = unsqueeze(unsqueeze(plane, -2), -2)
        return [extreme(windows, [-1], op="amax"), position(windows, -1, op="argmax")]
    if any(isinstance(n, Symbol) for n in x.sizes[-2:]):
        raise UnsupportedError("a dynamic height or width can be pooled only to 1 by 1")
    rows, columns = map(_adaptive_taps, x.shape[-2:], size)
    places = rows[:, None, :, None] * x.shape[-1] + columns[:, None]
    table = flatten(x.builder.constant(places.astype(np.int64)), -2)
    windows = plane.op("index_select", table, dim=plane.rank - 1, wrap=False)
    best = position(windows, -1, keepdim=True, op="argmax")
    indices = expand(table, windows.sizes).op("gather", best, dim=windows.rank - 1)
    return [extreme(windows, [-1], op="amax"), select(indices, -1, 0)]
