"""Ops that combine the elements along some dims. Float sums accumulate in fp32."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import DTYPES, FLOATS, NUMBERS, Array, Shape
from texeltwin.reference.errors import require
from texeltwin.reference.estimate import Estimate, finite_size, summation_error, unjudged_where
from texeltwin.reference.op import Meta, check_dims, declare, distance, error_of, fp32


def _shape(x: Meta, *, dims: Shape, keepdim: bool, correction: float = 0) -> Meta:
    """Empty `dims` reduce nothing."""
    check_dims(x, dims)
    kept = (1 if dim in dims else n for dim, n in enumerate(x.shape) if keepdim or dim not in dims)
    return Meta(tuple(kept), x.dtype)


def _count(x: Array, dims: Shape) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def total(x: Array, *, dims: Shape, keepdim: bool) -> Array:
    return np.asarray(x.sum(dims, keepdims=keepdim))


def sum_error(add: Callable[[Array], Array], x: Estimate, terms: int | Array) -> Array:
    """The error of `add`, which sums `terms` elements of x into each of its own."""
    error = add(x.error)
    if x.value.dtype.kind != "f":
        return error
    return error + summation_error(add(finite_size(x.value)) + error, terms, x)


def _sum_bound(_: Array, x: Estimate, *, dims: Shape, keepdim: bool) -> Array:
    return sum_error(lambda a: total(a, dims=dims, keepdim=keepdim), x, _count(x.value, dims))


declare("sum", NUMBERS, _shape, total, _sum_bound)


def mean(x: Array, *, dims: Shape, keepdim: bool) -> Array:
    return total(x, dims=dims, keepdim=keepdim) / np.float64(_count(x, dims))


def _mean_bound(result: Array, x: Estimate, *, dims: Shape, keepdim: bool) -> Array:
    whole = fp32("sum", x, dims=dims, keepdim=keepdim)
    return error_of(fp32("div", whole, float(_count(x.value, dims))), result)


declare("mean", FLOATS, _shape, mean, _mean_bound)


def var(x: Array, *, dims: Shape, keepdim: bool, correction: float) -> Array:
    squares = total((x - mean(x, dims=dims, keepdim=True)) ** 2, dims=dims, keepdim=keepdim)
    return squares / np.float64(max(_count(x, dims) - correction, 0))


def _var_bound(
    result: Array, x: Estimate, *, dims: Shape, keepdim: bool, correction: float
) -> Array:
    centred = fp32("sub", x, fp32("mean", x, dims=dims, keepdim=True))
    squares = fp32("sum", fp32("mul", centred, centred), dims=dims, keepdim=keepdim)
    freedom = float(max(_count(x.value, dims) - correction, 0))
    return error_of(fp32("div", squares, freedom), result)


declare("var", FLOATS, _shape, var, _var_bound)


def _extreme_shape(x: Meta, *, dims: Shape, keepdim: bool) -> Meta:
    result = _shape(x, dims=dims, keepdim=keepdim)
    require(all(x.shape[dim] for dim in dims), f"a reduced dim of shape {x.shape} is empty")
    return result


def extreme_error(pick: Callable[[Array], Array], result: Array, x: Estimate) -> Array:
    """The error of `pick`, a maximum or minimum over some elements of x."""
    if not x.error.any():
        return np.zeros(result.shape)
    ends = [distance(pick(x.value + side * x.error), result) for side in (-1, 1)]
    unknown = np.isnan(pick(np.where(x.error == np.inf, np.nan, 0.0)))
    return unjudged_where(unknown, np.maximum(*ends))


def position_error(candidates: Array, errors: Array, axis: Any) -> Array:
    """An index of the largest is unjudged where the errors could put another one ahead."""
    if not errors.any():
        return np.zeros(errors.sum(axis).shape)
    floor = (candidates - errors).max(axis, keepdims=True)
    rivals = ~(candidates + errors < floor)
    doubt = (rivals.sum(axis) > 1) & (rivals & (errors > 0)).any(axis)
    return np.where(doubt | (errors == np.inf).any(axis), np.inf, 0.0)


def _declare_extreme(name: str, pick: Any, locate: Any, sign: int) -> None:
    def value(x: Array, *, dims: Shape, keepdim: bool) -> Array:
        return np.asarray(pick(x, dims, keepdims=keepdim))

    def bound(result: Array, x: Estimate, **attrs: Any) -> Array:
        return extreme_error(lambda a: value(a, **attrs), result, x)

    def index_shape(x: Meta, *, dim: int, keepdim: bool) -> Meta:
        return Meta(_extreme_shape(x, dims=(dim,), keepdim=keepdim).shape, "int64")

    def index(x: Array, *, dim: int, keepdim: bool) -> Array:
        """The first of equal extremes, or the first NaN."""
        return np.asarray(locate(x, dim, keepdims=keepdim))

    def index_bound(result: Array, x: Estimate, *, dim: int, keepdim: bool) -> Array:
        return position_error(sign * x.value, x.error, dim).reshape(result.shape)

    declare(f"a{name}", DTYPES, _extreme_shape, value, bound)
    declare(f"arg{name}", NUMBERS, index_shape, index, index_bound)


_declare_extreme("max", np.max, np.argmax, 1)
_declare_extreme("min", np.min, np.argmin, -1)


def same_shape(x: Meta, *, dim: int) -> Meta:
    check_dims(x, [dim])
    return x


def _cumsum_bound(_: Array, x: Estimate, *, dim: int) -> Array:
    return sum_error(lambda a: a.cumsum(dim), x, np.ones(x.value.shape).cumsum(dim))


declare("cumsum", NUMBERS, same_shape, lambda x, *, dim: x.cumsum(dim), _cumsum_bound)
