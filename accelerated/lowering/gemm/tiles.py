"""The ways in which product.glsl can divide a matrix product among threads."""

import functools
import itertools
import math
from typing import Any, NamedTuple

from texeltwin.reference.layout import ceil_div

# What a generic kernel has room for. Lavapipe's compile time grows with each of its arrays.
_MAX_ROWS, _MAX_VECTORS, _MAX_LEFT_LOADS, _MAX_RIGHT_LOADS = 8, 16, 8, 2
# Shared memory is taken from the L1 cache, so the sums of split-K claim no more of it than this.
_SPLIT_K_BYTES = 16384


class Product(NamedTuple):
    batches: int
    rows: int
    columns: int
    # The depth K, in fours.
    k_steps: int


class Tile(NamedTuple):
    """How a workgroup's block of the result is divided among workers.

    A worker is a thread, or with cooperative matrices a subgroup. Each keeps `rows` x `columns`
    units of sums, where a unit is a vector of four or a cooperative matrix. A workgroup has `down`
    x `across` x `k_splits` workers, and each of the splits takes its own part of the depth.
    """

    rows: int
    columns: int
    down: int
    across: int
    k_splits: int
    # The units of depth that each worker takes from a block in shared memory. 0 stages nothing.
    iterations: int = 0
    # The side of a cooperative matrix, and the size of the subgroup that holds one.
    side: int = 0
    subgroup: int = 1

    @property
    def workgroup(self) -> int:
        return self.down * self.across * self.k_splits * self.subgroup

    @property
    def block_rows(self) -> int:
        return self.rows * self.down * (self.side or 1)

    @property
    def block_quads(self) -> int:
        return self.columns * self.across * (self.side or 4) // 4

    @property
    def block_k_steps(self) -> int:
        return self.k_splits * (self.iterations or 1) * (self.side or 4) // 4

    @property
    def loads(self) -> tuple[int, int]:
        """How many loads of each operand a thread stages in one pass."""
        share = self.block_k_steps / self.workgroup
        return -int(-self.block_rows * share // 1), -int(-self.block_quads * share // 1)

    @property
    def vector_bytes(self) -> int:
        """The size of four elements of an operand, in shared memory."""
        return 8 if self.side else 16

    @property
    def _staged_bytes(self) -> int:
        pad, k_steps = 2 if self.side else 1, self.block_k_steps
        vectors = self.block_rows * (k_steps + pad) + 4 * k_steps * (self.block_quads + pad)
        return vectors * self.vector_bytes if self.iterations else 0

    @property
    def _unit_bytes(self) -> int:
        """The size of one unit of sums from every worker."""
        return 4 * (self.side**2 or 4) * self.workgroup // self.subgroup

    @property
    def sums_per_round(self) -> int:
        """How many units each worker puts in shared memory at a time, to be added up and stored."""
        room = max(self._staged_bytes, _SPLIT_K_BYTES, self._unit_bytes) // self._unit_bytes
        return math.gcd(self.rows * self.columns, 1 << room.bit_length() - 1)

    @property
    def shared_bytes(self) -> int:
        sums = self.sums_per_round * self._unit_bytes if self.side or self.k_splits > 1 else 0
        return max(self._staged_bytes, sums, 16)

    def workgroups(self, product: Product) -> int:
        across = ceil_div(product.columns, 4 * self.block_quads)
        return product.batches * ceil_div(product.rows, self.block_rows) * across

    def passes(self, product: Product) -> int:
        return ceil_div(product.k_steps, self.block_k_steps)


@functools.cache
def settings(
    tile: Tile, specialized: bool, shared_bytes: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and the macros of a tile's kernel."""
    names = ("block_rows", "block_quads", "block_k_steps", "k_splits", "sums_per_round")
    params = {name: getattr(tile, name) for name in names}
    if not specialized:
        params["vectors_in_use"] = tile.shared_bytes // tile.vector_bytes
    macros: dict[str, Any] = {
        "WORKGROUP": tile.workgroup,
        "SHARED_VECTORS": (tile.shared_bytes if specialized else shared_bytes) // tile.vector_bytes,
    }
    if tile.iterations:
        loads = tile.loads if specialized else (_MAX_LEFT_LOADS, _MAX_RIGHT_LOADS)
        macros |= {"LEFT_LOADS": loads[0], "RIGHT_LOADS": loads[1]}
    if tile.side:
        return params, macros | {
            "COOPERATIVE": 1,
            "SIDE": tile.side,
            "SUBGROUPS": tile.workgroup // tile.subgroup,
            "TILE_ROWS": tile.rows,
            "TILE_COLUMNS": tile.columns,
        }
    return params | {"tile_rows": tile.rows, "tile_quads": tile.columns}, macros | {
        "STAGED": int(tile.iterations > 0),
        "MAX_TILE_ROWS": tile.rows if specialized else _MAX_ROWS,
        "MAX_TILE_VECTORS": tile.rows * tile.columns if specialized else _MAX_VECTORS,
        # Only small products split K, and for them less code is faster.
        "INNER_LOOP": "UNROLL" if specialized and tile.k_splits == 1 else "[[dont_unroll]]",
    }


def _possible(tile: Tile, invocations: int, shared_bytes: int) -> bool:
    left, right = tile.loads
    stages = (
        left <= _MAX_LEFT_LOADS
        and right <= _MAX_RIGHT_LOADS
        and tile.workgroup % math.lcm(tile.block_k_steps, tile.block_quads) == 0
    )
    return (
        tile.workgroup <= invocations
        # A core has too few registers for the largest tiles in the largest workgroups.
        and (tile.workgroup <= 256 or tile.rows * tile.columns <= 8)
        and tile.shared_bytes <= shared_bytes
        and (stages or not tile.iterations)
    )


@functools.cache
def plain_tiles(
    invocations: int, shared_bytes: int, staged: bool, specialized: bool
) -> tuple[Tile, ...]:
    shapes = [(4, 1), (8, 1), (4, 2), (8, 2)] + ([] if staged else [(1, 1), (2, 1)])
    if specialized and not staged:
        shapes += [(14, 4), (17, 4)]
    tiles = (
        Tile(*shape, workgroup // (across * k_splits), across, k_splits, iterations)
        for workgroup in sorted({min(invocations, size) for size in (128, 256, 512)})
        for k_splits in (1, 2, 4, 8, 16, 32, 64)
        for across in ((4, 8, 16) if staged else (1, 2, 4, 8, 16, 32))
        for iterations in ((1, 2, 4, 8) if staged else (0,))
        for shape in shapes
        if across * k_splits <= workgroup
    )
    return tuple(tile for tile in tiles if _possible(tile, invocations, shared_bytes))


@functools.cache
def cooperative_tiles(
    invocations: int, shared_bytes: int, side: int, subgroup: int
) -> tuple[Tile, ...]:
    shapes = ((1, 1), (1, 2), (2, 2), (2, 4), (4, 4))
    blocks = ((1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 4))
    workers = [(*x, count // math.prod(x)) for count in (4, 8, 16) for x in blocks]
    workers = [x for x in workers if x[2]]
    tiles = (
        Tile(*a, *b, iterations, side, subgroup)
        for a, b, iterations in itertools.product(shapes, workers, (1, 2, 4, 8))
    )
    return tuple(tile for tile in tiles if _possible(tile, invocations, shared_bytes))
