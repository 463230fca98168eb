"""Ops that make a tensor from numbers."""

import math

import numpy as np

from texeltwin.reference.dtypes import DTYPES, FLOATS, NUMBERS, Array, Scalar, Shape
from texeltwin.reference.errors import require
from texeltwin.reference.estimate import ULP, Estimate
from texeltwin.reference.op import Meta, declare


def _full_shape(_: Scalar, *, shape: Shape, dtype: str) -> Meta:
    require(min(shape, default=0) >= 0, f"shape {shape} has a negative size")
    return Meta(shape, dtype)


def _full_bound(result: Array, fill: Estimate, **_: object) -> Array:
    return np.full(result.shape, fill.error)


def full(fill: Array, *, shape: Shape, dtype: str) -> Array:
    return np.full(shape, fill)


declare("full", DTYPES, _full_shape, full, _full_bound, saturates=True, fills=True)


def _arange_shape(*, start: float, end: float, step: float, dtype: str) -> Meta:
    finite = all(map(math.isfinite, (start, end, step)))
    require(finite and step and (end - start) * step >= 0, f"{start} never reaches {end} by {step}")
    whole = all(isinstance(x, int) for x in (start, end, step))
    require(whole or dtype in FLOATS, f"{dtype} needs a whole start, end and step")
    return Meta(
        (int(-((start - end) // step)) if whole else math.ceil((end - start) / step),), dtype
    )


def arange(*, start: float, end: float, step: float, dtype: str) -> Array:
    (count,) = _arange_shape(start=start, end=end, step=step, dtype=dtype).shape
    return np.asarray(np.arange(count) * (float(step) if dtype in FLOATS else step) + start)


def _arange_bound(result: Array, *, start: float, end: float, step: float, dtype: str) -> Array:
    whole = start % 1 == 0 and step % 1 == 0 and abs(start) + abs(end) < 2**24
    if whole or dtype not in FLOATS:
        return np.zeros(result.shape)
    return np.asarray(3 * ULP * (abs(start) + np.abs(result - start)))


declare("arange", NUMBERS, _arange_shape, arange, _arange_bound)
