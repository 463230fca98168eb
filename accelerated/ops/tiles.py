"""The ways to divide a product among invocations, and which is likely the fastest.

The cost models are fitted to the timings that `benchmarks/tiles.py` gives.
"""

import functools
import itertools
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

    def blocks(self, rows: int, columns: int) -> int:
        return self.batches * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)


class Tile(NamedTuple):
    """For tiled.glsl."""

    rows: int
    quads: int
    across: int
    slices: int
    workgroup: int

    @property
    def block(self) -> tuple[int, int]:
        down = self.workgroup // (self.across * self.slices)
        return self.rows * down, 4 * self.quads * self.across

    def loops(self, product: Product) -> int:
        return ceil_div(product.steps, self.slices)

    def cycles(self, product: Product, cores: int) -> float:
        groups = ceil_div(product.blocks(*self.block), cores)
        warps, vectors = groups * self.workgroup / 32, self.rows * self.quads
        issue = 16 * vectors + 6 * self.rows + 8 * self.quads + 10
        in_warp = max(32 // (self.across * self.slices), 1)
        lines = self.rows * max(in_warp, 2) + 4 * self.quads * max(
            min(self.slices, 32 // self.across), 2
        )
        traffic = groups * 16 * self.slices * sum(self.block) / 24
        return (
            self.loops(product) * max(300 + issue, warps * max(issue / 4, lines), traffic)
            + warps * vectors * 8
        )

    def settings(self, step: Step) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters and the macros. A generic kernel has room for the largest tile."""
        rows, vectors = (
            (self.rows, self.rows * self.quads) if step.specialized else (_MAX_ROWS, _MAX_VECTORS)
        )
        room = 1 << (step.limits.shared_bytes // (16 * self.workgroup)).bit_length() - 1
        params = {
            "tile_rows": self.rows,
            "tile_quads": self.quads,
            "across": self.across,
            "slices": self.slices,
        }
        sizes = {"MAX_TILE_ROWS": rows, "MAX_TILE_VECTORS": vectors, "ROUND": min(vectors, room, 8)}
        return params, {"WORKGROUP": self.workgroup, **sizes}


class CooperativeTile(NamedTuple):
    """For cooperative.glsl."""

    tile_rows: int
    tile_columns: int
    tile_depth: int
    across: int
    down: int
    slices: int
    side: int
    workgroup: int

    @property
    def block(self) -> tuple[int, int]:
        return self.side * self.tile_rows * self.down, self.side * self.tile_columns * self.across

    @property
    def depth(self) -> int:
        return self.side * self.tile_depth * self.slices

    @property
    def shared_bytes(self) -> int:
        (rows, columns), subgroups = self.block, self.across * self.down * self.slices
        return (
            2 * rows * (self.depth + 8)
            + 2 * self.depth * (columns + 8)
            + 4 * subgroups * self.side**2
        )

    def loops(self, product: Product) -> int:
        return ceil_div(4 * product.steps, self.depth)

    def cycles(self, product: Product, cores: int) -> float:
        groups = ceil_div(product.blocks(*self.block), cores)
        rows, columns = self.block
        work = groups * self.depth * ((rows + columns) / 12 + rows * columns / 900)
        return self.loops(product) * max(600, work) + 500 * self.tile_rows * self.tile_columns

    def settings(self, step: Step) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {"COOPERATIVE": 1, **{name.upper(): x for name, x in self._asdict().items()}}


@functools.cache
def _plain_tiles(invocations: int) -> tuple[Tile, ...]:
    return tuple(
        Tile(rows, quads, across, slices, workgroup)
        for workgroup in sorted({min(invocations, size) for size in (128, 256)})
        for slices in (1, 2, 4, 8, 16, 32, 64)
        for across in (1, 2, 4, 8, 16, 32)
        for rows, quads in ((1, 1), (2, 1), (4, 1), (8, 1), (4, 2), (8, 2))
        if across * slices <= workgroup
    )


@functools.cache
def _cooperative_tiles(
    invocations: int, shared_bytes: int, side: int, subgroup: int
) -> tuple[CooperativeTile, ...]:
    matrices = ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4))
    subgroups = ((2, 2, 1), (1, 2, 2), (1, 1, 4), (2, 4, 1), (2, 2, 2), (1, 2, 4), (1, 1, 8))
    tiles = [
        CooperativeTile(
            *shape, depth, across, down, slices, side, subgroup * across * down * slices
        )
        for shape, depth, (across, down, slices) in itertools.product(
            matrices, (1, 2, 4), subgroups
        )
    ]
    return tuple(
        x
        for x in tiles
        if x.depth // 4 <= x.workgroup <= invocations and x.shared_bytes <= shared_bytes
    )


@functools.lru_cache(1024)
def _best(
    tiles: tuple[Tile | CooperativeTile, ...], product: Product, cores: int
) -> Tile | CooperativeTile:
    return min(tiles, key=lambda tile: tile.cycles(product, cores))


def _best_on_cpu(product: Product, invocations: int) -> Tile:
    return Tile(8 if product.rows >= 8 else 1, 1, min(8, invocations), 1, min(128, invocations))


def candidates(step: Step, halves: bool) -> tuple[Tile | CooperativeTile, ...]:
    """`halves` says that both operands are fp16."""
    limits, plain = step.limits, _plain_tiles(step.max_workgroup)
    if not (halves and limits.cooperative):
        return plain
    extra = _cooperative_tiles(
        step.max_workgroup, limits.shared_bytes, limits.cooperative, step.scheduler.subgroup
    )
    # Each is its own kernel even when generic, so there a few stand for all, and come up often.
    return plain + (extra if step.specialized else extra[1::7] * (len(plain) // len(extra[1::7])))


def dispatch_tiled(
    step: Step,
    shader: str,
    product: Product,
    y: Access,
    inputs: Mapping[str, Access],
    params: Mapping[str, Any],
    **defines: Any,
) -> None:
    tiles = candidates(step, halves=inputs["x"].tensor.dtype == "float16")

    def best() -> Tile | CooperativeTile:
        if step.scheduler.is_cpu:
            return _best_on_cpu(product, step.max_workgroup)
        return _best(tiles, product, step.limits.cores)

    tile = step.choose(tiles, best)
    # A generic kernel also loops over its tile.
    per_step = 1 if step.specialized else 16
    if per_step * tile.loops(product) > step.max_loops:
        tile = Tile(1, 1, 1, tile.workgroup, tile.workgroup)
    shape, macros = tile.settings(step)
    params = {**product._asdict(), **shape, **params}
    loops = per_step * tile.loops(product)
    step.dispatch(
        shader, product.blocks(*tile.block), y, inputs, params, loops=loops, **macros, **defines
    )
