"""A true value together with how far a correct device may be from it."""

from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from texeltwin.reference.dtypes import FLOATS, Array, Scalar, dtype_of, widen

# Vulkan lets each operation round either way, so one costs a whole ULP and not half of one.
ULP = 2.0**-23
TINY = 2.0**-126
FLOAT32_MAX = float(np.finfo(np.float32).max)
# Per dtype: its ULP at 1, its smallest normal number, its largest number.
FORMATS = {"float32": (ULP, TINY, FLOAT32_MAX), "float16": (2.0**-10, 2.0**-14, 65504.0)}
# Sums are known to be exact for multiples of 1 / this.
FINEST_GRID = 256


class Rounding(NamedTuple):
    """How the node that is being bounded may compute. `Arithmetic` sets any but the default."""

    accumulator: str = "float32"
    tf32: bool = False
    winograd: bool = False


ROUNDING = ContextVar("rounding", default=Rounding())  # noqa: B039  It is immutable.


def accumulator() -> tuple[float, float, float]:
    """The entry of FORMATS for the dtype in which sums are kept."""
    return FORMATS[ROUNDING.get().accumulator]


class Estimate(NamedTuple):
    """`value` is float64 or int64. Where `error` is infinite, nothing can be demanded.

    A NaN or infinite value with a finite error must be matched exactly.
    """

    value: Array
    error: Array
    # The bits came from outside, so the sign of a zero is known. Vulkan need not compute it.
    given: bool = False

    @classmethod
    def exact(cls, array: Array | Scalar) -> "Estimate":
        """Data that the device holds. It may read any subnormal number as zero."""
        array = np.asarray(array)
        value = widen(array)
        if array.dtype.kind != "f":
            return cls(value, np.zeros(value.shape), given=True)
        size = np.abs(value)
        tiny = FORMATS.get(dtype_of(array), FORMATS["float32"])[1]
        return cls(value, np.where(size < tiny, size, 0.0), given=True)

    def may_be_zero(self) -> Array:
        """Where the error reaches zero, or the value is a zero of unknown sign."""
        reaches: Array = np.abs(self.value) <= self.error
        return reaches & (self.error > 0) if self.given else reaches

    def accepts(self, got: Array) -> Array:
        """Which elements of a device's result lie within the bound."""
        got = widen(got)
        same: Array = got == self.value
        if same.all():
            return same
        with np.errstate(invalid="ignore", over="ignore"):
            # Unequal int64s can be equal as floats, hence the test for a nonzero error.
            near = (np.abs(got - self.value.astype(np.float64)) <= self.error) & (self.error > 0)
        accepted: Array = same | near | (np.isnan(got) & np.isnan(self.value))
        return np.asarray(accepted | (self.error == np.inf))

    def may_be_nonzero(self) -> Array:
        return np.asarray((self.value != 0) | (self.error != 0))


def stored(value: Array, error: Array, dtype: str) -> Estimate:
    """Add what storing a computed result as `dtype` may do: round, flush, overflow or wrap."""
    if dtype not in FLOATS:
        wrapped = widen(value.astype(dtype))
        if not error.any():
            return Estimate(wrapped, error)
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        may_wrap = (value - error < low) | (value + error > high) if dtype != "bool" else False
        return Estimate(wrapped, unjudged_where(np.isnan(error) | (may_wrap & (error > 0)), error))
    ulp, tiny, largest = FORMATS[dtype]
    value = value.astype(np.float64, copy=False)
    size = np.abs(value)
    inexact = (error != 0) | (value.astype(dtype) != value)
    bound = error + inexact * (ulp * (size + error + tiny))
    bound = np.where(size - bound < tiny, np.maximum(bound, size), bound)
    in_range = size + error <= largest
    if in_range.all():
        return Estimate(value, bound)
    overflows = size - error >= largest * (1 + ulp)
    certain = overflows | (~np.isfinite(value) & np.isfinite(error))
    value = np.where(overflows, value * np.inf, value)
    return Estimate(value, np.where(in_range, bound, np.where(certain, 0.0, np.inf)))


def unjudged_where(doubt: Array | np.bool, error: Array) -> Array:
    return np.where(doubt, np.inf, error)


def finite_size(value: Array) -> Array:
    """Magnitudes, with 0 for NaN and infinity: those are exact, and take no rounding error."""
    size: Array = np.abs(value, dtype=np.float64)
    return size if np.isfinite(size).all() else np.where(np.isfinite(size), size, 0.0)


def summation_error(size: Array, result: Array, terms: int | Array) -> Array:
    """The rounding error of a sum, in any order, whose terms' magnitudes add up to `size`.

    Adding zero is exact, so `terms` need count only the others. Each may itself have been rounded.
    """
    # No partial sum passes the total of the positive terms, or that of the negative ones.
    peak = np.minimum((size + finite_size(result)) / 2, size)
    ulp, tiny, largest = accumulator()
    error = ulp * (np.maximum(terms - 1, 0) * peak + size) + terms * tiny
    return unjudged_where(size + error > largest, error)


def grid(x: Estimate) -> float:
    """The largest power of two, up to 1, of which every element is a multiple. 0 if too fine."""
    for values in (x.value.flat[:16], x.value):  # Most data is ruled out by its first elements.
        scaled = values * FINEST_GRID
        steps = scaled.astype(np.int64)
        if not ((steps == scaled) | np.isinf(scaled)).all():
            return 0.0
    bits = int(np.bitwise_or.reduce(steps, None, initial=FINEST_GRID))
    return 0.0 if x.error.any() else (bits & -bits) / FINEST_GRID


def adds_exactly(size: Array, spacing: float) -> bool:
    """Whether the accumulator holds every partial sum of terms on a grid of this spacing."""
    ulp, tiny, _ = accumulator()
    return spacing >= tiny and bool(size.max(initial=0) <= 2 * spacing / ulp)
