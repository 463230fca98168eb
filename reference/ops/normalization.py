"""Softmax and the norms. A weight or bias may be None."""

import functools
import math
from typing import Any

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array, Shape
from texeltwin.reference.errors import require
from texeltwin.reference.estimate import (
    TINY,
    ULP,
    Estimate,
    accumulator,
    finite_size,
    unjudged_where,
)
from texeltwin.reference.op import (
    EpilogueStage,
    Meta,
    Sharing,
    common_dtype,
    declare,
    error_of,
    fp32,
    per_channel,
)
from texeltwin.reference.ops.reduction import (
    deviations,
    length_along,
    mean,
    same_shape,
    squared_deviations,
)


def _minus_max(x: Array, dim: int) -> Array:
    return np.asarray(x - x.max(dim, keepdims=True, initial=-np.inf))


def _log_total(exponents: Array, dim: int) -> Array:
    return np.asarray(np.log(np.exp(exponents).sum(dim, keepdims=True)))


def log_softmax(x: Array, *, dim: int) -> Array:
    exponents = _minus_max(x, dim)
    return np.asarray(exponents - _log_total(exponents, dim))


def _exponent_error(x: Estimate, exponents: Array) -> Array:
    """The errors of the input, of the subtraction and of exp, as one error in the exponent."""
    return np.asarray(x.error + ULP * (3 + 3 * finite_size(exponents)))


def _total_ulps(x: Estimate, shares: Array, dim: int) -> Array:
    """The relative error of summing the exponentials. An online softmax rescales at each term.

    No term loses more than its own size, and terms that are all exp(0) are whole numbers.
    """
    ulp = accumulator()[0]
    rounded = 4 * np.minimum(shares / ulp, 1).sum(dim, keepdims=True)
    is_whole = (((x.value == 0) & (x.error == 0)) | (shares == 0)).all(dim, keepdims=True)
    return np.where(is_whole & (x.value.shape[dim] <= 2 / ulp), 4.0, rounded)


def _log_softmax_error(x: Estimate, dim: int) -> Array:
    exponents = _minus_max(x.value, dim)
    slack = _exponent_error(x, exponents)
    middle, high, low = (_log_total(exponents + side * slack, dim) for side in (0, 1, -1))
    adding = _total_ulps(x, np.exp(exponents + slack - low), dim)
    # A kernel may subtract the logarithm of the total, and not divide by it.
    ulps = 8 + np.minimum(adding + 6 * middle, 4 * x.value.shape[dim])
    error = slack + np.maximum(high - middle, middle - low) + accumulator()[0] * ulps
    unknown = (x.error == np.inf).any(dim, keepdims=True)
    return unjudged_where(unknown, np.where(np.isnan(middle), 0.0, error))


def _log_softmax_bound(result: Array, x: Estimate, *, dim: int) -> Array:
    return np.asarray(_log_softmax_error(x, dim) + 4 * ULP * finite_size(result))


def _log_softmax_sharing(result: Array, x: Estimate, *, dim: int) -> Sharing:
    return Sharing((dim,), [np.ones(result.shape)], 2 * _exponent_error(x, result))


def softmax(x: Array, *, dim: int) -> Array:
    powers = np.exp(_minus_max(x, dim))
    return np.asarray(powers / powers.sum(dim, keepdims=True))


def _softmax_bound(result: Array, x: Estimate, *, dim: int) -> Array:
    slack = _log_softmax_error(x, dim)
    highest = np.exp(np.minimum(log_softmax(x.value, dim=dim) + slack, slack.clip(max=1)))
    error = np.maximum(highest - result, -result * np.expm1(-slack)) + TINY
    exact = np.isnan(result) | (x.value == -np.inf)
    return unjudged_where(slack == np.inf, np.where(exact, 0.0, error))


def _softmax_sharing(result: Array, x: Estimate, *, dim: int) -> Sharing:
    slack = 2 * _exponent_error(x, np.log(result))
    return Sharing((dim,), [result], result * np.expm1(slack) + TINY)


def _declare_softmax(name: str, value: Any, bound: Any, sharing: Any) -> None:
    declare(name, FLOATS, same_shape, value, bound, terms=length_along, sharing=sharing)


_declare_softmax("log_softmax", log_softmax, _log_softmax_bound, _log_softmax_sharing)
_declare_softmax("softmax", softmax, _softmax_bound, _softmax_sharing)


def _norm_shape(
    x: Meta, weight: Meta | None, bias: Meta | None = None, *, rank: int, eps: float
) -> Meta:
    """The last `rank` dims are normalized together."""
    require(1 <= rank <= len(x.shape), f"cannot normalize {rank} dims of shape {x.shape}")
    for operand in filter(None, (weight, bias)):
        require(operand.shape == x.shape[-rank:], f"shape {operand.shape} does not end {x.shape}")
    return Meta(x.shape, common_dtype(x, weight, bias))


def _row_size(x: Meta | Array, *_: object, rank: int, **__: float) -> int:
    return math.prod(x.shape[-rank:])


def _last(x: Array, rank: int) -> Shape:
    return tuple(range(x.ndim - rank, x.ndim))


def rms_norm(x: Array, weight: Array | None, *, rank: int, eps: float) -> Array:
    result: Array = x / np.sqrt(mean(x * x, dims=_last(x, rank), keepdim=True) + eps)
    return result if weight is None else result * weight


def _rms_formula(
    x: Estimate, square: Estimate, weight: Estimate | None, rank: int, eps: float
) -> Estimate:
    """x / sqrt(square + eps) * weight, where `square` is the mean of the squares of x."""
    total, floor = fp32("add", square, float(eps)), eps * (1 - 2 * ULP)
    # However far off it is, a sum of squares is not negative.
    excess = np.maximum(floor - (total.value - total.error), 0) / 2
    excess = np.where(np.isfinite(excess) & (floor > TINY), excess, 0.0)
    result = fp32("div", x, fp32("sqrt", Estimate(total.value + excess, total.error - excess)))
    # If the squares of finite elements overflow fp32, the whole row is unjudged.
    overflowed = np.isinf(square.value) & np.isfinite(x.value).all(
        _last(x.value, rank), keepdims=True
    )
    result = Estimate(result.value, unjudged_where(overflowed, result.error))
    return result if weight is None else fp32("mul", result, weight)


def _rms_norm_bound(
    result: Array, x: Estimate, weight: Estimate | None, *, rank: int, eps: float
) -> Array:
    square = fp32("mean", fp32("mul", x, x), dims=_last(x.value, rank), keepdim=True)
    return error_of(_rms_formula(x, square, weight, rank, eps), result)


def _norm_sharing(
    result: Array, x: Estimate, *affine: Estimate | None, rank: int, eps: float
) -> Sharing:
    """A row shares its scale. In a layer norm, which has a bias operand, it shares its mean too."""
    dims, centres = _last(x.value, rank), len(affine) == 2
    weight = affine[0] or Estimate.exact(1.0)
    bias = (affine[-1] if centres else None) or Estimate.exact(0.0)
    centred = x.value - mean(x.value, dims=dims, keepdim=True) if centres else x.value
    scale = 1 / np.sqrt(mean(centred * centred, dims=dims, keepdim=True) + eps)
    sizes = np.abs(x.value) + mean(np.abs(x.value), dims=dims, keepdim=True)
    normal = (x.error + 4 * ULP * sizes) * scale
    error = normal * np.abs(weight.value) + sizes * scale * weight.error
    error = error + bias.error + 2 * ULP * np.abs(bias.value)
    # Any intermediate result may be subnormal, and be flushed to zero.
    error = error + TINY * (1 + sizes + (1 + 2 * scale) * np.abs(weight.value))
    shift = [np.broadcast_to(weight.value, result.shape)] if centres else []
    return Sharing(dims, [centred * weight.value, *shift], error)


def layer_norm(
    x: Array, weight: Array | None, bias: Array | None, *, rank: int, eps: float
) -> Array:
    result = rms_norm(x - mean(x, dims=_last(x, rank), keepdim=True), weight, rank=rank, eps=eps)
    return result if bias is None else result + bias


def _layer_norm_bound(
    result: Array,
    x: Estimate,
    weight: Estimate | None,
    bias: Estimate | None,
    *,
    rank: int,
    eps: float,
) -> Array:
    dims = _last(x.value, rank)
    centred = deviations(x, dims)
    squares = squared_deviations(x, centred, dims, keepdim=True)
    square = fp32("div", squares, float(_row_size(x.value, rank=rank)))
    formula = _rms_formula(centred, square, weight, rank, eps)
    return error_of(formula if bias is None else fp32("add", formula, bias), result)


_declare_norm = functools.partial(declare, terms=_row_size, sharing=_norm_sharing)
_declare_norm("rms_norm", FLOATS, _norm_shape, rms_norm, _rms_norm_bound)
_declare_norm("layer_norm", FLOATS, _norm_shape, layer_norm, _layer_norm_bound)


def _batch_norm_shape(x: Meta, *vectors: Meta, eps: float) -> Meta:
    require(len(x.shape) >= 2 and len(vectors) == 4, "needs channels and their four vectors")
    for operand in vectors:
        require(operand.shape == x.shape[1:2], f"shape {operand.shape} is not dim 1 of {x.shape}")
    return Meta(x.shape, common_dtype(x, *vectors))


def batch_norm(
    x: Array, weight: Array, bias: Array, means: Array, variances: Array, *, eps: float
) -> Array:
    scale = per_channel(weight / np.sqrt(variances + eps), x)
    return np.asarray((x - per_channel(means, x)) * scale + per_channel(bias, x))


def _batch_norm_bound(result: Array, x: Estimate, *vectors: Estimate, eps: float) -> Array:
    """The error of x * scale + shift, which also covers subtracting the mean first."""
    weight, bias, centre, var = (
        Estimate(per_channel(v.value, x.value), per_channel(v.error, x.value), v.given)
        for v in vectors
    )
    scale = fp32("div", weight, fp32("sqrt", fp32("add", var, float(eps))))
    shift = fp32("sub", bias, fp32("mul", centre, scale))
    return error_of(fp32("add", fp32("mul", x, scale), shift), result)


declare(
    "batch_norm",
    FLOATS,
    _batch_norm_shape,
    batch_norm,
    _batch_norm_bound,
    fuses_as=EpilogueStage.NORM,
)
