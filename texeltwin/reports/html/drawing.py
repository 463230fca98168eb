"""The geometry of an error map's pictures, in the units of their SVG."""

from typing import NamedTuple

import numpy as np

from texeltwin.fuzz.verdicts.error_map import Level, Picture
from texeltwin.reference.dtypes import Array, Shape

# From one cell to the next, and the extra room after each texel.
_PITCH, _TEXEL_GAP = 10, 4
# A picture is scaled to about this many pixels, with cells between these sizes.
_WIDTH, _AREA, _SMALLEST, _LARGEST = 470, 110_000, 4.4, 24


class Plane(NamedTuple):
    title: str
    # Each cell is a short, thick stroke, which takes a fifth of the bytes of a rect.
    paths: dict[Level, str]


class Drawing(NamedTuple):
    planes: list[Plane]
    width: int
    height: int
    scale: float


def _paths(cells: Array, pitch: int) -> dict[Level, str]:
    return {
        Level(level): "".join(
            f"M{column * pitch + lane * _PITCH} {row * _PITCH}h9"
            for row, column, lane in np.argwhere(cells == level).tolist()
        )
        for level in np.unique(cells).tolist()
    }


def draw(picture: Picture, leading: Shape) -> Drawing:
    """Lay out a picture. `leading` is the sizes of the dims that number its planes."""
    _, rows, columns, lanes = picture.cells.shape
    count, step = picture.sizes[0], picture.steps[0]
    pitch = lanes * _PITCH + _TEXEL_GAP * (lanes > 1)

    def title(first: int) -> str:
        ends = dict.fromkeys([first, min(first + step, count) - 1])
        return " to ".join(",".join(map(str, np.unravel_index(x, leading))) for x in ends)

    planes = [
        Plane(title(i * step) if leading else "", _paths(cells, pitch))
        for i, cells in enumerate(picture.cells)
    ]
    cell = min((_AREA / picture.cells.size) ** 0.5, _WIDTH * _PITCH / (columns * pitch), _LARGEST)
    return Drawing(planes, columns * pitch, rows * _PITCH, max(cell, _SMALLEST) / _PITCH)
