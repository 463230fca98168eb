"""How an input array lies in the host's memory, which need not be contiguous."""

from typing import Any, NamedTuple

import numpy as np

from texeltwin.reference.dtypes import Array, Shape


class Arrangement(NamedTuple):
    # The dims, from the slowest in memory to the fastest.
    order: Shape
    # A dim along which every second element of memory is skipped.
    gap: int | None = None


def arrangement(x: object) -> Arrangement | None:
    """How x lies in memory: None if it is contiguous or an integer. All its gaps count as one."""
    if not isinstance(x, np.ndarray) or x.flags.c_contiguous:
        return None
    order = sorted(
        range(x.ndim), key=lambda dim: -abs(x.strides[dim]) if x.shape[dim] > 1 else -np.inf
    )
    dense = x.itemsize
    for dim in reversed(order):
        if x.shape[dim] > 1 and abs(x.strides[dim]) > dense:
            return Arrangement(tuple(order), dim)
        dense *= x.shape[dim]
    return Arrangement(tuple(order))


def arranged(x: Array, how: Arrangement | None) -> Array:
    """A copy of x in this arrangement. Its gaps hold NaN, or -1."""
    if how is None:
        return np.array(x, order="C")
    steps = [2 if dim == how.gap else 1 for dim in range(x.ndim)]
    sizes = [x.shape[dim] * steps[dim] for dim in how.order]
    memory = np.full(sizes, -1, f"i{x.itemsize}").view(x.dtype).transpose(*np.argsort(how.order))
    places: list[Any] = [slice(None, None, step) for step in steps]
    result = memory[*places, ...]
    result[...] = x
    return result
