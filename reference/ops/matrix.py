"""Matrix products. Float sums accumulate in fp32."""

from collections.abc import Callable

import numpy as np

from texeltwin.reference.dtypes import FLOATS, NUMBERS, Array
from texeltwin.reference.errors import Error, require
from texeltwin.reference.estimate import (
    FORMATS,
    ROUNDING,
    ULP,
    Estimate,
    adds_exactly,
    finite_size,
    grid,
    summation_error,
    unjudged_where,
)
from texeltwin.reference.op import (
    EpilogueStage,
    Meta,
    broadcast,
    common_dtype,
    declare,
    error_of,
    fp32,
)

Product = Callable[[Array, Array], Array]
# The fewest terms for which the nonzero ones are counted. That costs another product.
_COUNTED_FROM = 32


def _nonzero_terms(product: Product, a: Estimate, b: Estimate, terms: int) -> int | Array:
    if terms < _COUNTED_FROM:
        return terms
    masks = [x.may_be_nonzero() for x in (a, b)]
    if all(2 * np.count_nonzero(mask) > mask.size for mask in masks):
        return terms
    return product(*(mask.astype(np.float32 if terms < 2**24 else np.float64) for mask in masks))


def _in_tf32(x: Estimate) -> Estimate:
    """The operand once it is cut to TF32, which has the 10 bits of fraction that fp16 has."""
    with np.errstate(all="ignore"):
        is_exact = (np.frexp(x.value)[0] * 2**11 % 1 == 0) & (x.error == 0)
    narrowing = FORMATS["float16"][0] * (finite_size(x.value) + x.error)
    return x._replace(error=x.error + np.where(is_exact, 0.0, narrowing))


def product_error(
    product: Product,
    result: Array,
    a: Estimate,
    b: Estimate,
    bias: Estimate | None,
    terms: int,
) -> Array:
    """The error of `product`, which sums `terms` products into each element, plus a bias."""
    if ROUNDING.get().tf32:
        a, b = _in_tf32(a), _in_tf32(b)
    size_a, size_b = finite_size(a.value), finite_size(b.value)
    size = product(size_a, size_b)
    error = np.zeros(size.shape)
    if a.error.any():
        error += product(finite_size(a.error), size_b + finite_size(b.error))
    if b.error.any():
        error += product(size_a, finite_size(b.error))
    for x, other, reach in ((a, b, product), (b, a, lambda x, other: product(other, x))):
        # A sum is unjudged if a factor is, or if infinity meets a factor of uncertain sign.
        if (unknown := x.error == np.inf).any():
            error = unjudged_where(reach(unknown * 1.0, np.ones(other.value.shape)) > 0, error)
        if (infinite := np.isinf(x.value)).any():
            unsure = (other.error > 0) & other.may_be_zero()
            error = unjudged_where(reach(infinite * 1.0, unsure * 1.0) > 0, error)
    if a.value.dtype.kind != "f":
        return error if bias is None else error + bias.error
    count, spacing = _nonzero_terms(product, a, b, terms), grid(a)
    spacing = spacing and spacing * grid(b)
    if bias is not None:
        error, size = error + bias.error, size + finite_size(bias.value)
        count, spacing = count + 1, min(spacing, grid(bias))
    rounding = summation_error(size + error, finite_size(result) + error, count)
    if adds_exactly(size, spacing):
        # Matrix units need not be exact even here, and AMD's are not. A lost term still shows.
        rounding = np.minimum(rounding, spacing / 4)
    return np.asarray(error + rounding)


def matmul_shape(a: Meta, b: Meta, bias: Meta | None, *, alpha: float) -> Meta:
    """alpha * a @ b + bias. The batch dims broadcast, and so does the bias."""
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
        raise Error(f"cannot multiply shapes {a.shape} and {b.shape}")
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if bias and broadcast(shape, bias.shape) != shape:
        raise Error(f"a bias of shape {bias.shape} does not broadcast to {shape}")
    require(alpha == 1 or a.dtype in FLOATS, "an integer product takes no alpha")
    return Meta(shape, common_dtype(a, b, bias))


def matmul(a: Array, b: Array, bias: Array | None, *, alpha: float) -> Array:
    result: Array = a @ b if alpha == 1 else alpha * (a @ b)
    return result if bias is None else result + bias


def _matmul_bound(
    result: Array, a: Estimate, b: Estimate, bias: Estimate | None, *, alpha: float
) -> Array:
    if alpha == 1:
        return product_error(np.matmul, result, a, b, bias, b.value.shape[-2])
    formula = fp32("mul", fp32("matmul", a, b, None, alpha=1), float(alpha))
    # Scaling an operand first rounds every term once more.
    early = 2 * ULP * abs(alpha) * (finite_size(a.value) @ finite_size(b.value))
    return np.asarray(
        error_of(formula if bias is None else fp32("add", formula, bias), result) + early
    )


declare(
    "matmul",
    NUMBERS,
    matmul_shape,
    matmul,
    _matmul_bound,
    terms=lambda a, *_, **__: a.shape[-1],
    epilogue=(EpilogueStage.RESIDUAL, EpilogueStage.ACTIVATION),
    is_product=True,
)
