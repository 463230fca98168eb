"""The ways in which product.glsl can divide a product among invocations."""

import functools
import itertools
import math
from typing import Any, NamedTuple

from texeltwin.reference.layout import ceil_div

# What a generic kernel has room for. Lavapipe's compile time grows with each of its arrays.
_MAX_ROWS, _MAX_VECTORS, _MAX_LEFT_LOADS, _MAX_RIGHT_LOADS = 8, 16, 8, 2
# Shared memory is taken from the L1 cache, so adding up slices claims no more than this for itself.
_HANDING_BYTES = 16384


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
    def vector_bytes(self) -> int:
        """Of four elements of an operand, in shared memory."""
        return 8 if self.side else 16

    @property
    def _staged_bytes(self) -> int:
        pad, steps = 2 if self.side else 1, self.block_steps
        vectors = self.block_rows * (steps + pad) + 4 * steps * (self.block_quads + pad)
        return bool(self.turns) * vectors * self.vector_bytes

    @property
    def _unit_bytes(self) -> int:
        """Of one unit of sums from every worker."""
        return 4 * (self.side**2 or 4) * self.workgroup // self.subgroup

    @property
    def handful(self) -> int:
        """How many units each worker hands over at a time, to be added up and finished."""
        room = max(self._staged_bytes, _HANDING_BYTES, self._unit_bytes) // self._unit_bytes
        return math.gcd(self.rows * self.columns, 1 << room.bit_length() - 1)

    @property
    def shared_bytes(self) -> int:
        hands_over = self.side > 0 or self.slices > 1
        return max(self._staged_bytes, hands_over * self.handful * self._unit_bytes, 16)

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
    names = ("block_rows", "block_quads", "block_steps", "slices", "handful")
    params = {name: getattr(tile, name) for name in names}
    if not specialized:
        params["vectors_in_use"] = tile.shared_bytes // tile.vector_bytes
    macros: dict[str, Any] = {
        "WORKGROUP": tile.workgroup,
        "SHARED_VECTORS": (tile.shared_bytes if specialized else shared_bytes) // tile.vector_bytes,
    }
    if tile.turns:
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
        "STAGED": int(tile.turns > 0),
        "MAX_TILE_ROWS": tile.rows if specialized else _MAX_ROWS,
        "MAX_TILE_VECTORS": tile.rows * tile.columns if specialized else _MAX_VECTORS,
        # Only small products are sliced, and for them less code is faster.
        "TURNS": "UNROLL" if specialized and tile.slices == 1 else "[[dont_unroll]]",
    }


def _possible(tile: Tile, invocations: int, shared_bytes: int) -> bool:
    left, right = tile.loads
    stages = (
        left <= _MAX_LEFT_LOADS
        and right <= _MAX_RIGHT_LOADS
        and tile.workgroup % math.lcm(tile.block_steps, tile.block_quads) == 0
    )
    return (
        tile.workgroup <= invocations
        # A core has too few registers for the largest tiles in the largest workgroups.
        and (tile.workgroup <= 256 or tile.rows * tile.columns <= 8)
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
        for workgroup in sorted({min(invocations, size) for size in (128, 256, 512)})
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
    blocks = ((1, 1), (2, 1), (2, 2), (4, 1), (4, 2), (4, 4))
    workers = [(*x, count // math.prod(x)) for count in (4, 8, 16) for x in blocks]
    workers = [x for x in workers if x[2]]
    tiles = (
        Tile(*a, *b, turns, side, subgroup)
        for a, b, turns in itertools.product(shapes, workers, (1, 2, 4, 8))
    )
    return tuple(tile for tile in tiles if _possible(tile, invocations, shared_bytes))
