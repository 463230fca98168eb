"""Softmax and the norms. A weight or bias may be None."""

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array, Shape
from texeltwin.reference.errors import require
from texeltwin.reference.estimate import TINY, ULP, Estimate, finite_size, unjudged_where
from texeltwin.reference.op import Meta, common_dtype, declare, error_of, fp32
from texeltwin.reference.ops.reduction import mean, same_shape


def _below_peak(x: Array, dim: int) -> Array:
    return np.asarray(x - x.max(dim, keepdims=True, initial=-np.inf))


def _log_total(exponents: Array, dim: int) -> Array:
    return np.asarray(np.log(np.exp(exponents).sum(dim, keepdims=True)))


def log_softmax(x: Array, *, dim: int) -> Array:
    exponents = _below_peak(x, dim)
    return np.asarray(exponents - _log_total(exponents, dim))


def _log_softmax_error(x: Estimate, dim: int) -> Array:
    """Each exponent carries its input's error and that of exp; the sum may be rescaled per term."""
    exponents = _below_peak(x.value, dim)
    slack = x.error + ULP * (3 + 3 * finite_size(exponents))
    middle, high, low = (_log_total(exponents + side * slack, dim) for side in (0, 1, -1))
    error = slack + np.maximum(high - middle, middle - low) + ULP * (4 * x.value.shape[dim] + 8)
    unknown = (x.error == np.inf).any(dim, keepdims=True)
    return unjudged_where(unknown, np.where(np.isnan(middle), 0.0, error))


def _log_softmax_bound(result: Array, x: Estimate, *, dim: int) -> Array:
    return _log_softmax_error(x, dim) + 4 * ULP * finite_size(result)


declare("log_softmax", FLOATS, same_shape, log_softmax, _log_softmax_bound)


def softmax(x: Array, *, dim: int) -> Array:
    powers = np.exp(_below_peak(x, dim))
    return np.asarray(powers / powers.sum(dim, keepdims=True))


def _softmax_bound(result: Array, x: Estimate, *, dim: int) -> Array:
    slack = _log_softmax_error(x, dim)
    highest = np.exp(np.minimum(log_softmax(x.value, dim=dim) + slack, slack.clip(max=1)))
    error = np.maximum(highest - result, -result * np.expm1(-slack)) + TINY
    exact = np.isnan(result) | (x.value == -np.inf)
    return unjudged_where(slack == np.inf, np.where(exact, 0.0, error))


declare("softmax", FLOATS, same_shape, softmax, _softmax_bound)


def _norm_shape(
    x: Meta, weight: Meta | None, bias: Meta | None = None, *, rank: int, eps: float
) -> Meta:
    """The last `rank` dims are normalized together."""
    require(1 <= rank <= len(x.shape), f"cannot normalize {rank} dims of shape {x.shape}")
    for operand in filter(None, (weight, bias)):
        require(operand.shape == x.shape[-rank:], f"shape {operand.shape} does not end {x.shape}")
    return Meta(x.shape, common_dtype(x, weight, bias))


def _last(x: Array, rank: int) -> Shape:
    return tuple(range(x.ndim - rank, x.ndim))


def rms_norm(x: Array, weight: Array | None, *, rank: int, eps: float) -> Array:
    result: Array = x / np.sqrt(mean(x * x, dims=_last(x, rank), keepdim=True) + eps)
    return result if weight is None else result * weight


def _rms_formula(x: Estimate, weight: Estimate | None, rank: int, eps: float) -> Estimate:
    square = fp32("mean", fp32("mul", x, x), dims=_last(x.value, rank), keepdim=True)
    result = fp32("div", x, fp32("sqrt", fp32("add", square, float(eps))))
    # Finite squares that overflow fp32 leave the whole row open.
    overflowed = np.isinf(square.value) & np.isfinite(x.value).all(
        _last(x.value, rank), keepdims=True
    )
    result = Estimate(result.value, unjudged_where(overflowed, result.error))
    return result if weight is None else fp32("mul", result, weight)


def _rms_norm_bound(
    result: Array, x: Estimate, weight: Estimate | None, *, rank: int, eps: float
) -> Array:
    return error_of(_rms_formula(x, weight, rank, eps), result)


declare("rms_norm", FLOATS, _norm_shape, rms_norm, _rms_norm_bound)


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
    centred = fp32("sub", x, fp32("mean", x, dims=_last(x.value, rank), keepdim=True))
    formula = _rms_formula(centred, weight, rank, eps)
    return error_of(formula if bias is None else fp32("add", formula, bias), result)


declare("layer_norm", FLOATS, _norm_shape, layer_norm, _layer_norm_bound)


def _batch_norm_shape(x: Meta, *per_channel: Meta, eps: float) -> Meta:
    require(len(x.shape) >= 2 and len(per_channel) == 4, "needs channels and their four vectors")
    for operand in per_channel:
        require(operand.shape == x.shape[1:2], f"shape {operand.shape} is not dim 1 of {x.shape}")
    return Meta(x.shape, common_dtype(x, *per_channel))


def _per_channel(vector: Array, x: Array) -> Array:
    return vector.reshape(vector.shape + (1,) * (x.ndim - 2))


def batch_norm(
    x: Array, weight: Array, bias: Array, centre: Array, var: Array, *, eps: float
) -> Array:
    scale = _per_channel(weight / np.sqrt(var + eps), x)
    return np.asarray((x - _per_channel(centre, x)) * scale + _per_channel(bias, x))


def _batch_norm_bound(result: Array, x: Estimate, *vectors: Estimate, eps: float) -> Array:
    """That of x * scale + shift, which also covers subtracting the mean first."""
    weight, bias, centre, var = (
        Estimate(_per_channel(v.value, x.value), _per_channel(v.error, x.value), v.given)
        for v in vectors
    )
    scale = fp32("div", weight, fp32("sqrt", fp32("add", var, float(eps))))
    shift = fp32("sub", bias, fp32("mul", centre, scale))
    return error_of(fp32("add", fp32("mul", x, scale), shift), result)


declare("batch_norm", FLOATS, _batch_norm_shape, batch_norm, _batch_norm_bound)
