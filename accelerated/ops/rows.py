"""Dispatches of the kernels built on rows.glsl."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from texeltwin.accelerated.dispatch import lanes, space, unit
from texeltwin.accelerated.step import Step
from texeltwin.accelerated.tensor import Tensor
from texeltwin.reference.layout import ceil_div

# How many invocations it takes to keep one core of a GPU busy.
_BUSY = 1024


def _lane_dim(x: Tensor, y: Tensor) -> int:
    """That of the input, unless the output is a texture, which is written in whole texels."""

    def is_single(dim: int) -> bool:
        return -dim > len(y.sizes) or y.sizes[dim] == 1

    # A texel of one element suits lanes along any reduced dim.
    follows_x = not y.is_texture or (is_single(y.lane_dim) and is_single(x.lane_dim))
    return x.lane_dim if follows_x else y.lane_dim


def _best_sharers(
    step: Step, rows: int, steps: int, passes: int, along: bool, workgroup: int
) -> int:
    """`along` says that a row is contiguous, so that a subgroup should read it together."""
    if step.scheduler.is_cpu:
        return 1
    most = workgroup if along or rows < 8 else workgroup // 8
    sharers = min(32, most) if along else 1
    # With more than one pass, the rows in flight must also be few enough to stay in the cache.
    while sharers < most and (
        rows * sharers < _BUSY * step.limits.cores or (passes > 1 and steps > 4 * sharers)
    ):
        sharers *= 2
    while sharers > 1 and sharers >= 2 * steps:
        sharers //= 2
    return sharers


def over_rows(
    step: Step,
    shader: str,
    y: Tensor,
    inputs: Mapping[str, Tensor],
    dims: Sequence[int],
    params: Mapping[str, Any],
    *,
    passes: int,
    max_steps: int | None = None,
    dim: int | None = None,
) -> Tensor:
    """Combine `inputs["x"]` along `dims`. All the tensors have one rank, and broadcast to x."""
    x = inputs["x"]
    rank, order = len(x.sizes), x.dim_order
    dim = _lane_dim(x, y) if dim is None else dim
    lanes_reduced = rank + dim in dims
    kept = space(tuple(1 if d in dims else size for d, size in enumerate(x.sizes)), order, dim)
    reduced = space(tuple(size if d in dims else 1 for d, size in enumerate(x.sizes)), order, dim)
    rows, steps = kept[-1], min(reduced[-1], max_steps or reduced[-1])
    workgroup = min(step.max_workgroup, 1024 if passes * steps > 256 * step.max_loops else 256)
    options = [1 << i for i in range(workgroup.bit_length())]
    best = functools.partial(_best_sharers, step, rows, steps, passes, lanes_reduced, workgroup)
    sharers = min(step.choose("sharers", options, best), workgroup)
    while sharers < workgroup and passes * ceil_div(steps, sharers) > step.max_loops:
        sharers *= 2
    step.dispatch(
        shader,
        ceil_div(rows, workgroup // sharers) if math.prod(y.sizes) else 0,
        lanes(y, dim),
        {name: lanes(tensor.expand(x.sizes), dim) for name, tensor in inputs.items()},
        {
            "kept": kept,
            "reduced": reduced,
            "lane_axis": unit(dim),
            "lane_size": x.sizes[dim] if -dim <= rank else 1,
            "lanes_reduced": lanes_reduced,
            "sharers": sharers,
            **params,
        },
        loops=passes * ceil_div(steps, sharers),
        WORKGROUP=workgroup,
    )
    return y
