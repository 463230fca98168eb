"""Upsampling and grid sampling."""

from collections.abc import Sequence

from texeltwin.formats.aten.movement import select, unsqueeze
from texeltwin.formats.aten.registry import Sizes, rule
from texeltwin.formats.aten.symbolic import scaled
from texeltwin.formats.builder import Tensor
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.ops.sampling import GRID_MODES, GRID_PADDINGS

Factors = Sequence[float | None]


def _upsample(
    op: str, x: Tensor, size: Sizes | None, factors: Factors | None, **attrs: bool
) -> Tensor:
    """In one or two dims. Where there is a size, the factors only say where to sample."""
    if not size:
        require(factors, "needs a size or scale factors")
        size = [scaled(n, factor or 1) for n, factor in zip(x.sizes[2:], factors or ())]
    scales = [factor or None for factor in factors or [None] * len(size)]
    if x.rank == 3:
        return select(_upsample(op, unsqueeze(x, 2), [1, *size], [None, *scales], **attrs), 2, 0)
    # PyTorch copies a dim whose size does not change, whatever its factor.
    scales = [None if new == old else s for new, old, s in zip(size, x.sizes[2:], scales)]
    return x if list(size) == x.sizes[2:] else x.op(op, size=size, scales=scales, **attrs)


@rule("upsample_nearest1d.vec", "upsample_nearest2d.vec")
def nearest(x: Tensor, size: Sizes | None, factors: Factors | None) -> Tensor:
    return _upsample("upsample_nearest2d", x, size, factors)


@rule("upsample_nearest1d", "upsample_nearest2d")
def nearest_to(x: Tensor, size: Sizes, a: float | None = None, b: float | None = None) -> Tensor:
    return nearest(x, size, [a, b][: len(size)])


@rule("upsample_linear1d.vec", "upsample_bilinear2d.vec")
def linear(x: Tensor, size: Sizes | None, align_corners: bool, factors: Factors | None) -> Tensor:
    return _upsample("upsample_bilinear2d", x, size, factors, align_corners=align_corners)


@rule("upsample_linear1d", "upsample_bilinear2d")
def linear_to(
    x: Tensor, size: Sizes, align_corners: bool, a: float | None = None, b: float | None = None
) -> Tensor:
    return linear(x, size, align_corners, [a, b][: len(size)])


@rule("grid_sampler", "grid_sampler_2d")
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    if x.rank != 4:
        raise UnsupportedError("only 2 spatial dims are supported")
    require({mode, padding} <= {0, 1, 2}, f"unknown mode {mode} or padding {padding}")
    names = {"mode": GRID_MODES[mode], "padding": GRID_PADDINGS[padding]}
    return x.op("grid_sampler_2d", grid, **names, align_corners=align_corners)
