"""The ways in which product.glsl can divide a product among invocations."""

import functools
import itertools
import math
from typing import Any, NamedTuple

from texeltwin.reference.layout import ceil_div

# What a generic kernel has room for. Lavapipe's compile time grows with each of its arrays.
_MAX_ROWS, _MAX_VECTORS, _MAX_LEFT_LOADS, _MAX_RIGHT_LOADS = 8, 16, 8, 2
# Shared memory is taken from the L1 cache, so adding up slices claims no more than this for itself.
_HANDING_VECTORS = 1024


class Product(NamedTuple):
    batches: int
    rows: int
    columns: int
    # The depth, in fours.
    steps: int


class Tile(NamedTuple):
    """A worker is an invocation, or with cooperative matrices a subgroup.

    Each keeps `rows` x `columns` units of sums. A unit is a row of four, or a matrix. A workgroup
    has `down` x `across` x `slices` workers, and those of one slice take the same steps.
    """

    rows: int
    columns: int
    down: int
    across: int
    slices: int
    # The units of depth that each worker takes from one block in shared memory. 0 stages nothing.
    turns: int = 0
    # Of a cooperative matrix, and of the subgroup that holds one.
    side: int = 0
    subgroup: int = 1

    @property
    def workgroup(self) -> int:
        return self.down * self.across * self.slices * self.subgroup

    @property
    def block_rows(self) -> int:
        return self.rows * self.down * (self.side or 1)

    @property
    def block_quads(self) -> int:
        return self.columns * self.across * (self.side or 4) // 4

    @property
    def block_steps(self) -> int:
        return self.slices * (self.turns or 1) * (self.side or 4) // 4

    @property
    def loads(self) -> tuple[int, int]:
        """How many items of each operand an invocation stages."""
        share = self.block_steps / self.workgroup
        return -int(-self.block_rows * share // 1), -int(-self.block_quads * share // 1)

    @property
    def staged_vectors(self) -> int:
        pad, steps = 2 if self.side else 1, self.block_steps
        return bool(self.turns) * (
            self.block_rows * (steps + pad) + 4 * steps * (self.block_quads + pad)
        )

    @property
    def handful(self) -> int:
        """How many vectors each invocation hands over at a time, when slices add up."""
        room = max(self.staged_vectors, _HANDING_VECTORS) // self.workgroup
        return math.gcd(self.rows * self.columns, 1 << room.bit_length() - 1)

    @property
    def shared_bytes(self) -> int:
        if self.side:
            return 8 * self.staged_vectors + 4 * self.side**2 * self.workgroup // self.subgroup
        return 16 * max(self.staged_vectors, self.handful * self.workgroup * (self.slices > 1), 1)

    def workgroups(self, product: Product) -> int:
        across = ceil_div(product.columns, 4 * self.block_quads)
        return product.batches * ceil_div(product.rows, self.block_rows) * across

    def passes(self, product: Product) -> int:
        return ceil_div(product.steps, self.block_steps)


@functools.cache
def settings(
    tile: Tile, specialized: bool, shared_bytes: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and the macros of its kernel."""
    params = {
        name: getattr(tile, name) for name in ("block_rows", "block_quads", "block_steps", "slices")
    }
    macros = {"WORKGROUP": tile.workgroup}
    if tile.turns:
        loads = tile.loads if specialized else (_MAX_LEFT_LOADS, _MAX_RIGHT_LOADS)
        macros |= {"LEFT_LOADS": loads[0], "RIGHT_LOADS": loads[1]}
    if tile.side:
        subgroups = tile.workgroup // tile.subgroup
        vectors = (
            tile.staged_vectors
            if specialized
            else (shared_bytes - 4 * tile.side**2 * subgroups) // 8
        )
        macros |= {
            "COOPERATIVE": 1,
            "SIDE": tile.side,
            "SUBGROUPS": subgroups,
            "SHARED_VECTORS": vectors,
        }
        return params, macros | {"TILE_ROWS": tile.rows, "TILE_COLUMNS": tile.columns}
    params |= {"tile_rows": tile.rows, "tile_quads": tile.columns, "handful": tile.handful}
    return params, macros | {
        "STAGED": int(tile.turns > 0),
        "SHARED_VECTORS": (tile.shared_bytes if specialized else shared_bytes) // 16,
        "MAX_TILE_ROWS": tile.rows if specialized else _MAX_ROWS,
        "MAX_TILE_VECTORS": tile.rows * tile.columns if specialized else _MAX_VECTORS,
    }


def _possible(tile: Tile, invocations: int, shared_bytes: int) -> bool:
    left, right = tile.loads
    stages = (
        left <= _MAX_LEFT_LOADS and right <= _MAX_RIGHT_LOADS and tile.block_steps <= tile.workgroup
    )
    return (
        tile.workgroup <= invocations
        and tile.shared_bytes <= shared_bytes
        and (stages or not tile.turns)
    )


@functools.cache
def plain_tiles(
    invocations: int, shared_bytes: int, staged: bool, specialized: bool
) -> tuple[Tile, ...]:
    shapes = [(4, 1), (8, 1), (4, 2), (8, 2)] + ([] if staged else [(1, 1), (2, 1)])
    if specialized and not staged:
        shapes += [(14, 4), (17, 4)]
    tiles = (
        Tile(*shape, workgroup // (across * slices), across, slices, turns)
        for workgroup in sorted({min(invocations, size) for size in (128, 256)})
        for slices in (1, 2, 4, 8, 16, 32, 64)
        for across in ((4, 8, 16) if staged else (1, 2, 4, 8, 16, 32))
        for turns in ((1, 2, 4, 8) if staged else (0,))
        for shape in shapes
        if across * slices <= workgroup
    )
    return tuple(tile for tile in tiles if _possible(tile, invocations, shared_bytes))


@functools.cache
def cooperative_tiles(
    invocations: int, shared_bytes: int, side: int, subgroup: int
) -> tuple[Tile, ...]:
    shapes = ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4))
    workers = ((2, 2, 1), (2, 1, 2), (1, 1, 4), (4, 2, 1), (2, 2, 2), (2, 1, 4), (1, 1, 8))
    tiles = (
        Tile(*a, *b, turns, side, subgroup)
        for a, b, turns in itertools.product(shapes, workers, (1, 2, 4))
    )
    return tuple(tile for tile in tiles if _possible(tile, invocations, shared_bytes))
