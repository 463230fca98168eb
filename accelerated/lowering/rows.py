"""Dispatches the kernels built on rows.glsl, which combine the elements along some dims."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from texeltwin.accelerated.kernels.dispatch import lanes, space, unit
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.accelerated.vulkan.memory import ITEM_SIZES
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.layout import ceil_div

# How many threads it takes to keep one core of a GPU busy.
_BUSY = 1024
# How many texels of a row one thread should keep in registers. It can keep twice as many.
_HELD = 8


def _lane_dim(x: Tensor, y: Tensor) -> int:
    """The input's lane dim, unless the output is a texture, which is written in whole texels."""

    def is_single(dim: int) -> bool:
        return -dim > len(y.sizes) or y.sizes[dim] == 1

    # A texel of one element suits lanes along any reduced dim.
    follows_x = not y.is_texture or (is_single(y.lane_dim) and is_single(x.lane_dim))
    return x.lane_dim if follows_x else y.lane_dim


def _best_threads(
    ctx: Context, x: Tensor, rows: int, texels: int, passes: int, holds: bool, along: bool
) -> int:
    """`along` says that a row is contiguous, so that neighbours should read it together."""
    if not ctx.profile.splits_rows:
        return 1
    together = _neighbours(x)
    most = ctx.max_workgroup // (1 if along or rows < together else together)
    # Each thread adds to the cost of combining, so there are as few as will do.
    wanted = min(
        ceil_div(texels, _HELD if holds else _HELD // 2), most if passes > 1 else 32 if along else 1
    )
    busy = min(_BUSY * ctx.limits.cores // max(rows, 1), 256)
    threads = min(together, most) if along else 1
    while threads < min(max(wanted, busy), most):
        threads *= 2
    while threads > 1 and threads >= 2 * texels:
        threads //= 2
    return threads


def _neighbours(x: Tensor) -> int:
    """How many threads must read side by side to use a whole memory transaction."""
    return max(16 // ITEM_SIZES[x.dtype], 4)


def row_params(sizes: Shape, order: Sequence[int], dims: Sequence[int], dim: int) -> dict[str, Any]:
    """The parameters of rows.glsl, for rows along `dims`, in dim order `order`, lanes on `dim`."""
    return {
        "kept": space(tuple([1 if d in dims else n for d, n in enumerate(sizes)]), order, dim),
        "reduced": space(tuple([n if d in dims else 1 for d, n in enumerate(sizes)]), order, dim),
        "lane_axis": unit(dim),
        "lane_size": sizes[dim] if -dim <= len(sizes) else 1,
        "lanes_reduced": len(sizes) + dim in dims,
    }


def over_rows(
    ctx: Context,
    shader: str,
    y: Tensor,
    inputs: Mapping[str, Tensor],
    dims: Sequence[int],
    params: Mapping[str, Any],
    *,
    passes: int,
    holds: bool = True,
    max_texels: int | None = None,
    dim: int | None = None,
) -> Tensor:
    """Combine `inputs["x"]` along `dims`. All the tensors have one rank, and broadcast to x.

    `holds` says that the shader is built on passes.glsl, and so can keep a row in registers.
    """
    x = inputs["x"]
    dim = _lane_dim(x, y) if dim is None else dim
    division = row_params(x.sizes, x.dim_order, dims, dim)
    rows, length = division["kept"].total, division["reduced"].total
    lanes_reduced = division["lanes_reduced"]
    texels = min(length, max_texels or length)
    most = min(ctx.max_workgroup, 1024)
    options = [1 << i for i in range(most.bit_length())]
    best = functools.partial(_best_threads, ctx, x, rows, texels, passes, holds, lanes_reduced)
    threads = min(ctx.choose("threads", options, best), most)
    while threads < most and passes * ceil_div(texels, threads) > ctx.max_loops:
        threads *= 2
    workgroup = min(max(threads * (1 if lanes_reduced else _neighbours(x)), 256), most)
    iterations, held = ceil_div(texels, threads), 0
    if passes > 1 and holds:
        worth = iterations <= 2 * _HELD and ctx.profile.holds_rows
        held = ctx.choose("held", (0, _HELD), lambda: iterations if worth else 0)
    ctx.dispatch(
        shader,
        ceil_div(rows, workgroup // threads) if math.prod(y.sizes) else 0,
        lanes(y, dim),
        {name: lanes(tensor.expand(x.sizes), dim) for name, tensor in inputs.items()},
        {**division, "threads_per_row": threads, **params},
        loops=passes * iterations,
        WORKGROUP=workgroup,
        HELD=held if 0 < iterations <= held else 0,
    )
    return y
