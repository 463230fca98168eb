"""A model of how long a device takes over a product with a given tile.

The GPU's weights are fitted to what `benchmarks/tiles.py` measured on an H200, to minimize both the
error in log time and the time lost by choosing the tile that it ranks first.
"""

import math
import operator

from texeltwin.accelerated.tiles import Product, Tile
from texeltwin.reference.layout import ceil_div

# Nanoseconds for each of the `terms`.
WEIGHTS = {
    "direct": (
        (3.6, 0.12, 0.19, 8.1), (160.0, 22.0, 3.1, 3.1), (22.0, 59.0, 3.3, 5.5, 3200.0),
    ),
    "staged": (
        (2.3, 0.39, 0.27, 4.9), (420.0, 0, 0, 0.3), (0.017, 57.0, 0.017, 9.2, 3000.0),
    ),
    "cooperative": (
        (0, 0.11, 0.19, 18.0), (300.0, 16.0, 0, 9.6), (0, 0.024, 0.12, 40.0, 3300.0),
    ),
}  # fmt: skip
# A large tile takes a CPU long to compile, which a small product would never earn back.
_COMPILING = 45
_THREADS, _REGISTERS, _SHARED_BYTES = 2048, 65536, 200_000


def family_of(tile: Tile) -> str:
    return "cooperative" if tile.side else "staged" if tile.turns else "direct"


def terms(tile: Tile, product: Product, cores: int) -> tuple[tuple[float, ...], ...]:
    """What a pass asks of one core, what it makes one workgroup wait for, and what comes once."""
    units, turns = tile.rows * tile.columns, tile.turns or 1
    registers = tile.workgroup * (48 + units * (8 if tile.side else 7))
    resident = min(
        _THREADS // tile.workgroup, _REGISTERS // registers, _SHARED_BYTES // tile.shared_bytes
    )
    groups = ceil_div(tile.workgroups(product), cores)
    waves, warps = ceil_div(groups, max(resident, 1)), groups * tile.workgroup / 32
    reads = turns * (tile.rows + tile.columns * (1 if tile.side else 4))
    loads = tile.loads[0] + 4 * tile.loads[1] if tile.turns else reads
    traffic = groups * tile.block_steps * (tile.block_rows + 4 * tile.block_quads)
    finished = units if tile.side else ceil_div(units, tile.slices)
    return (
        (warps * turns * units, warps * reads, traffic, warps),
        (waves, waves * turns * units, waves * reads, waves * loads),
        (
            waves * units * (tile.slices > 1),
            waves * finished,
            waves * tile.slices,
            warps * units,
            1,
        ),
    )


def nanoseconds(tile: Tile, product: Product, cores: int) -> float:
    """Each pass is bound by what one core must get through, or by one workgroup's waiting."""
    pairs = zip(terms(tile, product, cores), WEIGHTS[family_of(tile)])
    throughput, latency, ending = (sum(map(operator.mul, *pair)) for pair in pairs)
    return float(tile.passes(product) * math.hypot(throughput, latency) + ending)


def cpu_cost(tile: Tile, product: Product) -> int:
    """On lavapipe a vector takes as long to load, lane by lane, as two units of sums to update."""
    units = tile.rows * tile.columns
    running = (
        tile.workgroups(product) * product.steps * (units + 2 * (tile.rows + 4 * tile.columns))
    )
    return running + _COMPILING * units**2
