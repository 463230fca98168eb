"""How tiled.glsl divides a product among invocations."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from texeltwin.accelerated.dispatch import Access
from texeltwin.accelerated.step import Step
from texeltwin.reference.layout import ceil_div

_MAX_ROWS, _MAX_VECTORS = 8, 16


class Product(NamedTuple):
    batches: int
    rows: int
    columns: int
    # The depth, in fours.
    steps: int


class Tile(NamedTuple):
    rows: int
    quads: int
    across: int
    slices: int
    workgroup: int

    @property
    def down(self) -> int:
        return self.workgroup // (self.across * self.slices)

    def workgroups(self, product: Product) -> int:
        across = ceil_div(product.columns, 4 * self.quads * self.across)
        return product.batches * ceil_div(product.rows, self.rows * self.down) * across


@functools.cache
def tiles(invocations: int) -> tuple[Tile, ...]:
    return tuple(
        Tile(rows, quads, across, slices, workgroup)
        for workgroup in sorted({min(invocations, size) for size in (128, 256)})
        for slices in (1, 2, 4, 8, 16, 32, 64)
        for across in (1, 2, 4, 8, 16, 32)
        for rows, quads in ((1, 1), (2, 1), (4, 1), (8, 1), (4, 2), (8, 2))
        if across * slices <= workgroup
    )


def _gpu_cycles(tile: Tile, product: Product, cores: int) -> float:
    groups = ceil_div(tile.workgroups(product), cores)
    warps = groups * tile.workgroup / 32
    steps = ceil_div(product.steps, tile.slices)
    vectors = tile.rows * tile.quads
    issue = 16 * vectors + 6 * tile.rows + 8 * tile.quads + 10
    in_warp = max(32 // (tile.across * tile.slices), 1)
    lines = tile.rows * max(in_warp, 2) + 4 * tile.quads * max(
        min(tile.slices, 32 // tile.across), 2
    )
    traffic = (
        groups * 16 * tile.slices * (tile.rows * tile.down + 4 * tile.quads * tile.across) / 24
    )
    return steps * max(300 + issue, warps * max(issue / 4, lines), traffic) + warps * vectors * 8


@functools.lru_cache(1024)
def best_tile(product: Product, invocations: int, cores: int, is_cpu: bool) -> Tile:
    if is_cpu:
        rows = 8 if product.rows >= 8 else 1
        return Tile(rows, 1, min(8, invocations), 1, min(128, invocations))
    return min(tiles(invocations), key=lambda tile: _gpu_cycles(tile, product, cores))


def dispatch_tiled(
    step: Step,
    shader: str,
    product: Product,
    y: Access,
    inputs: Mapping[str, Access],
    params: Mapping[str, Any],
    **defines: int,
) -> None:
    limits = step.limits
    tile = step.choose(
        tiles(step.max_workgroup),
        lambda: best_tile(product, step.max_workgroup, limits.cores, step.scheduler.is_cpu),
    )
    # A generic kernel also loops over its tile.
    per_step = 1 if step.specialized else 4
    if per_step * ceil_div(product.steps, tile.slices) > step.max_loops:
        tile = Tile(1, 1, 1, tile.workgroup, tile.workgroup)
    rows, vectors = (
        (tile.rows, tile.rows * tile.quads) if step.specialized else (_MAX_ROWS, _MAX_VECTORS)
    )
    room = 1 << (limits.shared_bytes // (16 * tile.workgroup)).bit_length() - 1
    shape = {
        "tile_rows": tile.rows,
        "tile_quads": tile.quads,
        "across": tile.across,
        "slices": tile.slices,
    }
    step.dispatch(
        shader,
        tile.workgroups(product),
        y,
        inputs,
        {**product._asdict(), **shape, **params},
        loops=per_step * ceil_div(product.steps, tile.slices),
        WORKGROUP=tile.workgroup,
        MAX_TILE_ROWS=rows,
        MAX_TILE_VECTORS=vectors,
        ROUND=min(vectors, room, 8),
        **defines,
    )
