"""ExecuTorch's own ops for language models and detectors, and its raw copies."""

from texeltwin.formats.aten.creation import full
from texeltwin.formats.aten.indexing import index_copy
from texeltwin.formats.aten.matrix import attention, causal_mask
from texeltwin.formats.aten.movement import (
    constant_pad_nd,
    expand,
    flatten,
    narrow,
    permute,
    reshape_as,
    slice_scatter,
    sliced,
    stack,
    transpose,
    unflatten,
    unsqueeze,
    with_rank,
)
from texeltwin.formats.aten.registry import Ints, exact
from texeltwin.formats.builder import Size, Tensor, positions, upper_bound
from texeltwin.reference.errors import require


@exact("et_vk.apply_rotary_emb.default")
def apply_rotary_emb(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Rotate each pair of neighbours in [batch, position, head, width] by its position's angle."""
    cos, sin = (unsqueeze(x.to("float32"), 1) for x in (cos, sin))

    def rotated(x: Tensor) -> Tensor:
        even, odd = (sliced(x.to("float32"), -1, start, None, 2) for start in (0, 1))
        real = even.op("mul", cos).op("sub", odd.op("mul", sin))
        imaginary = even.op("mul", sin).op("add", odd.op("mul", cos))
        return reshape_as(stack([flatten(real, -2), flatten(imaginary, -2)], -1), x).to(x.dtype)

    return [rotated(q), rotated(k)]


@exact("et_vk.grid_priors.default")
def grid_priors(x: Tensor, stride: int, offset: float) -> Tensor:
    """The (x, y) of every cell of the last two dims, row by row."""
    plane = x.sizes[-2:]
    rows, columns = (
        positions(x.builder, size, "float32").op("add", offset).op("mul", stride) for size in plane
    )
    return flatten(stack([expand(columns, plane), expand(unsqueeze(rows, 1), plane)], 2), 0, 1)


@exact("update_cache.default", "llama.update_cache.default")
def update_cache(value: Tensor, cache: Tensor, start: Size) -> Tensor:
    """Writes into a cache of [batch, position, head, width]. Its own result means nothing."""
    b, value, end = cache.builder, value.to(cache.dtype), start + value.size(1)
    if upper_bound(end) <= cache.shape[1]:
        b.overwrite(cache, slice_scatter(cache, value, 1, start, end))
    else:  # The latest start and the longest value do not fit together, but each may occur.
        places = positions(b, value.size(1)).op("add", start)
        b.overwrite(cache, index_copy(cache, 1, places, value))
    return full(b, (1,), 0, cache.dtype)


@exact("llama.custom_sdpa.default")
def custom_sdpa(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    start: Size,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Attention on [batch, position, head, width], for queries from position `start` on.

    It masks the unfilled part of the cache rather than slicing it off, so that no shape depends on
    `start`. A given mask covers the whole cache, and replaces the one made here.
    """
    require(not (mask and causal), "takes a mask or is causal, but not both")
    q, k, v = (transpose(x.to(q.dtype), 1, 2) for x in (q, k_cache, v_cache))
    if causal:
        mask = causal_mask(q, k, start)
    elif mask is None:
        mask = positions(q.builder, k.size(2)).op("lt", start + q.size(2))
    return transpose(attention(q, k, v, mask, dropout, False, scale, grouped=True), 1, 2)


@exact("sdpa_with_kv_cache.default", "llama.sdpa_with_kv_cache.default")
def sdpa_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    start: Size,
    _length: Size | None = None,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    update_cache(k, k_cache, start)
    update_cache(v, v_cache, start)
    latest = q.builder.latest
    return custom_sdpa(q, latest(k_cache), latest(v_cache), start, mask, dropout, causal, scale)


@exact("etvk.copy_channel_offset")
def copy_channel_offset(x: Tensor, count: int, source: int, target: int, out: Tensor) -> Tensor:
    """Copy a range of channels. The op writes into its result, whose old value is `out`."""
    return slice_scatter(out, narrow(x, -3, source, count), -3, target, target + count)


def _packed_axis(x: Tensor) -> int:
    """The packed dim, counted in [batch, channel, row, column]. The default is the channels."""
    placement = x.builder.placements.get(x.name)
    return 1 if placement is None or placement.packed_dim is None else 3 - placement.packed_dim


def _in_lanes(x: Tensor, axis: int) -> Tensor:
    """`x` as [batch, channel, row, column, lane], with `axis` counted in texels."""
    x = with_rank(x, 4)
    padded = constant_pad_nd(x, [*[0, 0] * (3 - axis), 0, -x.shape[axis] % 4])
    return permute(unflatten(padded, axis, [-1, 4]), _lanes_last(axis))


def _lanes_last(axis: int) -> list[int]:
    return [*(dim for dim in range(5) if dim != axis + 1), axis + 1]


def _pasted(out: Tensor, box: Tensor, corner: Ints, dim: int = 0) -> Tensor:
    if dim == len(corner):
        return box
    start, end = corner[dim], corner[dim] + box.shape[dim]
    inner = _pasted(sliced(out, dim, start, end), box, corner, dim + 1)
    return slice_scatter(out, inner, dim, start, end)


@exact("etvk.copy_offset")
def copy_offset(x: Tensor, extent: Ints, source: Ints, target: Ints, out: Tensor) -> Tensor:
    """Copies a box of whole texels. The three lists are (x, y, z), with batches along z."""
    box = flatten(_in_lanes(x, _packed_axis(x)), 0, 1)
    for dim, (start, count) in enumerate(zip(source[::-1], extent[::-1])):
        box = narrow(box, dim, start, count)
    axis = _packed_axis(out)
    texels = _in_lanes(out, axis)
    texels = reshape_as(_pasted(flatten(texels, 0, 1), box, target[::-1]), texels)
    padded = flatten(
        permute(texels, [_lanes_last(axis).index(d) for d in range(5)]), axis, axis + 1
    )
    return reshape_as(sliced(padded, axis, 0, with_rank(out, 4).size(axis)), out)
