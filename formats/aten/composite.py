"""Common ops that PyTorch would decompose. Files are read without it, so they need rules."""

import functools

from texeltwin.formats.aten.elementwise import power_by_number, where
from texeltwin.formats.aten.movement import (
    cat,
    chunk,
    constant_pad_nd,
    expand,
    flip,
    repeats,
    reshape,
    select,
    sliced,
    unsqueeze,
)
from texeltwin.formats.aten.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from texeltwin.formats.aten.promotion import apply, wide
from texeltwin.formats.aten.registry import Ints, Sizes, rule
from texeltwin.formats.builder import Size, Tensor, upper_bound
from texeltwin.reference.dtypes import Scalar
from texeltwin.reference.errors import require


@rule("elu")
def elu(x: Tensor, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Tensor:
    y = x.to(wide(x.dtype))
    below = apply("mul", apply("mul", y, input_scale).op("expm1"), alpha * scale)
    return where(y.op("gt", 0), apply("mul", y, scale), below).to(x.dtype)


@rule("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slopes = reshape(weight, [-1, *[1] * (x.rank - 2)] if x.rank else [])
    return where(x.op("gt", 0), x, x.op("mul", slopes))


@rule("softplus")
def softplus(x: Tensor, beta: Scalar = 1, threshold: Scalar = 20) -> Tensor:
    y = x.to(wide(x.dtype))
    scaled = apply("mul", y, beta)
    soft = apply("div", scaled.op("exp").op("log1p"), beta)
    return where(apply("gt", scaled, threshold), y, soft).to(x.dtype)


@rule("mish")
def mish(x: Tensor) -> Tensor:
    y = x.to(wide(x.dtype))
    return y.op("mul", softplus(y).op("tanh")).to(x.dtype)


@rule("square")
def square(x: Tensor) -> Tensor:
    return power_by_number(x, 2)


@rule("diff")
def diff(
    x: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    x = cat([piece for piece in (prepend, x, append) if piece], dim) if n else x
    for _ in repeats(min(n, x.shape[x.dim(dim)])):
        x = sliced(x, dim, 1).op("ne" if x.dtype == "bool" else "sub", sliced(x, dim, 0, -1))
    return x


@rule("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = chunk(x.to(wide(x.dtype)), 2, dim)
    return value.op("mul", gate.op("sigmoid")).to(x.dtype)


def _edges(x: Tensor, dim: int, before: Size, after: Size, mode: str) -> tuple[Tensor, Tensor]:
    """What goes before and after `x`, for amounts that are not negative."""
    size = x.size(dim)
    if mode == "replicate":
        first, last = sliced(x, dim, 0, 1), sliced(x, dim, -1)
        rest: list[Size] = [-1] * (-dim - 1)
        lead = [-1] * (x.rank + dim)
        return expand(first, [*lead, before, *rest]), expand(last, [*lead, after, *rest])
    most = x.shape[dim] - (mode == "reflect")
    require(max(map(upper_bound, (before, after))) <= most, f"{mode} padding is over {most}")
    if mode == "circular":
        return sliced(x, dim, size - before), sliced(x, dim, 0, after)
    ends = sliced(x, dim, 1, before + 1), sliced(x, dim, size - after - 1, -1)
    return flip(ends[0], [dim]), flip(ends[1], [dim])


@rule("pad")
def pad(x: Tensor, amounts: Sizes, mode: str = "constant", value: Scalar = 0) -> Tensor:
    if mode == "constant":
        return constant_pad_nd(x, amounts, value)
    require(mode in ("reflect", "replicate", "circular"), f"unknown mode {mode!r}")
    crop = [x.builder.integer("sym_min", n, 0) for n in amounts]
    # A circular pad wraps what is left after cropping. The others mirror the whole.
    x = constant_pad_nd(x, crop) if mode == "circular" else x
    added = [n - cropped for n, cropped in zip(amounts, crop)]
    for dim, (before, after) in enumerate(zip(added[::2], added[1::2]), 1):
        start, end = _edges(x, -dim, before, after, mode)
        x = cat([*[start] * (before != 0), x, *[end] * (after != 0)], -dim)
    return x if mode == "circular" else constant_pad_nd(x, crop)


def _padded(x: Tensor, amounts: Sizes, *, mode: str) -> Tensor:
    return pad(x, amounts, mode)


for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    rule(*(f"{_name}_pad{count}d" for count in (1, 2, 3)))(functools.partial(_padded, mode=_mode))


@rule("max_pool1d")
def max_pool1d(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    window = [1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation]
    return select(max_pool2d(unsqueeze(x, -2), *window, ceil_mode), -2, 0)


@rule("avg_pool1d")
def avg_pool1d(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    window = [1, *kernel], [1, *(stride or kernel)], [0, *padding]
    return select(avg_pool2d(unsqueeze(x, -2), *window, ceil_mode, count_include_pad), -2, 0)


@rule("adaptive_avg_pool1d")
def adaptive_avg_pool1d(x: Tensor, size: Sizes) -> Tensor:
    return select(adaptive_avg_pool2d(unsqueeze(x, -2), [1, *size]), -2, 0)
