"""Scores how narrow the bounds were: one that would accept zeros judges nothing."""

import math
from typing import NamedTuple

import numpy as np

from texeltwin.reference.dtypes import Array, dtype_of
from texeltwin.reference.estimate import FORMATS, TINY, ULP, Estimate, finite_size
from texeltwin.reference.graph import Graph
from texeltwin.reference.op import distance

# A bound is weak if it is wider than this share of its element's scale.
WEAK = 0.01
# From this size on, a result is simply wrong, and how far off it is depends only on the data.
ARBITRARY = 2.0**-4
# What flushing subnormal terms can add to a sum whose terms are all zero.
_NEGLIGIBLE = 2**24 * TINY


class Score(NamedTuple):
    """Counts of accepted elements. `far` is a part of `weak`, and `unexplained` of `far`."""

    elements: int = 0
    # With no bound at all.
    unjudged: int = 0
    weak: int = 0
    # Also far from the true value, so that only a weak bound excuses them.
    far: int = 0
    # Further than even the worst order of adding would put them.
    unexplained: int = 0

    def plus(self, other: "Score") -> "Score":
        return Score(*map(sum, zip(self, other)))

    def after_probes(self) -> "Score":
        """The score once probes have passed. They cannot excuse an error that the data causes."""
        return self._replace(weak=self.unexplained, far=self.unexplained)

    @property
    def is_judged(self) -> bool:
        """Whether the result is known to be right."""
        return 2 * self.unjudged <= self.elements and 100 * self.far <= self.elements


def scale_of(value: Array) -> Array:
    """Each element's magnitude or, where that is more, the tensor's root mean square."""
    size = finite_size(value)
    return np.asarray(np.maximum(size, math.sqrt(np.vdot(size, size) / max(size.size, 1))))


def score(got: Array, expected: Estimate, terms: int = 1, near: float = WEAK) -> Score:
    """Score a result whose longest sum has `terms`. An error over `near` of the scale is far."""
    error = expected.error
    if error.max(initial=0) <= _NEGLIGIBLE:
        return Score(error.size)
    scale = scale_of(expected.value)
    loose = error > WEAK * scale + _NEGLIGIBLE
    if not loose.any():
        return Score(error.size)
    weak = loose & (error < np.inf)
    with np.errstate(all="ignore"):
        gap, scale = distance(got[weak], expected.value[weak]), scale[weak]
    far = gap > near * scale + _NEGLIGIBLE
    # A sum that truncates drifts by this much, if its terms have one sign or random ones.
    unexplained = far & (gap > np.maximum(terms * ULP * scale, 2 * error[weak] / terms**0.5))
    counts = (np.count_nonzero(x) for x in (loose & ~weak, weak, far, unexplained))
    return Score(error.size, *map(int, counts))


def shows_precision(expected: Estimate, dtype: str) -> bool:
    """Whether nearly all the bounds are narrow enough to show arithmetic in a narrower type."""
    share = min(1024 * FORMATS[dtype][0], WEAK) if dtype in FORMATS else WEAK
    loose = expected.error > share * scale_of(expected.value) + _NEGLIGIBLE
    return bool(100 * np.count_nonzero(loose) <= loose.size)


def share_used(got: Array, expected: Estimate) -> float:
    """The largest share of its bound that any element's error takes. Over 1 is a fault.

    Shares count from the nearest number that the dtype holds. Flushing to zero, or landing across a
    step, takes all of a bound by design and is left out.
    """
    value, (_, tiny, _) = expected.value, FORMATS.get(dtype_of(got), (0, 0, 0))
    with np.errstate(all="ignore"):
        least = np.minimum(distance(value.astype(got.dtype), value), expected.error / 2)
        shares = (distance(got, value) - least) / (expected.error - least)
        by_design = (got == 0) | (np.abs(value) < np.maximum(tiny, 2 * expected.error))
    return float(np.fmax.reduce(shares, None, initial=0.0, where=~by_design | (shares > 1)))


def error_size(got: Array, expected: Estimate, graph: Graph) -> float:
    """The largest error of a wrong element, as a share of its scale.

    A scale is at least 1 over the terms of the graph's longest sum. So 6e-8 for a sigmoid of 1e-12
    is a small error, and yet zeros for a long softmax are not.
    """
    terms = max((x.terms(graph.bounds) for x in graph.tensor_nodes), default=1)
    wrong, scale = ~expected.accepts(got), np.maximum(scale_of(expected.value), 1 / terms)
    with np.errstate(all="ignore"):
        return float((distance(got, expected.value) / scale).max(initial=0, where=wrong))


def slight_error(graph: Graph) -> float:
    """The size up to which an error is slight: one of precision, and not of logic."""
    has_fp16 = any(getattr(x, "dtype", None) == "float16" for x in graph.bounds.values())
    return 2.0**-6 if has_fp16 else 2.0**-10
