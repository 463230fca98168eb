"""A model of how long a device takes over a product with a given tile."""

import math
import operator

from texeltwin.accelerated.lowering.gemm.tiles import Product, Tile
from texeltwin.accelerated.lowering.profile import Weights
from texeltwin.reference.layout import ceil_div

# A large tile takes a CPU long to compile, which a small product would never earn back.
_COMPILING = 45
_THREADS, _REGISTERS, _SHARED_BYTES = 2048, 65536, 200_000


def family_of(tile: Tile) -> int:
    """0 reads its operands directly, 1 stages them in shared memory, and 2 is cooperative."""
    return 2 if tile.side else 1 if tile.iterations else 0


def terms(tile: Tile, product: Product, cores: int) -> tuple[tuple[float, ...], ...]:
    """The terms of a pass's throughput on one core, of its latency, and of the costs paid once."""
    units, iterations = tile.rows * tile.columns, tile.iterations or 1
    loads = tile.loads[0] + 4 * tile.loads[1] if tile.iterations else tile.rows + 4 * tile.columns
    registers = tile.workgroup * (
        32 + units * (8 if tile.side else 6) + loads * tile.vector_bytes // 4
    )
    resident = min(
        _THREADS // tile.workgroup, _REGISTERS // registers, _SHARED_BYTES // tile.shared_bytes
    )
    groups = ceil_div(tile.workgroups(product), cores)
    waves, warps = ceil_div(groups, max(resident, 1)), groups * tile.workgroup / 32
    reads = iterations * (tile.rows + tile.columns * (1 if tile.side else 4))
    traffic = groups * tile.block_k_steps * (tile.block_rows + 4 * tile.block_quads)
    finished = units if tile.side else ceil_div(units, tile.k_splits)
    work, splits = warps * iterations * units, tile.k_splits > 1
    return (
        (work, work if splits else 0, warps * reads, warps * loads, traffic, warps),
        (waves, waves * iterations * units, waves * reads, waves * loads),
        (
            waves * units if splits else 0,
            waves * finished,
            waves * tile.k_splits,
            warps * units,
            warps * finished,
            waves,
            # The size of the code, which is slow to fetch in the first iteration.
            loads + units * (iterations if tile.side or tile.k_splits == 1 else 1),
            1,
        ),
    )


def nanoseconds(tile: Tile, product: Product, cores: int, weights: Weights) -> float:
    """The time on a GPU, where each pass is limited by throughput or by latency."""
    pairs = zip(terms(tile, product, cores), weights[family_of(tile)])
    throughput, latency, ending = (sum(map(operator.mul, *pair)) for pair in pairs)
    return float(tile.passes(product) * math.hypot(throughput, latency) + ending)


def cpu_cost(tile: Tile, product: Product) -> int:
    """On lavapipe, loading a vector costs as much as updating two vectors of sums."""
    units = tile.rows * tile.columns
    running = (
        tile.workgroups(product) * product.k_steps * (units + 2 * (tile.rows + 4 * tile.columns))
    )
    return running + _COMPILING * units**2
