"""Chooses a tile for a product, and dispatches it."""

import functools
from collections.abc import Mapping
from typing import Any

from texeltwin.accelerated.dispatch import Access
from texeltwin.accelerated.limits import Limits
from texeltwin.accelerated.step import Step
from texeltwin.accelerated.tiles import Product, Tile, cooperative_tiles, plain_tiles, settings
from texeltwin.reference.layout import ceil_div


def cycles(tile: Tile, product: Product, cores: int) -> float:
    """A model of a GPU's time, fitted to what `benchmarks/tiles.py` measures."""
    groups = ceil_div(tile.workgroups(product), cores)
    depth, rows, columns = 4 * tile.block_steps, tile.block_rows, 4 * tile.block_quads
    units = tile.rows * tile.columns
    if tile.side:
        work = groups * depth * ((rows + columns) / 12 + rows * columns / 900)
        return tile.passes(product) * max(600, work) + 500 * units
    sums = (
        groups * depth * rows * columns / 128 * (1 + (tile.rows + 4 * tile.columns) / (4 * units))
    )
    traffic = groups * depth * (rows + columns) / 6
    return (
        tile.passes(product) * max(600, sums * (1 if tile.turns else 1.5), traffic)
        + groups * units * 50
    )


@functools.cache
def families(
    limits: Limits, invocations: int, subgroup: int, halves: bool
) -> tuple[tuple[Tile, ...], ...]:
    """The direct tiles, the staged ones and, for fp16 operands, the cooperative ones."""
    found = [plain_tiles(invocations, limits.shared_bytes, staged) for staged in (False, True)]
    if halves and limits.cooperative:
        found.append(
            cooperative_tiles(invocations, limits.shared_bytes, limits.cooperative, subgroup)
        )
    return tuple(filter(None, found))


@functools.lru_cache(1024)
def _best(
    product: Product, limits: Limits, invocations: int, subgroup: int, halves: bool, is_cpu: bool
) -> Tile:
    if is_cpu:
        return Tile(8 if product.rows >= 8 else 1, 1, min(128, invocations) // 8, 8, 1)
    tiles = (tile for family in families(limits, invocations, subgroup, halves) for tile in family)
    return min(tiles, key=lambda tile: cycles(tile, product, limits.cores))


def dispatch_product(
    step: Step,
    shader: str,
    product: Product,
    y: Access,
    inputs: Mapping[str, Access],
    params: Mapping[str, Any],
    **defines: Any,
) -> None:
    device = (
        step.limits,
        step.max_workgroup,
        step.scheduler.subgroup,
        inputs["x"].tensor.dtype == "float16",
    )
    family = step.choose("family", families(*device), lambda: ())
    tile = step.choose("tile", family, lambda: _best(product, *device, step.scheduler.is_cpu))
    # A generic kernel also loops over its tile.
    per_pass = 1 if step.specialized else 16 * (tile.turns or 1)
    if per_pass * tile.passes(product) > step.max_loops:
        tile, per_pass = Tile(1, 1, 1, 1, tile.workgroup), 1 if step.specialized else 4
    shape, macros = settings(tile, step.specialized, step.limits.shared_bytes)
    params = {**product._asdict(), **shape, **params}
    loops = per_pass * tile.passes(product)
    step.dispatch(
        shader, tile.workgroups(product), y, inputs, params, loops=loops, **macros, **defines
    )
