"""Pictures of a layout: each texel as four lanes, each lane labelled with its element's index."""

import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.text import Text

from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import require
from texeltwin.reference.layout import PACKED_DIMS, Layout, ceil_div
from texeltwin.reference.prepack import prepack_conv
from texeltwin.reports.terminal import unescaped

MAX_DRAWN = 1 << 16
_MAX_PREPACKED = 1 << 26
_TERMINAL_ROWS, _TITLE_WIDTH = 16, 12
# A buffer is shown in fours as well, with this many to a row.
_BUFFER_ROW = 8
# Successive indices along the packed dim get successive colours.
_COLOURS = ("#4e9be6", "#e6894e", "#4eb57a", "#c76fd6", "#c9ae3c", "#49b9c2", "#e0667a")
_PADDING_COLOUR = "#8a8a8a"
# In the SVG's pixels. Planes are set side by side up to the page's width.
_CHARACTER, _LINE, _GAP, _PAGE = 8, 16, 6, 1200
# An element's index, or None for padding.
Lane = Shape | None


class Weight(NamedTuple):
    # The weight as PyTorch holds it.
    source: Layout
    method: str
    groups: int


class Row(NamedTuple):
    z: int
    title: str
    texels: list[list[Lane]]


@dataclass(frozen=True)
class Grid:
    layout: Layout
    # The convolution weight that the layout holds, if it is a prepacked one.
    weight: Weight | None = None

    @functools.cached_property
    def _numbers(self) -> Array:
        """The prepacked weight whose elements count from 1."""
        assert self.weight
        source, method, groups = self.weight
        require(
            self.layout.numel <= _MAX_PREPACKED, f"the weight has over {_MAX_PREPACKED} elements"
        )
        numbers = np.arange(1, source.numel + 1, dtype=np.int32)
        return prepack_conv(numbers.reshape(source.sizes), method, groups)

    def position(self, index: Shape) -> Shape:
        if not self.weight:
            return self.layout.position(index)
        (number,) = self.weight.source.position(index)
        z, y, x, lane = map(int, np.argwhere(self._numbers == number + 1)[0])
        return x, y, z, lane

    def elements(self, place: Shape) -> list[Lane]:
        """What is at a buffer's offset, in a texel, or in one lane of it."""
        if not self.layout.is_texture:
            return [self.layout.index_at(place)]
        texel, extents = (*place, 0)[:3], self.layout.extents
        require(len(place) in (2, 3, 4), f"a texel is x,y,z, or x,y,z,lane, not {place}")
        inside = all(0 <= i < n for i, n in zip(texel, extents))
        require(inside, f"texel {texel} is outside the image extents {extents}")
        lanes = place[3:] or range(4)
        require(0 <= lanes[0] < 4, f"a lane is 0, 1, 2 or 3, not {lanes[0]}")
        if not self.weight:
            return [self.layout.index_at((*texel, lane)) for lane in lanes]
        numbers = self._numbers[texel[::-1]][list(lanes)].tolist()
        return [self.weight.source.index_at((n - 1,)) if n else None for n in numbers]

    def columns(self, most: int) -> list[str]:
        """The titles of the first columns."""
        if self.layout.is_texture:
            return [f"x={x}" for x in range(min(self.layout.extents[0], most))]
        return [f"+{4 * x}" for x in range(min(ceil_div(self.layout.numel, 4), _BUFFER_ROW, most))]

    def rows(self, columns: int) -> Iterator[Row]:
        layout = self.layout
        if not layout.numel:
            return
        if layout.is_texture:
            _, height, depth = layout.extents
            for z, y in (divmod(row, height) for row in range(height * depth)):
                yield Row(z, f"z={z} y={y}", [self.elements((x, y, z)) for x in range(columns)])
            return
        for start in range(0, layout.numel, 4 * columns):
            offsets = range(start, min(start + 4 * columns, layout.numel))
            lanes = [layout.index_at((i,)) for i in offsets]
            yield Row(0, str(start), [lanes[i : i + 4] for i in range(0, len(lanes), 4)])

    def colour(self, lane: Lane) -> str:
        if lane is None:
            return _PADDING_COLOUR
        packed = len(lane) - 1 - self.layout.packed_dim
        if self.weight:
            packed = int(self.weight.method == "transposed")  # The output channel.
        return _COLOURS[lane[packed] % len(_COLOURS) if packed >= 0 else 0]

    @property
    def label_width(self) -> int:
        sizes = (self.weight.source if self.weight else self.layout).sizes
        return max(len(_label(tuple(max(size - 1, 0) for size in sizes))), len("x=00"))

    @property
    def title(self) -> str:
        layout = self.layout
        if self.weight:
            return f"Weight {list(self.weight.source.sizes)}, prepacked as {self.weight.method}"
        if layout.is_texture:
            how = f"{PACKED_DIMS[layout.packed_dim]} packed, axis map {list(layout.axis_map)}"
            return f"{list(layout.sizes)} in a {layout.storage}, {how}"
        return f"{list(layout.sizes)} in a buffer, dim order {list(layout.dim_order)}"

    @property
    def key(self) -> str:
        if self.layout.is_texture:
            return (
                "A texel's four lanes run down. Each shows its element's index, or · for padding."
            )
        return "Offsets run down in fours. Each shows its element's index."


def _label(lane: Lane) -> str:
    return "·" if lane is None else ",".join(map(str, lane)) or "()"


def print_grid(grid: Grid) -> None:
    """Print as much of the grid as fits a terminal."""
    console = Console(file=unescaped(sys.stdout), soft_wrap=True, highlight=False, markup=False)
    width = grid.label_width + 2
    columns = grid.columns(max((console.width - _TITLE_WIDTH) // width, 1))
    rows = list(itertools.islice(grid.rows(len(columns)), _TERMINAL_ROWS + 1))
    if not rows:
        return
    console.print(f"\n{grid.key}\n\n{'':{_TITLE_WIDTH}}{''.join(x.center(width) for x in columns)}")
    for _, title, texels in rows[:_TERMINAL_ROWS]:
        for i in range(len(texels[0])):
            lanes = [x[i] for x in texels if i < len(x)]
            labels = (Text(_label(x).center(width), grid.colour(x)) for x in lanes)
            console.print(Text(f"{'' if i else title:{_TITLE_WIDTH}}") + Text().join(labels))
        console.print()
    layout = grid.layout
    if len(rows) > _TERMINAL_ROWS or (layout.is_texture and layout.extents[0] > len(columns)):
        svg = "--svg, " if layout.staging_numel <= MAX_DRAWN else ""
        console.print(f"This is only part of it: see {svg}--element and --texel.")


def svg_of(grid: Grid) -> str:
    require(grid.layout.staging_numel <= MAX_DRAWN, f"an SVG holds up to {MAX_DRAWN} elements")
    columns = grid.columns(MAX_DRAWN)
    planes = [list(x) for _, x in itertools.groupby(grid.rows(len(columns)), lambda row: row.z)]
    lane_width, margin, top = _CHARACTER * (grid.label_width + 1), _CHARACTER * _TITLE_WIDTH, 52
    pitch_x, pitch_y = lane_width + _GAP, 4 * _LINE + _GAP
    plane_width = margin + pitch_x * len(columns)
    plane_height = 2 * _LINE + pitch_y * max(map(len, planes), default=0)
    across = max(min(_PAGE // plane_width, len(planes)), 1)
    parts = [
        f'<text x="8" y="20" text-anchor="start" font-weight="bold">{grid.title}</text>',
        f'<text x="8" y="38" text-anchor="start">{grid.key}</text>',
    ]

    def text(middle: int, y: int, words: str) -> None:
        parts.append(f'<text x="{middle}" y="{y + _LINE - 4}">{words}</text>')

    for z, rows in enumerate(planes):
        left, y = z % across * plane_width + margin, top + z // across * plane_height
        for column, title in enumerate(columns):
            text(left + column * pitch_x + lane_width // 2, y, title)
        for row, (_, title, texels) in enumerate(rows):
            text(left - margin // 2, y + _LINE + row * pitch_y, title)
            for column, texel in enumerate(texels):
                for i, lane in enumerate(texel):
                    x, lane_y = left + column * pitch_x, y + (i + 1) * _LINE + row * pitch_y
                    box = f'x="{x}" y="{lane_y}" width="{lane_width}" height="{_LINE - 1}"'
                    paint = f'fill="{grid.colour(lane)}" opacity="{0.2 if lane is None else 0.6}"'
                    parts.append(f"<rect {box} {paint}/>")
                    text(x + lane_width // 2, lane_y, _label(lane))
    width = max(across * plane_width, _CHARACTER * (max(len(grid.title), len(grid.key)) + 1))
    height = top + ceil_div(len(planes), across) * plane_height
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    style = 'font-family="monospace" font-size="12" text-anchor="middle"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join([head, background, *parts, "</svg>\n"])
