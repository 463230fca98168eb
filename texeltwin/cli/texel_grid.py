"""Pictures of a layout: each texel as four lanes, each lane labelled with its element's index."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.console import Console
from rich.text import Text

from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.errors import require
from texeltwin.reference.layout import Layout, ceil_div
from texeltwin.reference.prepack import prepack_conv

MAX_DRAWN = 1 << 16
_MAX_PREPACKED = 1 << 26
_TERMINAL_ROWS, _TITLE_WIDTH = 16, 12
_BUFFER_ROW = 8
# One for each place along the packed dim, in turn.
_COLOURS = ("#4e9be6", "#e6894e", "#4eb57a", "#c76fd6", "#c9ae3c", "#49b9c2", "#e0667a")
_PADDING_COLOUR = "#8a8a8a"
# An element's index, or None for padding.
Lane = Shape | None


@dataclass(frozen=True)
class Grid:
    layout: Layout
    # For a prepacked weight: its own sizes, the method and the groups.
    weight: tuple[Shape, str, int] | None = None

    @functools.cached_property
    def _numbers(self) -> Array:
        """The prepacked weight whose elements count from 1."""
        assert self.weight
        sizes, method, groups = self.weight
        require(
            self.layout.numel <= _MAX_PREPACKED, f"the weight has over {_MAX_PREPACKED} elements"
        )
        return prepack_conv(
            np.arange(1, math.prod(sizes) + 1, dtype=np.int32).reshape(sizes), method, groups
        )

    def position(self, index: Shape) -> Shape:
        if not self.weight:
            return self.layout.position(index)
        (number,) = Layout(self.weight[0], 0, "buffer").position(index)
        z, y, x, lane = map(int, np.argwhere(self._numbers == number + 1)[0])
        return x, y, z, lane

    def elements(self, place: Shape) -> list[Lane]:
        """What a texel holds, or a buffer at one offset."""
        if not self.layout.is_texture:
            return [self.layout.index_at(place)]
        place += (0,) * (len(place) == 2)
        lanes = [self.layout.index_at((*place, lane)) for lane in range(4)]
        if not self.weight:
            return lanes
        weight = Layout(self.weight[0], 0, "buffer")
        return [
            weight.index_at((n - 1,)) if n else None for n in self._numbers[place[::-1]].tolist()
        ]

    def rows(self, most_texels: int) -> Iterator[tuple[str, list[list[Lane]]]]:
        """Each row's title and first texels. A buffer is shown in fours as well."""
        layout = self.layout
        if layout.is_texture:
            width, height, depth = layout.image_extents
            for z, y in (divmod(row, height) for row in range(height * depth * bool(width))):
                yield (
                    f"z={z} y={y}",
                    [self.elements((x, y, z)) for x in range(min(width, most_texels))],
                )
            return
        length = 4 * min(_BUFFER_ROW, most_texels)
        for start in range(0, layout.numel, length):
            lanes = [layout.index_at((i,)) for i in range(start, min(start + length, layout.numel))]
            yield f"{start}", [lanes[i : i + 4] for i in range(0, len(lanes), 4)]

    def colour(self, lane: Lane) -> str:
        if lane is None:
            return _PADDING_COLOUR
        packed = len(lane) - 1 - self.layout.packed_dim
        if self.weight:
            packed = int(self.weight[1] == "transposed")  # The output channel.
        return _COLOURS[lane[packed] % len(_COLOURS) if packed >= 0 else 0]

    @property
    def label_width(self) -> int:
        sizes = self.weight[0] if self.weight else self.layout.sizes
        return len(_label(tuple(max(size - 1, 0) for size in sizes)))


def _label(lane: Lane) -> str:
    return "·" if lane is None else ",".join(map(str, lane)) or "()"


def print_grid(grid: Grid) -> None:
    """As much as suits a terminal. Each texel is a column of its four lanes."""
    console, width = Console(soft_wrap=True), grid.label_width + 2
    texels = max((console.width - _TITLE_WIDTH) // width, 1)
    rows = list(itertools.islice(grid.rows(texels), _TERMINAL_ROWS + 1))
    for title, row in rows[:_TERMINAL_ROWS]:
        console.print()
        for i in range(4):
            lanes = (Text(_label(x[i]).center(width), grid.colour(x[i])) for x in row if i < len(x))
            console.print(Text(f"{'' if i else title:{_TITLE_WIDTH}}") + Text().join(lanes))
    if len(rows) > _TERMINAL_ROWS or (grid.layout.is_texture and grid.layout.extents[0] > texels):
        console.print("\nThis is only part of it: see --svg, --element and --texel.")


def svg_of(grid: Grid) -> str:
    """Each texel is a column of its four lanes."""
    rows = list(grid.rows(MAX_DRAWN))
    lane_width, lane_height, gap, margin = 8 * grid.label_width + 10, 16, 6, 96
    pitch_x, pitch_y = lane_width + gap, 4 * lane_height + gap
    parts = []
    for row, (title, texels) in enumerate(rows):
        parts.append(
            f'<text x="{margin // 2}" y="{row * pitch_y + gap + 2 * lane_height}">{title}</text>'
        )
        for column, texel in enumerate(texels):
            for i, lane in enumerate(texel):
                x, y = margin + column * pitch_x, gap + row * pitch_y + i * lane_height
                box = f'width="{lane_width}" height="{lane_height - 1}" fill="{grid.colour(lane)}"'
                parts.append(f'<rect x="{x}" y="{y}" {box} opacity="0.6"/>')
                parts.append(
                    f'<text x="{x + ceil_div(lane_width, 2)}" y="{y + 12}">{_label(lane)}</text>'
                )
    width = margin + pitch_x * max((len(texels) for _, texels in rows), default=0)
    size = f'width="{width}" height="{gap + pitch_y * len(rows)}"'
    style = 'font-family="monospace" font-size="12" text-anchor="middle" style="background:white"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"]
    )
