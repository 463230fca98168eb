"""Operands on which a long sum is nearly exact in any order, for each op that has such sums.

A bound on K terms grows as K squared, and the result only as the root of K. Adding zero is exact,
so a few full-precision terms among zeros show a narrowed operand or accumulator. Whole numbers add
exactly, and show a term that is lost or read from the wrong place.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from texeltwin.reference.dtypes import Array, Shape
from texeltwin.reference.estimate import FINEST_GRID
from texeltwin.reference.layout import ceil_div
from texeltwin.reference.op import registered

Random = np.random.Generator
# How many terms of a sparse sum are spread over it, and how many make up a cluster.
_TERMS, _CLUSTER = 12, 6
# With sparse terms this large, their mean is not subnormal in fp16, and their squares overflow it.
_LARGE_TERM = 512
# A score this far below the peak gives a weight of exactly zero, in float64 too.
_MASKED = -2000.0
_MAX_ROUNDS = 8


class ProbedNode(NamedTuple):
    """What is known of the node to probe."""

    # The shapes of its operands, with None for one that is not a tensor.
    shapes: Sequence[Shape | None]
    is_constant: Sequence[bool]
    attrs: Mapping[str, Any]
    dtype: str
    terms: int
    results: int
    # The usual magnitude of its weights, or 1.
    weight_size: float

    def shape(self, operand: int) -> Shape:
        return self.shapes[operand] or ()

    @property
    def dims(self) -> Sequence[int]:
        """The dims that the node reduces, if they are whole dims of its first operand."""
        named = (self.attrs["dim"],) if "dim" in self.attrs else self.attrs.get("dims", ())
        return range(-self.attrs["rank"], 0) if "rank" in self.attrs else named

    @property
    def rounds(self) -> range:
        """A fault may miss any one result by chance, so a node with few of them runs more often."""
        return range(min(ceil_div(64, self.results), _MAX_ROUNDS))


# A label for the reader, and the operands to set, by position.
Probe = tuple[str, dict[int, Array]]
Prober = Callable[[ProbedNode, Random], Iterator[Probe]]
PROBERS: dict[str, Prober] = {}


def _probes(*ops: str) -> Callable[[Prober], Prober]:
    return registered(PROBERS, ops)


def _signs(rng: Random, shape: Shape) -> Array:
    return np.asarray(2 * rng.integers(2, size=shape, dtype=np.int8) - np.float32(1))


def _full_precision(rng: Random, shape: Shape) -> Array:
    """Values that use every bit and are of about one size, so that the loss of any one shows."""
    return np.asarray(_signs(rng, shape) * (1 + rng.random(shape, np.float32)) / 2)


def _by_rows(shape: Shape, dims: Sequence[int], make: Callable[[int, int], Array]) -> Array:
    """An array whose rows along `dims` come from `make(number of rows, their length)`."""
    dims = [dim % len(shape) for dim in dims]
    order = [*(dim for dim in range(len(shape)) if dim not in dims), *dims]
    length = math.prod(shape[dim] for dim in dims)
    rows = make(math.prod(shape) // length, length)
    return rows.reshape([shape[dim] for dim in order]).transpose(*np.argsort(order))


def _few(rng: Random, shape: Shape, dims: Sequence[int], count: int = _TERMS) -> Array:
    """A mask of a few places in each row: `count` evenly spread, of which two are the row's ends.

    More lie side by side, and a power of two apart, so that some meet in one invocation's sum
    whichever way a kernel shares out the row.
    """

    def make(rows: int, length: int) -> Array:
        places = ((np.arange(count) + rng.random((rows, count))) * length / count).astype(int)
        if count > 1:
            places[:, 0], places[:, -1] = 0, length - 1
            stride = 1 << max(length // _CLUSTER, 1).bit_length() - 1
            clusters = (places[:, 1:2] + np.arange(_CLUSTER) * step for step in (1, stride))
            places = np.concatenate([places, *clusters], 1) % length
        mask = np.zeros((rows, length), bool)
        np.put_along_axis(mask, places, True, 1)
        return mask

    return _by_rows(shape, dims, make)


def _covers(shape: Shape, dim: int, most: int, rows: int) -> Iterator[Array]:
    """Masks of up to `most` places in a row. Their first `rows` rows take every place."""
    parts = ceil_div(shape[dim], most) | 1  # Odd, so that each part has all the lanes of a texel.

    def make(count: int, length: int) -> Array:
        return np.asarray((np.arange(length) + np.arange(count)[:, None] + first) % parts == 0)

    for first in range(0, parts, rows)[: 2 * _MAX_ROUNDS]:  # noqa: B007  `make` reads it.
        yield _by_rows(shape, [dim], make)


def _sparse_factor(node: ProbedNode, rng: Random, mask: Array) -> Array:
    """An operand whose sums are near 1: above a bias's rounding, and below saturation."""
    return np.asarray(mask * _full_precision(rng, mask.shape) / np.float32(4 * node.weight_size))


def _whole_products(node: ProbedNode, rng: Random) -> Iterator[Probe]:
    """Operands of ±1, scaled by a power of two so that a fused activation does not saturate."""
    scale = 1 / min(1 << node.terms.bit_length() // 2, FINEST_GRID)
    operands = {i: _signs(rng, x) for i, x in enumerate(node.shapes) if x is not None}
    operands[1] *= scale
    for _ in node.rounds:
        yield "whole numbers", operands
        varied = int(node.is_constant[0])
        operands = operands | {varied: operands[varied] * _signs(rng, node.shape(varied))}


@_probes("matmul")
def _matmul(node: ProbedNode, rng: Random) -> Iterator[Probe]:
    side = int(node.is_constant[0])  # The weights stay the model's own.
    shape = node.shape(side)
    for _ in node.rounds:
        yield (
            "a few nonzero terms",
            {side: _sparse_factor(node, rng, _few(rng, shape, [-1 - side]))},
        )
    yield from _whole_products(node, rng)


def _scattered(node: ProbedNode, rng: Random) -> Array:
    """A mask of a few places in any window."""
    return rng.random(node.shape(0), np.float32) < 2 * _TERMS / node.terms


@_probes("convolution")
def _convolution(node: ProbedNode, rng: Random) -> Iterator[Probe]:
    for _ in node.rounds:
        yield "a few nonzero terms", {0: _sparse_factor(node, rng, _scattered(node, rng))}
    yield from _whole_products(node, rng)


@_probes("sum", "mean", "cumsum", "avg_pool2d", "adaptive_avg_pool2d")
def _sum(node: ProbedNode, rng: Random) -> Iterator[Probe]:
    shape = node.shape(0)
    for _ in node.rounds:
        mask = _few(rng, shape, node.dims) if node.dims else _scattered(node, rng)
        yield "a few nonzero terms", {0: _LARGE_TERM * mask * _full_precision(rng, shape)}
    yield "whole numbers", {0: _signs(rng, node.shape(0))}
    yield "ones", {0: np.ones(node.shape(0), np.float32)}


@_probes("amax", "amin", "argmax", "argmin")
def _extreme(node: ProbedNode, rng: Random) -> Iterator[Probe]:
    """Put the extremes at the row's ends, where a kernel that stops short would miss them."""
    shape, dims = node.shape(0), node.dims
    ramp = _by_rows(shape, dims, lambda rows, n: np.tile(np.arange(n) - n / 2, (rows, 1)))
    for sign in (1, -1):
        ends = np.where(np.abs(ramp + 0.5) > node.terms / 2 - 1, sign * np.sign(ramp + 0.5), 0)
        yield "extremes at the ends", {0: ends}


@_probes("var", "layer_norm", "rms_norm")
def _norm(node: ProbedNode, rng: Random) -> Iterator[Probe]:
    shape, dims = node.shape(0), node.dims
    for count in (2 * _TERMS, 1):
        sparse = _few(rng, shape, dims, count) * _full_precision(rng, shape)
        yield "a few nonzero terms", {0: _LARGE_TERM * sparse}
    if "eps" in node.attrs:  # The variance is then too small to matter, however it is added up.
        yield "one value near the root of eps", {0: math.sqrt(abs(node.attrs["eps"])) * sparse}
    yield "whole numbers", {0: _signs(rng, shape)}
    yield "ones", {0: np.ones(shape, np.float32)}


@_probes("softmax", "log_softmax")
def _softmax(node: ProbedNode, rng: Random) -> Iterator[Probe]:
    shape, dim = node.shape(0), node.attrs["dim"]
    rows = node.results // node.terms
    for _ in range(min(ceil_div(4, rows), _MAX_ROUNDS)):
        scores = 2 * rng.standard_normal(shape, np.float32)
        yield "a few scores that count", {0: np.where(_few(rng, shape, [dim]), scores, _MASKED)}
    yield "equal scores", {0: np.zeros(shape, np.float32)}
    # One of this many terms is more than the result's own rounding.
    most = 512 if node.dtype == "float16" else 16384
    for mask in _covers(shape, dim, most, rows):
        yield "equal scores", {0: np.where(mask, np.float32(0), np.float32(_MASKED))}


@_probes("attention")
def _attention(node: ProbedNode, rng: Random) -> Iterator[Probe]:
    """The first element of each key says whether it is masked."""
    queries, keys, values = map(node.shape, range(3))
    scale = node.attrs["scale"] or 1.0

    def operands(q: Array, k: Array, visible: Array) -> dict[int, Array]:
        q[..., :1], k[..., :1] = 64, np.where(visible, 0, np.clip(_MASKED / 64 / scale, -6e4, 6e4))
        return {0: q, 1: k}

    for _ in node.rounds:
        visible = _few(rng, (keys[-2], 1), [0])
        q = _few(rng, queries, [-1]) * _full_precision(rng, queries) / (4 * abs(scale))
        probe = operands(q, 2 * _full_precision(rng, keys), visible)
        yield "a few keys that count", probe | {2: visible * _full_precision(rng, values)}
    for mask in _covers(values, -2, 512, values[-1]):
        for visible in (np.array(True), rng.random((keys[-2], 1)) < 0.5):
            probe = operands(np.zeros(queries), np.zeros(keys), visible)
            yield "equal scores", probe | {2: mask * _signs(rng, values)}
