"""Chooses a tile for a product, and dispatches it."""

import functools
from collections.abc import Mapping
from typing import Any

from texeltwin.accelerated.kernels.dispatch import Access, Choice
from texeltwin.accelerated.kernels.instrument import SHADOW_BYTES
from texeltwin.accelerated.lowering.context import Step
from texeltwin.accelerated.lowering.gemm.cost import cpu_cost, nanoseconds
from texeltwin.accelerated.lowering.gemm.tiles import (
    Product,
    Tile,
    cooperative_tiles,
    plain_tiles,
    settings,
)
from texeltwin.accelerated.vulkan.limits import Limits

_FACTORS = {"x", "other", "weight"}


def _room(limits: Limits, specialized: bool) -> int:
    """Bytes of shared memory for a tile. A generic kernel leaves some to the check for races."""
    return limits.shared_bytes - (0 if specialized else SHADOW_BYTES)


@functools.cache
def families(
    limits: Limits, invocations: int, subgroup: int, halves: bool, specialized: bool
) -> tuple[tuple[Tile, ...], ...]:
    """The direct tiles, the staged ones and, for fp16 operands, the cooperative ones."""
    room = _room(limits, specialized)
    found = [plain_tiles(invocations, room, staged, specialized) for staged in (False, True)]
    if halves and limits.cooperative:
        found.append(cooperative_tiles(invocations, room, limits.cooperative, subgroup))
    return tuple(filter(None, found))


@functools.lru_cache(1024)
def _best_on_cpu(product: Product, invocations: int, shared_bytes: int, specialized: bool) -> Tile:
    direct = plain_tiles(invocations, shared_bytes, False, specialized)
    return min((x for x in direct if x.slices == 1), key=lambda x: cpu_cost(x, product))


@functools.lru_cache(1024)
def _best_on_gpu(
    product: Product,
    limits: Limits,
    invocations: int,
    subgroup: int,
    halves: bool,
    specialized: bool,
) -> Tile:
    tiles = [
        tile
        for family in families(limits, invocations, subgroup, halves, specialized)
        for tile in family
    ]
    # Where it fills the device, this one was the fastest by a quarter, which the model misses.
    largest = Tile(4, 4, 2, 2, 1, 2, limits.cooperative, subgroup)
    if halves and largest in tiles and largest.workgroups(product) >= 4 * limits.cores:
        return largest
    in_registers = (tile for tile in tiles if tile.rows * tile.columns <= 16)
    return min(in_registers, key=lambda tile: nanoseconds(tile, product, limits.cores))


def _deepest(step: Step) -> tuple[Tile, int]:
    """The tile that loops least over a long depth, and its loop iterations in one pass."""
    return Tile(1, 1, 1, 1, min(step.max_workgroup, 256)), 1 if step.specialized else 4


def longest_depth(step: Step) -> int:
    """The most that one dispatch can add up."""
    tile, per_pass = _deepest(step)
    return 4 * tile.slices * max(step.max_loops // per_pass, 1)


def dispatch_product(
    step: Step,
    shader: str,
    product: Product,
    y: Access,
    inputs: Mapping[str, Access],
    params: Mapping[str, Any],
    wide: bool,
    **defines: Any,
) -> None:
    """`wide` says that both factors can be read eight elements at a time."""
    halves = all(inputs[name].tensor.dtype == "float16" for name in inputs.keys() & _FACTORS)
    device = (step.limits, step.max_workgroup, step.scheduler.subgroup, halves, step.specialized)
    room = _room(step.limits, step.specialized)
    family = step.choose("family", families(*device), lambda: ())

    def best() -> Tile:
        if not step.scheduler.is_cpu:
            return _best_on_gpu(product, *device)
        # Small workgroups keep the threads evenly busy, but generic kernels have only one size.
        invocations = 8 if step.specialized else step.max_workgroup
        return _best_on_cpu(product, invocations, room, step.specialized)

    tile = step.choose("tile", family, best)
    # A generic kernel also loops over its tile.
    per_pass = 1 if step.specialized else 16 * (tile.turns or 1)
    if per_pass * tile.passes(product) > step.max_loops:
        tile, per_pass = _deepest(step)
    shape, macros = settings(tile, step.specialized, room)
    defines["WIDE"] = int(step.always("wide", wide) and tile.side > 0)
    params = {**product._asdict(), **shape, **params}
    # Otherwise only large workgroups would hand their sums over in several rounds.
    if step.choose("rounds", (False, True), lambda: False) and tile.rows * tile.columns <= 16:
        params["handful"] = 1
    loops = per_pass * tile.passes(product)
    site = None
    if step.scheduler.is_cpu:
        # It compiles slowly and divides quickly, so products with the same paths share a kernel.
        paths = [(x.tensor.resource.storage, x.aligned, x.step) for x in (y, *inputs.values())]
        # A long product repays a kernel of its own. Its depth at the bounds serves every shape.
        depth = step.keep("depth", lambda: product.steps * (tile.rows * tile.columns > 16))
        site = (tile, depth, *paths, *(x for x in params.values() if isinstance(x, bool | Choice)))
    step.dispatch(
        shader,
        tile.workgroups(product),
        y,
        inputs,
        params,
        loops=loops,
        site=site,
        **macros,
        **defines,
    )
