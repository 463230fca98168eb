"""Ops that read an image between its pixels."""

from typing import Any

import numpy as np

from texeltwin.reference.dtypes import FLOATS, NUMBERS, Array, Shape
from texeltwin.reference.errors import require
from texeltwin.reference.estimate import FLOAT32_MAX, TINY, ULP, Estimate, unjudged_where
from texeltwin.reference.op import Meta, check_rank, common_dtype
from texeltwin.reference.ops.pooling import declare_image_op, max_pool2d, resized_shape

GRID_MODES = ("bilinear", "nearest", "bicubic")
GRID_PADDINGS = ("zeros", "border", "reflection")
# While the result's height plus width is at most this, PyTorch uses another kernel on a CPU.
_SMALL_IMAGE = 128
Scales = tuple[float | None, ...]


def source_step(size: int, count: int, scale: float | None, align_corners: bool = False) -> float:
    """Input pixels per output pixel, rounded to fp32 as PyTorch has it."""
    if align_corners:
        return float(np.float32((size - 1) / (count - 1))) if count > 1 else 0.0
    return float(np.float32(1 / scale if scale else size / max(count, 1)))


def nearest_steps(plane: Shape, size: Shape, scales: Scales) -> list[float]:
    """For a small result, PyTorch ignores the factor of a dim that stays as it is or doubles."""
    small = sum(size) <= _SMALL_IMAGE
    return [
        source_step(old, new, None if small and new in (old, 2 * old) else scale)
        for old, new, scale in zip(plane, size, scales)
    ]


def linear_step(size: int, count: int, scale: float | None, align_corners: bool) -> float:
    """PyTorch copies a dim whose size does not change, whatever its factor."""
    return source_step(size, count, None if count == size else scale, align_corners)


def upsample_nearest2d(x: Array, *, size: Shape, scales: Scales) -> Array:
    for axis, count, step in zip((-2, -1), size, nearest_steps(x.shape[-2:], size, scales)):
        sources = np.arange(count, dtype=np.float32) * np.float32(step)
        x = x.take(sources.astype(int), axis, mode="clip")
    return x


declare_image_op("upsample_nearest2d", NUMBERS, resized_shape, upsample_nearest2d)


def _sources(size: int, count: int, scale: float | None, align_corners: bool) -> Array:
    shift = 0.0 if align_corners else 0.5
    centres = (np.arange(count) + shift) * linear_step(size, count, scale, align_corners) - shift
    return centres.clip(0, size - 1)


def upsample_bilinear2d(x: Array, *, size: Shape, scales: Scales, align_corners: bool) -> Array:
    for count, scale in zip(size[::-1], scales[::-1]):
        weight, low = np.modf(_sources(x.shape[-1], count, scale, align_corners))
        near, far = (x.take(low.astype(int) + step, -1, mode="clip") for step in (0, 1))
        x = (near * (1 - weight) + far * weight).mT
    return x


def _interpolation_error(x: Estimate, radius: int, slack: Array | float, pick: Any) -> Array:
    """The error of an interpolation whose weights' errors add up to `slack`.

    `pick` reads a plane at the pixel nearest to each sample. All taps are within `radius` of it.
    """
    window = {"kernel": (2 * radius + 1,) * 2, "padding": (radius, radius), "stride": (1, 1)}
    size, error = (
        pick(max_pool2d(a, ceil_mode=False, **window)) for a in (np.abs(x.value), x.error)
    )
    total = radius * (error + (size + error) * (slack + 8 * radius * ULP) + 8 * TINY)
    # Whether a weight of nearly zero meets a NaN or an infinity depends on rounding.
    return unjudged_where(~(size * radius**2 <= FLOAT32_MAX), total)


def _bilinear_bound(
    _: Array, x: Estimate, *, size: Shape, scales: Scales, align_corners: bool
) -> Array:
    plane = x.value.shape[-2:]
    rows, columns = map(_sources, plane, size, scales, [align_corners] * 2)
    slack = 8 * ULP * (rows[:, None] + columns + 2)
    nearest = np.rint(rows).astype(int)[:, None], np.rint(columns).astype(int)
    error = _interpolation_error(x, 1, slack, lambda a: a[..., nearest[0], nearest[1]])
    # The nearest pixel always has weight, so a NaN there is certain.
    certain = np.isnan(x.value) & (x.error == 0)
    error = np.where(certain[..., nearest[0], nearest[1]], 0.0, error)
    # A million pixels out, a position in fp32 may be beside other pixels altogether.
    return unjudged_where(slack >= 1, error)


declare_image_op("upsample_bilinear2d", FLOATS, resized_shape, upsample_bilinear2d, _bilinear_bound)


def _grid_shape(x: Meta, grid: Meta, *, mode: str, padding: str, align_corners: bool) -> Meta:
    check_rank("the input", x, 4)
    check_rank("the grid", grid, 4)
    suits = grid.shape[0] == x.shape[0] and grid.shape[3] == 2 and min(x.shape[2:]) > 0
    require(suits, f"a grid of shape {grid.shape} does not suit shape {x.shape}")
    require(mode in GRID_MODES and padding in GRID_PADDINGS, f"unknown mode {mode} or {padding}")
    return Meta(x.shape[:2] + grid.shape[1:3], common_dtype(x, grid))


def _pixel(coordinate: Array, size: int, align_corners: bool) -> Array:
    """Map [-1, 1] to pixels. Beyond a million a sample is unjudged, and need only be finite."""
    unit = (np.nan_to_num(coordinate).clip(-1e6, 1e6) + 1) / 2
    return np.asarray(unit * (size - 1) if align_corners else unit * size - 0.5)


def _apply_padding(pixel: Array, size: int, padding: str, align_corners: bool) -> Array:
    if padding == "zeros":
        return pixel
    if padding == "reflection":
        edge, width = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
        pixel = edge + width - np.abs((pixel - edge) % (2 * width) - width)
    return pixel.clip(0, size - 1)


def _cubic(gap: Array) -> Array:
    """The bicubic weight at this distance: Keys' kernel with a = -0.75."""
    near = (1.25 * gap - 2.25) * gap * gap + 1
    return np.asarray(np.where(gap <= 1, near, ((-0.75 * gap + 3.75) * gap - 6) * gap + 3))


def _taps(
    coordinate: Array, size: int, *, mode: str, padding: str, align_corners: bool
) -> list[tuple[Array, Any]]:
    """The pixels that one axis of a sample reads, each with its weight."""
    pixel = _pixel(coordinate, size, align_corners)
    if mode == "bicubic":
        places = [np.floor(pixel) + step for step in (-1, 0, 1, 2)]
        return [
            (_apply_padding(at, size, padding, align_corners), _cubic(np.abs(pixel - at)))
            for at in places
        ]
    pixel = _apply_padding(pixel, size, padding, align_corners)
    if mode == "nearest":
        return [(np.rint(pixel), np.ones(pixel.shape))]
    low = np.floor(pixel)
    return [(low, low + 1 - pixel), (low + 1, pixel - low)]


def _read(x: Array, rows: Array, columns: Array) -> Array:
    """These pixels of x, as [N, C, *rows.shape[1:]], with zeros outside the plane."""
    inside = (rows >= 0) & (rows < x.shape[2]) & (columns >= 0) & (columns < x.shape[3])
    row, column = (np.where(inside, np.rint(at), 0).astype(int) for at in (rows, columns))
    picked = x[np.arange(len(x))[:, None, None], :, row, column]
    return np.where(inside[..., None], picked, 0).transpose(0, 3, 1, 2)


def grid_sampler_2d(x: Array, grid: Array, **attrs: Any) -> Array:
    rows = _taps(grid[..., 1], x.shape[2], **attrs)
    columns = _taps(grid[..., 0], x.shape[3], **attrs)
    terms = (_read(x, row, column) * (a * b)[:, None] for row, a in rows for column, b in columns)
    return np.asarray(sum(terms))


def _grid_bound(
    _: Array, x: Estimate, grid: Estimate, *, mode: str, padding: str, align_corners: bool
) -> Array:
    pixels, drifts, nearest = [], [], []
    for axis, size in ((1, x.value.shape[2]), (0, x.value.shape[3])):
        coordinate, error = grid.value[..., axis], grid.error[..., axis]
        drifts.append(size * (error + 6 * ULP * (np.abs(coordinate) + 2)))
        pixels.append(
            _apply_padding(_pixel(coordinate, size, align_corners), size, padding, align_corners)
        )
        nearest.append(np.rint(pixels[-1]).clip(0, size - 1))
    uncertain = ~(drifts[0] + drifts[1] < 0.25)
    if mode == "nearest":
        for pixel, drift in zip(pixels, drifts):
            uncertain |= np.rint(pixel - drift) != np.rint(pixel + drift)
        error = _read(x.error, np.rint(pixels[0]), np.rint(pixels[1]))
    else:
        radius = 2 if mode == "bicubic" else 1
        slack = 2 * radius * (drifts[0] + drifts[1])[:, None] + 32 * (radius - 1) * ULP
        error = _interpolation_error(x, radius, slack, lambda a: _read(a, *nearest))
    return unjudged_where(uncertain[:, None], error)


declare_image_op("grid_sampler_2d", FLOATS, _grid_shape, grid_sampler_2d, _grid_bound, jumps=True)
