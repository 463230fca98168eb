"""Ops that take positions from a tensor. With `wrap`, a negative index counts from the end."""

import functools
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import DTYPES, Array
from texeltwin.reference.errors import DataError, require
from texeltwin.reference.estimate import (
    Estimate,
    adds_exactly,
    finite_size,
    grid,
    summation_error,
    unjudged_where,
)
from texeltwin.reference.op import Meta, check_dims, common_dtype, declare, with_size

INDEX_DTYPES = ("int64", "int32")
_declare = functools.partial(declare, takes_indices=True)


def _check_index(x: Meta, index: Meta, dim: int) -> None:
    check_dims(x, [dim])
    require(index.dtype in INDEX_DTYPES, f"an index must be int64 or int32, not {index.dtype}")


def _in_range(index: Array, size: int, wrap: bool = False) -> Array:
    outside = (index >= size) | (index < (-size if wrap else 0))
    if outside.any():
        raise DataError(f"index {index[outside][0]} is out of range for a dim of size {size}")
    return index


def _index_select_shape(x: Meta, index: Meta, *, dim: int, wrap: bool) -> Meta:
    """The index may have any rank: its dims take the place of `dim`."""
    _check_index(x, index, dim)
    return Meta(with_size(x.shape, dim, *index.shape), x.dtype)


def index_select(x: Array, index: Array, *, dim: int, wrap: bool) -> Array:
    return np.take(x, _in_range(index, x.shape[dim], wrap), axis=dim)


def _index_select_bound(_: Array, x: Estimate, index: Estimate, *, dim: int, wrap: bool) -> Array:
    uncertain = index.error.reshape(index.error.shape + (1,) * (x.value.ndim - dim - 1)) > 0
    return unjudged_where(uncertain, index_select(x.error, index.value, dim=dim, wrap=wrap))


_declare("index_select", DTYPES, _index_select_shape, index_select, _index_select_bound)


def _gather_shape(x: Meta, index: Meta, *, dim: int) -> Meta:
    _check_index(x, index, dim)
    _check_within(index, Meta(with_size(x.shape, dim, *index.shape[dim : dim + 1]), x.dtype))
    return Meta(index.shape, x.dtype)


def _check_within(index: Meta, x: Meta) -> None:
    within = len(index.shape) == len(x.shape) and all(i <= n for i, n in zip(index.shape, x.shape))
    require(within, f"an index of shape {index.shape} does not lie within shape {x.shape}")


def _targets(x: Array, index: Array, dim: int) -> Any:
    """The full coordinates of each element that `index` points to."""
    coordinates: list[Array] = list(np.indices(index.shape, sparse=True))
    coordinates[dim] = _in_range(index, x.shape[dim])
    return tuple(coordinates)


def gather(x: Array, index: Array, *, dim: int) -> Array:
    return np.asarray(x[_targets(x, index, dim)])


def _gather_bound(_: Array, x: Estimate, index: Estimate, *, dim: int) -> Array:
    return unjudged_where(index.error > 0, gather(x.error, index.value, dim=dim))


_declare("gather", DTYPES, _gather_shape, gather, _gather_bound)


def _scatter_shape(x: Meta, index: Meta, source: Meta, *, dim: int) -> Meta:
    _gather_shape(x, index, dim=dim)
    _check_within(index, source)
    return Meta(x.shape, common_dtype(x, source))


def scatter(x: Array, index: Array, source: Array, *, dim: int) -> Array:
    """Where an index repeats the last one wins, as in PyTorch on a CPU."""
    result = x.copy()
    result[_targets(x, index, dim)] = source[tuple(map(slice, index.shape))]
    return result


def _scatter_bound(_: Array, x: Estimate, index: Estimate, source: Estimate, *, dim: int) -> Array:
    error = scatter(x.error, index.value, source.error, dim=dim)
    return unjudged_where(index.error.any(), error)


_declare("scatter", DTYPES, _scatter_shape, scatter, _scatter_bound)


def scatter_add(x: Array, index: Array, source: Array, *, dim: int) -> Array:
    result = x.copy()
    np.add.at(result, _targets(x, index, dim), source[tuple(map(slice, index.shape))])
    return result


def _scatter_add_bound(
    result: Array, x: Estimate, index: Estimate, source: Estimate, *, dim: int
) -> Array:
    error = scatter_add(x.error, index.value, source.error, dim=dim)
    if result.dtype.kind == "f":
        sizes = [finite_size(term.value) + term.error for term in (x, source)]
        size = scatter_add(sizes[0], index.value, sizes[1], dim=dim)
        if not adds_exactly(size, min(grid(x), grid(source))):
            added = source.may_be_nonzero() * 1.0
            terms = scatter_add(np.zeros(size.shape), index.value, added, dim=dim)
            error = error + summation_error(size * (terms > 0), size, terms)
    return unjudged_where(index.error.any(), error)


_declare("scatter_add", DTYPES, _scatter_shape, scatter_add, _scatter_add_bound)
