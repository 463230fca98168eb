"""Dispatches the kernels built on each.glsl, where a thread computes one texel of the output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from texeltwin.accelerated.kernels.dispatch import Access, lanes, space, unit
from texeltwin.accelerated.kernels.tensor import Tensor
from texeltwin.accelerated.lowering.context import Context
from texeltwin.reference.dtypes import Shape
from texeltwin.reference.layout import MAX_RANK, ceil_div

# The side of a tile in a transposing copy.
_TILE = 16
# The width and the height, as dims counted from the end.
PLANE = (-1, -2)


def each_texel(
    ctx: Context,
    shader: str,
    y: Tensor,
    inputs: Mapping[str, Tensor | Access],
    params: Mapping[str, Any] = {},
    *,
    per_lane: Sequence[int] = (),
    order: Shape = (),
    loops: int = 0,
    **options: Any,
) -> Tensor:
    """Go through `y` in the dim order `order`, or else in that of its memory.

    Along the dims in `per_lane`, counted from the end, the shader must compute each lane by itself.
    Along the others, the inputs must have the sizes of `y`. `options` go to `Context.dispatch`.
    """
    dim = y.lane_dim
    together = dim not in per_lane
    accesses = {
        name: x if isinstance(x, Access) else lanes(x, dim) if together else Access(x)
        for name, x in inputs.items()
    }
    texels = space(y.sizes, order or y.dim_order, dim)
    params = {
        "space": texels,
        "lane_axis": unit(dim),
        "lane_size": y.sizes[dim] if -dim <= len(y.sizes) else 1,
        "lanes_together": together,
        **params,
    }
    workgroups, loops = ceil_div(texels.total, ctx.workgroup), loops if together else 4 * loops
    ctx.dispatch(shader, workgroups, lanes(y, dim), accesses, params, loops=loops, **options)
    return y


def _transposed_dims(y: Tensor, inputs: Iterable[Tensor]) -> list[int]:
    """The contiguous dim of each input that is transposed against `y`, if `y` can be tiled."""
    rank, dim = len(y.sizes), y.lane_dim
    if not (-dim <= rank < MAX_RANK and y.sizes[dim] and y.sizes[dim] % _TILE == 0):
        return []
    return [
        rank + x.lane_dim for x in inputs if abs(x.strides[dim]) > 1 and -rank <= x.lane_dim != dim
    ]


def pointwise(
    ctx: Context,
    shader: str,
    y: Tensor,
    inputs: Mapping[str, Tensor],
    params: Mapping[str, Any] = {},
    **options: Any,
) -> Tensor:
    """`each_texel`, for a shader that reads its broadcast inputs only at the index it writes."""
    alike = all(
        not x.sizes or (x.sizes == y.sizes and x.strides == y.strides and not x.is_texture)
        for x in inputs.values()
    )
    if alike and not y.is_texture and y.is_dense:
        # They can be treated as one long row, which has full texels whatever their sizes are.
        row = (y.numel,)
        flat = {name: x.strided(row, (1 if x.sizes else 0,)) for name, x in inputs.items()}
        each_texel(ctx, shader, y.strided(row, (1,)), flat, params, **options)
        return y
    target, expanded = y, {name: x.expand(y.sizes) for name, x in inputs.items()}
    order: Shape = ()
    if ctx.always("transposes", bool(across := _transposed_dims(y, expanded.values()))):
        # Tile the transpose, so that reads and writes both use whole cache lines.
        dim, count = len(y.sizes) + y.lane_dim, y.sizes[y.lane_dim] // _TILE
        target = y.split(dim, count)
        expanded = {name: x.split(dim, count) for name, x in expanded.items()}
        inner = (across[0] + (across[0] > dim), dim + 1)
        order = (*[d for d in target.dim_order if d not in inner], *inner)
    each_texel(ctx, shader, target, expanded, params, order=order, **options)
    return y


def copy(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
    """Copy `x` to `y`, across layouts and dtypes."""
    return pointwise(ctx, "copy", y, {"x": x})
