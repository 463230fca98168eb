"""Ops that combine the elements along some dims. Float sums accumulate in fp32."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import DTYPES, FLOATS, NUMBERS, Array, Shape
from texeltwin.reference.errors import require
from texeltwin.reference.estimate import (
    Estimate,
    accumulator,
    adds_exactly,
    finite_size,
    grid,
    stored,
    summation_error,
    unjudged_where,
)
from texeltwin.reference.op import Meta, check_dims, declare, distance, error_of, fp32


def _shape(x: Meta, *, dims: Shape, keepdim: bool, correction: float = 0) -> Meta:
    """Empty `dims` reduce nothing."""
    check_dims(x, dims)
    kept = (1 if dim in dims else n for dim, n in enumerate(x.shape) if keepdim or dim not in dims)
    return Meta(tuple(kept), x.dtype)


def _count(x: Array | Meta, dims: Shape, **_: Any) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def length_along(x: Meta, *, dim: int, **_: Any) -> int:
    return x.shape[dim]


def total(x: Array, *, dims: Shape, keepdim: bool) -> Array:
    return np.asarray(np.add.reduce(x, dims, keepdims=keepdim))


def sum_error(add: Callable[[Array], Array], x: Estimate) -> Array:
    """The error of `add`, each of whose results is a sum of some elements of x."""
    error = add(x.error)
    if x.value.dtype.kind != "f":
        return error
    size = add(finite_size(x.value)) + error
    if adds_exactly(size, grid(x)):
        return error
    result = finite_size(add(x.value)) + error
    return np.asarray(error + summation_error(size, result, add(x.may_be_nonzero() * 1.0)))


def _sum_bound(_: Array, x: Estimate, *, dims: Shape, keepdim: bool) -> Array:
    return sum_error(lambda a: total(a, dims=dims, keepdim=keepdim), x)


declare("sum", NUMBERS, _shape, total, _sum_bound, terms=_count)


def mean(x: Array, *, dims: Shape, keepdim: bool) -> Array:
    return total(x, dims=dims, keepdim=keepdim) / np.float64(_count(x, dims))


def _mean_bound(result: Array, x: Estimate, *, dims: Shape, keepdim: bool) -> Array:
    whole = fp32("sum", x, dims=dims, keepdim=keepdim)
    return error_of(fp32("div", whole, float(_count(x.value, dims))), result)


declare("mean", FLOATS, _shape, mean, _mean_bound, terms=_count)


def var(x: Array, *, dims: Shape, keepdim: bool, correction: float) -> Array:
    squares = total((x - mean(x, dims=dims, keepdim=True)) ** 2, dims=dims, keepdim=keepdim)
    return squares / np.float64(max(_count(x, dims) - correction, 0))


def deviations(x: Estimate, dims: Shape) -> Estimate:
    """x minus its mean. A kernel may divide a sum by the count, or keep Welford's running mean."""
    count = max(_count(x.value, dims), 1)
    centre = fp32("mean", x, dims=dims, keepdim=True)
    incoming = mean(x.error, dims=dims, keepdim=True)
    size = mean(finite_size(x.value), dims=dims, keepdim=True) + incoming
    # A running mean rounds at every element, whole or zero, unless all the elements are equal.
    peak = (size + finite_size(centre.value) + incoming) / 2
    ulp, tiny, _ = accumulator()
    running = ulp * (count * peak + 4 * (2 + math.log(count)) * size) + count * tiny
    highest = x.value.max(dims, keepdims=True, initial=-np.inf)
    is_constant = (x.value == highest).all(dims, keepdims=True) & (incoming == 0)
    error = incoming + np.where(is_constant, 4 * ulp * size, running)
    return fp32("sub", x, Estimate(centre.value, np.fmax(centre.error, error)))


def squared_deviations(x: Estimate, centred: Estimate, dims: Shape, keepdim: bool) -> Estimate:
    """The sum of the squares of `centred`, from `deviations`, in two passes or Welford's way."""

    def add(a: Array) -> Array:
        return total(a, dims=dims, keepdim=keepdim)

    squares, sizes = fp32("mul", centred, centred), finite_size(x.value) + x.error
    value, error = add(squares.value), add(squares.error)
    size = finite_size(value) + error
    dense = summation_error(size, size, _count(x.value, dims) + 3)
    # If the k-th element is zero, it adds at most (sum of |x| / k)^2, and loses no more than that.
    energy, (ulp, tiny, _) = add(sizes * sizes), accumulator()
    sparse = ulp * add(sizes > 0) * energy + 3 * add(sizes) * np.sqrt(ulp * energy)
    sparse = unjudged_where(dense == np.inf, sparse + _count(x.value, dims) * tiny)
    return stored(value, error + np.fmin(dense, sparse), "float32")


def _var_bound(
    result: Array, x: Estimate, *, dims: Shape, keepdim: bool, correction: float
) -> Array:
    squares = squared_deviations(x, deviations(x, dims), dims, keepdim)
    freedom = float(max(_count(x.value, dims) - correction, 0))
    return error_of(fp32("div", squares, freedom), result)


declare("var", FLOATS, _shape, var, _var_bound, terms=_count)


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
    """The error of an argmax: infinite where the errors could put another candidate ahead."""
    if not errors.any():
        return np.zeros(errors.sum(axis).shape)
    floor = (candidates - errors).max(axis, keepdims=True)
    rivals = ~(candidates + errors < floor)
    uncertain = (rivals.sum(axis) > 1) & (rivals & (errors > 0)).any(axis)
    return np.asarray(np.where(uncertain | (errors == np.inf).any(axis), np.inf, 0.0))


def _declare_extreme(name: str, pick: Any, locate: Any, sign: int) -> None:
    def value(x: Array, *, dims: Shape, keepdim: bool) -> Array:
        return np.asarray(pick(x, dims, keepdims=keepdim))

    def bound(result: Array, x: Estimate, **attrs: Any) -> Array:
        return extreme_error(lambda a: value(a, **attrs), result, x)

    def index_shape(x: Meta, *, dim: int, keepdim: bool) -> Meta:
        return Meta(_extreme_shape(x, dims=(dim,), keepdim=keepdim).shape, "int64")

    def index(x: Array, *, dim: int, keepdim: bool) -> Array:
        """The index of the first of equal extremes, or of the first NaN."""
        return np.asarray(locate(x, dim, keepdims=keepdim))

    def index_bound(result: Array, x: Estimate, *, dim: int, keepdim: bool) -> Array:
        return position_error(sign * x.value, x.error, dim).reshape(result.shape)

    declare(f"a{name}", DTYPES, _extreme_shape, value, bound, terms=_count)
    declare(
        f"arg{name}",
        NUMBERS,
        index_shape,
        index,
        index_bound,
        terms=length_along,
        gives_indices=True,
    )


_declare_extreme("max", np.max, np.argmax, 1)
_declare_extreme("min", np.min, np.argmin, -1)


def same_shape(x: Meta, *, dim: int) -> Meta:
    check_dims(x, [dim])
    return x


def _cumsum_bound(_: Array, x: Estimate, *, dim: int) -> Array:
    return sum_error(lambda a: a.cumsum(dim), x)


declare(
    "cumsum",
    NUMBERS,
    same_shape,
    lambda x, *, dim: x.cumsum(dim),
    _cumsum_bound,
    terms=length_along,
    scans=True,
)
