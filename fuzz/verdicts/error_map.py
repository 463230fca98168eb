"""Where a wrong tensor is wrong, among its elements and in its memory, at a size fit to draw."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.layout import Layout, ceil_div
from texeltwin.reference.op import distance

MAX_CELLS = 4096
# The most planes, rows, and cells in a row that a picture has.
_MAX_SIDE = 96
_MAX_LISTED = 8
# An error within this many bounds is more likely lost precision than a wrong index.
NEAR = 10
BUFFER_ROW = 32


class Level(IntEnum):
    """How wrong an element is. A cell that stands for several elements shows the highest."""

    PADDING = 0
    UNJUDGED = 1
    EXACT = 2
    WITHIN = 3
    NEAR = 4
    FAR = 5
    NOT_FINITE = 6


class Picture(NamedTuple):
    # Levels, as [plane, row, column, lane]. Only a texture has more than one lane.
    cells: Array
    # How many planes, rows and columns there really are, and how many of them a cell stands for.
    sizes: Shape
    steps: Shape


@dataclass(frozen=True)
class Element:
    # None for padding, and in a prepacked weight.
    index: Shape | None
    # None in a backend that cannot be observed.
    position: Shape | None
    got: float
    expected: float
    bound: float


@dataclass(frozen=True)
class ErrorMap:
    shape: Shape
    layout: Layout | None
    tensor: Picture | None
    memory: Picture | None
    counts: dict[Level, int]
    first_wrong: list[Element]


def _picture(levels: Array) -> Picture:
    sizes, lanes = levels.shape[:3], levels.shape[3]
    steps = [
        ceil_div(n, most) for n, most in zip(sizes, (_MAX_SIDE, _MAX_SIDE, _MAX_SIDE // lanes))
    ]
    while math.prod(shown := list(map(ceil_div, sizes, steps))) * lanes > MAX_CELLS:
        # Planes merge first: most patterns lie within one.
        steps[int(np.argmax(np.multiply(np.subtract(shown, 1), (4, 1, 1))))] *= 2
    for axis, (size, step) in enumerate(zip(sizes, steps)):
        levels = np.maximum.reduceat(levels, np.arange(0, size, step), axis)
    return Picture(levels, sizes, tuple(steps))


def _of_tensor(levels: Array) -> Picture:
    return _picture(levels.reshape(-1, *np.atleast_2d(levels).shape[-2:], 1))


def _of_memory(levels: Array) -> Picture:
    if levels.ndim == 1:
        width = min(levels.size, BUFFER_ROW)
        levels = np.pad(levels, (0, -levels.size % width)).reshape(1, -1, width, 1)
    return _picture(levels)


def _counts(levels: Array) -> dict[Level, int]:
    return {level: n for level in Level if (n := int(np.count_nonzero(levels == level)))}


def _first_wrong(levels: Array) -> list[Shape]:
    places = np.flatnonzero(levels >= Level.NEAR)[:_MAX_LISTED]
    return [tuple(map(int, np.unravel_index(place, levels.shape))) for place in places]


def of_values(got: Array, expected: Estimate, layout: Layout | None) -> ErrorMap:
    """The map of a result with some elements outside their bounds."""
    accepted, error = expected.accepts(got), expected.error
    with np.errstate(all="ignore"):
        gap = distance(got, expected.value)
        rules = {
            Level.UNJUDGED: error == np.inf,
            Level.EXACT: accepted & (gap == 0),
            Level.WITHIN: accepted,
            Level.NOT_FINITE: ~np.isfinite(got),
            Level.NEAR: gap < NEAR * error,
        }
    levels = np.select(list(rules.values()), list(map(np.uint8, rules)), np.uint8(Level.FAR))
    listed = [
        Element(
            at,
            layout.position(at) if layout else None,
            got[at].item(),
            expected.value[at].item(),
            float(error[at]),
        )
        for at in _first_wrong(levels)
    ]
    memory = _of_memory(layout.pack(levels)) if layout else None
    return ErrorMap(got.shape, layout, _of_tensor(levels), memory, _counts(levels), listed)


def bits_differ(got: Array, expected: Array) -> Array:
    """Where the bits differ, but for a changed NaN or a flushed subnormal, which Vulkan allows."""
    bits = f"u{got.itemsize}"
    unequal: Array = got.view(bits) != expected.view(bits)
    if expected.dtype.kind == "f":
        subnormal = (expected != 0) & (np.abs(expected) < np.finfo(expected.dtype).tiny)
        unequal &= ~(np.isnan(got) & np.isnan(expected) | subnormal & (got == 0))
    return unequal


def of_memory(got: Array, expected: Array, layout: Layout, weight: Shape | None) -> ErrorMap:
    """The map of an upload or a prepacked `weight`, in which every bit counts, padding too."""
    right = np.uint8(Level.EXACT) if weight else layout.pack(np.full(layout.sizes, Level.EXACT))
    wrong = np.where(np.isfinite(got), Level.FAR, Level.NOT_FINITE)
    levels = np.where(bits_differ(got, expected), wrong, right).astype(np.uint8)
    listed = []
    for at in _first_wrong(levels):
        position = (*at[2::-1], *at[3:])
        index = None if weight else layout.index_at(position)
        listed.append(Element(index, position, got[at].item(), expected[at].item(), 0.0))
    tensor = None if weight else _of_tensor(layout.unpack(levels))
    shape = weight or layout.sizes
    return ErrorMap(shape, layout, tensor, _of_memory(levels), _counts(levels), listed)
