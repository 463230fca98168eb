"""A model of how long a device takes over a product with a given tile.

`benchmarks/tile_fit.py` fitted the GPU's weights to times from an H200, to minimize both the error
in log time and the time lost by choosing the tile that the model ranks first.
"""

import math
import operator

from texeltwin.accelerated.lowering.gemm.tiles import Product, Tile
from texeltwin.reference.layout import ceil_div

# Nanoseconds for each of the `terms`.
WEIGHTS = {
    "direct": (
        (0.61, 1.4, 0.11, 0.036, 0.18, 29),
        (230, 0, 0, 18),
        (0, 0, 19, 0, 0, 0.001, 160, 2200),
    ),
    "staged": (
        (0.94, 1.1, 0.82, 4.7, 0.1, 0),
        (38, 7.2, 0.13, 49),
        (33, 95, 30, 8.1, 4.5, 1000, 21, 2100),
    ),
    "cooperative": (
        (0, 0, 0.95, 1.3, 0.14, 0),
        (460, 5.3, 0, 0),
        (0, 95, 22, 21, 14, 0, 6, 3600),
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
    loads = tile.loads[0] + 4 * tile.loads[1] if tile.turns else tile.rows + 4 * tile.columns
    registers = tile.workgroup * (
        32 + units * (8 if tile.side else 6) + loads * tile.vector_bytes // 4
    )
    resident = min(
        _THREADS // tile.workgroup, _REGISTERS // registers, _SHARED_BYTES // tile.shared_bytes
    )
    groups = ceil_div(tile.workgroups(product), cores)
    waves, warps = ceil_div(groups, max(resident, 1)), groups * tile.workgroup / 32
    reads = turns * (tile.rows + tile.columns * (1 if tile.side else 4))
    traffic = groups * tile.block_steps * (tile.block_rows + 4 * tile.block_quads)
    finished = units if tile.side else ceil_div(units, tile.slices)
    work = warps * turns * units
    return (
        (work, work * (tile.slices > 1), warps * reads, warps * loads, traffic, warps),
        (waves, waves * turns * units, waves * reads, waves * loads),
        (
            waves * units * (tile.slices > 1),
            waves * finished,
            waves * tile.slices,
            warps * units,
            warps * finished,
            waves,
            # Code, which is slow to fetch for its first turn.
            loads + units * (turns if tile.side or tile.slices == 1 else 1),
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
