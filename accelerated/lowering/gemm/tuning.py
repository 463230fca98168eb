"""Chooses a tile for a matrix product, and dispatches it."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from texeltwin.accelerated.kernels.dispatch import Access, Choice
from texeltwin.accelerated.kernels.instrument import SHADOW_BYTES
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.lowering.gemm.cost import cpu_cost, nanoseconds
from texeltwin.accelerated.lowering.gemm.tiles import (
    Product,
    Tile,
    cooperative_tiles,
    plain_tiles,
    settings,
)
from texeltwin.accelerated.lowering.profile import Weights

# The names of the two operands that are multiplied, in the shaders built on product.glsl.
_FACTORS = {"x", "other", "weight"}


class Budget(NamedTuple):
    """All that decides which tiles a product can have."""

    invocations: int
    shared_bytes: int
    subgroup: int
    # The side of the cooperative matrices that suit its operands, or 0.
    cooperative: int
    specialized: bool


@functools.cache
def families(budget: Budget) -> tuple[tuple[Tile, ...], ...]:
    """The direct tiles, the staged ones and the cooperative ones, leaving out an empty family."""
    room = budget.invocations, budget.shared_bytes
    found = [plain_tiles(*room, staged, budget.specialized) for staged in (False, True)]
    if budget.cooperative:
        found.append(cooperative_tiles(*room, budget.cooperative, budget.subgroup))
    return tuple(filter(None, found))


@functools.lru_cache(1024)
def best_tile(product: Product, budget: Budget, cores: int, weights: Weights | None) -> Tile:
    if weights is None:
        # Small workgroups keep a CPU's threads evenly busy, but generic kernels have only one size.
        invocations = 8 if budget.specialized else budget.invocations
        direct = plain_tiles(invocations, budget.shared_bytes, False, budget.specialized)
        return min((x for x in direct if x.k_splits == 1), key=lambda x: cpu_cost(x, product))
    tiles = [tile for family in families(budget) for tile in family]
    # Where it fills the device, this one was the fastest by a quarter, which the model misses.
    largest = Tile(4, 4, 2, 2, 1, 2, budget.cooperative, budget.subgroup)
    if budget.cooperative and largest in tiles and largest.workgroups(product) >= 4 * cores:
        return largest
    in_registers = (tile for tile in tiles if tile.rows * tile.columns <= 16)
    return min(in_registers, key=lambda tile: nanoseconds(tile, product, cores, weights))


def _deepest(ctx: Context) -> tuple[Tile, int]:
    """The tile that loops least over a long depth, and its loop iterations in one pass."""
    return Tile(1, 1, 1, 1, min(ctx.max_workgroup, 256)), 1 if ctx.specialized else 4


def longest_depth(ctx: Context) -> int:
    """The greatest depth that one dispatch can add up."""
    tile, per_pass = _deepest(ctx)
    return 4 * tile.k_splits * max(ctx.max_loops // per_pass, 1)


def _shared_site(
    ctx: Context, tile: Tile, product: Product, accesses: list[Access], params: Mapping[str, Any]
) -> Hashable:
    """What products must have in common to share a kernel, or None if they share none."""
    if not ctx.profile.shares_product_kernels:
        return None
    paths = [(x.tensor.resource.storage, x.aligned) for x in accesses]
    if ctx.checked:  # It runs only a few times, so compiling is what costs.
        return (tile._replace(down=0, across=0), tile.workgroup, *paths)
    # A large tile repays a kernel for its own depth. The largest depth names it at every shape.
    depth = ctx.remember("depth", lambda: product.k_steps if tile.rows * tile.columns > 16 else 0)
    switches = [x for x in params.values() if isinstance(x, bool | Choice)]
    return (tile, depth, *paths, *(x.lane_stride for x in accesses), *switches)


def dispatch_product(
    ctx: Context,
    shader: str,
    product: Product,
    y: Access,
    inputs: Mapping[str, Access],
    params: Mapping[str, Any],
    wide: bool,
) -> None:
    """`wide` says that both factors can be read eight elements at a time."""
    limits, profile = ctx.limits, ctx.profile
    halves = all(inputs[name].tensor.dtype == "float16" for name in inputs.keys() & _FACTORS)
    # A generic kernel leaves some shared memory to the race detector.
    room = limits.shared_bytes - (0 if ctx.specialized else SHADOW_BYTES)
    side = limits.cooperative if halves else 0
    budget = Budget(ctx.max_workgroup, room, profile.subgroup, side, ctx.specialized)
    family = ctx.choose("family", families(budget), lambda: ())
    best = functools.partial(best_tile, product, budget, limits.cores, profile.tile_weights)
    tile = ctx.choose("tile", family, best)
    # A generic kernel also loops over its tile.
    per_pass = 1 if ctx.specialized else 16 * (tile.iterations or 1)
    if per_pass * tile.passes(product) > ctx.max_loops:
        tile, per_pass = _deepest(ctx)
    shape, macros = settings(tile, ctx.specialized, room)
    defines: dict[str, Any] = macros | {"WIDE": int(ctx.always("wide", wide) and tile.side > 0)}
    params = {**product._asdict(), **shape, **params}
    # For tests only: otherwise just large workgroups would add up their sums in several rounds.
    if ctx.choose("rounds", (False, True), lambda: False) and tile.rows * tile.columns <= 16:
        params["sums_per_round"] = 1
    site = _shared_site(ctx, tile, product, [y, *inputs.values()], params)
    loops, workgroups = per_pass * tile.passes(product), tile.workgroups(product)
    ctx.dispatch(shader, workgroups, y, inputs, params, loops=loops, site=site, **defines)
