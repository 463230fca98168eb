"""Upsampling and grid sampling."""

import functools
from collections.abc import Callable, Sequence

from texeltwin.formats.aten.movement import flatten, select, unflatten, unsqueeze
from texeltwin.formats.aten.promotion import apply
from texeltwin.formats.aten.registry import Sizes, rule
from texeltwin.formats.aten.symbolic import scaled
from texeltwin.formats.builder import Builder, Formula, Operand, Size, Tensor, positions, spelled
from texeltwin.reference.errors import UnsupportedError, require
from texeltwin.reference.ops.sampling import GRID_MODES, GRID_PADDINGS

Factor = float | None
Factors = Sequence[Factor]


def _target(x: Tensor, size: Sizes | None, factors: Factors | None) -> tuple[Sizes, Factors]:
    """The result's size, and its scale factors. Given a size, they only say where to sample."""
    if not size:
        require(factors, "needs a size or scale factors")
        size = [scaled(n, factor or 1) for n, factor in zip(x.sizes[2:], factors or ())]
    return size, [factor or None for factor in factors or [None] * len(size)]


def _upsample(op: str, x: Tensor, size: Sizes, scales: Factors, **attrs: bool) -> Tensor:
    """Add a 2-D upsampling op. A 1-D input is given a height of 1."""
    if x.rank == 3:
        return select(_upsample(op, unsqueeze(x, 2), [1, *size], [None, *scales], **attrs), 2, 0)
    same = list(size) == x.sizes[2:] and set(scales) <= {None, 1}
    return x if same else x.op(op, size=size, scales=scales, **attrs)


def _step(b: Builder, size: Size, count: Size, scale: float | None) -> Operand:
    """Input pixels per output pixel. The host divides, since a device's quotient may be off."""
    if scale:
        return 1 / scale
    step = b.formula(f"{spelled(size)} / max({spelled(count)}, 1)")
    return step.operand() if isinstance(step, Formula) else step


def _sources(x: Tensor, dim: int, count: Size, scale: float | None, shift: float) -> Tensor:
    """Where in x each of `count` samples along a dim lies, as PyTorch rounds it."""
    centres = positions(x.builder, count, "float32")
    centres = centres.op("add", shift) if shift else centres
    return apply("mul", centres, _step(x.builder, x.size(dim), count, scale))


def _pixels(x: Tensor, dim: int, places: Tensor) -> Tensor:
    index = places.to("int32").op("clamp", 0, x.size(dim) - 1)
    return x.op("index_select", index, dim=dim, wrap=False)


def _nearest_by_dim(x: Tensor, size: Sizes, scales: Factors, shift: float) -> Tensor:
    for dim, (count, scale) in enumerate(zip(size, scales), 2):
        x = _pixels(x, dim, _sources(x, dim, count, scale, shift))
    return x


def nearest(x: Tensor, size: Sizes | None, factors: Factors | None) -> Tensor:
    size, scales = _target(x, size, factors)
    # The core op follows PyTorch's special cases for two dims, which a whole factor never meets.
    if x.rank == 4 or (x.rank == 3 and (scales[0] or 1) % 1 == 0):
        return _upsample("upsample_nearest2d", x, size, scales)
    return _nearest_by_dim(x, size, scales, 0.0)


def nearest_exact(x: Tensor, size: Sizes | None, factors: Factors | None) -> Tensor:
    return _nearest_by_dim(x, *_target(x, size, factors), 0.5)


def linear(x: Tensor, size: Sizes | None, align_corners: bool, factors: Factors | None) -> Tensor:
    size, scales = _target(x, size, factors)
    blend = functools.partial(_upsample, "upsample_bilinear2d", align_corners=align_corners)
    if x.rank < 5:
        return blend(x, size, scales)
    # Each plane, and then along the depth.
    planes = unflatten(blend(flatten(x, 1, 2), size[1:], scales[1:]), 1, x.sizes[1:3])
    columns = flatten(planes, 3)
    return unflatten(blend(columns, [size[0], columns.size(3)], [scales[0], None]), 3, size[1:])


def _by_size(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The rule for the overload that takes a size, and then a factor for each dim."""

    def nearest_to(
        x: Tensor, size: Sizes, a: Factor = None, b: Factor = None, c: Factor = None
    ) -> Tensor:
        return function(x, size, [a, b, c][: len(size)])

    def linear_to(
        x: Tensor,
        size: Sizes,
        align_corners: bool,
        a: Factor = None,
        b: Factor = None,
        c: Factor = None,
    ) -> Tensor:
        return function(x, size, align_corners, [a, b, c][: len(size)])

    return linear_to if function is linear else nearest_to


for _function, _names in (
    (nearest, [f"upsample_nearest{count}d" for count in (1, 2, 3)]),
    (nearest_exact, [f"_upsample_nearest_exact{count}d" for count in (1, 2, 3)]),
    (linear, ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]),
):
    rule(*(f"{name}.vec" for name in _names))(_function)
    rule(*_names)(_by_size(_function))


@rule("grid_sampler", "grid_sampler_2d")
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    if x.rank != 4:
        raise UnsupportedError("only 2 spatial dims are supported")
    require({mode, padding} <= {0, 1, 2}, f"unknown mode {mode} or padding {padding}")
    names = {"mode": GRID_MODES[mode], "padding": GRID_PADDINGS[padding]}
    return x.op("grid_sampler_2d", grid, **names, align_corners=align_corners)
