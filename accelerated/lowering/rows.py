"""Dispatches of the kernels built on rows.glsl."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from texeltwin.accelerated.kernels.dispatch import lanes, space, unit
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Step
from texeltwin.accelerated.vulkan.memory import ITEM_SIZES
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.layout import ceil_div

# How many invocations it takes to keep one core of a GPU busy.
_BUSY = 1024
# How many steps of a row one invocation should keep in registers. It can keep twice as many.
_HELD = 8


def _lane_dim(x: Tensor, y: Tensor) -> int:
    """That of the input, unless the output is a texture, which is written in whole texels."""

    def is_single(dim: int) -> bool:
        return -dim > len(y.sizes) or y.sizes[dim] == 1

    # A texel of one element suits lanes along any reduced dim.
    follows_x = not y.is_texture or (is_single(y.lane_dim) and is_single(x.lane_dim))
    return x.lane_dim if follows_x else y.lane_dim


def _best_sharers(
    step: Step, x: Tensor, rows: int, steps: int, passes: int, holds: bool, along: bool
) -> int:
    """`along` says that a row is contiguous, so that neighbours should read it together."""
    if step.scheduler.is_cpu:
        return 1
    together = _neighbours(x)
    most = step.max_workgroup // (1 if along or rows < together else together)
    # Each sharer adds to the cost of combining, so there are as few as will do.
    wanted = min(
        ceil_div(steps, _HELD if holds else _HELD // 2), most if passes > 1 else 32 if along else 1
    )
    busy = min(_BUSY * step.limits.cores // max(rows, 1), 256)
    sharers = min(together, most) if along else 1
    while sharers < min(max(wanted, busy), most):
        sharers *= 2
    while sharers > 1 and sharers >= 2 * steps:
        sharers //= 2
    return sharers


def _neighbours(x: Tensor) -> int:
    """How many invocations must read side by side to use all that memory delivers."""
    return max(16 // ITEM_SIZES[x.dtype], 4)


def row_params(sizes: Shape, order: Sequence[int], dims: Sequence[int], dim: int) -> dict[str, Any]:
    """For rows along `dims`, counted through in `order`, with the lanes along `dim`."""
    return {
        "kept": space(tuple([1 if d in dims else n for d, n in enumerate(sizes)]), order, dim),
        "reduced": space(tuple([n if d in dims else 1 for d, n in enumerate(sizes)]), order, dim),
        "lane_axis": unit(dim),
        "lane_size": sizes[dim] if -dim <= len(sizes) else 1,
        "lanes_reduced": len(sizes) + dim in dims,
    }


def over_rows(
    step: Step,
    shader: str,
    y: Tensor,
    inputs: Mapping[str, Tensor],
    dims: Sequence[int],
    params: Mapping[str, Any],
    *,
    passes: int,
    holds: bool = True,
    max_steps: int | None = None,
    dim: int | None = None,
) -> Tensor:
    """Combine `inputs["x"]` along `dims`. All the tensors have one rank, and broadcast to x.

    `holds` says that the shader is built on passes.glsl, and so can keep a row in registers.
    """
    x = inputs["x"]
    dim = _lane_dim(x, y) if dim is None else dim
    division = row_params(x.sizes, x.dim_order, dims, dim)
    rows, length, lanes_reduced = (
        division["kept"][-1],
        division["reduced"][-1],
        division["lanes_reduced"],
    )
    steps = min(length, max_steps or length)
    most = min(step.max_workgroup, 1024)
    options = [1 << i for i in range(most.bit_length())]
    best = functools.partial(_best_sharers, step, x, rows, steps, passes, holds, lanes_reduced)
    sharers = min(step.choose("sharers", options, best), most)
    while sharers < most and passes * ceil_div(steps, sharers) > step.max_loops:
        sharers *= 2
    workgroup = min(max(sharers * (1 if lanes_reduced else _neighbours(x)), 256), most)
    turns, held = ceil_div(steps, sharers), 0
    if passes > 1 and holds:
        worth = turns <= 2 * _HELD and not step.scheduler.is_cpu
        held = step.choose("held", (0, _HELD), lambda: turns * worth)
    step.dispatch(
        shader,
        ceil_div(rows, workgroup // sharers) if math.prod(y.sizes) else 0,
        lanes(y, dim),
        {name: lanes(tensor.expand(x.sizes), dim) for name, tensor in inputs.items()},
        {**division, "sharers": sharers, **params},
        loops=passes * turns,
        WORKGROUP=workgroup,
        HELD=held if 0 < turns <= held else 0,
    )
    return y
