"""Ops that rearrange elements without looking at them."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from texeltwin.reference.dtypes import DTYPES, Array, Scalar, Shape
from texeltwin.reference.errors import Error, require
from texeltwin.reference.estimate import Estimate
from texeltwin.reference.op import Meta, broadcast, check_dims, common_dtype, declare, with_size

declare("clone", DTYPES, lambda x: x, lambda x: x, folds=False)


def _reshape_shape(x: Meta, *, shape: Shape) -> Meta:
    """One size may be -1."""
    numel, known = math.prod(x.shape), math.prod(size for size in shape if size != -1)
    sizes = shape
    if -1 in shape and known:
        sizes = with_size(shape, shape.index(-1), numel // known)
    if math.prod(sizes) != numel or min(sizes, default=0) < 0:
        raise Error(f"cannot reshape {x.shape} to {shape}")
    return Meta(sizes, x.dtype)


declare("reshape", DTYPES, _reshape_shape, lambda x, *, shape: x.reshape(shape))


def _permute_shape(x: Meta, *, dims: Shape) -> Meta:
    if sorted(dims) != list(range(len(x.shape))):
        raise Error(f"dims {dims} are not an order of the dims of shape {x.shape}")
    return Meta(tuple(x.shape[dim] for dim in dims), x.dtype)


declare("permute", DTYPES, _permute_shape, lambda x, *, dims: x.transpose(dims))


def _unsqueeze_shape(x: Meta, *, dim: int) -> Meta:
    require(0 <= dim <= len(x.shape), f"cannot add dim {dim} to shape {x.shape}")
    return Meta((*x.shape[:dim], 1, *x.shape[dim:]), x.dtype)


declare("unsqueeze", DTYPES, _unsqueeze_shape, lambda x, *, dim: np.expand_dims(x, dim))


def _select_shape(x: Meta, *, dim: int, index: int) -> Meta:
    check_dims(x, [dim])
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise Error(f"index {index} is out of range for dim {dim} of size {x.shape[dim]}")
    return Meta(with_size(x.shape, dim), x.dtype)


declare(
    "select", DTYPES, _select_shape, lambda x, *, dim, index: x[along(dim, index)], selects=True
)


def along(dim: int, index: int | slice) -> tuple[int | slice, ...]:
    return (*[slice(None)] * dim, index)


def _expanded(have: Shape, shape: Shape) -> Shape:
    """A size of -1 keeps the dim as it is."""
    added = len(shape) - len(have)
    if added >= 0:
        sizes = shape[:added] + tuple(n if m == -1 else m for n, m in zip(have, shape[added:]))
        if min(sizes, default=0) >= 0 and broadcast(have, sizes) == sizes:
            return sizes
    raise Error(f"cannot expand {have} to {shape}")


declare(
    "expand",
    DTYPES,
    lambda x, *, shape: Meta(_expanded(x.shape, shape), x.dtype),
    lambda x, *, shape: np.broadcast_to(x, _expanded(x.shape, shape)),
)


def sliced(size: int, start: int | None, end: int | None, step: int) -> range:
    """The indices that a slice takes. As in Python, its ends may be negative or out of range."""
    if step <= 0:
        raise Error(f"the step must be positive, not {step}")
    return range(size)[start:end:step]


def _slice_shape(x: Meta, *, dim: int, start: int | None, end: int | None, step: int) -> Meta:
    check_dims(x, [dim])
    return Meta(with_size(x.shape, dim, len(sliced(x.shape[dim], start, end, step))), x.dtype)


declare(
    "slice",
    DTYPES,
    _slice_shape,
    lambda x, *, dim, start, end, step: x[along(dim, slice(start, end, step))],
)


def _slice_scatter_shape(x: Meta, source: Meta, **window: int) -> Meta:
    target = _slice_shape(x, **window).shape
    require(source.shape == target, f"cannot write shape {source.shape} over a slice of {target}")
    return Meta(x.shape, common_dtype(x, source))


def slice_scatter(x: Array, source: Array, *, dim: int, start: int, end: int, step: int) -> Array:
    result = x.copy()
    result[along(dim, slice(start, end, step))] = source
    return result


declare("slice_scatter", DTYPES, _slice_scatter_shape, slice_scatter)


def _flip_shape(x: Meta, *, dims: Shape) -> Meta:
    check_dims(x, dims)
    return x


declare("flip", DTYPES, _flip_shape, lambda x, *, dims: np.flip(x, dims))


def _unfold_shape(x: Meta, *, dim: int, size: int, step: int) -> Meta:
    check_dims(x, [dim])
    if not (0 <= size <= x.shape[dim] and step > 0):
        raise Error(f"cannot take windows of {size} by {step} from a dim of {x.shape[dim]}")
    return Meta((*with_size(x.shape, dim, (x.shape[dim] - size) // step + 1), size), x.dtype)


def unfold(x: Array, *, dim: int, size: int, step: int) -> Array:
    return sliding_window_view(x, size, axis=dim)[along(dim, slice(None, None, step))]


declare("unfold", DTYPES, _unfold_shape, unfold)


def _cat_shape(*pieces: Meta, dim: int) -> Meta:
    dtype = common_dtype(*pieces)
    for piece in pieces:
        check_dims(piece, [dim])
    if len({with_size(piece.shape, dim) for piece in pieces}) > 1:
        raise Error(f"shapes {[piece.shape for piece in pieces]} differ outside dim {dim}")
    return Meta(with_size(pieces[0].shape, dim, sum(x.shape[dim] for x in pieces)), dtype)


declare("cat", DTYPES, _cat_shape, lambda *pieces, dim: np.concatenate(pieces, dim))


def _pad_shape(x: Meta, _: Scalar, *, before: Shape, after: Shape) -> Meta:
    """One amount for each dim, on each side. A negative amount crops."""
    require(len(before) == len(after) == len(x.shape), f"needs one padding per dim of {x.shape}")
    if any(size + min(a, 0) + min(b, 0) < 0 for size, a, b in zip(x.shape, before, after)):
        raise Error(f"cropping by {before} and {after} removes more than shape {x.shape}")
    return Meta(tuple(map(sum, zip(x.shape, before, after))), x.dtype)


def pad(x: Array, fill: Array | Scalar, *, before: Shape, after: Shape) -> Array:
    sides = list(zip(x.shape, before, after))
    result = np.full([n + a + b for n, a, b in sides], fill, x.dtype)
    kept = tuple(slice(max(-a, 0), n - max(-b, 0)) for n, a, b in sides)
    result[tuple(slice(max(a, 0), n + a + min(b, 0)) for n, a, b in sides)] = x[kept]
    return result


def _pad_bound(_: Array, x: Estimate, fill: Estimate, *, before: Shape, after: Shape) -> Array:
    return pad(x.error, fill.error, before=before, after=after)


declare("constant_pad_nd", DTYPES, _pad_shape, pad, _pad_bound, saturates=True, fills=True)
