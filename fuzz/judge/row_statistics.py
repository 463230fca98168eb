"""Checks that the elements of a long, normalized row agree with each other.

A softmax or norm over many elements has wide bounds, because the row's sum may be far off. But that
sum is one unknown for the whole row. Once it is fitted to the result, the rest must be accurate.
"""

import numpy as np

from texeltwin.reference.dtypes import Array, dtype_of, widen
from texeltwin.reference.estimate import FORMATS, ULP, Estimate
from texeltwin.reference.op import Sharing

# The device's statistic may scale the elements' errors along with the elements.
_STRETCH = 4
# Invocations may each merge the row's partial sums in an order of their own.
_ORDER_ULPS = 32


def with_fitted_statistics(got: Array, expected: Estimate, sharing: Sharing) -> Estimate:
    """The expected result, given the statistics that the device seems to have used."""

    def total(x: Array) -> Array:
        return np.asarray(x.sum(sharing.dims, keepdims=True))

    (ulp, tiny, _), got = FORMATS[dtype_of(got)], widen(got)
    with np.errstate(all="ignore"):
        own = _STRETCH * sharing.error + (ulp + _ORDER_ULPS * ULP) * np.abs(got)
        own = own + tiny * (np.abs(got) < tiny)
        # Masked elements are infinite in a log_softmax, and take no part.
        usable = np.isfinite(expected.value)
        own, gap = (np.where(usable, x, 0.0) for x in (own, got - expected.value))
        value, error, done = expected.value, own, list[Array]()
        for direction in sharing.directions:
            unit = direction * usable
            for earlier in done:
                unit = unit - earlier * total(earlier * unit)
            length = np.sqrt(total(unit * unit))
            # What is left of a direction that repeats an earlier one is only rounding.
            is_new = length > 1e-6 * np.sqrt(total(direction * direction))
            done.append(unit := np.where(is_new, unit / length, 0.0))
            # A least-squares fit, which is itself off by as much as the elements' errors allow.
            value = value + unit * total(unit * gap)
            error = error + np.abs(unit) * total(np.abs(unit) * own)
        is_sound = np.isfinite(total(error + np.where(usable, value + expected.error, 0.0)))
    return Estimate(value, np.where(is_sound & usable, error, np.inf))
